"""Functions of each element. The result has X's shape and LoD."""

import math

from miniflow.core.errors import InvalidError
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import same_dtype, twin


def unary_result(x: Variable) -> Variable:
    same_dtype(x)
    return x.like()


@op
def relu(x: Variable) -> Variable:
    """max(X, 0). The gradient at 0 is 0."""
    return unary_result(x)


# Not derived: that would read X, which a fused layer need never store.
relu.grad_maker(twin("Out"))


@op(promote="float")
def tanh(x: Variable) -> Variable:
    """The hyperbolic tangent."""
    return unary_result(x)


@op
def sigmoid(x: Variable) -> Variable:
    """1 / (1 + exp(-X))."""
    return unary_result(x)


@op(promote="float")
def exp(x: Variable) -> Variable:
    """e to the power X."""
    return unary_result(x)


@op(promote="float")
def log(x: Variable) -> Variable:
    """The natural logarithm."""
    return unary_result(x)


@op(promote="float")
def sqrt(x: Variable) -> Variable:
    """The square root."""
    return unary_result(x)


@op(promote="float")
def cos(x: Variable) -> Variable:
    """The cosine, of radians."""
    return unary_result(x)


@op
def gelu(x: Variable, approximate: bool = False) -> Variable:
    """X times the normal distribution function of X; with `approximate`, its tanh form."""
    return unary_result(x)


# Not derived: the written derivative is finite at an infinity, and takes fewer operations.
gelu.grad_maker(twin("X"))


@op
def clip(x: Variable, min: float = -math.inf, max: float = math.inf) -> Variable:
    """X limited to [min, max]. NaN stays. The gradient passes wherever X is in range, ends included."""
    if not min <= max:
        raise InvalidError(f"expected min <= max, but got {min} and {max}")
    return unary_result(x)
