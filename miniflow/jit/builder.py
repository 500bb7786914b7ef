"""Builds trees statement by statement, for the translator and the lowering alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from miniflow.core.errors import CompileError
from miniflow.jit import tree
from miniflow.jit.language import InOut, View
from miniflow.jit.tree import (
    BOOL,
    INT,
    Block,
    Buffer,
    Expr,
    Value,
    apply,
    cast,
    computed_as,
    is_float,
    select,
)


@dataclass(frozen=True)
class Span:
    """A body's view of a buffer: `rows` rows of `width` elements, from `offset`."""

    buffer: Buffer
    offset: Expr
    rows: Expr | None  # None for a single row
    width: Expr
    role: type[View] = InOut

    @property
    def size(self) -> Expr:
        return self.width if self.rows is None else self.rows * self.width

    def row(self, index: Value) -> Span:
        return replace(self, offset=self.offset + self.width * index, rows=None)

    def part(self, start: Expr, stop: Expr) -> Span:
        return replace(self, offset=self.offset + self.width * start, rows=stop - start)


@dataclass
class Builder:
    maths: Mapping[str, Any]  # a back end's own versions of math functions, as helpers
    sum_block: int  # how many terms a `lanes` loop adds plainly
    checked: bool  # whether to test every index
    failure: Callable[[str], Expr]  # gives the code that reports a message
    real: str = "float64"
    block: Block = field(default_factory=list)
    locals: list[Buffer] = field(default_factory=list)
    reductions: dict[Expr, tree.Reduction] | None = None  # by outer variable, inside a `lanes` loop
    read_in_lanes: set[Expr] = field(default_factory=set)
    _count: int = 0

    @property
    def in_lanes(self) -> bool:
        return self.reductions is not None

    def typed(self, value: Value) -> Expr:
        if isinstance(value, Expr):
            return value
        return cast(value, BOOL if isinstance(value, bool) else INT if isinstance(value, int) else self.real)

    def name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def var(self, dtype: str, varying: bool = False, mutable: bool = False) -> Expr:
        return Expr("var", (), dtype, varying, self.name("v"), mutable)

    def let(self, value: Value) -> Expr:
        """Compute a value once, here."""
        value = self.typed(value)
        if value.op == "ramp":
            return tree.ramp(self.let(value.args[0]))
        if value.op in ("const", "var") and not value.mutable:
            return value
        var = self.var(value.dtype, value.varying)
        self.assign(var, value)
        return var

    def variable(self, value: Value) -> Expr:
        """A variable that may be assigned again."""
        var = self.var(self.typed(value).dtype, self.in_lanes, mutable=True)
        self.assign(var, value)
        return var

    def assign(self, var: Expr, value: Value) -> None:
        self.block.append(tree.Assign(var, cast(value, var.dtype)))

    def local(self, capacity: int, dtype: str, width: Value) -> Span:
        self.locals.append(Buffer(self.name("local"), dtype, capacity))
        return Span(self.locals[-1], cast(0, INT), None, cast(width, INT))

    def check_index(self, index: Value, limit: Expr, where: str) -> None:
        if self.checked:
            inside = apply("and", apply("ge", index, 0), apply("lt", index, limit))
            self.require(inside, f"{where}: index {{}} is out of bounds for size {{}}", index, limit)

    def load(self, span: Span, index: Value) -> Expr:
        at = span.offset + index
        var = self.var(computed_as(span.buffer.dtype), at.varying)
        self.block.append(tree.Load(var, span.buffer, at))
        return var

    def store(self, span: Span, index: Value, value: Value) -> None:
        at = span.offset + index
        if self.in_lanes and not at.varying:
            raise CompileError(
                "all lanes would write this one element; gather in a variable and write after the loop"
            )
        self.block.append(tree.Store(span.buffer, at, cast(value, computed_as(span.buffer.dtype))))

    def copy(self, source: Span, target: Span) -> None:
        with self.lanes(0, source.width) as j:
            self.store(target, j, self.load(source, j))

    def prefetch(self, row: Span) -> None:
        """Past its first few cache lines, the hardware follows a row by itself."""
        self.block.append(tree.Prefetch(row.buffer, row.offset, min(row.width.constant or 1, 128)))

    def require(self, condition: Value, message: str, *values: Value) -> None:
        report = (self.failure(message), *(cast(value, INT) for value in (*values, 0, 0)[:2]))
        self.block.append(tree.Require(cast(condition, BOOL), report))

    @contextmanager
    def into(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    @contextmanager
    def when(self, condition: Value) -> Iterator[tree.If]:
        statement = tree.If(cast(condition, BOOL), [])
        self.block.append(statement)
        with self.into(statement.then):
            yield statement

    @contextmanager
    def loop(self, start: Value, stop: Value, step: int = 1) -> Iterator[Expr]:
        statement = tree.For(self.var(INT), self._bound(start), self._bound(stop), step, [])
        self.block.append(statement)
        with self.into(statement.body):
            yield statement.var

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self.into([]) as head:
            test = cast(condition(), BOOL)
        if test.varying:
            raise CompileError("the condition of a `while` must be the same for all lanes")
        statement = tree.While(head, test, [])
        self.block.append(statement)
        with self.into(statement.body):
            yield

    def _bound(self, value: Value) -> Expr:
        bound = self.let(value)
        if bound.varying or bound.dtype != INT:
            raise CompileError("the bounds of a loop must be integers, and the same for all lanes")
        return bound

    @contextmanager
    def lanes(self, start: Value, stop: Value) -> Iterator[Expr]:
        if self.in_lanes:
            raise CompileError("`lanes` loops cannot nest; use `range` for one of them")
        loop = tree.Lanes(self.var(INT), self._bound(start), self._bound(stop), self.real, [], [])
        count = (loop.stop - loop.start).constant
        if count == 1:
            yield loop.start
            return
        reductions: dict[Expr, tree.Reduction] = {}
        self.reductions, self.read_in_lanes = reductions, set()
        with self.into(loop.body):
            yield tree.ramp(loop.var)
        self.reductions, loop.reductions = None, list(reductions.values())
        if not self.read_in_lanes.isdisjoint(reductions):
            raise CompileError("a variable that a `lanes` loop reduces can be read only after the loop")
        sums = [var for var, r in reductions.items() if r.op == "add" and is_float(var.dtype)]
        if not sums or (count is not None and count <= self.sum_block):
            self._finish_lanes(loop, reductions, {})
            return
        # A long sum is taken in blocks, and their totals are added with compensation.
        carries, end = {var: self.variable(cast(0, var.dtype)) for var in sums}, loop.stop
        with self.loop(loop.start, end, self.sum_block) as first:
            loop.start, loop.stop = first, self.let(apply("min", first + self.sum_block, end))
            self._finish_lanes(loop, reductions, carries)

    def _finish_lanes(
        self, loop: tree.Lanes, reductions: dict[Expr, tree.Reduction], carries: dict[Expr, Expr]
    ) -> None:
        self.block.append(loop)
        for var, reduction in reductions.items():
            if var in carries:
                total, carry = self.compensated(var, carries[var], reduction.result)
                self.assign(carries[var], carry)
            else:
                total = apply(reduction.op, var, reduction.result)
            self.assign(var, total)

    def reduce(self, var: Expr, op: str, value: Value) -> None:
        """Fold a value into a variable that all lanes share."""
        if self.reductions is not None:
            fresh = tree.Reduction(op, self.var(var.dtype, varying=True, mutable=True), self.var(var.dtype))
            reduction = self.reductions.setdefault(var, fresh)
            if reduction.op != op:
                raise CompileError("a `lanes` loop can reduce a variable in only one way")
            var = reduction.partial
        self.assign(var, apply(op, var, value))

    def compensated(self, total: Expr, carry: Expr, term: Expr) -> tuple[Expr, Expr]:
        """One step of Kahan's sum: the new total, and what rounding lost from it."""
        term = self.let(term + carry)
        result = self.let(total + term)
        lost = self.let(term - (result - total))
        return result, self.let(select(apply("eq", lost - lost, 0), lost, 0))  # infinities lose nothing
