"""Kernels for the relatives of ReLU."""

from math import exp, expm1, log1p

from miniflow import jit
from miniflow.kernels.elementwise import register_elementwise
from miniflow.ops import rectifiers as ops


@jit.per_element
def softplus(x: float, beta: float, threshold: float) -> float:
    scaled = beta * x
    excess = log1p(exp(-scaled if x > 0.0 else scaled)) * (1.0 / beta)
    return x if scaled > threshold else (x if x > 0.0 else 0.0) + excess


@jit.per_element
def silu(x: float) -> float:
    small = exp(-x if x > 0.0 else x)
    return (x if x > 0.0 else 0.0) if small == 0.0 else x * (1.0 if x > 0.0 else small) / (1.0 + small)


@jit.per_element
def elu(x: float, alpha: float) -> float:
    return x if x > 0.0 else alpha * expm1(x)


@jit.per_element
def leaky_relu(x: float, slope: float) -> float:
    return x if x > 0.0 else slope * x


register_elementwise(ops.softplus, softplus)
register_elementwise(ops.silu, silu)
register_elementwise(ops.elu, elu)
register_elementwise(ops.leaky_relu, leaky_relu)
