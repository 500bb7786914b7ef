"""The small typed tree that bodies become, and that every back end compiles.

Outside a `Lanes` loop every value is uniform. Inside one, a varying value has one number per lane,
and an `If` on a varying condition runs each branch for its own lanes. Loop bounds are always uniform.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

INT, BOOL = "int64", "bool"
_RANK = (BOOL, INT, "float32", "float64")

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_FOLDS = {name: getattr(operator, name) for name in ("add", "sub", "mul", *COMPARISONS)} | {
    "min": min,
    "max": max,
}


@dataclass(frozen=True, eq=False)
class Expr:
    """A value without side effects. `op` is one of:

    - const and var, with the number or name in `value`;
    - ramp: its uniform argument plus the lane's number;
    - cast, and select (condition, then, otherwise);
    - add, sub, mul, neg, abs, the comparisons, and min and max, which keep NaN;
    - div and rem, which on integers truncate and take a zero divisor for one;
    - and, or, xor, not, shl, shr; integers wrap around;
    - a function of C's math library, by name.
    """

    op: str
    args: tuple[Expr, ...]
    dtype: str
    varying: bool = False
    value: Any = None
    mutable: bool = False

    def __repr__(self) -> str:
        inner = ",".join(map(repr, self.args)) if self.args else repr(self.value)
        return f"{self.op}:{self.dtype}{'*' * self.varying}({inner})"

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
    if not isinstance(value, Expr) or value.op == "const":
        number = value.value if isinstance(value, Expr) else value
        if dtype == INT:
            number = (int(number) + 2**63) % 2**64 - 2**63
        with np.errstate(over="ignore"):
            return Expr("const", (), dtype, value=np.dtype(dtype).type(number).item())
    return value if value.dtype == dtype else Expr("cast", (value,), dtype, value.varying)


def common_dtype(*values: Value) -> str:
    """The type that these are computed in. A float literal takes the type of the floats it meets."""
    dtypes = [v.dtype if isinstance(v, Expr) else BOOL if isinstance(v, bool) else INT for v in values]
    return max(dtypes, key=_RANK.index)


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
    return Expr("select", args, dtype, any(arg.varying for arg in args))


def ramp(first: Expr) -> Expr:
    return Expr("ramp", (first,), INT, varying=True)


def identity(op: str, dtype: str) -> Expr:
    """The value that a reduction starts from."""
    highest = math.inf if is_float(dtype) else 2**63 - 1
    return cast({"add": 0, "min": highest, "max": -highest - 1}[op], dtype)


@dataclass(frozen=True)
class Buffer:
    """Memory: a pointer parameter, or with a `size` an array of the kernel's own."""

    name: str
    dtype: str  # as stored; loads widen int32 to int64, and stores narrow it
    size: int | None = None


@dataclass
class Assign:
    var: Expr
    value: Expr


@dataclass
class Load:
    var: Expr
    buffer: Buffer
    index: Expr


@dataclass
class Store:
    buffer: Buffer
    index: Expr
    value: Expr


LOOKAHEAD = 12  # rows: how far ahead a prefetch hides the wait for memory


@dataclass
class Prefetch:
    """A hint, for any address, that `count` elements from this one on will be needed soon."""

    buffer: Buffer
    index: Expr
    count: int


@dataclass
class If:
    condition: Expr
    then: Block
    otherwise: Block = field(default_factory=list)


@dataclass
class For:
    var: Expr
    start: Expr
    stop: Expr
    step: int
    body: Block


@dataclass
class While:
    head: Block  # computes the condition
    condition: Expr
    body: Block


@dataclass
class Reduction:
    """`partial` starts at the identity in each lane; after the loop, `result` combines the lanes."""

    op: str
    partial: Expr
    result: Expr


@dataclass
class Lanes:
    """A loop whose turns are independent. `var` is the first lane's index, so the body uses its ramp."""

    var: Expr
    start: Expr
    stop: Expr
    real: str  # the type that sets how many lanes fit a vector
    body: Block
    reductions: list[Reduction]


@dataclass
class Require:
    """Unless the condition holds, put the report (code, value, value) in the status and stop the run."""

    condition: Expr
    report: tuple[Expr, ...]


Statement: TypeAlias = Assign | Load | Store | Prefetch | If | For | While | Lanes | Require
Block: TypeAlias = list[Statement]


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, nested ones included."""
    for statement in block:
        yield statement
        for part in ("head", "body", "then", "otherwise"):
            yield from walk(getattr(statement, part, []))


# Given to every kernel: which of how many shares of the work it does, and the thread that it is on.
CHUNK, CHUNKS, WORKER = (Expr("var", (), INT, value=name) for name in ("chunk", "chunks", "worker"))


@dataclass
class Kernel:
    """`body` runs once for each chunk, in any order; then `finish` runs once. Its repr identifies it."""

    parameters: list[Expr | Buffer]
    locals: list[Buffer]
    body: Block
    finish: Block
    footprint: Expr | None = field(default=None, kw_only=True)  # the bytes of rows that it reads and writes
