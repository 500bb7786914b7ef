"""The parts of clipping by global norm. A sparse gradient stays sparse through them."""

from miniflow.core.grad import GradContext, Grads
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.axes import cast
from miniflow.ops.checks import Positive, one_element, same_dtype


@op
def merge_rows(x: Variable) -> Variable:
    """X. If it is a sparse gradient, its rows of one id are added up now, once for all later ops."""
    same_dtype(x)
    return x.like()


@merge_rows.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": g.grad()}


@op
def squared_l2_norm(x: Variable) -> Variable:
    """The sum of the squares of all elements: 0-D and float64, so that float32 input cannot overflow."""
    same_dtype(x)
    return x.like([], dtype="float64")


@squared_l2_norm.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": g.input("X") * cast(2 * g.grad(), g.input("X").dtype)}


@op(no_grad=True)
def clip_by_global_norm(x: Variable, norm: Variable, clip_norm: Positive) -> Variable:
    """`X * min(1, clip_norm / Norm)`. Norm is one number, of either float type."""
    same_dtype(x)
    same_dtype(norm)
    one_element(norm)
    return x.like()
