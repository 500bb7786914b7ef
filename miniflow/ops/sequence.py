"""Ops that compute along each sequence of the last LoD level."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from miniflow.core.dims import check
from miniflow.core.errors import InvalidError
from miniflow.core.inference import side_outputs
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import (
    NonNegative,
    same_dtype,
    twin,
)

PoolType = Annotated[
    Literal["sum", "average", "mean", "sqrt", "max", "min", "first", "last"],
    BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name),
]


@op
def sequence_softmax(x: Variable) -> Variable:
    """Softmax within each sequence, each column by itself. Scores that are all -inf give zeros."""
    same_dtype(x)
    _ = x.rows.parent
    return x.like()


sequence_softmax.grad_maker(twin("Out"))


@op(promote="float32")
def sequence_pool(x: Variable, pool_type: PoolType = "average", pad_value: float = 0.0) -> Variable:
    """One row for each sequence; `pad_value` for an empty one. "sqrt" is the sum over the root of the length.

    "mean" is "average". "max" and "min" also output MaxIndex, the position of the first such value, which
    gets the whole gradient.
    """
    same_dtype(x)
    if pool_type in ("max", "min"):
        side_outputs(MaxIndex=x.like(rows=x.rows.parent, dtype="int64"))
    return x.like(rows=x.rows.parent)


def _check_even(width: int) -> None:
    if width % 2:
        raise InvalidError(f"the width must be even, but is {width}")


@op
def add_position_encoding(x: Variable, alpha: NonNegative = 1.0, beta: NonNegative = 1.0) -> Variable:
    """`alpha * X + beta * PE`, for dense [B, T, D] or ragged [N, D], with D even.

    With h = D / 2, columns k and h + k of PE are the sine and cosine of `position / 10000**(k / (h - 1))`.
    """
    same_dtype(x)
    if len(x.dims) != (2 if x.lod_level else 3):
        raise InvalidError(f"expected dense [B, T, D] or [N, D] with a LoD, but got {x!r}")
    check(_check_even, x.dims[-1])
    return x.like()


add_position_encoding.grad_maker(twin())
