"""The tree's expressions, as Python. Floats are NumPy's scalars, which round as their type does."""

import math
from typing import Any

import numpy as np

from miniflow.jit.arithmetic import MATH
from miniflow.jit.printer import INFIX
from miniflow.jit.tree import BOOL, INT, Expr, is_float

_FORMS = {"neg": "(-{})", "not": "(not {})", "select": "({1} if {0} else {2})", "ramp": "{}"}
_ON_INTEGERS = {
    "add": "wrap({} + {})",
    "sub": "wrap({} - {})",
    "mul": "wrap({} * {})",
    "neg": "wrap(-{})",
    "abs": "wrap(abs({}))",
    "shl": "wrap({} << ({} & 63))",
    "shr": "({} >> ({} & 63))",
    "div": "quotient({}, {})",
}


def text(expr: Expr) -> str:
    """It needs `NAMES`."""
    op, dtype, args = expr.op, expr.dtype, [*map(text, expr.args)]
    if op == "var":
        return expr.value
    if op == "const":
        return f"{dtype}({expr.value!r})" if is_float(dtype) else f"({expr.value!r})"
    if op == "cast":
        return f"{'truncate' if dtype == INT else dtype}({args[0]})"
    if op in ("min", "max") and is_float(dtype):
        return f"{op}imum({args[0]}, {args[1]})"
    if form := (dtype == INT and _ON_INTEGERS.get(op)) or _FORMS.get(op):
        return form.format(*args)
    return f"({args[0]} {INFIX[op]} {args[1]})" if op in INFIX else f"{op}({', '.join(args)})"


def wrap(number: int, half: int = 2**63) -> int:
    return number if -half <= number < half else (number + half) % (2 * half) - half


def quotient(dividend: int, divisor: int) -> int:
    size = abs(dividend) // abs(divisor or 1)
    return wrap(size if (dividend < 0) == (divisor < 0) else -size)


def rem(dividend: int, divisor: int) -> int:
    return wrap(dividend - quotient(dividend, divisor) * (divisor or 1))


def truncate(number: Any) -> int:
    return 0 if number != number else int(min(max(float(number), -(2**63)), 2**63 - 1))


NAMES: dict[str, Any] = {
    **{name: getattr(np, name, None) for name in (*MATH, "float32", "float64", "inf", "nan")},
    **{function.__name__: function for function in (wrap, quotient, rem, truncate)},
    BOOL: bool,
    "pow": np.power,
    "erf": lambda x: type(x)(math.erf(x)),
    "minimum": lambda x, y: x if x < y or x != x else y,
    "maximum": lambda x, y: x if x > y or x != x else y,
}
