"""Arithmetic, with NumPy's broadcasting. The result has the LoD of whichever input gives it its rows."""

from collections.abc import Sequence

from miniflow.core.dtypes import FLOATS, NUMBERS
from miniflow.core.grad import GradContext, Grads
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import broadcast, same_dtype


def elementwise_result(x: Variable, *others: Variable, among: Sequence[str] = NUMBERS) -> Variable:
    same_dtype(x, *others, among=among)
    return x.like(broadcast(x.dims, *(other.dims for other in others)))


@op(promote="int64")
def elementwise_add(x: Variable, y: Variable) -> Variable:
    """X + Y."""
    return elementwise_result(x, y)


@op(promote="int64")
def elementwise_sub(x: Variable, y: Variable) -> Variable:
    """X - Y."""
    return elementwise_result(x, y)


@op(promote="int64")
def elementwise_mul(x: Variable, y: Variable) -> Variable:
    """X * Y."""
    return elementwise_result(x, y)


@op(promote="float32")
def elementwise_div(x: Variable, y: Variable) -> Variable:
    """X / Y."""
    return elementwise_result(x, y, among=FLOATS)


@op(promote="float32")
def scale(x: Variable, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True) -> Variable:
    """X * scale + bias, or (X + bias) * scale. Without a bias, a sparse gradient stays sparse."""
    same_dtype(x)
    return x.like()


@scale.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": scale(g.grad(), g.attr("scale"))}
