"""Sums across rows: the one mechanism behind Sum, SeqSum and Scatter.

Bodies add into a small `part`. After each block of rows the part joins a compensated total, so the
error does not grow with the number of rows. The order depends only on sizes, never on threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from miniflow.core.dims import Dim
from miniflow.jit import language
from miniflow.jit.builder import Span
from miniflow.jit.language import SeqSum, Sum
from miniflow.jit.steps import Group, Launch, Operand
from miniflow.jit.symbols import Symbols
from miniflow.jit.tree import CHUNK, CHUNKS, Expr, apply, cast

SUM_ROWS = 128  # rows in a block


@dataclass
class Accumulator:
    operand: Operand
    launch: Launch
    part: Span
    totals: Span  # three rows for each chunk: the total, its carry, and room for a part too large to be local

    def row(self, plane: int, chunk: Expr = CHUNK) -> Span:
        return self.totals.row(chunk * 3 + plane)


class Sums:
    def __init__(self, symbols: Symbols, group: Group, chunks: Dim) -> None:
        self.symbols, self.b = symbols, symbols.builder
        self.id: Expr  # the row that the current item scatters to
        self.parts: dict[Operand, Span] = {}  # as bodies see them
        self.accumulators: list[Accumulator] = []
        for launch in group.launches:
            for operand in (operand for operand in launch.operands if operand.role.sums):
                tensor = operand.tensor
                size = tensor.size if operand.role is Sum else tensor.width
                memory = symbols.temporary([chunks, 3, size], tensor.dtype)
                totals = replace(memory, width=symbols.width(size))
                part = symbols.local(size, tensor.dtype) or totals.row(CHUNK * 3 + 2)
                self.accumulators.append(Accumulator(operand, launch, part, totals))
                self.parts[operand] = symbols.shaped_like(part, tensor) if operand.role is Sum else part

    def start(self) -> None:
        for sum in self.accumulators:
            if sum.operand.role is Sum:
                self._zero(sum.row(0), sum.row(1))

    @contextmanager
    def block(
        self, launches: list[Launch], item: dict[object, Expr], rows: tuple[Expr, Expr, Expr] | None = None
    ) -> Iterator[None]:
        """Wrap one block. `rows` gives the item's start, the block's start and the item's end."""
        active = [sum for sum in self.accumulators if sum.launch in launches]
        for sum in active:
            self._zero(sum.part)
        yield
        for sum in active:
            with self.symbols.if_it_runs(sum.launch):
                if sum.operand.role is Sum:
                    self._add(sum, sum.part)
                elif rows:
                    self._deliver(sum, item, *rows)

    def _deliver(
        self, sum: Accumulator, item: dict[object, Expr], start: Expr, first: Expr, stop: Expr
    ) -> None:
        b = self.b
        with b.when(apply("gt", stop - start, SUM_ROWS)):
            with b.when(apply("eq", first, start)):
                self._zero(sum.row(0), sum.row(1))
            self._add(sum, sum.part)
            self.b.copy(sum.row(0), sum.part)
        with b.when(apply("ge", first + SUM_ROWS, stop)):
            self.hand_over(sum, item[language.sequence] if sum.operand.role is SeqSum else self.id)

    def hand_over(self, sum: Accumulator, row: Expr) -> None:
        """Give an item's finished sum to its row of the tensor."""
        b, target = self.b, self.symbols.whole(sum.operand.tensor).row(row)
        if sum.operand.role is SeqSum:
            self.b.copy(sum.part, target)
            return
        with b.lanes(0, target.width) as j:
            b.store(target, j, b.load(target, j) + b.load(sum.part, j))

    def finish(self) -> None:
        """Add up the chunks' totals, in order."""
        b = self.b
        for sum in (sum for sum in self.accumulators if sum.operand.role is Sum):
            with self.symbols.if_it_runs(sum.launch), b.lanes(0, sum.part.width) as j:
                total = b.variable(b.load(sum.totals, j))
                carry = b.variable(cast(0, total.dtype))
                with b.loop(1, CHUNKS) as chunk:
                    new_total, new_carry = b.compensated(total, carry, b.load(sum.row(0, chunk), j))
                    b.assign(total, new_total)
                    b.assign(carry, new_carry)
                b.store(self.symbols.whole(sum.operand.tensor), j, total)

    def _zero(self, *spans: Span) -> None:
        with self.b.lanes(0, spans[0].width) as j:
            for span in spans:
                self.b.store(span, j, 0)

    def _add(self, sum: Accumulator, term: Span) -> None:
        b, total, carry = self.b, sum.row(0), sum.row(1)
        with b.lanes(0, term.width) as j:
            new_total, new_carry = b.compensated(b.load(total, j), b.load(carry, j), b.load(term, j))
            b.store(total, j, new_total)
            b.store(carry, j, new_carry)
