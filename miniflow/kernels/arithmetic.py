"""Kernels for NumPy's other elementwise functions."""

import math

from miniflow import jit
from miniflow.core.dtypes import FLOATS, INTS, NUMBERS
from miniflow.core.op import Op
from miniflow.jit.function import Function
from miniflow.kernels.basic import view
from miniflow.kernels.elementwise import register_elementwise
from miniflow.kernels.maxima import exceeds
from miniflow.ops import arithmetic as ops

MAX_QUOTIENT = 2.0**27  # below it, float64 has the digits for an exact remainder of float32s


@jit.per_element
def where(condition: bool, x: float, y: float) -> float:
    return x if condition else y


@jit.per_element
def maximum(x: float, y: float) -> float:
    return y if exceeds(y, x) else x


@jit.per_element
def minimum(x: float, y: float) -> float:
    return x if x <= y or math.isnan(x) else y


@jit.per_element
def integer_quotient(x: int, y: int) -> int:
    return x // y


@jit.per_element
def integer_remainder(x: int, y: int) -> int:
    return x % y


def _widener(ctx: jit.Context) -> jit.Tensor | None:
    """A float64 1 for a float32 kernel on a CPU, and otherwise None.

    A body multiplies by it to compute in float64, where a formula that vectorises is as exact as libm.
    """
    return ctx.constant(1, "float64") if ctx.on_host and ctx.input("X").dtype == "float32" else None


def register_widened(op: Op, body: Function) -> None:
    @jit.kernel(op)
    def kernel(ctx: jit.Context) -> None:
        body(_widener(ctx), ctx.input("X"), ctx.input("Y"), out=ctx.output("Out"))


@jit.helper
def divided(one: float | None, x: float, y: float) -> tuple[float, float]:
    """NumPy's `divmod`, whose remainder is exact."""
    if one is not None and abs(x) < MAX_QUOTIENT * abs(y) < math.inf:
        whole = float(math.floor(one * x / y))
        rest = x - whole * y
    else:
        rest = math.fmod(x, y)
        wraps = rest != 0.0 and (rest < 0.0) != (y < 0.0)
        near = (x - rest) / y - (1.0 if wraps else 0.0)
        whole = x / y if y == 0.0 else math.floor(near) + (1.0 if near - math.floor(near) > 0.5 else 0.0)
        rest = rest + y if wraps else rest
    return whole, rest


@jit.per_element
def quotient(one: float | None, x: float, y: float) -> float:
    return divided(one, x, y)[0]


@jit.per_element
def remainder(one: float | None, x: float, y: float) -> float:
    return divided(one, x, y)[1]


@jit.per_element
def power(one: float | None, x: float, y: float) -> float:
    if one is not None and 0.0 < x < math.inf and abs(y) < math.inf:
        return math.exp(y * math.log(one * x))
    return math.pow(x, y)


@jit.per_element
def power_grad(d_out: float, x: float, y: float, out: float) -> tuple[float, float]:
    lower = out / x
    if not jit.finfo().tiny <= abs(out) < math.inf:
        lower = math.pow(x, y - 1.0)
    d_x = 0.0 if d_out == 0.0 or y == 0.0 else d_out * y * lower
    return d_x, 0.0 if d_out == 0.0 or (x == 0.0 and y >= 0.0) else d_out * out * math.log(x)


@jit.kernel(ops.elementwise_pow.grad)
def elementwise_pow_grad(ctx: jit.Context) -> None:
    power_grad(ctx.grad("Out"), *map(ctx.input, ("X", "Y", "Out")), out=(ctx.grad("X"), ctx.grad("Y")))


@jit.per_element
def integer_power(x: int, y: int) -> int:
    jit.require(y >= 0, "cannot raise an integer to the negative power {}; make it a float", y)
    result, square = 1, int(x)
    for bit in range(63):
        result, square = result * square if y >> (bit & 63) & 1 else result, square * square
    return result


@jit.per_element
def simple_power(x: float, exponent: tuple[float]) -> float:
    """A power whose exponent is whole, or plus or minus a half. The tuple makes the exponent a constant."""
    if exponent[0] == -0.5:  # unlike a square root, it is positive at -0.0 and defined at -inf
        x = math.inf if x == -math.inf else x + 0.0
    base, count = (math.sqrt(x), 1) if abs(exponent[0]) == 0.5 else (x, int(abs(exponent[0])))
    return (base if exponent[0] >= 0 else 1.0 / base) ** count


@jit.kernel(ops.pow)
def pow_(ctx: jit.Context) -> None:
    simple_power(ctx.input("X"), (ctx.attr("exponent"),), out=ctx.output("Out"))


@jit.per_element
def absolute(x: float) -> float:
    return abs(x)


@jit.per_element
def sign(x: float) -> float:
    return 1 if x > 0 else -1 if x < 0 else x


@jit.per_element
def floor(x: float) -> float:
    return math.floor(x)


@jit.per_element
def sin(x: float) -> float:
    return math.sin(x)


@jit.per_element
def erf(x: float) -> float:
    return math.erf(x)


@jit.per_element
def log1p(x: float) -> float:
    return math.log1p(x)


register_elementwise(ops.where, where, (*FLOATS, "bool"))  # without floats, Condition picks the kernel
register_elementwise(ops.elementwise_max, maximum, NUMBERS)
register_elementwise(ops.elementwise_min, minimum, NUMBERS)
register_widened(ops.elementwise_floordiv, quotient)
register_elementwise(ops.elementwise_floordiv, integer_quotient, INTS)
register_widened(ops.elementwise_mod, remainder)
register_elementwise(ops.elementwise_mod, integer_remainder, INTS)
register_widened(ops.elementwise_pow, power)
register_elementwise(ops.elementwise_pow, integer_power, INTS)
register_elementwise(ops.abs, absolute, NUMBERS)
register_elementwise(ops.sign, sign, NUMBERS)
register_elementwise(ops.floor, floor)
jit.kernel(ops.floor, INTS)(view)
register_elementwise(ops.sin, sin)
register_elementwise(ops.erf, erf)
register_elementwise(ops.log1p, log1p)
