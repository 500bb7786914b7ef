"""Random ops. Each is a pure function of a counter in the scope, which `increment` advances."""

from miniflow.core.dtypes import FLOATS
from miniflow.core.errors import InvalidError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import Finite, Int64, NonNegative, Probability, one_element, same_dtype

MAX_CHOICES = 2**31


def check_seed(seed: Variable) -> None:
    same_dtype(seed, among=["int64"])
    one_element(seed)


@op(no_grad=["Seed"])
def dropout(x: Variable, seed: Variable, dropout_prob: Probability = 0.5) -> Variable:
    """Zero each element with this probability, and scale the rest up to keep the mean. In a test clone: X.

    Seed is one int64. It and an element's index decide the mask, on every device alike.
    """
    same_dtype(x)
    check_seed(seed)
    return x.like()


@dropout.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": dropout(g.grad(), g.input("Seed"), g.attr("dropout_prob"))}


def _floats_like(x: Variable, seed: Variable) -> Variable:
    check_seed(seed)
    return x.like(dtype=x.dtype if x.dtype in FLOATS else "float32")


@op(no_grad=True)
def uniform_like(x: Variable, seed: Variable, low: Finite = 0.0, high: Finite = 1.0) -> Variable:
    """Numbers in [low, high), with X's shape and LoD; in its dtype if that is a float type, else float32."""
    if not low < high:
        raise InvalidError(f"expected low < high, but got {low} and {high}")
    return _floats_like(x, seed)


@op(no_grad=True)
def normal_like(x: Variable, seed: Variable, mean: Finite = 0.0, std: NonNegative = 1.0) -> Variable:
    """Numbers from a normal distribution, shaped and typed as those of `uniform_like`."""
    return _floats_like(x, seed)


@op(no_grad=True)
def randint_like(x: Variable, seed: Variable, low: Int64, high: Int64) -> Variable:
    """int64 numbers in [low, high), with X's shape and LoD. The range holds at most 2**31."""
    if not 0 < high - low <= MAX_CHOICES:
        raise InvalidError(f"expected from 1 to 2**31 integers in [low, high), but got {low} and {high}")
    check_seed(seed)
    return x.like(dtype="int64")
