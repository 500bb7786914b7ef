"""Probabilities too small for a float, as pairs that stand for `mantissa * BASE**exponent`.

A logarithm loses digits as it grows, and each sum of two needs `exp` and `log`. A pair keeps the full
precision of its mantissa at any size, and BASE is so large that a sum needs only comparisons: a term whose
exponent is lower by two is below the rounding of a float64. The exponent is a whole number, held in a float,
and is -inf for zero. The mantissa stays between `1 / LIMIT` and about `LIMIT`.
"""

from math import exp, floor, log
from typing import TypeAlias

from miniflow import jit
from miniflow.jit import View

Extended: TypeAlias = tuple[float, float]

LOG_BASE = 40.0
BASE, LIMIT = exp(LOG_BASE), exp(LOG_BASE / 2)


@jit.helper
def load(pairs: View, i: int) -> Extended:
    """`pairs` has a row of mantissas and a row of exponents."""
    return pairs[0, i], pairs[1, i]


@jit.helper
def store(pairs: View, i: int, x: Extended) -> None:
    pairs[0, i], pairs[1, i] = x


@jit.helper
def from_log(x: float) -> Extended:
    exponent = floor(x * (1 / LOG_BASE) + 0.5)
    rest = x - exponent * LOG_BASE  # out of range only if x is infinite, or too large to have such digits
    return exp(rest if abs(rest) < 0.75 * LOG_BASE else 0.0), exponent


@jit.helper
def to_log(x: Extended) -> float:
    return log(x[0]) + x[1] * LOG_BASE


@jit.helper
def _mantissa_at(x: Extended, exponent: float) -> float:
    return x[0] * (1.0 if x[1] == exponent else 1 / BASE if x[1] == exponent - 1.0 else 0.0)


@jit.helper
def add(x: Extended, y: Extended) -> tuple[Extended, float]:
    """The sum, and the share of it that is y's."""
    exponent = max(x[1], y[1])
    part = _mantissa_at(y, exponent)
    mantissa = _mantissa_at(x, exponent) + part
    return (mantissa, exponent), part / mantissa


@jit.helper
def multiply(x: Extended, y: Extended) -> Extended:
    mantissa = x[0] * y[0]
    large, small = mantissa > LIMIT, mantissa < 1 / LIMIT
    carry = 1.0 if large else -1.0 if small else 0.0
    return mantissa * (1 / BASE if large else BASE if small else 1.0), x[1] + y[1] + carry
