"""The small typed tree that bodies become, and that every back end compiles.

Outside a `Lanes` loop every value is uniform. Inside one, a varying value has one number per lane,
and an `If` on a varying condition runs each branch under a mask. Loop bounds are always uniform.
A statement's `where` is the file and line of a body that it came from, for messages.
"""

from __future__ import annotations

import math
import operator
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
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
    - a function of C's math library, by name.
    """

    op: str
    args: tuple[Expr, ...]
    dtype: str
    varying: bool = False
    value: Any = None
    mutable: bool = False  # for a var: whether it may be assigned again
    # A float made from integers is a float64, as in Python. Where it meets a float32, this stands in for it.
    narrow: Expr | None = None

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


ZERO = cast(0, INT)


@dataclass(frozen=True)
class Buffer:
    """Memory: a pointer parameter, or with a `size` a local array."""

    name: str
    dtype: str  # as stored; loads widen int32 to int64, and stores narrow it
    size: int | None = None


@dataclass
class Assign:
    var: Expr
    value: Expr


@dataclass
class Reduce:
    """`var = op(var, value)`, where all lanes share `var`. It has its new value once their loop ends."""

    var: Expr
    op: str  # add, min or max
    value: Expr


@dataclass
class Load:
    var: Expr
    buffer: Buffer
    index: Expr
    where: str = ""


@dataclass
class Store:
    buffer: Buffer
    index: Expr
    value: Expr
    where: str = ""


@dataclass
class Prefetch:
    """A hint, for any address, that `count` elements from this one on will be needed soon."""

    buffer: Buffer
    index: Expr
    count: int


@dataclass
class Tile:
    """A matrix in a buffer, stored by rows that are `stride` apart; or the transpose of such a matrix."""

    buffer: Buffer
    index: Expr
    stride: Expr
    transposed: bool = False


@dataclass
class Dot:
    """`out = a @ b`, or `out += a @ b` where `adds` holds. `a` is [rows, depth]."""

    a: Tile
    b: Tile
    out: Tile
    rows: Expr
    columns: Expr
    depth: Expr
    adds: Expr
    where: str = ""


@dataclass
class Intrinsic:
    """An operation with side effects that only one back end knows, such as an atomic addition."""

    var: Expr
    name: str
    args: tuple[Expr, ...]
    buffers: tuple[Buffer, ...] = ()
    text: str = ""  # for "print" and "item": a format for the arguments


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
    where: str = ""
    parallel: bool = False  # no iteration touches what another writes, and the step is 1


@dataclass
class While:
    head: Block  # computes the condition
    condition: Expr
    body: Block
    where: str = ""


@dataclass
class Lanes:
    """A loop whose iterations run at once. `var` is the first lane's index, so the body uses its ramp."""

    var: Expr
    start: Expr
    stop: Expr
    real: str  # the type that sets how many lanes fit a vector
    body: Block
    serial: bool = False  # iterations might touch the same memory, so they run one at a time after all
    where: str = ""

    @property
    def reductions(self) -> dict[Expr, str]:
        return {s.var: s.op for s in walk(self.body) if isinstance(s, Reduce)}


@dataclass
class Require:
    """Unless the condition holds, stop the run. Up to two `{}` in the message take the values."""

    condition: Expr
    message: str
    values: tuple[Expr, Expr]
    code: Expr | None = None  # in a routine: the number under which it reports the failure


@dataclass
class InBounds:
    """The body's promise that `0 <= index < limit`. Nothing tests it, unless a pass makes it a Require."""

    index: Expr
    limit: Expr
    where: str


Statement: TypeAlias = (
    Assign
    | Reduce
    | Load
    | Store
    | Prefetch
    | Dot
    | Intrinsic
    | If
    | For
    | While
    | Lanes
    | Require
    | InBounds
)
Block: TypeAlias = list[Statement]


def blocks_in(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, For | Lanes):
        return (statement.body,)
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    return (statement.head, statement.body) if isinstance(statement, While) else ()


def walk(block: Block) -> Iterator[Statement]:
    """Every statement in order, nested ones included."""
    pending = block[::-1]
    while pending:
        yield (statement := pending.pop())
        for inner in blocks_in(statement)[::-1]:
            pending += inner[::-1]


def expressions_in(statement: Statement) -> tuple[Expr, ...]:
    """The values that a statement itself reads."""
    match statement:
        case Assign(_, value):
            return (value,)
        case Load(_, _, index) | Prefetch(_, index):
            return (index,)
        case Store(_, first, second) | Reduce(first, _, second) | InBounds(first, second):
            return first, second
        case For(_, start, stop) | Lanes(_, start, stop):
            return start, stop
        case If(condition) | While(_, condition):
            return (condition,)
        case Require(condition, _, values, code):
            return (condition, *values, code) if code else (condition, *values)
        case Dot(a, b, out, rows, columns, depth, adds):
            return a.index, a.stride, b.index, b.stride, out.index, out.stride, rows, columns, depth, adds
    return statement.args


def parts_of(*exprs: Expr) -> Iterator[Expr]:
    """These expressions, and all that they are made of."""
    pending = list(exprs)
    while pending:
        yield (expr := pending.pop())
        pending += expr.args


def escaping(block: Block) -> set[Expr]:
    """The variables that are read outside the block in which they first get a value."""
    found: set[Expr] = set()

    def visit(block: Block, visible: set[Expr]) -> None:
        added = []
        for statement in block:
            if isinstance(statement, While):
                visit([*statement.head, If(statement.condition, statement.body)], visible)
                continue
            found.update(
                e for e in parts_of(*expressions_in(statement)) if e.op == "var" and e not in visible
            )
            if (var := getattr(statement, "var", None)) and var not in visible:
                visible.add(var)
                added.append(var)
            for inner in blocks_in(statement):
                visit(inner, visible)
        visible.difference_update(added)

    visit(block, set())
    return found


def accesses(block: Block) -> Iterator[tuple[Buffer, bool]]:
    """Each buffer that a block touches, and whether that access writes it."""
    for statement in walk(block):
        if isinstance(statement, Load | Store):
            yield statement.buffer, isinstance(statement, Store)
        elif isinstance(statement, Dot):
            yield from (
                (statement.a.buffer, False),
                (statement.b.buffer, False),
                (statement.out.buffer, True),
            )
            if statement.adds.constant is not False:
                yield statement.out.buffer, False


# Given to every routine: which of how many shares of the work it does, and the thread that it is on.
CHUNK, CHUNKS, WORKER = (Expr("var", (), INT, value=name) for name in ("chunk", "chunks", "worker"))


@dataclass(eq=False)
class Routine:
    """What a back end compiles to one function. It is called once for each chunk, in any order."""

    parameters: list[Expr | Buffer]
    locals: list[Buffer]
    block: Block
    footprint: Expr = field(default=ZERO, kw_only=True)  # the bytes of rows that all chunks read and write
    parts: list[Routine] = field(default_factory=list, kw_only=True)  # that it runs, if it has no block
