"""Statements, the routines that they make up, and the ways to walk them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from miniflow.jit.tree.expressions import INT, ZERO, Expr, parts_of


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


def copied(block: Block, expand: Callable[[Any, Any], Iterable[Statement]]) -> Block:
    """A deep copy of a block, with `expand(statement, its copy)` in the place of each statement."""

    def copy(statement: Any) -> Any:
        blocks = {name: held for name, held in vars(statement).items() if isinstance(held, list)}
        return replace(statement, **{name: copied(inner, expand) for name, inner in blocks.items()})

    return [new for statement in block for new in expand(statement, copy(statement))]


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
    parts: list[Routine] = field(
        default_factory=list, kw_only=True
    )  # routines that it runs in place of a block
