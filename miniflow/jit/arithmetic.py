"""Python's arithmetic, in terms of the tree's. Floats follow IEEE, and integers wrap around at 64 bits."""

import functools
import math
import operator
from dataclasses import replace

from miniflow.core.errors import CompileError
from miniflow.jit.builder import Builder
from miniflow.jit.tree import BOOL, COMPARISONS, INT, Expr, Value, apply, cast, common_dtype, is_float, select

_ON_INTEGERS = ("floordiv", "mod", "and", "or", "xor", "shl", "shr")
# These lose little accuracy if their float64 operands are rounded to float32 first.
_STABLE = ("cast", "mul", "div", "neg", "abs", "sqrt", "min", "max", "select")
MATH = ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "floor", "pow", "fmod")
_ON_FLOATS = ("div", "cast", *MATH)


def compute(b: Builder, op: str, *values: Value, condition: Expr | None = None) -> Expr:
    """Apply an op in the type that Python and NumPy would. Only "select" has a condition."""

    def build(dtype: str) -> Expr:
        args = [cast(value, dtype) for value in values]
        if condition:
            return select(condition, *args)
        if op in ("min", "max"):
            return functools.reduce(functools.partial(apply, op), args)
        return args[0] if op == "cast" else apply(op, *args)

    exprs = [value for value in values if isinstance(value, Expr)]
    if floats := [expr for expr in exprs if is_float(expr.dtype) and not expr.narrow]:
        return build(common_dtype(*floats))
    if not (op in _ON_FLOATS or any(isinstance(v, float) for v in values) or any(e.narrow for e in exprs)):
        if op in ("lt", "le", "gt", "ge", "min", "max"):
            _check_range(*values)
        return build(common_dtype(*values))
    if b.real == "float64" or all(expr.dtype == BOOL for expr in exprs):
        return build(b.real)
    wide = build("float64")
    if op not in COMPARISONS and not wide.narrow:
        wide.narrow = build(b.real) if op in _STABLE else cast(wide, b.real)
    return wide


def binary(b: Builder, op: str, left: Value, right: Value, where: str) -> Value:
    integers = not any(is_float(b.typed(value).dtype) for value in (left, right))
    if op == "pow" and isinstance(right, int) and 0 <= right <= (64 if integers else 16):
        if right == 0:
            return 1 if integers else 1.0
        return _whole_power(b, b.let(cast(left, INT) if integers else left), right)
    if op == "pow" and integers:  # a float, since the exponent may be negative
        power = b.let(compute(b, op, left, right))
        b.require(
            apply("lt", apply("abs", power), 2.0**53),
            f"{where}: this power of integers is too large to be exact; make its base a float, or use `<<`",
        )
        return power
    if op not in _ON_INTEGERS:
        return compute(b, op, left, right)
    if not integers:
        raise CompileError("`//`, `%` and the bit operators work only on integers")
    if op in ("and", "or", "xor"):
        return apply(op, left, right)
    _check_range(right, *([] if op == "shl" else [left]))
    x, y = b.let(cast(left, INT)), b.let(cast(right, INT))
    if op in ("shl", "shr"):
        if (count := b.definitions.get(y, y)).op == "and" and count.args[1].constant == 63:
            return apply(op, x, y)  # `n & 63` is how a body says that its shift cannot fail
        b.require(apply("ge", y, 0), f"{where}: cannot shift by {{}} bits", y)
        return (
            apply(op, x, apply("min", y, 63))
            if op == "shr"
            else select(apply("lt", y, 64), apply(op, x, y), 0)
        )
    if not _is_positive(b, y):
        b.require(apply("ne", y, 0), f"{where}: cannot divide the integer {{}} by zero", x)
    rest = b.let(apply("rem", x, y))
    below = apply("and", apply("ne", rest, 0), apply("lt", apply("xor", rest, y), 0))  # Python rounds down
    return apply("div", x, y) - below if op == "floordiv" else rest + select(below, y, 0)


def _whole_power(b: Builder, base: Expr, exponent: int) -> Expr:
    """A positive power, by repeated squaring."""

    def times(first: Expr, second: Expr) -> Expr:
        return b.let(replace(compute(b, "mul", first, second), in_power=True))

    if exponent == 1:
        return base
    even = _whole_power(b, times(base, base), exponent // 2)
    return times(even, base) if exponent % 2 else even


def _check_range(*values: Value) -> None:
    """A larger constant may wrap around in a sum or a product, but not where its size decides the result."""
    for value in values:
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise CompileError(f"{value} does not fit an integer of 64 bits")


def _is_positive(b: Builder, divisor: Expr) -> bool:
    """Spots `max(n, 1)`, which is how a body says that its division cannot fail."""
    value = b.definitions.get(divisor, divisor)
    return value.op == "max" and any((arg.constant or 0) > 0 for arg in value.args)


def to_integer(b: Builder, value: Expr, where: str) -> Expr:
    if is_float(value.dtype):
        value = b.let(value)
        b.require(apply("lt", apply("abs", value), math.inf), f"{where}: `int` got a NaN or an infinity")
    return cast(value, INT)


def fold(op: str, left: float, right: float) -> float:
    """Arithmetic on constants: Python's own, but for a float divided by zero."""
    try:
        return getattr(operator, op)(left, right)
    except ZeroDivisionError:
        if op != "truediv":
            raise
        return math.copysign(math.inf, right) * left
