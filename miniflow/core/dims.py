"""Symbolic sizes. Shapes and LoDs are inferred once in these terms, and each run only binds them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, reduce
from typing import TYPE_CHECKING, Any, TypeAlias

from miniflow.core.errors import InvalidError
from miniflow.core.inference import current_inference
from miniflow.core.lod import longest

if TYPE_CHECKING:
    from miniflow.core.variable import Variable

MAX_SIZE = 2**63 - 1


@dataclass(frozen=True)
class OffsetsOf:
    """Stands for a ragged dimension's offsets, as a source or an argument."""

    dim: Dim


# What a size is computed from. The function gets a Dim as an int, and the others as NumPy arrays.
# In a `jit` kernel, its tensors take the place of variables.
Source: TypeAlias = "Dim | OffsetsOf | Variable | Any"


class Dim:
    """The length of an axis. A ragged one also carries the offsets that cut it into `parent` sequences."""

    def __init__(self, label: str, size: int | None = None, parent: Dim | None = None) -> None:
        self.label = label  # how errors speak of it
        self.size = size  # None until a run
        self.levels: tuple[Dim, ...] = (*parent.levels, self) if parent else ()  # outermost first
        self.feed: Variable | None = None  # a feed binds it, or `compute` does
        self.compute: Callable[..., Any] | None = None
        self.sources: tuple[Source, ...] = ()
        self.origin: object = None  # the op to blame when `compute` raises
        self._parent = parent
        self._derived: dict[tuple[object, ...], Dim] = {}
        self._immortal = False  # fixed sizes, and what is derived from them alone, serve all programs

    @staticmethod
    def computed(compute: Callable[..., Any], *sources: Source, parent: Dim | None = None) -> Dim:
        """A size that each run computes. With `parent` it is ragged, and `compute` returns its offsets.

        `compute` may raise to refuse its input. A variable among the sources makes the size depend
        on data, so the run pauses for it.

        A generator yields the length of each sequence instead, and gets its arrays flattened.
        miniflow's own functions run natively if they keep to the kernel language, `raise` and `yield`.
        """
        inference = current_inference.get()
        dim = Dim(f"the size from {inference.type}" if inference else "a computed size", None, parent)
        dim.compute, dim.sources, dim.origin = compute, sources, inference
        return dim

    def derive(self, compute: Callable[..., Any], *sources: Source, parent: Dim | None = None) -> Dim:
        """Like `computed`, but equal requests of this Dim give the same Dim, so it is computed once."""
        keeper = self  # the Dim that caches the result
        if self._immortal:  # caching it here would keep the sources' program alive for ever
            others = (each.dim if isinstance(each, OffsetsOf) else each for each in (parent, *sources))
            keeper = next((each for each in others if isinstance(each, Dim) and not each._immortal), self)
        if (key := (self, compute, parent, *sources)) not in keeper._derived:
            keeper._derived[key] = dim = Dim.computed(compute, *sources, parent=parent)
            dim._immortal = keeper._immortal
        return keeper._derived[key]

    @property
    def ragged(self) -> bool:
        return self._parent is not None

    @property
    def parent(self) -> Dim:
        """The dimension that counts this one's sequences."""
        if self._parent is None:
            raise InvalidError(
                "expected an input with a LoD, but got a dense one; declare it with lod_level=1"
            )
        return self._parent

    @property
    def offsets(self) -> OffsetsOf:
        _ = self.parent
        return OffsetsOf(self)

    @property
    def longest(self) -> Dim:
        """The length of the longest sequence."""
        return self.derive(longest, self.offsets)

    @property
    def dense(self) -> Dim:
        """The same size without a LoD."""
        if not self.ragged:
            return self
        return self.derive(int, self) if self.size is None else as_dim(self.size)

    @property
    def copy_of(self) -> Dim | None:
        """If this is the `dense` of a ragged dimension, that dimension."""
        return self.sources[0] if self.compute is int and isinstance(self.sources[0], Dim) else None

    def __repr__(self) -> str:
        return str(-1 if self.size is None else self.size)


@cache
def _fixed(size: int) -> Dim:
    dim = Dim("the fixed size", size)
    dim._immortal = True
    return dim


def as_dim(size: Dim | int) -> Dim:
    return size if isinstance(size, Dim) else _fixed(int(size))


def _multiply(first: int, second: int) -> int:
    if first > MAX_SIZE // max(second, 1):
        raise InvalidError(f"a size must be from 0 to 2**63, but is {first * second}")
    return first * second


def product(sizes: Iterable[Dim | int]) -> Dim:
    """The number of elements in these axes. Among ones, a ragged dimension stays itself."""
    dims = [dim for dim in map(as_dim, sizes) if dim is not ONE]
    if len(dims) == 1:
        return dims[0]
    known = _fixed(reduce(_multiply, (dim.size for dim in dims if dim.size is not None), 1))
    unknown = [dim for dim in dims if dim.size is None]
    return reduce(lambda a, b: a.derive(_multiply, a, b), [*unknown, known]) if unknown else known


def factors(dim: Dim) -> tuple[Dim, int]:
    """Split a size into another size and a fixed factor, which is 1 if there is none."""
    if dim.compute is _multiply and (count := getattr(dim.sources[1], "size", None)):
        return dim.sources[0], count  # type: ignore[return-value]
    return dim, 1


ONE = _fixed(1)


def agree(first: Dim | int, *others: Dim | int) -> Dim:
    """Demand equal sizes, and equal LoDs where two have one. Returns the most informative of them.

    What cannot be settled while the graph is built is checked on every run.
    """
    best = as_dim(first)
    for other in map(as_dim, others):
        if other is best:
            continue
        if None not in (best.size, other.size) and best.size != other.size:
            raise InvalidError(f"sizes must agree, but one is {best.size} and another is {other.size}")
        if best.ragged and other.ragged and len(best.levels) != len(other.levels):
            levels = f"{len(best.levels)} and {len(other.levels)}"
            raise InvalidError(f"LoDs must agree, but the inputs have {levels} levels")
        if inference := current_inference.get():
            inference.agreements.append((best, other))
        best = max(best, other, key=lambda dim: (dim.ragged, dim.size is not None))
    return best


@dataclass(frozen=True)
class Check:
    """Wraps a condition as the function of a size, so that runs test it when they bind sizes."""

    condition: Callable[..., object]

    def __call__(self, *values: object) -> int:
        self.condition(*values)
        return 0


def check(condition: Callable[..., object], *sources: Source) -> None:
    """Call `condition`, which raises on bad input: now if all sources are fixed sizes, else on every run."""
    sizes = [source.size if isinstance(source, Dim) else None for source in sources]
    if None not in sizes:
        condition(*sizes)
    elif inference := current_inference.get():
        inference.checks.append(Dim.computed(Check(condition), *sources))
