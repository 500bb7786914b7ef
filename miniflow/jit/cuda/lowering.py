"""The loops round a group's bodies on a GPU: each chunk is a few items, run by one team of threads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from miniflow.core.dims import as_dim
from miniflow.jit import tree
from miniflow.jit.backend import Backend
from miniflow.jit.cuda.layout import WARP, layout_of
from miniflow.jit.cuda.sums import TeamSums
from miniflow.jit.cuda.usage import Home, homes_of, padded
from miniflow.jit.language import SeqSum
from miniflow.jit.lowering import Lowering, count_below, end_of_run
from miniflow.jit.steps import Group, Storage
from miniflow.jit.tree import CHUNK, INT, Buffer, Expr, apply, cast, select, walk


@dataclass
class TeamKernel(tree.Kernel):
    team: Expr  # a constant, or the parameter that holds the size
    vector: int
    homes: dict[Buffer, Home | Buffer]  # for each local; a buffer has a row for each chunk
    slices: int  # how many teams in each FAN the finish needs, however few chunks there are
    guards: list[tuple[Expr, bool]]  # if any: there is work only when one of these has this truth


class TeamLowering(Lowering):
    sums_type = TeamSums
    sums: TeamSums

    def __init__(self, group: Group, backend: Backend, checked: bool, first_code: int) -> None:
        super().__init__(group, backend, checked, first_code)
        self.layout = layout_of(group)
        self.by_sequence = group.launches[0].kind == "sequence"  # otherwise an item may be part of one

    def kernel(self) -> TeamKernel:
        plain, symbols, vector = super().kernel(), self.symbols, self.layout.vector
        team = self.layout.team.size
        if not any(isinstance(statement, tree.Lanes) for statement in walk(plain.body)):
            team = 1
        elif team is None and any(local.size != 1 for local in plain.locals):
            team = WARP  # their place depends on it
        homes: dict[Buffer, Home | Buffer] = {}
        for local, home in homes_of(plain, team or 1, self.b.checked).items():
            homes[local] = home or symbols.temporary([self.chunks, padded(local)], local.dtype).buffer
        conditions = [launch.when for launch in self.group.launches if launch.when]
        always = len(conditions) < len(self.group.launches)
        guards = [] if always else [(symbols.size(dim), truth) for dim, truth in dict.fromkeys(conditions)]
        size = cast(team, INT) if team else symbols.size(self.layout.team)
        parts = list(symbols.parameters), plain.locals, plain.body, plain.finish
        return TeamKernel(*parts, size, vector, homes, self.sums.slices, guards)

    def share(self, total: Expr) -> list[Expr]:
        step = cast(1, INT) if self.layout.step is as_dim(1) else self.symbols.size(self.layout.step)
        first = self.b.let(CHUNK * step)
        return [first, self.b.let(apply("min", first + step, total))]

    def blocks(self) -> None:
        first, last = self.share(self.symbols.size(self.group.rows))
        with self.b.when(apply("lt", first, last)):
            self.item(first, last)

    def sequences(self) -> None:
        b, rows = self.b, self.group.rows
        offsets, count = self.symbols.offsets(rows), self.symbols.size(rows.parent)
        if self.by_sequence:
            first, last = self.share(count)
            with b.loop(first, last) as sequence:
                self.item(b.load(offsets, sequence), b.load(offsets, sequence + 1), sequence)
            return
        # Chunks share out a line on which each sequence takes one place, followed by one for each row.
        low, high = self.share(self.symbols.size(rows) + count)
        next = b.variable(apply("max", self.call(count_below, offsets, count, low + 1, 1) - 1, 0))
        self.sums.continues(select(apply("lt", b.load(offsets, next) + next, low), next, -1))
        with b.repeat(lambda: apply("lt", b.load(offsets, next) + next, high)):
            sequence = b.let(next)
            b.assign(next, next + 1)
            start = b.let(apply("max", b.load(offsets, sequence), low - next))
            self.item(start, b.let(apply("min", b.load(offsets, next), high - next)), sequence)

    def ids(self) -> None:
        b, keys = self.b, self.symbols.whole(self.group.launches[-1].order[0])
        first, last = self.share(keys.size)
        continued = b.variable(-1)
        with b.when(apply("gt", first, 0)):
            id, before = (apply("shr", b.load(keys, at), 32) for at in (first, first - 1))
            b.assign(continued, select(apply("eq", id, before), id, -1))
        self.sums.continues(continued)
        stop = b.variable(first)
        with b.repeat(lambda: apply("lt", stop, last)):
            start = b.let(stop)
            self.sums.id = b.let(apply("shr", b.load(keys, start), 32))
            b.assign(stop, self.call(end_of_run, keys, start, last, self.sums.id))
            self.item(start, b.let(stop))


def parts_of(group: Group) -> list[Group]:
    """Cut a group wherever it needs whole sequences, so that its row loops can be shared out by rows."""
    parts: list[Group] = []
    last: Any = None
    for phase in group.phases():
        by_sequence = any(operand.role is SeqSum for launch in phase for operand in launch.operands)
        kind = "summed" if by_sequence else phase[0].kind == "sequence"
        if kind != last or kind == "summed":
            parts.append(Group([]))
        parts[-1].launches += phase
        last = kind
    for part in parts:
        elsewhere: set[Storage] = {o.storage for other in parts if other is not part for o in other.operands}
        part.private = group.private - elsewhere
    return parts
