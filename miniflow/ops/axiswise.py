"""Ops that work along one axis. It cannot be the rows of a LoD, since they would mix the sequences."""

from typing import Annotated

from pydantic import Field

from miniflow.core.dims import ONE, check
from miniflow.core.dtypes import NUMBERS
from miniflow.core.errors import InvalidError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.inference import side_outputs
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import Positive, axis_within_rows, same_dtype, twin


@op
def log_softmax(x: Variable, axis: int = -1) -> Variable:
    """The logarithm of `softmax`, without overflow. Where all of the axis is -inf, so is the result."""
    same_dtype(x)
    axis_within_rows(x, axis, "L.sequence_log_softmax")
    return x.like()


# Not derived: it need not find the maximum again.
log_softmax.grad_maker(twin("Out"))


@op(promote="int64")
def cumsum(x: Variable, axis: int = -1, reverse: bool = False) -> Variable:
    """Running sums along an axis; with `reverse`, from its end. Floats are summed in float64."""
    same_dtype(x, among=NUMBERS)
    axis_within_rows(x, axis, "L.sequence_cumsum")
    return x.like(dtype="int64" if x.dtype == "int32" else x.dtype)


@cumsum.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": cumsum(g.grad(), g.attr("axis"), not g.attr("reverse"))}


@op(outputs=["Out", "Indices"])
def topk(x: Variable, k: Annotated[int, Field(ge=0)]) -> tuple[Variable, Variable]:
    """The k greatest values along the last axis, greatest first, and their positions as int64.

    NaN counts as the greatest, and of equal values the earlier comes first.
    """
    same_dtype(x, among=NUMBERS)
    axis_within_rows(x, -1, "L.sequence_topk")

    def check_enough(size: int) -> None:
        if k > size:
            raise InvalidError(f"cannot take the top {k} from an axis of size {size}")

    check(check_enough, x.dims[-1])
    return x.like([*x.dims[:-1], k]), x.like([*x.dims[:-1], k], dtype="int64")


def _normalized(x: Variable, axis: int) -> Variable:
    same_dtype(x)
    axis = axis_within_rows(x, axis)
    side_outputs(Factor=x.like([*x.dims[:axis], ONE, *x.dims[axis + 1 :]]))
    return x.like()


@op
def l2_normalize(x: Variable, axis: int = -1) -> Variable:
    """X over its Euclidean norm along an axis, however tiny or huge. Also outputs the Factor that it took.

    A vector of zeros stays so, and its gradient is zero.
    """
    return _normalized(x, axis)


@op
def rms_norm(x: Variable, epsilon: Positive = 1e-6) -> Variable:
    """`X / sqrt(mean(X * X) + epsilon)` along the last axis. Also outputs the Factor that it took."""
    return _normalized(x, -1)


@l2_normalize.grad_maker
def _(g: GradContext) -> Grads:
    along = (g.grad() * g.output()).sum(g.attr("axis"), keepdims=True)
    return {"X": (g.grad() - g.output() * along) * g.output("Factor")}


@rms_norm.grad_maker
def _(g: GradContext) -> Grads:
    along = (g.grad() * g.output()).mean(-1, keepdims=True)
    return {"X": (g.grad() - g.output() * along) * g.output("Factor")}
