"""Kernels for functions of each element. Their bodies are also helpers for other kernels."""

import math

from miniflow import jit
from miniflow.core.op import Op
from miniflow.jit.function import Function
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
def exp_grad(d_out: float, out: float) -> float:
    return d_out * out


@jit.per_element
def log(x: float) -> float:
    return math.log(x)


@jit.per_element
def log_grad(d_out: float, x: float) -> float:
    return d_out / x


@jit.per_element
def sqrt(x: float) -> float:
    return math.sqrt(x)


@jit.per_element
def sqrt_grad(d_out: float, out: float) -> float:
    return d_out / (2.0 * out)


@jit.per_element
def cos(x: float) -> float:
    return math.cos(x)


@jit.per_element
def cos_grad(d_out: float, x: float) -> float:
    return -d_out * math.sin(x)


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


@jit.per_element
def clip_grad(d_out: float, x: float, low: float, high: float) -> float:
    return d_out if low <= x <= high else 0.0


def register_unary(op: Op, body: Function, grad_body: Function) -> None:
    """Both bodies end with the op's attributes. The second gets whichever of X and Out backward keeps."""

    @jit.kernel(op)
    def forward(ctx: jit.Context) -> None:
        body(ctx.input("X"), *map(ctx.attr, op.attributes), out=ctx.output("Out"))

    @jit.kernel(op.grad)
    def backward(ctx: jit.Context) -> None:
        kept = ctx.optional("X") or ctx.input("Out")
        grad_body(ctx.grad("Out"), kept, *map(ctx.attr, op.attributes), out=ctx.grad("X"))


register_unary(ops.relu, relu, relu_grad)
register_unary(ops.tanh, tanh, tanh_grad)
register_unary(ops.sigmoid, sigmoid, sigmoid_grad)
register_unary(ops.exp, exp, exp_grad)
register_unary(ops.log, log, log_grad)
register_unary(ops.sqrt, sqrt, sqrt_grad)
register_unary(ops.cos, cos, cos_grad)
register_unary(ops.gelu, gelu, gelu_grad)
register_unary(ops.clip, clip, clip_grad)
