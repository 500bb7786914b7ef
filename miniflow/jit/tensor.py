"""The tensors that a `jit` kernel sees: they have sizes, but no values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from miniflow.core.dims import ONE, Dim, as_dim, product

WIDE = 16  # from this width on, a row fills a SIMD vector
MAX_LOCAL = 4096  # the widest row that a thread keeps on its stack

Kind: TypeAlias = Literal["temporary", "result", "kept", "feed", "state", "constant", "table"]


@dataclass(eq=False)
class Storage:
    """Memory for one value. Tensors are views of it.

    A temporary lasts for part of a run, a result goes to the caller, and what is kept lasts from run to run.
    """

    dims: tuple[Dim, ...]
    dtype: str
    kind: Kind = "temporary"
    source: Any = None  # the variable, array or function that the last four kinds come from
    often_zero: bool = False  # a guess from the body that writes it, which only speed may depend on
    written_once: bool = False  # its kernel's promise that no element is overwritten
    allows_nan: bool = False  # whether `check_nan` passes over it


@dataclass(frozen=True)
class Tensor:
    """A contiguous tensor whose sizes are bound on each run."""

    storage: Storage
    dims: tuple[Dim, ...]

    @staticmethod
    def new(dims: Iterable[Dim | int], dtype: str, kind: Kind = "temporary", source: Any = None) -> Tensor:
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
        return self.dims[1] if len(self.dims) == 2 else product(self.dims[1:])

    @property
    def size(self) -> Dim:
        return product(self.dims)

    @property
    def narrow(self) -> bool:
        """Whether its rows are too short to fill a vector, so that a loop should run across several."""
        return self.width.size is not None and self.width.size < WIDE

    def reshape(self, *dims: Dim | int) -> Tensor:
        """The same memory with other sizes."""
        return Tensor(self.storage, tuple(map(as_dim, dims)))

    def as_rows(self, axis: int = -1) -> Tensor:
        """As a matrix: the axes before `axis` make the rows, and the others the width."""
        return self.reshape(product(self.dims[:axis]), product(self.dims[axis:]))
