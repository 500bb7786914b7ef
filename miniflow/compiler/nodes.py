"""The compiler's form of a program: a list of typed nodes, in the order that they run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from miniflow.core.dims import ONE, Dim, OffsetsOf
from miniflow.core.program import Operation
from miniflow.jit.body import Body
from miniflow.jit.language import Scatter, SeqSum, Shared, Siblings, View
from miniflow.jit.tensor import MAX_LOCAL, WIDE, Storage, Tensor
from miniflow.jit.tree import Routine


@dataclass(frozen=True)
class Operand:
    """A tensor as a launch uses it."""

    tensor: Tensor
    role: type[View]
    axes: tuple[bool, ...] = ()  # of a per-element launch's `shape`: those along which it is not repeated
    discarded: bool = False  # an output that nothing reads, so its stores are dropped

    @property
    def storage(self) -> Storage:
        return self.tensor.storage

    @property
    def wide(self) -> bool:
        """Whether its rows are worth keeping out of memory, and can be."""
        return WIDE <= (self.tensor.width.size or 0) <= MAX_LOCAL


@dataclass(frozen=True, eq=False)
class Number:
    """A number that a body gets at run time, so that other values share its code."""

    value: float | Dim
    dtype: str

    @property
    def word(self) -> int:
        """Its bits, as a frame holds them."""
        return int.from_bytes(np.array(self.value, self.dtype).tobytes(), "little", signed=True)


@dataclass(eq=False)
class Launch:
    """A body, run for every row, block of rows or sequence of `rows`.

    A per-element body has the `shape` of a row, and returns its `results`. Its kind is "flat" when its rows
    are narrow and all alike, so that one loop can run across many of them.
    """

    body: Body
    kind: Literal["row", "flat", "block", "sequence"]
    rows: Dim
    arguments: tuple[Operand | Number | None, ...]  # None for a constant, which is part of the body
    real: str  # the float type that literals take
    operation: Operation | None
    shape: tuple[Dim, ...] = ()
    results: tuple[Operand | None, ...] = ()
    when: tuple[Dim, bool] | None = None  # run only if the truth of this size is as given
    order: tuple[Tensor, ...] = ()  # for a Scatter: the sorted keys, and with ragged rows each one's sequence
    repeat: int = 1  # how many of the body's rows make one of `rows`
    cost: Dim | None = None  # the work of one of the body's rows, in elements, if widths do not tell
    ids: Tensor | None = None  # for a Scatter, as they were given: only a derived gradient reads them

    @cached_property
    def operands(self) -> list[Operand]:
        given = [item for item in (*self.arguments, *self.results) if isinstance(item, Operand)]
        return [o for o in given if not o.discarded] + [Operand(tensor, Shared) for tensor in self.order]

    @cached_property
    def reads(self) -> list[Storage]:
        return [operand.storage for operand in self.operands if operand.role.reads]

    @cached_property
    def writes(self) -> list[Storage]:
        return [operand.storage for operand in self.operands if operand.role.writes]

    @cached_property
    def needs_lod(self) -> bool:
        by_sequence = any(operand.role.part in ("sequence", "siblings") for operand in self.operands)
        return self.kind == "sequence" or by_sequence or self.body.effects.needs_lod

    @property
    def needs_whole_sequences(self) -> bool:
        return self.kind == "sequence" or any(operand.role is SeqSum for operand in self.operands)

    def with_storages(self, substitutes: Mapping[Storage, Storage]) -> Launch:
        def swap(item: Any) -> Any:
            if isinstance(item, Operand) and item.storage in substitutes:
                return replace(item, tensor=Tensor(substitutes[item.storage], item.tensor.dims))
            return item

        if not any(operand.storage in substitutes for operand in self.operands):
            return self
        return replace(self, arguments=(*map(swap, self.arguments),), results=(*map(swap, self.results),))


@dataclass(eq=False)
class Copy:
    """A whole tensor's values, into another. Most copies are removed before they become launches."""

    source: Tensor
    target: Tensor
    operation: Operation | None

    @property
    def reads(self) -> list[Storage]:
        return [self.source.storage]

    @property
    def writes(self) -> list[Storage]:
        return [self.target.storage]


@dataclass(frozen=True)
class WithLoD:
    """An argument of a call that should arrive as a LoDTensor."""

    tensor: Tensor
    read_only: bool


@dataclass(eq=False)
class Call:
    """Python that every run calls. Its Tensors arrive as arrays, Dims as ints, and offsets on the host."""

    function: Callable[..., object]
    arguments: tuple[object, ...]
    reads: list[Storage]
    writes: list[Storage]
    operation: Operation | None
    harmless: bool = False  # even on undefined inputs, so a GPU need not report failures first


@dataclass(frozen=True)
class Agreement:
    """Two sizes that must be equal; with `lods`, so must their offsets."""

    first: Dim
    second: Dim
    origin: object  # the op to blame
    lods: bool


@dataclass(eq=False)
class Demand:
    """Sizes that must be known from here on, and those that must agree."""

    items: list[Dim | Agreement]
    reads: list[Storage] = field(default_factory=list)
    writes: list[Storage] = field(default_factory=list)
    ends: Operation | None = None  # the operation whose last node this is


@dataclass(eq=False)
class Bind:
    """Computes and compares sizes, in order, and then finds memory for them. No node moves across it."""

    items: list[Dim | Agreement]
    reads: list[Storage] = field(default_factory=list)  # the data that its first size depends on
    writes: list[Storage] = field(default_factory=list)


