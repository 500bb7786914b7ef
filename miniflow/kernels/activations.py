"""Kernels for functions of each element. Their bodies are also helpers for other kernels."""

import math

from miniflow import jit
from miniflow.kernels.elementwise import register_elementwise
from miniflow.ops import activations as ops

GELU_SLOPE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
SQRT_HALF, NORMAL_PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


@jit.per_element
def relu(x: float) -> float:
    return 0.0 if x <= 0.0 else x


@jit.per_element
def relu_grad(d_out: float, out: float) -> float:
    return 0.0 if out <= 0.0 else d_out


@jit.per_element
def tanh(x: float) -> float:
    return math.tanh(x)


@jit.per_element
def tanh_grad(d_out: float, out: float) -> float:
    return d_out * (1.0 - out * out)


@jit.per_element
def sigmoid(x: float) -> float:
    return 1.0 / (1.0 + math.exp(-x))


@jit.per_element
def sigmoid_grad(d_out: float, out: float) -> float:
    return d_out * out * (1.0 - out)


@jit.per_element
def exp(x: float) -> float:
    return math.exp(x)


@jit.per_element
def log(x: float) -> float:
    return math.log(x)


@jit.per_element
def sqrt(x: float) -> float:
    return math.sqrt(x)


@jit.per_element
def cos(x: float) -> float:
    return math.cos(x)


@jit.helper
def gelu_gate(x: float, approximate: bool) -> float:
    if approximate:
        return sigmoid(GELU_SLOPE * x * (1.0 + GELU_CUBIC * x * x))
    return 0.5 + 0.5 * math.erf(x * SQRT_HALF)


@jit.per_element
def gelu(x: float, approximate: bool) -> float:
    gate = gelu_gate(x, approximate)
    return 0.0 if gate == 0.0 else x * gate


@jit.per_element
def gelu_grad(d_out: float, x: float, approximate: bool) -> float:
    gate, scaled = gelu_gate(x, approximate), x * SQRT_HALF
    bell = gate * (1.0 - gate) if approximate else math.exp(-scaled * scaled)
    factor = GELU_SLOPE * (1.0 + 3 * GELU_CUBIC * x * x) if approximate else NORMAL_PEAK
    return d_out * (gate if bell == 0.0 else gate + x * bell * factor)


@jit.per_element
def clip(x: float, low: float, high: float) -> float:
    return low if x < low else high if x > high else x


for _body in (relu, tanh, sigmoid, exp, log, sqrt, cos, gelu, clip):
    register_elementwise(getattr(ops, _body.name), _body)


@jit.kernel(ops.relu.grad)
def relu_grad_kernel(ctx: jit.Context) -> None:
    relu_grad(ctx.grad("Out"), ctx.input("Out"), out=ctx.grad("X"))


@jit.kernel(ops.gelu.grad)
def gelu_grad_kernel(ctx: jit.Context) -> None:
    gelu_grad(ctx.grad("Out"), ctx.input("X"), ctx.attr("approximate"), out=ctx.grad("X"))
