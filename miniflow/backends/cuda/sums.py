"""Sums across rows on a GPU, where chunks number thousands and cut through sequences and runs of ids.

The chunk in which an item begins gives its part to the target. A later chunk keeps its part aside, as a
spill. The finish then joins spills, and the totals of a Sum, FAN chunks at a time: it runs in passes, each
over every `stride`-th chunk, with a team for each of those.
"""

from __future__ import annotations

from miniflow.backends.cuda.teams import FAN
from miniflow.compiler.nodes import Group
from miniflow.compiler.sums import Accumulator, Sums
from miniflow.compiler.symbols import Symbols
from miniflow.core.dims import Dim
from miniflow.jit.builder import Region
from miniflow.jit.language import Sum
from miniflow.jit.tree import CHUNK, CHUNKS, INT, Expr, apply, cast

STRIDE = Expr("var", (), INT, value="stride")
SLICE = 1024  # columns of a Sum that are worth a team of their own


class TeamSums(Sums):
    def __init__(self, symbols: Symbols, group: Group, chunks: Dim) -> None:
        super().__init__(symbols, group, chunks)
        self.spills = {
            sum.operand: symbols.temporary([chunks, sum.operand.tensor.width], sum.operand.tensor.dtype)
            for sum in self.accumulators
            if sum.operand.role is not Sum
        }
        if self.spills:
            self.owners = symbols.temporary([chunks], INT)  # the row that each chunk's spills belong to
        sizes = [sum.operand.tensor.size.size for sum in self.whole]
        widest = max((32 * SLICE if size is None else size for size in sizes), default=0)
        self.slices = min(-(-widest // SLICE), FAN) or len(sizes[:1])  # teams that share a Sum's columns

    def continues(self, row: Expr) -> None:
        """Say which row's item this chunk joins half way, or -1."""
        self.owner = self.b.let(row)
        self.b.store(self.owners, CHUNK, self.owner)

    def hand_over(self, sum: Accumulator, row: Expr) -> None:
        b, spill = self.b, self.spills[sum.operand].row(CHUNK)
        with b.when(apply("eq", row, self.owner)) as branch, b.lanes(0, spill.width) as j:
            b.store(spill, j, b.load(sum.part, j))
        with b.into(branch.otherwise):
            super().hand_over(sum, row)

    def finish(self) -> None:
        if not self.accumulators:
            return
        b = self.b
        place = b.let(apply("and", CHUNK, FAN - 1))
        first = b.let((CHUNK - place) * STRIDE)
        end = b.let(apply("min", first + STRIDE * FAN, CHUNKS))
        for sum in self.whole:
            with self.symbols.if_it_runs(sum.launch), b.when(apply("lt", place, self.slices)):
                self._join_totals(sum, place, first, end)
        if self.spills:
            chunk = b.let(CHUNK * STRIDE)
            with b.when(apply("lt", chunk, CHUNKS)):
                self._join_spills(chunk, first, end)

    def _join_totals(self, sum: Accumulator, place: Expr, first: Expr, end: Expr) -> None:
        b, width = self.b, sum.totals.width
        columns = b.let(apply("and", apply("div", width, self.slices) + 4, -4))
        count = b.let(apply("div", end - first + STRIDE - 1, STRIDE))
        with b.lanes(columns * place, apply("min", columns * (place + 1), width)) as j:
            total = self._total(sum.row(0, first), STRIDE * sum.planes, count, j)
            with b.when(apply("ge", STRIDE * FAN, CHUNKS)) as last_pass:
                b.store(self.symbols.whole(sum.operand.tensor), j, total)
            with b.into(last_pass.otherwise):
                b.store(sum.row(0, first), j, total)

    def _join_spills(self, chunk: Expr, first: Expr, end: Expr) -> None:
        """The first chunk with an owner joins its spills. If more may lie further back, it keeps the sum."""
        b = self.b
        owner, inner = b.load(self.owners, chunk), b.let(apply("gt", chunk, first))
        before = b.load(self.owners, apply("max", chunk - STRIDE, 0))
        heads = apply("or", apply("not", inner), apply("ne", owner, before))
        with b.when(apply("and", apply("ge", owner, 0), heads)):
            count = b.variable(1)

            def goes_on() -> Expr:
                next = b.let(chunk + count * STRIDE)
                same = apply("eq", b.load(self.owners, apply("min", next, end - 1)), owner)
                return apply("and", apply("lt", next, end), same)

            with b.repeat(goes_on):
                b.assign(count, count + 1)
            for sum in (sum for sum in self.accumulators if sum.operand in self.spills):
                spill = self.spills[sum.operand].row(chunk)
                target = self.symbols.whole(sum.operand.tensor).row(owner)
                with self.symbols.if_it_runs(sum.launch), b.lanes(0, spill.width) as j:
                    total = self._total(spill, STRIDE, count, j)
                    with b.when(inner) as branch:
                        b.store(target, j, b.load(target, j) + total)
                    with b.into(branch.otherwise):
                        b.store(spill, j, total)

    def _total(self, row: Region, stride: Expr, count: Expr, column: Expr) -> Expr:
        """The sum of a column in `count` rows, from this one on."""
        b = self.b
        total = b.variable(b.load(row, column))
        carry = b.variable(cast(0, total.dtype))
        with b.loop(1, count) as index:
            b.add_compensated(total, carry, b.load(row.row(index * stride), column))
        return total
