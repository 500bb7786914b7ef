"""How a group's work is spread over a GPU: each chunk is a few items, run by one team of threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from miniflow.backends.cuda.blocks import around_products
from miniflow.backends.cuda.sums import PASSES, TeamSums
from miniflow.backends.cuda.teams import WARP, conditions_of, packs, teams_of
from miniflow.backends.cuda.usage import Home, homes_of, padded
from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Group, Launch, Source, Task
from miniflow.compiler.schedule import Item, Schedule, count_below
from miniflow.compiler.scratch import Term, total
from miniflow.core.dims import ONE, Dim, as_dim, product
from miniflow.jit import tree
from miniflow.jit.builder import Region
from miniflow.jit.language import SeqSum
from miniflow.jit.standard import ROW_BITS
from miniflow.jit.tree import CHUNK, INT, Buffer, Expr, apply, cast, select, walk

PLAIN_TERMS = 8192  # that a `lanes` loop adds without compensation


@dataclass(eq=False, kw_only=True)
class TeamRoutine(tree.Routine):
    team: Expr  # a constant, or the parameter that holds the size
    vector: int = 1
    homes: dict[Buffer, Home | Buffer] = field(default_factory=dict)  # a buffer has a row for each chunk
    guards: list[tuple[Expr, bool]]  # if any: there is work only when one of these has this truth


def routine_of(task: Task) -> TeamRoutine:
    assert isinstance(task.routine, TeamRoutine)
    return task.routine


class TeamSchedule(Schedule):
    sums: TeamSums

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.teams = teams_of(group)
        self.chunks, self.rows_at_once = self.teams.chunks, group.has_blocks
        self.sums = TeamSums(self.symbols, group, self.chunks)

    def scratch(self, size: Dim, dtype: str) -> Region:
        return self.symbols.temporary([self.chunks, size], dtype).row(CHUNK)

    def body_scratch(self, launch: Launch, terms: list[Term], dtype: str, sequence: Expr | None) -> Region:
        """Teams are too many to have room for the longest sequence each, so sequences lie end to end."""
        if not (sequence and packs(launch, terms)):
            return super().body_scratch(launch, terms, dtype, sequence)
        symbols, start = self.symbols, tree.ZERO
        for term in terms:
            before = self.b.load(symbols.offsets(*term.lengths), sequence) if term.lengths else sequence
            start += symbols.width(term.factor) * before
        size = total(product([term.factor, *(term.lengths or [launch.rows.parent])]).dense for term in terms)
        return replace(symbols.temporary([size], dtype), offset=self.b.let(start))

    def item_scratch(self, width: Dim, dtype: str) -> Region | None:
        """What a loop's step computes on the way stays in shared memory."""
        local = self.group.loop and self.symbols.local(product([self.teams.step, width]), dtype)
        return replace(local, width=self.symbols.width(width)) if local else None

    @property
    def largest_block(self) -> Dim:
        return self.teams.step

    def tasks(self) -> list[Task]:
        b, symbols, team = self.b, self.symbols, self.teams.team.size
        b.split_long_sums(b.block, PLAIN_TERMS)
        if not any(isinstance(statement, tree.Lanes | tree.Dot) for statement in walk(b.block)):
            team = 1
        elif team is None and any(local.size != 1 for local in b.locals):
            team = WARP  # their place depends on it
        homes: dict[Buffer, Home | Buffer] = {}
        for local, home in homes_of(b.block, b.locals, team or 1).items():
            homes[local] = home or symbols.temporary([self.chunks, padded(local)], local.dtype).buffer
        guards = [(symbols.size(dim), truth) for dim, truth in conditions_of(self.group.launches)]
        size = cast(team, INT) if team else symbols.size(self.teams.team)
        parts = [*symbols.parameters.values()], b.locals, b.block
        routine = TeamRoutine(*parts, team=size, vector=self.teams.vector, homes=homes, guards=guards)
        return [self.task(routine, ONE), *(self.joins(routine) if self.sums.accumulators else ())]

    def joins(self, main: TeamRoutine) -> Iterator[Task]:
        """A task for each pass that may be needed to join the chunks' sums. They share their code."""
        symbols, sums = self.symbols, self.sums
        stride, fan, teams = Dim("the stride"), Dim("the fan"), Dim("the teams")  # each pass has its own
        with self.b.into([]) as block:
            sums.join(symbols.size(stride), symbols.size(fan))
        guard = symbols.size(teams)
        used = {main.team, guard, *(buffer for buffer, _ in tree.accesses(block))}
        used.update(*(tree.parts_of(*tree.expressions_in(statement)) for statement in walk(block)))
        parameters = {source: own for source, own in symbols.parameters.items() if own in used}
        first = TeamRoutine([*parameters.values()], [], block, team=main.team, vector=main.vector, guards=[])
        guarded = replace(first, guards=[(guard, True)])
        writes = [storage for storage in self.task(first, ONE).writes if storage in parameters]
        for step, most in PASSES:
            count = sums.teams(step, most)
            own: dict[Source, Source] = {stride: as_dim(step), fan: as_dim(most), teams: count}
            routine = guarded if step > 1 or sums.conditions else first
            yield Task(routine, [own.get(source, source) for source in parameters], count, ONE, writes)

    def share(self, count: Expr) -> list[Expr]:
        step = self.symbols.width(self.teams.step)
        first = self.b.let(CHUNK * step)
        return [first, self.b.let(apply("min", first + step, count))]

    def blocks(self, emit: Callable[[Item], None]) -> None:
        if self.group.loop:
            self.steps(self.group.loop, self.teams.step, emit)
            return
        first, last = self.share(self.symbols.size(self.group.rows))
        with self.b.when(apply("lt", first, last)):
            emit(Item(first, last))

    def sequences(self, emit: Callable[[Item], None]) -> None:
        b, rows = self.b, self.group.rows
        offsets, count = self.symbols.offsets(rows), self.symbols.size(rows.parent)
        if self.group.launches[0].kind == "sequence":
            first, last = self.share(count)
            with b.loop(first, last) as sequence:
                emit(Item(b.load(offsets, sequence), b.load(offsets, sequence + 1), sequence, whole=True))
            return
        # Chunks share out a line on which each sequence takes one place, followed by one for each row.
        low, high = self.share(self.symbols.size(rows) + count)
        next = b.variable(apply("max", self.symbols.call(count_below, offsets, count, low + 1, 1) - 1, 0))
        self.sums.continues(select(apply("lt", b.load(offsets, next) + next, low), next, -1))
        with b.repeat(lambda: apply("lt", b.load(offsets, next) + next, high)):
            sequence = b.let(next)
            b.assign(next, next + 1)
            start = b.let(apply("max", b.load(offsets, sequence), low - next))
            emit(Item(start, b.let(apply("min", b.load(offsets, next), high - next)), sequence))

    def ids(self, emit: Callable[[Item], None]) -> None:
        b, keys = self.b, self.keys
        first, last = self.share(keys.size)
        continued = b.variable(-1)
        with b.when(apply("gt", first, 0)):
            id, before = (apply("shr", b.load(keys, at), ROW_BITS) for at in (first, first - 1))
            b.assign(continued, select(apply("eq", id, before), id, -1))
        self.sums.continues(continued)
        self.each_id(first, last, emit)


def split_groups(graph: Graph) -> Graph:
    """Cut groups wherever they need whole sequences, so that their row loops can be shared out by rows."""
    return graph.with_nodes(
        part
        for node in graph.nodes
        for part in (parts_of(node) if isinstance(node, Group) and not node.loop else [node])
    )


def parts_of(group: Group) -> list[Group]:
    parts: list[Group] = []
    for piece in around_products(group):
        last: object = None
        for phase in piece.phases():
            by_sequence = any(operand.role is SeqSum for launch in phase for operand in launch.operands)
            kind = "summed" if by_sequence else phase[0].kind == "sequence"
            if kind != last or kind == "summed":
                parts.append(Group([]))
            parts[-1].launches += phase
            last = kind
    for part in parts:
        elsewhere = {o.storage for other in parts if other is not part for o in other.operands}
        part.private = group.private - elsewhere
    return parts
