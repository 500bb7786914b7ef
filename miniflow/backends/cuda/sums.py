"""Sums across rows on a GPU, where chunks number thousands and cut through sequences and runs of ids.

The chunk in which an item begins gives its part to the target. A later chunk keeps its part aside, as a
spill. Further tasks then join spills, and the totals of a Sum, in passes. Each takes every `stride`-th chunk,
and joins `fan` of those at a time.
"""

from __future__ import annotations

from miniflow.backends.cuda.teams import FAN, any_holds, conditions_of
from miniflow.compiler.nodes import Group
from miniflow.compiler.sums import Accumulator, Sums
from miniflow.compiler.symbols import Symbols
from miniflow.core.dims import Dim, as_dim
from miniflow.jit.builder import Region
from miniflow.jit.language import Sum
from miniflow.jit.tree import CHUNK, INT, Expr, apply, cast

PASSES = (1, FAN), (FAN, FAN), (FAN**2, 2**32)  # the stride and the fan of each
SLICE = 1024  # columns of a Sum that are worth a team of their own


def _teams(has_work: int, chunks: int, stride: int, fan: int, slices: int, has_spills: int) -> int:
    """The teams of one pass. Each join takes a team for each slice, or with spills one for each chunk."""
    if not has_work or chunks <= stride > 1:
        return 0
    count = (chunks + stride - 1) // stride
    before = (count - 1) // fan  # joins, before the last
    return max(count, before * fan + slices) if has_spills else (before + 1) * slices


class TeamSums(Sums):
    def __init__(self, symbols: Symbols, group: Group, chunks: Dim) -> None:
        super().__init__(symbols, group, chunks)
        self.chunks, self.conditions = chunks, conditions_of([sum.launch for sum in self.accumulators])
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
        """Record the target row of the item that an earlier chunk began and this one continues, or -1."""
        self.owner = self.b.let(row)
        self.b.store(self.owners, CHUNK, self.owner)

    def hand_over(self, sum: Accumulator, row: Expr) -> None:
        b, spill = self.b, self.spills[sum.operand].row(CHUNK)
        with b.when(apply("eq", row, self.owner)) as branch, b.lanes(0, spill.width) as j:
            b.store(spill, j, b.load(sum.part, j))
        with b.into(branch.otherwise):
            super().hand_over(sum, row)

    def teams(self, stride: int, fan: int) -> Dim:
        numbers = map(as_dim, (stride, fan, self.slices, len(self.spills)))
        return self.chunks.derive(_teams, any_holds(self.conditions), self.chunks, *numbers)

    def join(self, stride: Expr, fan: Expr) -> None:
        """Build one pass."""
        b, chunks = self.b, self.symbols.size(self.chunks)
        places = fan if self.spills else self.slices
        place = b.let(apply("rem", CHUNK, places))
        first = b.let(apply("div", CHUNK, places) * fan * stride)
        end = b.let(apply("min", first + fan * stride, chunks))
        for sum in self.whole:
            with self.symbols.if_it_runs(sum.launch), b.when(apply("lt", place, self.slices)):
                self._join_totals(sum, place, first, end, stride, apply("eq", end - first, chunks))
        if self.spills:
            chunk = b.let(CHUNK * stride)
            with b.when(apply("lt", chunk, chunks)):
                self._join_spills(chunk, first, end, stride)

    def _join_totals(
        self, sum: Accumulator, place: Expr, first: Expr, end: Expr, stride: Expr, is_last: Expr
    ) -> None:
        b, width = self.b, sum.totals.width
        columns = b.let(apply("and", apply("div", width, self.slices) + 4, -4))
        count = b.let(apply("div", end - first + stride - 1, stride))
        with b.lanes(columns * place, apply("min", columns * (place + 1), width)) as j:
            total = self._total(sum.row(0, first), stride * sum.planes, count, j)
            with b.when(is_last) as last_pass:
                b.store(self.symbols.whole(sum.operand.tensor), j, total)
            with b.into(last_pass.otherwise):
                b.store(sum.row(0, first), j, total)

    def _join_spills(self, chunk: Expr, first: Expr, end: Expr, stride: Expr) -> None:
        """The first chunk with an owner joins its spills. If more may lie further back, it keeps the sum."""
        b = self.b
        owner, inner = b.load(self.owners, chunk), b.let(apply("gt", chunk, first))
        before = b.load(self.owners, apply("max", chunk - stride, 0))
        heads = apply("or", apply("not", inner), apply("ne", owner, before))
        with b.when(apply("and", apply("ge", owner, 0), heads)):
            count = b.variable(1)

            def goes_on() -> Expr:
                next = b.let(chunk + count * stride)
                same = apply("eq", b.load(self.owners, apply("min", next, end - 1)), owner)
                return apply("and", apply("lt", next, end), same)

            with b.repeat(goes_on):
                b.assign(count, count + 1)
            for sum in (sum for sum in self.accumulators if sum.operand in self.spills):
                spill = self.spills[sum.operand].row(chunk)
                target = self.symbols.whole(sum.operand.tensor).row(owner)
                with self.symbols.if_it_runs(sum.launch), b.lanes(0, spill.width) as j:
                    total = self._total(spill, stride, count, j)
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
