"""Builds trees statement by statement, for the translator and the lowering alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from miniflow.core.errors import CompileError
from miniflow.jit import tree
from miniflow.jit.tree import BOOL, INT, ZERO, Block, Buffer, Expr, Value, apply, cast, computed_as, select


@dataclass(frozen=True)
class Region:
    """Contiguous memory: `rows` rows of `width` elements, from `offset` on."""

    buffer: Buffer
    offset: Expr
    rows: Expr | None  # None for a single row
    width: Expr

    @property
    def size(self) -> Expr:
        return self.width if self.rows is None else self.rows * self.width

    def row(self, index: Value) -> Region:
        return Region(self.buffer, self.offset + self.width * index, None, self.width)

    def part(self, start: Expr, stop: Expr) -> Region:
        return Region(self.buffer, self.offset + self.width * start, stop - start, self.width)


@dataclass
class Builder:
    real: str = "float64"  # the type that float literals take
    block: Block = field(default_factory=list)
    locals: list[Buffer] = field(default_factory=list)
    in_lanes: bool = False
    definitions: dict[Expr, Expr] = field(default_factory=dict)  # the value of each variable from `let`
    where: str = ""  # the file and line that new statements get
    traces: bool = False  # whether inlined bodies keep their prints and bounds, and say when they begin
    _count: int = 0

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
        var.narrow, self.definitions[var] = value.narrow and self.let(value.narrow), value
        self.block.append(tree.Assign(var, value))
        return var

    def variable(self, value: Value) -> Expr:
        """A variable that may be assigned again."""
        value = self.typed(value)
        var = self.var(value.dtype, self.in_lanes, mutable=True)
        var.narrow = value.narrow and cast(var, value.narrow.dtype)
        self.assign(var, value)
        return var

    def assign(self, var: Expr, value: Value) -> None:
        self.block.append(tree.Assign(var, cast(value, var.dtype)))

    def reduce(self, var: Expr, op: str, value: Value) -> None:
        """Fold a value into a variable that all lanes share."""
        if self.in_lanes:
            self.block.append(tree.Reduce(var, op, cast(value, var.dtype)))
        else:
            self.assign(var, apply(op, var, value))

    def local(self, size: int, dtype: str) -> Region:
        self.locals.append(Buffer(self.name("local"), dtype, max(size, 1)))
        return Region(self.locals[-1], ZERO, None, cast(size, INT))

    def load(self, region: Region, index: Value) -> Expr:
        at = region.offset + index
        var = self.var(computed_as(region.buffer.dtype), at.varying)
        self.block.append(tree.Load(var, region.buffer, at, self.where))
        return var

    def store(self, region: Region, index: Value, value: Value) -> None:
        stored = cast(value, computed_as(region.buffer.dtype))
        self.block.append(tree.Store(region.buffer, region.offset + index, stored, self.where))

    def copy(self, source: Region, target: Region) -> None:
        with self.lanes(0, source.width) as j:
            self.store(target, j, self.load(source, j))

    def zero(self, *regions: Region) -> None:
        with self.lanes(0, regions[0].width) as j:
            for region in regions:
                self.store(region, j, 0)

    def prefetch(self, row: Region) -> None:
        """Past its first few cache lines, the hardware follows a row by itself."""
        self.block.append(tree.Prefetch(row.buffer, row.offset, min(row.width.constant or 1, 128)))

    def require(self, condition: Value, message: str, *values: Value) -> None:
        first, second = (cast(value, INT) for value in (*values, 0, 0)[:2])
        if not (test := cast(condition, BOOL)).constant:
            self.block.append(tree.Require(test, message, (first, second)))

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
    def loop(self, start: Value, stop: Value, step: int = 1, parallel: bool = False) -> Iterator[Expr]:
        statement = tree.For(
            self.var(INT), self._bound(start), self._bound(stop), step, [], self.where, parallel
        )
        self.block.append(statement)
        with self.into(statement.body):
            yield statement.var

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self.into([]) as head:
            test = cast(condition(), BOOL)
        if test.varying:
            raise CompileError("the condition of a `while` must be the same for all lanes")
        statement = tree.While(head, test, [], self.where)
        self.block.append(statement)
        with self.into(statement.body):
            yield

    def _bound(self, value: Value) -> Expr:
        bound = self.let(value)
        if bound.varying or tree.is_float(bound.dtype):
            raise CompileError("the bounds of a loop must be integers, and the same for all lanes")
        return cast(bound, INT)

    @contextmanager
    def lanes_loop(self, start: Value, stop: Value) -> Iterator[tree.Lanes]:
        if self.in_lanes:
            raise CompileError("`lanes` loops cannot nest; use `range` for one of them")
        loop = tree.Lanes(
            self.var(INT), self._bound(start), self._bound(stop), self.real, [], where=self.where
        )
        self.block.append(loop)
        self.in_lanes = True
        with self.into(loop.body):
            yield loop
        self.in_lanes = False

    @contextmanager
    def lanes(self, start: Value, stop: Value, serial: bool = False) -> Iterator[Expr]:
        """Gives the index. A loop of one iteration is left out."""
        if (self.typed(stop) - start).constant == 1:
            yield self.let(start)
            return
        with self.lanes_loop(start, stop) as loop:
            loop.serial = serial
            yield tree.ramp(loop.var)

    def compensated(self, total: Expr, carry: Expr, term: Expr) -> tuple[Expr, Expr]:
        """One step of Kahan's sum: the new total, and what rounding lost from it."""
        term = self.let(term + carry)
        result = self.let(total + term)
        lost = self.let(term - (result - total))
        return result, self.let(select(apply("eq", lost - lost, 0), lost, 0))  # infinities lose nothing

    def add_compensated(self, total: Expr, carry: Expr, term: Expr) -> None:
        for var, value in zip((total, carry), self.compensated(total, carry, term), strict=True):
            self.assign(var, value)

    def split_long_sums(self, block: Block, most: int) -> None:
        """Make `lanes` loops add at most this many floats plainly, and compensate between such parts."""
        for index, loop in reversed([*enumerate(block)]):
            if not isinstance(loop, tree.Lanes):
                for inner in tree.blocks_in(loop):
                    self.split_long_sums(inner, most)
                continue
            count = (loop.stop - loop.start).constant
            if count is not None and count <= most:
                continue
            if sums := [v for v, op in loop.reductions.items() if op == "add" and tree.is_float(v.dtype)]:
                with self.into([]) as split:
                    self._sum_in_parts(loop, sums, most)
                block[index : index + 1] = split

    def _sum_in_parts(self, loop: tree.Lanes, sums: list[Expr], most: int) -> None:
        carries = [self.variable(cast(0, var.dtype)) for var in sums]
        with self.loop(loop.start, loop.stop, most) as first:
            parts = {var: self.variable(cast(0, var.dtype)) for var in sums}
            for statement in tree.walk(loop.body):
                if isinstance(statement, tree.Reduce):
                    statement.var = parts.get(statement.var, statement.var)
            self.block.append(
                replace(loop, start=first, stop=self.let(apply("min", first + most, loop.stop)))
            )
            for var, carry in zip(sums, carries, strict=True):
                self.add_compensated(var, carry, parts[var])
