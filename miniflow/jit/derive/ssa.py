"""A body in static single assignment (SSA) form, with one float operation in each step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from miniflow.core.errors import CompileError
from miniflow.jit import tree
from miniflow.jit.tree import Buffer, Expr, is_float


class NotDerivedError(CompileError):
    """A kernel whose gradient cannot be derived."""


def refusal(where: str, cause: str, way_out: str) -> NotDerivedError:
    return NotDerivedError(
        f"{where}: no gradient can be derived, because {cause}. {way_out}, or give the op a grad_maker"
    )


@dataclass(eq=False)
class Access:
    """A read or a write of one element, or of a tile of `dot`."""

    buffer: Buffer
    index: Expr
    path: Path
    origin: tree.Statement
    spans: tuple[tuple[Expr, Expr], ...] = ()  # of a tile: the stride and the count of each axis

    @property
    def loops(self) -> list[Loop]:
        return loops_in(self.path)


@dataclass(eq=False, kw_only=True)
class Read(Access):
    var: Expr | None = None  # None for a tile


@dataclass(eq=False, kw_only=True)
class Write(Access):
    value: Expr | None = None  # None for a tile
    adds: bool = False  # to what is there


@dataclass(eq=False)
class Product:
    """A `dot`, with the accesses of its three tiles."""

    dot: tree.Dot
    a: Read
    b: Read
    out: Write


@dataclass(eq=False)
class Branch:
    condition: Expr
    arms: tuple[Steps, Steps]
    merges: dict[Expr, tuple[Expr, Expr]] = field(default_factory=dict)  # phi nodes: the value in each arm


@dataclass(eq=False)
class Carry:
    """A variable that a loop changes. In a `lanes` loop, each iteration's `next` is a term of a reduction."""

    # The tree's variable. None if an enclosing `lanes` loop reduces it: it then holds no single lane's value.
    variable: Expr | None
    initial: Expr
    current: Expr  # when an iteration starts
    next: Expr  # when it ends
    result: Expr
    reduction: str | None = None  # in a `lanes` loop: add, min or max
    term: Expr | None = None  # if the loop only adds to it: what each iteration adds
    # If it is a running maximum or minimum: each iteration's candidate, and a carry for the argmax or argmin.
    extremum: tuple[Expr, Carry] | None = None


@dataclass(eq=False)
class Loop:
    """A loop of any kind. `origin` is the tree's statement, and a `while` has no meaningful bounds."""

    origin: tree.For | tree.Lanes | tree.While
    path: Path
    var: Expr
    start: Expr
    stop: Expr
    step: int
    body: Steps = field(default_factory=list)
    carries: list[Carry] = field(default_factory=list)

    @property
    def lanes(self) -> bool:
        return isinstance(self.origin, tree.Lanes)

    @property
    def counted(self) -> bool:
        return not isinstance(self.origin, tree.While)

    @property
    def index(self) -> Expr:
        return tree.ramp(self.var) if self.lanes else self.var


Step: TypeAlias = tree.Assign | Read | Write | Product | Branch | Loop
Steps: TypeAlias = list[Step]
Path: TypeAlias = tuple[Loop | tuple[Branch, int], ...]  # the loops and arms round a step, outermost first


def loops_in(path: Path) -> list[Loop]:
    return [region for region in path if isinstance(region, Loop)]


def walk(steps: Steps) -> Iterator[Step]:
    for step in steps:
        yield step
        for inner in step.arms if isinstance(step, Branch) else [step.body] if isinstance(step, Loop) else []:
            yield from walk(inner)


def flows(steps: Steps) -> Iterator[tuple[Expr | Buffer, Expr | Buffer]]:
    """Each float value or buffer that is computed from another, as (source, target)."""
    for step in walk(steps):
        pairs: list[tuple[Any, Any]] = []
        match step:
            case tree.Assign(var, value) if value.op != "floor":
                pairs = [(arg, var) for arg in value.args]
            case Read():
                pairs = [(step.buffer, step.var)]
            case Write():
                pairs = [(step.value, step.buffer)]
            case Product(_, a, b, out):
                pairs = [(a.buffer, out.buffer), (b.buffer, out.buffer)]
            case Branch():
                pairs = [(value, var) for var, values in step.merges.items() for value in values]
            case Loop():
                pairs = [
                    (source, target)
                    for carry in step.carries
                    for source in (carry.initial, carry.next)
                    for target in (carry.current, carry.result)
                ]
        yield from (pair for pair in pairs if all(map(_can_vary, pair)))


def _can_vary(item: Expr | Buffer) -> bool:
    return is_float(item.dtype) and (isinstance(item, Buffer) or item.op == "var")
