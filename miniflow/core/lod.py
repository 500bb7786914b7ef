"""Levels of detail: the offsets that cut a tensor's rows into sequences."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from miniflow.core.device import to_host
from miniflow.core.dtypes import Array, as_array
from miniflow.core.errors import InvalidError, MiniflowError

Offsets: TypeAlias = NDArray[np.int64]
LoD: TypeAlias = tuple[Offsets, ...]
Lengths: TypeAlias = Iterator[int]  # what the function of a ragged size yields: see `Dim.computed`

_INT64, _UINT64, _ZERO, _accumulate = np.dtype(np.int64), np.dtype(np.uint64), bytes(8), np.add.accumulate


def frozen(offsets: ArrayLike) -> Offsets:
    """A copy that can never be made writable: kernels trust offsets once they are checked."""
    return np.frombuffer(np.asarray(offsets, np.int64).tobytes(), np.int64)


def offsets_of(lengths: ArrayLike) -> Offsets:
    lengths = np.asarray(lengths)
    offsets = np.zeros(lengths.size + 1, np.int64)
    np.add.accumulate(lengths.ravel(), dtype=np.int64, out=offsets[1:])
    return offsets


def lengths_of(offsets: Offsets) -> Offsets:
    return offsets[1:] - offsets[:-1]


def length_at(offsets: Offsets, sequence: int) -> int:
    return offsets[sequence + 1] - offsets[sequence]


def given_lengths(lengths: np.ndarray) -> Lengths:
    for i in range(len(lengths)):
        yield lengths[i]


def equal_lengths(sequences: int, length: int) -> Lengths:
    for _ in range(sequences):
        yield length


def longest(offsets: Offsets) -> int:
    lengths = lengths_of(offsets)
    return int(lengths[lengths.argmax()]) if lengths.size else 0


def ranges(starts: Offsets, offsets: Offsets) -> Offsets:
    """Runs of consecutive integers, joined: run i begins at starts[i] and is as long as sequence i."""
    return np.repeat(starts - offsets[:-1], lengths_of(offsets)) + np.arange(offsets[-1])


def show(values: ArrayLike) -> str:
    """A short, plain rendering of offsets or lengths."""
    items = np.asarray(values)
    if len(items) <= 16:
        return str(items.tolist())
    return f"{str(items[:8].tolist())[:-1]}, ..., {str(items[-4:].tolist())[1:]}"


def integer_levels(levels: Iterable[ArrayLike]) -> list[Offsets]:
    """Users' levels of offsets or lengths, as one-dimensional int64 arrays."""
    arrays: list[Array] = []
    try:
        for level in levels:
            is_ready = type(level) is np.ndarray and level.dtype is _INT64
            arrays.append(level if is_ready else to_host(as_array(level, _INT64)))
    except MiniflowError as error:
        raise error.at("LoD") from None
    except TypeError:
        raise InvalidError(f"a LoD is a list of levels, but got {levels!r}") from None
    for array in arrays:
        if array.ndim != 1:
            raise InvalidError("a LoD is a list of levels, each a list of integers, such as [[0, 2, 5]]")
    return arrays


def cuts(offsets: Offsets, count: int) -> bool:
    """Whether `offsets` cut `count` items into sequences."""
    spans = len(offsets) > 0 and offsets.item(0) == 0 and offsets.item(-1) == count
    return spans and not np.count_nonzero(offsets[1:] < offsets[:-1])  # on short arrays, quicker than `any`


def check_offsets(offsets: Offsets, count: int, unit: str = "rows") -> None:
    if not cuts(offsets, count):
        raise bad_offsets(offsets, count, unit)


def bad_offsets(offsets: Offsets, count: int, unit: str = "rows") -> InvalidError:
    message = f"offsets must rise from 0 to {count}, the number of {unit}, but are {show(offsets)}"
    if len(offsets) and offsets.min() >= 0 and (offsets.sum() == count or offsets[0] > 0):
        message += ". If these are lengths, use LoDTensor.from_lengths"
    return InvalidError(message)


def checked_lod(levels: Iterable[ArrayLike], shape: tuple[int, ...]) -> LoD:
    if type(levels) is tuple and not levels:  # every dense tensor comes this way
        return ()
    lod = tuple(map(frozen, integer_levels(levels)))
    if lod:
        if not shape:
            raise InvalidError("a 0-D tensor has no rows, so it cannot have a LoD")
        count, unit = shape[0], "rows"
        for offsets in reversed(lod):
            check_offsets(offsets, count, unit)
            count, unit = len(offsets) - 1, "sequences in the next level"
    return lod


def lod_from_lengths(levels: Iterable[ArrayLike], shape: tuple[int, ...]) -> LoD:
    """A training loop calls this for every feed of every step, so it makes few calls to NumPy."""
    all_lengths = integer_levels(levels)
    lod: LoD = ()
    count, fits = shape[0] if shape else -1, True
    for lengths in reversed(all_lengths):
        offsets = np.frombuffer(_ZERO + _accumulate(lengths).tobytes(), _INT64)  # frozen
        unsigned = lengths.view(_UINT64)  # negative lengths are now the largest
        fits &= offsets.item(-1) == count and (not len(lengths) or unsigned.item(unsigned.argmax()) <= count)
        lod, count = (offsets, *lod), len(lengths)
    if fits:
        return lod
    for lengths in all_lengths:
        if (lengths < 0).any():
            raise InvalidError(f"lengths cannot be negative, but are {show(lengths)}")
    return checked_lod(lod, shape)


def outermost(index: int, levels: Sequence[Offsets]) -> int:
    """The outermost sequence that holds an item of the last of these levels."""
    for offsets in reversed(levels):
        index = int(offsets.searchsorted(index, "right")) - 1
    return index


def regrouped(data: np.ndarray, lod: LoD, lod_level: int) -> tuple[np.ndarray, LoD]:
    """The same nested lists with `lod_level` levels, if they nest that deep, and the rest as a row's axes.

    Where no list is left to show the width of a row, the data has the shape (0,).
    """
    while len(lod) < lod_level and (data.ndim > 1 or not len(data)):
        count, width, *row = data.shape if data.ndim > 1 else (0, 0)
        data, lod = data.reshape(count * width, *row), (*lod, frozen(np.arange(count + 1) * width))
    while len(lod) > lod_level:
        lengths, lod = lengths_of(lod[-1]), lod[:-1]
        for odd in np.flatnonzero(lengths != lengths[:1])[:1]:
            raise InvalidError(
                f"expected lists of one length at depth {len(lod) + 1}, but the first has {lengths[0]} items "
                f"and one in row {outermost(odd, lod)} has {lengths[odd]}; "
                f"lists of any length there need lod_level={len(lod) + 1}"
            )
        data = data.reshape(len(lengths), lengths[0], *data.shape[1:]) if len(lengths) else data.reshape(0)
    return data, lod
