"""What kernels declare to a plan: symbolic tensors, launches of bodies, and calls of Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from miniflow.core.dims import ONE, Dim, OffsetsOf, as_dim, product
from miniflow.core.program import Operation
from miniflow.jit.language import Scatter, SeqSum, Shared, View, length, position, sequence

if TYPE_CHECKING:
    from miniflow.jit.body import Function

WIDE = 16  # from this width on, a row fills a SIMD vector and code is specialised to it
MAX_LOCAL = 4096  # the widest row that a kernel keeps to itself


@dataclass(eq=False)
class Storage:
    """Memory for one value. Tensors are views of it."""

    dims: tuple[Dim, ...]
    dtype: str
    kind: Literal["temporary", "result", "feed", "state", "constant", "table"] = "temporary"
    source: Any = None  # the variable, array or function that the last four kinds come from


@dataclass(frozen=True)
class Tensor:
    """A contiguous tensor whose sizes are bound on each run."""

    storage: Storage
    dims: tuple[Dim, ...]

    @staticmethod
    def new(dims: Iterable[Dim | int], dtype: str, kind: Any = "temporary", source: Any = None) -> Tensor:
        storage = Storage(tuple(map(as_dim, dims)), dtype, kind, source)
        return Tensor(storage, storage.dims)

    @property
    def dtype(self) -> str:
        return self.storage.dtype

    @property
    def rows(self) -> Dim:
        return self.dims[0] if self.dims else ONE

    @property
    def width(self) -> Dim:
        """The number of elements in a row."""
        return product(self.dims[1:])

    @property
    def size(self) -> Dim:
        return product(self.dims)

    def reshape(self, *dims: Dim | int) -> Tensor:
        """The same memory with other sizes."""
        return Tensor(self.storage, tuple(map(as_dim, dims)))

    def as_rows(self, axis: int = -1) -> Tensor:
        """As a matrix: the axes before `axis` make the rows, and the others the width."""
        return self.reshape(product(self.dims[:axis]), product(self.dims[axis:]))


@dataclass(frozen=True)
class Operand:
    """A tensor as a launch uses it."""

    tensor: Tensor
    role: type[View]

    @property
    def storage(self) -> Storage:
        return self.tensor.storage

    @property
    def wide(self) -> bool:
        """Whether its rows are worth keeping out of memory, and can be."""
        return WIDE <= (self.tensor.width.size or 0) <= MAX_LOCAL


@dataclass(frozen=True)
class Number:
    """A number that a body gets at run time, so that other values share its code."""

    value: float | Dim
    dtype: str

    @property
    def word(self) -> int:
        """Its bits, as a frame holds them."""
        return memoryview(np.array(self.value, self.dtype).tobytes().ljust(8, b"\0")).cast("q")[0]


@dataclass(eq=False)
class Launch:
    """A body, run for every row or sequence of `rows`.

    A per-element body has a `width`, and returns its `results`. Its kind is "span" when its rows are
    narrow and all alike, so that one loop can run across many of them.
    """

    body: Function
    kind: Literal["row", "span", "sequence"]
    rows: Dim
    arguments: tuple[Any, ...]  # Operands, Numbers and compile-time constants
    real: str  # the float type that literals take
    operation: Operation | None
    width: Dim | None = None
    results: tuple[Operand | None, ...] = ()
    when: tuple[Dim, bool] | None = None  # run only if the truth of this size is as given
    # For a Scatter: sorted keys `id << 32 | row`, and with ragged rows each row's sequence.
    order: tuple[Tensor, ...] = ()

    @cached_property
    def operands(self) -> list[Operand]:
        given = [item for item in (*self.arguments, *self.results) if isinstance(item, Operand)]
        return given + [Operand(tensor, Shared) for tensor in self.order]

    @cached_property
    def reads(self) -> list[Storage]:
        return [operand.storage for operand in self.operands if operand.role.reads]

    @cached_property
    def writes(self) -> list[Storage]:
        return [operand.storage for operand in self.operands if operand.role.writes]

    @cached_property
    def needs_lod(self) -> bool:
        by_sequence = any(operand.role.part in ("sequence", "siblings") for operand in self.operands)
        return self.kind == "sequence" or by_sequence or self.body.uses(sequence, position, length)

    def with_storages(self, substitutes: dict[Storage, Storage]) -> Launch:
        def swap(item: Any) -> Any:
            if isinstance(item, Operand) and item.storage in substitutes:
                return Operand(Tensor(substitutes[item.storage], item.tensor.dims), item.role)
            return item

        return replace(
            self, arguments=tuple(map(swap, self.arguments)), results=tuple(map(swap, self.results))
        )


@dataclass(eq=False)
class Call:
    """Python that runs on every step. Its Tensors arrive as arrays, Dims as ints, and offsets on the host."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    reads: list[Storage]
    writes: list[Storage]
    operation: Operation | None
    harmless: bool = False  # even on undefined inputs, so a GPU need not report failures first


@dataclass(eq=False)
class Group:
    """Launches over the same rows that become one kernel."""

    launches: list[Launch]
    private: set[Storage] = field(default_factory=set)  # values that no other step touches

    @property
    def rows(self) -> Dim:
        """The domain; ragged if any launch needs its LoD."""
        return next((launch for launch in self.launches if launch.needs_lod), self.launches[0]).rows

    @property
    def operands(self) -> list[Operand]:
        return [operand for launch in self.launches for operand in launch.operands]

    @property
    def reads(self) -> list[Storage]:
        return [storage for launch in self.launches for storage in launch.reads]

    @property
    def writes(self) -> list[Storage]:
        return [storage for launch in self.launches for storage in launch.writes]

    @property
    def items(self) -> Literal["blocks", "sequences", "ids"]:
        """What the kernel finishes one at a time: a block of rows, a sequence, or the rows of one id."""
        roles = {operand.role for operand in self.operands}
        if Scatter in roles:
            return "ids"
        whole = SeqSum in roles or any(launch.kind == "sequence" for launch in self.launches)
        return "sequences" if whole else "blocks"

    def phases(self) -> list[list[Launch]]:
        """The launches, split into those that share one pass over an item's rows."""
        phases: list[list[Launch]] = []
        summed: set[Storage] = set()
        for launch in self.launches:
            joins = (
                phases and launch.kind == phases[-1][0].kind != "sequence" and summed.isdisjoint(launch.reads)
            )
            if not joins:
                phases.append([])
                summed.clear()
            phases[-1].append(launch)
            summed.update(operand.storage for operand in launch.operands if operand.role.sums)
        return phases


def commits(step: Any) -> bool:
    """Whether a step writes state."""
    return any(storage.kind == "state" for storage in step.writes)


def dims_of(items: Iterable[Any]) -> list[Dim]:
    """The sizes that these sources or arguments mention."""
    dims: list[Dim] = []
    for item in items:
        item = getattr(item, "tensor", item)
        if isinstance(item, Tensor | Storage):
            dims += item.dims
        elif isinstance(item, Dim | OffsetsOf):
            dims.append(item if isinstance(item, Dim) else item.dim)
    return dims
