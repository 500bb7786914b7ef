"""The plainest schedule: one chunk that takes the items in order, and one launch in each routine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Group, Launch, Operand, Task
from miniflow.compiler.schedule import Item, Schedule
from miniflow.compiler.sums import Sums
from miniflow.core.dims import ONE, Dim, OffsetsOf, as_dim, product
from miniflow.jit.builder import Region
from miniflow.jit.language import InTurn
from miniflow.jit.standard import copy
from miniflow.jit.tensor import Storage
from miniflow.jit.tree import ZERO, Buffer, Expr, Routine, apply
from miniflow.jit.views import Window

BLOCK_ROWS = 2  # so few that a tiny sample still has several blocks
PLAIN_TERMS = 512  # that a `lanes` loop adds without compensation


@dataclass(eq=False)
class WatchedRoutine(Routine):
    sizes: dict[Buffer, Expr]  # of the parameters, in elements
    labels: dict[Buffer, str]  # how the body speaks of its tensors
    private: set[Buffer]  # the body's scratch, which each item finds unwritten
    shared: set[Buffer]  # the tensors that it writes, in which items may collide
    where: str  # of the body
    reads_anything: bool  # whether it may read unwritten memory, as a derived gradient's snapshots do


class WatchedSchedule(Schedule):
    chunks = ONE

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.b.traces = True
        self.sums = Sums(self.symbols, group, ONE)
        self.private: set[Buffer] = set()

    def scratch(self, size: Dim, dtype: str) -> Region:
        region = self.symbols.temporary([1, size], dtype).row(0)
        self.private.add(region.buffer)
        return region

    @property
    def largest_block(self) -> Dim:
        return as_dim(BLOCK_ROWS)

    def blocks(self, emit: Callable[[Item], None]) -> None:
        rows = self.symbols.size(self.group.rows)
        if not self.group.has_blocks:
            with self.b.when(rows):
                emit(Item(ZERO, rows))
            return
        with self.b.loop(0, rows, BLOCK_ROWS) as start:
            emit(Item(start, self.b.let(apply("min", start + BLOCK_ROWS, rows))))

    def sequences(self, emit: Callable[[Item], None]) -> None:
        b, offsets = self.b, self.symbols.offsets(self.group.rows)
        with b.loop(0, self.symbols.size(self.group.rows.parent)) as sequence:
            emit(Item(b.load(offsets, sequence), b.load(offsets, sequence + 1), sequence, whole=True))

    def ids(self, emit: Callable[[Item], None]) -> None:
        self.each_id(ZERO, self.keys.size, emit)

    def tasks(self) -> list[Task]:
        b, symbols, (launch,) = self.b, self.symbols, self.group.launches
        for sum in self.sums.whole:
            with symbols.if_it_runs(launch):
                b.copy(sum.row(0, ZERO), symbols.whole(sum.operand.tensor))
        b.split_long_sums(b.block, PLAIN_TERMS)
        labels = {
            symbols.whole(given.tensor).buffer: _name_of(parameter)
            for parameter, given in zip(launch.body.parameters, launch.arguments, strict=True)
            if parameter and isinstance(given, Operand) and not given.discarded
        }
        written = (o for o in launch.operands if o.role.writes and o.role is not InTurn)
        shared = {symbols.whole(o.tensor).buffer for o in written}
        private = {*self.private, *b.locals} - {sum.part.buffer for sum in self.sums.accumulators}
        sizes, where = self.sizes(), launch.body.where
        parameters, lenient = [*symbols.parameters.values()], _is_derived(launch)
        routine = WatchedRoutine(
            parameters, b.locals, b.block, sizes, labels, private, shared, where, lenient
        )
        return [self.task(routine, ONE)]

    def sizes(self) -> dict[Buffer, Expr]:
        symbols, sizes = self.symbols, dict[Buffer, Expr]()
        for source, buffer in list(symbols.parameters.items()):
            if isinstance(source, OffsetsOf):
                sizes[buffer] = symbols.offsets(source.dim).size
            elif isinstance(source, Storage):
                views = [o.tensor.dims for o in self.group.operands if o.storage is source]
                sizes[buffer] = ZERO
                for dims in views or [source.dims]:
                    sizes[buffer] = apply("max", sizes[buffer], symbols.width(product(dims)))
        return sizes


def _is_derived(launch: Launch) -> bool:
    forward = launch.operation and launch.operation.forward
    return bool(forward and getattr(forward.op, "derived", False)) or launch.body.where == copy.where


def _name_of(parameter: Window | Expr) -> str:
    """Without the number that the translator gave it."""
    return (parameter.buffer.name if isinstance(parameter, Window) else parameter.value).rpartition("_")[0]


def unfuse(graph: Graph) -> Graph:
    """A pass: each launch is a group by itself, so that all of its values reach memory."""
    parts = (
        [Group([n]) for n in node.launches] if isinstance(node, Group) else [node] for node in graph.nodes
    )
    return graph.with_nodes(node for nodes in parts for node in nodes)
