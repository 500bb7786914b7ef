"""Expressions: values without side effects, which are simplified as they are built."""

from __future__ import annotations

import math
import operator
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

INT, BOOL = "int64", "bool"
_RANK = {BOOL: 0, INT: 1, "float32": 2, "float64": 3}

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_FOLDS = {name: getattr(operator, name) for name in ("add", "sub", "mul", *COMPARISONS)} | {
    "min": min,
    "max": max,
}


@dataclass(eq=False, slots=True)
class Expr:
    """A value without side effects. `op` is one of:

    - const and var, with the number or name in `value`;
    - ramp: its uniform argument plus the lane's number;
    - cast, and select (condition, then, otherwise);
    - add, sub, mul, neg, abs, the comparisons, and min and max, which keep NaN;
    - div and rem, which on integers truncate and take a zero divisor for one;
    - and, or, xor, not, shl, shr; integers wrap around;
    - a function of C's math library, by name;
    - logistic, which is 1 / (1 + exp(x)), only while a gradient is derived.
    """

    op: str
    args: tuple[Expr, ...]
    dtype: str
    varying: bool = False
    value: Any = None
    mutable: bool = False  # for a var: whether it may be assigned again
    # A float made from integers is a float64, as in Python. Where it meets a float32, this stands in for it.
    narrow: Expr | None = None
    in_power: bool = False  # for a mul: it is one step of `x ** n`, and has a power's gradient at infinities

    @property
    def constant(self) -> Any:
        return self.value if self.op == "const" else None

    @property
    def descends(self) -> bool:
        """Whether the lanes hold consecutive integers, from the highest down."""
        return self.op == "sub" and not self.args[0].varying and self.args[1].op == "ramp"

    def __add__(self, other: Value) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Value) -> Expr:
        return apply("sub", self, other)

    def __mul__(self, other: Value) -> Expr:
        return apply("mul", self, other)


Value: TypeAlias = Expr | bool | int | float


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def computed_as(dtype: str) -> str:
    return INT if dtype == "int32" else dtype


def cast(value: Value, dtype: str) -> Expr:
    if not isinstance(value, Expr):
        return Expr("const", (), dtype, value=_converted(value, dtype))
    if value.dtype == dtype:
        return value
    if value.narrow and dtype == value.narrow.dtype:
        return value.narrow
    if value.op == "const" and math.isfinite(value.value):
        return cast(value.value, dtype)
    return Expr("cast", (value,), dtype, value.varying)


def _converted(number: float, dtype: str) -> float:
    if dtype == INT and isinstance(number, float):  # it saturates, as at run time
        return min(max(int(number), -(2**63)), 2**63 - 1)
    if dtype == INT:
        return (int(number) + 2**63) % 2**64 - 2**63
    if dtype == "float32":
        return array("f", [number])[0]
    return bool(number) if dtype == BOOL else float(number)


def common_dtype(*values: Value) -> str:
    """The type that these are computed in. A float literal takes the type of the floats it meets."""
    dtypes = [v.dtype if isinstance(v, Expr) else BOOL if isinstance(v, bool) else INT for v in values]
    return max(dtypes, key=_RANK.__getitem__)


def apply(op: str, *values: Value) -> Expr:
    dtype = common_dtype(*values)
    if dtype == BOOL and op not in ("and", "or", "xor", "not"):
        dtype = INT
    args = tuple(cast(value, dtype) for value in values)
    result = BOOL if op in COMPARISONS else dtype
    if dtype == INT and len(args) == 2:
        left, right = args
        if op in _FOLDS and left.op == right.op == "const":
            return cast(_FOLDS[op](left.value, right.value), result)
        if (op, right.constant) in (("add", 0), ("sub", 0), ("mul", 1)):
            return left
        if (op, left.constant) in (("add", 0), ("mul", 1)):
            return right
        if op == "mul" and 0 in (left.constant, right.constant):
            return cast(0, INT)
        if op == "sub" and left.op == "add" and left.args[0] is right:
            return left.args[1]
        # Keep consecutive indices recognisable: they become vector loads.
        if op in ("add", "sub") and left.op == "ramp" and not right.varying:
            return ramp(apply(op, left.args[0], right))
        if op == "add" and right.op == "ramp" and not left.varying:
            return ramp(left + right.args[0])
        if op == "add" and right.descends and not left.varying:
            return left + right.args[0] - right.args[1]
    return Expr(op, args, result, any(arg.varying for arg in args))


def select(condition: Value, then: Value, otherwise: Value) -> Expr:
    dtype = common_dtype(then, otherwise)
    args = cast(condition, BOOL), cast(then, dtype), cast(otherwise, dtype)
    if args[0].op == "const":
        return args[1 if args[0].value else 2]
    return Expr("select", args, dtype, any(arg.varying for arg in args))


def ramp(first: Expr) -> Expr:
    return Expr("ramp", (first,), INT, varying=True)


def identity(op: str, dtype: str) -> Expr:
    """The value that a reduction starts from."""
    highest = math.inf if is_float(dtype) else 2**63 - 1
    return cast({"add": 0, "min": highest, "max": -highest - 1}[op], dtype)


def parts_of(*exprs: Expr) -> Iterator[Expr]:
    """These expressions, and all that they are made of."""
    pending = list(exprs)
    while pending:
        yield (expr := pending.pop())
        pending += expr.args


def rebuilt(expr: Expr, leaf: Callable[[Expr], Expr], in_lanes: bool = True) -> Expr:
    """An expression with `leaf(var)` for each variable, simplified anew.

    Outside a `lanes` loop, a ramp becomes its first index.
    """
    if not expr.args:
        return leaf(expr) if expr.op == "var" else expr
    args = [rebuilt(arg, leaf, in_lanes) for arg in expr.args]
    match expr.op:
        case "ramp" if args[0].varying:
            return args[0] + ramp(ZERO)
        case "ramp":
            return ramp(args[0]) if in_lanes else args[0]
        case "cast":
            return cast(args[0], expr.dtype)
        case "select":
            return select(*args)
        case "logistic":
            return apply("div", 1, apply("exp", args[0]) + 1)
    return apply(expr.op, *args)


ZERO = cast(0, INT)
