"""Sums across rows: the one mechanism behind Sum, SeqSum and Scatter.

Bodies add into a small `part`. After each block of rows the part joins a compensated total, so the
error does not grow with the number of rows. The order depends only on sizes, never on threads.
A `per_block` body, whose `dot` already sums a block in registers, adds straight to its chunk's total.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from miniflow.compiler.nodes import Group, Launch, Operand
from miniflow.compiler.symbols import Symbols
from miniflow.core.dims import Dim
from miniflow.jit.builder import Region
from miniflow.jit.language import SeqSum, Sum
from miniflow.jit.tensor import Storage
from miniflow.jit.tree import CHUNK, Expr, apply

SUM_ROWS = 128  # rows in a block


@dataclass
class Accumulator:
    operand: Operand
    launch: Launch
    storage: Storage  # of the totals
    totals: Region
    # The rows of `totals` for each chunk: the total, its carry, and room for a part that is not local.
    planes: int
    part: Region = None  # type: ignore[assignment]

    def row(self, plane: int, chunk: Expr = CHUNK) -> Region:
        return self.totals.row(chunk * self.planes + plane)


class Sums:
    def __init__(self, symbols: Symbols, group: Group, chunks: Dim) -> None:
        self.symbols, self.b = symbols, symbols.builder
        self.parts: dict[tuple[Launch, Operand], Region] = {}  # as bodies see them
        self.accumulators: list[Accumulator] = []
        for launch in group.launches:
            for operand in (operand for operand in launch.operands if operand.role.sums):
                tensor, planes = operand.tensor, 1 if launch.kind == "block" else 3
                size = tensor.size if operand.role is Sum else tensor.width
                totals = replace(
                    symbols.temporary([chunks, planes, size], tensor.dtype), width=symbols.width(size)
                )
                sum = Accumulator(operand, launch, symbols.temporaries[-1], totals, planes)
                sum.part = part = (planes > 1 and symbols.local(size, tensor.dtype)) or sum.row(planes - 1)
                if operand.role is Sum:
                    part = replace(part, rows=symbols.size(tensor.rows), width=symbols.width(tensor.width))
                self.accumulators.append(sum)
                self.parts[launch, operand] = part

    @property
    def whole(self) -> list[Accumulator]:
        """Those that all chunks add to. The back end joins their totals once every chunk is done."""
        return [sum for sum in self.accumulators if sum.operand.role is Sum]

    def start(self) -> None:
        for sum in self.whole:
            self.b.zero(*map(sum.row, range(min(sum.planes, 2))))

    @contextmanager
    def block(
        self, launches: list[Launch], rows: tuple[Expr, Expr, Expr, Expr | None] | None = None
    ) -> Iterator[None]:
        """Wrap one block. `rows` is (item's start, block's start, item's end, item's target row)."""
        active = [sum for sum in self.accumulators if sum.launch in launches and sum.planes > 1]
        for sum in active:
            self.b.zero(sum.part)
        yield
        for sum in active:
            with self.symbols.if_it_runs(sum.launch):
                if sum.operand.role is Sum:
                    self._add(sum)
                elif rows:
                    self._deliver(sum, *rows)

    def _deliver(self, sum: Accumulator, start: Expr, first: Expr, stop: Expr, target: Expr | None) -> None:
        """End a block of a SeqSum or a Scatter. Only an item of several blocks needs the running total."""
        b = self.b
        assert target
        with b.when(apply("gt", stop - start, SUM_ROWS)):
            with b.when(apply("eq", first, start)):
                b.zero(sum.row(0), sum.row(1))
            self._add(sum)
            b.copy(sum.row(0), sum.part)
        with b.when(apply("ge", first + SUM_ROWS, stop)):
            self.hand_over(sum, target)

    def hand_over(self, sum: Accumulator, row: Expr) -> None:
        """Give an item's finished sum to its row of the tensor."""
        b, target = self.b, self.symbols.whole(sum.operand.tensor).row(row)
        if sum.operand.role is SeqSum:
            b.copy(sum.part, target)
            return
        with b.lanes(0, target.width) as j:
            b.store(target, j, b.load(target, j) + b.load(sum.part, j))

    def _add(self, sum: Accumulator) -> None:
        b, total, carry = self.b, sum.row(0), sum.row(1)
        with b.lanes(0, sum.part.width) as j:
            new_total, new_carry = b.compensated(b.load(total, j), b.load(carry, j), b.load(sum.part, j))
            b.store(total, j, new_total)
            b.store(carry, j, new_carry)
