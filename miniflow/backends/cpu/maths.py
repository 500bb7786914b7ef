"""Math functions as polynomials, because libm's do not vectorise. Each is within a few ulp."""

import math
from collections.abc import Mapping
from typing import Any

from miniflow.jit.expressions import Primitive
from miniflow.jit.function import helper
from miniflow.jit.language import finfo

rint: Any = Primitive("rint")
exp2i: Any = Primitive("exp2i")  # 2**n, for a whole n in the range of normal exponents
scalb: Any = Primitive("scalb")  # x * 2**n, for a whole n up to twice that range
logb: Any = Primitive("logb")  # the exponent of a normal number
libm_erf: Any = Primitive("libm_erf")
libm_cos: Any = Primitive("libm_cos")
libm_sin: Any = Primitive("libm_sin")

LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469057e-4  # the first has few bits, so its multiples are exact
LOG2_E, SQRT_2 = 1 / math.log(2), math.sqrt(2)

INDICES = tuple(range(16))

# Taylor series, highest power first, by the width of the float type.
EXP_SERIES = {bits: tuple(1 / math.factorial(k) for k in range(n, 1, -1)) for bits, n in ((32, 7), (64, 13))}
LOG_SERIES = {bits: tuple(2 / k for k in range(n, 1, -2)) for bits, n in ((32, 9), (64, 21))}
SIN_SERIES = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(6, 0, -1))
HALF_PI = 1.5703125, 0.0004837512969970703, 7.549533620476723e-08, 2.563344151594519e-12  # short parts first
# A minimax fit of erf(x) / x, as a quotient of polynomials in x**2, up to where erf rounds to 1 in float32.
ERF_NUMERATOR = 2.05008655e-06, 0.000284883259, 0.00376563365, 0.0527487755, 0.190406834, 1.12837915
ERF_DENOMINATOR = 3.80917354e-05, 0.00116253985, 0.01496925, 0.114109267, 0.502076404, 1.0
ERF_LIMIT = 3.92


@helper
def polynomial(x: float, coefficients: tuple[float, ...]) -> float:
    """Horner's rule on pairs of terms, which halves the chain of operations that wait for each other."""
    odd = len(coefficients) % 2
    total = coefficients[0] if odd else coefficients[0] * x + coefficients[1]
    for i in INDICES[2 - odd : len(coefficients) : 2]:
        total = total * (x * x) + (coefficients[i] * x + coefficients[i + 1])
    return total


@helper
def reduced(x: float) -> tuple[float, float]:
    """n and p such that exp(x) = 2**n * (1 + p)."""
    n = rint(x * LOG2_E)
    r = x - n * LN2_HIGH - n * LN2_LOW
    return n, r + r * r * polynomial(r, EXP_SERIES[finfo().bits])


@helper
def exp(x: float) -> float:
    limit = 105.0 if finfo().bits == 32 else 746.0
    n, p = reduced(-limit if x < -limit else limit if x > limit else x)
    return scalb(1.0 + p, n)


@helper
def expm1(x: float) -> float:
    p = reduced(x)[1]
    return exp(x) - 1.0 if abs(x) > 0.34 else p


@helper
def log(x: float) -> float:
    subnormal = x < finfo().tiny
    normal = x * 2.0**60 if subnormal else x
    floor = logb(normal)
    mantissa = scalb(normal, -floor)
    high = mantissa > SQRT_2
    f = (mantissa * 0.5 if high else mantissa) - 1.0
    n = floor + (1.0 if high else 0.0) - (60.0 if subnormal else 0.0)
    s = f / (2.0 + f)
    result = n * LN2_HIGH + (
        f - (s * (f - s * s * polynomial(s * s, LOG_SERIES[finfo().bits])) - n * LN2_LOW)
    )
    return result if 0.0 < x < math.inf else -math.inf if x == 0.0 else x if x > 0.0 else math.nan


@helper
def log1p(x: float) -> float:
    u = 1.0 + x
    return log(u) + ((x - (u - 1.0)) / u if 0.0 < u < math.inf else 0.0)


@helper
def tanh(x: float) -> float:
    n, p = reduced(40.0 if abs(x) > 20.0 else 2.0 * abs(x))
    e = exp2i(n) * p + (exp2i(n) - 1.0)
    size = e / (e + 2.0)
    return -size if x < 0.0 else size


@helper
def erf(x: float) -> float:
    if finfo().bits == 64:
        return libm_erf(x)
    square = ERF_LIMIT**2 if x * x > ERF_LIMIT**2 else x * x
    y = x * (polynomial(square, ERF_NUMERATOR) / polynomial(square, ERF_DENOMINATOR))
    return -1.0 if y < -1.0 else 1.0 if y > 1.0 else y


@helper
def sine(x: float, shift: int) -> float:
    """sin(x + shift * pi / 2). float64 and large angles are left to libm."""
    n = rint(x * (1 / math.pi) + shift / 2)
    quarters = 2.0 * n - shift
    r = x - quarters * HALF_PI[0] - quarters * HALF_PI[1] - quarters * HALF_PI[2] - quarters * HALF_PI[3]
    size = r + r * r * r * polynomial(r * r, SIN_SERIES)
    result = size if rint(n * 0.5) == n * 0.5 else -size
    if finfo().bits == 64 or abs(x) > 4096.0:
        result = libm_cos(x) if shift else libm_sin(x)
    return result


@helper
def sin(x: float) -> float:
    return sine(x, 0)


@helper
def cos(x: float) -> float:
    return sine(x, 1)


MATHS: Mapping[str, Any] = {
    function.__name__: function for function in (exp, expm1, log, log1p, tanh, erf, sin, cos)
}