@dataclass(eq=False)
class Running:
    """The sequences that a loop runs along, longest first. So those still running are the first `count`."""

    count: Dim
    lengths: Tensor
    rows: Dim  # of all steps together
    # Tensors with the rows of all steps, in which a sequence touches only its own rows.
    stacked: set[Storage] = field(default_factory=set)


@dataclass(eq=False)
class Loop:
    """Starts a loop: the nodes up to its `Repeat` run for each `time` from 1 to `steps`, or `backward`.

    A `Bind` follows it, for the sizes that depend on `time`. Where no loop runs, `time` is 0.
    """

    time: Dim
    steps: Dim
    backward: bool = False
    running: Running | None = None
    writes: list[Storage] = field(default_factory=list)

    @property
    def reads(self) -> list[Storage]:
        return [self.running.lengths.storage] if self.running else []


@dataclass(eq=False)
class Repeat:
    """Ends a step of the innermost loop; and the loop, if `more` is 0. No node moves across it."""

    more: Dim = ONE
    reads: list[Storage] = field(default_factory=list)
    writes: list[Storage] = field(default_factory=list)


@dataclass(eq=False)
class Group:
    """Launches over the same rows that become one routine."""

    launches: list[Launch]
    private: frozenset[Storage] = frozenset()  # values that no other node touches
    loop: Loop | None = None  # if this is a loop's whole step: each block of rows goes through all steps

    @property
    def rows(self) -> Dim:
        """The domain; ragged if any launch needs its LoD."""
        return next((launch for launch in self.launches if launch.needs_lod), self.launches[0]).rows

    @property
    def operands(self) -> list[Operand]:
        own = [Operand(self.loop.running.lengths, Shared)] if self.loop and self.loop.running else []
        return [operand for launch in self.launches for operand in launch.operands] + own

    @property
    def reads(self) -> list[Storage]:
        own = self.loop.reads if self.loop else []
        return [storage for launch in self.launches for storage in launch.reads] + own

    @property
    def writes(self) -> list[Storage]:
        return [storage for launch in self.launches for storage in launch.writes]

    @property
    def items(self) -> Literal["blocks", "sequences", "ids"]:
        """What the routine finishes at a time: a block of rows, whole sequences, or the rows of one id."""
        if any(operand.role is Scatter for operand in self.operands):
            return "ids"
        written = set(self.writes)
        across = any(operand.role is Siblings and operand.storage in written for operand in self.operands)
        return "sequences" if across or any(n.needs_whole_sequences for n in self.launches) else "blocks"

    @property
    def has_blocks(self) -> bool:
        return any(launch.kind == "block" for launch in self.launches)

    def phases(self) -> list[list[Launch]]:
        """The launches, split into those that share one pass over an item's rows."""
        phases: list[list[Launch]] = []
        summed: set[Storage] = set()
        for launch in self.launches:
            alike = phases and launch.kind == phases[-1][0].kind != "sequence"
            if not (alike and summed.isdisjoint(launch.reads)):
                phases.append([])
                summed.clear()
            phases[-1].append(launch)
            summed.update(operand.storage for operand in launch.operands if operand.role.sums)
        return phases


@dataclass(frozen=True)
class FirstFailure:
    """Stands for the code under which a task reports the first of its failures."""


Source: TypeAlias = Dim | OffsetsOf | Storage | Number | FirstFailure


@dataclass(eq=False)
class Task:
    """A routine, with what each of its parameters gets."""

    routine: Routine
    sources: list[Source]
    chunks: Dim  # how many shares its work is cut into. It depends on sizes alone, so sums are repeatable.
    work: Dim  # roughly, in elements
    writes: list[Storage]
    group: Group | None = None  # the group that it was lowered from
    # For each failure code: the index of the launch in the group, and the message.
    failures: list[tuple[int, str]] = field(default_factory=list)

    @cached_property
    def reads(self) -> list[Storage]:
        return [source for source in self.sources if isinstance(source, Storage)]


@dataclass(eq=False)
class Wave:
    """Tasks that do not depend on each other, so that threads take them all without waiting between."""

    tasks: list[Task]

    @property
    def reads(self) -> list[Storage]:
        return [storage for task in self.tasks for storage in task.reads]

    @property
    def writes(self) -> list[Storage]:
        return [storage for task in self.tasks for storage in task.writes]


Node: TypeAlias = Launch | Copy | Call | Demand | Bind | Loop | Repeat | Group | Wave


def commits(node: Node | Task) -> bool:
    """Whether a node writes state."""
    return any(storage.kind == "state" for storage in node.writes)


def in_commit(task: Task) -> bool:
    """Whether a task writes state, or prepares that for a later task of its group."""
    return commits(task) or bool(task.group and commits(task.group))


def ungrouped(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield from node.launches if isinstance(node, Group) else [node]


def loop_spans(nodes: Sequence[Node]) -> Iterator[tuple[int, int]]:
    """The places of each Loop and its Repeat. Inner loops come first."""
    starts: list[int] = []
    for index, node in enumerate(nodes):
        if isinstance(node, Loop):
            starts.append(index)
        elif isinstance(node, Repeat):
            yield starts.pop(), index


def dims_of(items: Iterable[object]) -> list[Dim]:
    """The sizes that these sources or arguments mention."""
    dims: list[Dim] = []
    for item in items:
        item = item.tensor if isinstance(item, Operand | WithLoD) else getattr(item, "value", item)
        if isinstance(item, Tensor):  # a view of a storage's start needs the memory of all of it
            dims += item.dims + item.storage.dims
        elif isinstance(item, Storage):
            dims += item.dims
        elif isinstance(item, Dim | OffsetsOf):
            dims.append(item if isinstance(item, Dim) else item.dim)
    return dims
