"""Smooth and leaky relatives of ReLU, with PyTorch's values. None of them overflows."""

from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.activations import unary_result
from miniflow.ops.checks import Finite, Positive


@op
def softplus(x: Variable, beta: Positive = 1.0, threshold: float = 20.0) -> Variable:
    """`log(1 + exp(beta * X)) / beta`; X itself where `beta * X` is above `threshold`."""
    return unary_result(x)


@op
def silu(x: Variable) -> Variable:
    """X * sigmoid(X)."""
    return unary_result(x)


@op
def elu(x: Variable, alpha: Finite = 1.0) -> Variable:
    """X where it is above 0, and `alpha * (exp(X) - 1)` elsewhere."""
    return unary_result(x)


@op
def leaky_relu(x: Variable, slope: Finite = 0.01) -> Variable:
    """X where it is above 0, and `slope * X` elsewhere."""
    return unary_result(x)
