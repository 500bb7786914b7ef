"""Rotary position encoding (RoPE)."""

from typing import Annotated

from pydantic import Field

from miniflow.core.errors import InvalidError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import same_dtype


@op
def rotary_encoding(
    x: Variable,
    num_heads: Annotated[int, Field(ge=1)] = 1,
    base: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 10000.0,
    interleaved: bool = False,
    inverse: bool = False,
) -> Variable:
    """Rotate pairs of columns by each row's position, for ragged [N, ..., D] or dense [B, T, ..., D].

    The last axis holds `num_heads` heads of an even width W. In each, pair k turns by
    `position / base**(2 * k / W)`, or with `inverse` back by that. It is columns k and k + W / 2, or with
    `interleaved` columns 2k and 2k + 1. Angles are computed in float64.
    """
    same_dtype(x)
    if x.ndim < (2 if x.lod_level else 3):
        raise InvalidError(f"expected dense [B, T, ..., D] or [N, ..., D] with a LoD, but got {x!r}")
    if x.shape[-1] < 0 or x.shape[-1] % (2 * num_heads):
        raise InvalidError(f"expected {num_heads} heads of a fixed, even width on the last axis of {x!r}")
    return x.like()


@rotary_encoding.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": rotary_encoding(g.grad(), **{**g.operation.attrs, "inverse": not g.attr("inverse")})}
