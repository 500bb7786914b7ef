"""Ops that normalise along axes."""

from miniflow.core.dims import agree, product
from miniflow.core.inference import refuse_mistake, side_outputs
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import (
    Positive,
    axis_of,
    rank,
    same_dtype,
    twin,
)


@op
def softmax(x: Variable, axis: int = -1) -> Variable:
    """`exp(X) / sum(exp(X))` along an axis. Where all of it is -inf, the result is zeros."""
    same_dtype(x)
    if axis_of(x, axis) == 0 and axis == -1 and x.lod_level:
        refuse_mistake(
            f"the only axis of {x!r} runs across its sequences; use L.sequence_softmax to work on each "
            "sequence, or axis=0 or L.drop_lod(x) to mean all the rows of the batch"
        )
    return x.like()


# Not derived: Out spares it every `exp`.
softmax.grad_maker(twin("Out"))


@op(outputs=["Y"])
def layer_norm(
    x: Variable,
    scale: Variable | None = None,
    bias: Variable | None = None,
    begin_norm_axis: int = 1,
    epsilon: Positive = 1e-5,
) -> Variable:
    """`(X - mean) / sqrt(variance + epsilon) * Scale + Bias`, over the axes from `begin_norm_axis` on.

    Scale and Bias are flat over those axes. Also outputs Mean, Variance (biased) and InverseStd.
    """
    same_dtype(x, scale, bias)
    axis = axis_of(x, begin_norm_axis)
    agree(product(x.dims[axis:]).dense, *(rank(given, 1)[0] for given in (scale, bias) if given))
    side_outputs(**{slot: x.like(x.dims[:axis]) for slot in ("Mean", "Variance", "InverseStd")})
    return x.like()


# Not derived: two passes over a row, where a derived one takes three.
layer_norm.grad_maker(twin("X", "Scale", "Mean", "InverseStd"))
