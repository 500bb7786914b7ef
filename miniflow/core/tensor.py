"""LoDTensor: an array whose rows are cut into sequences."""

import struct
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from miniflow.core.device import to_host
from miniflow.core.dtypes import Array, as_array
from miniflow.core.errors import InvalidError, OutOfRangeError, WrongTypeError
from miniflow.core.lod import (
    LoD,
    Offsets,
    checked_lod,
    frozen,
    lod_from_lengths,
    offsets_of,
    ranges,
    regrouped,
    show,
)
from miniflow.core.optional import is_instance
from miniflow.interop import arrow, pytorch

_BLOCK = 4096  # numbers that `from_sequences` converts at a time


class LoDTensor:
    """Sequences of different lengths, stored back to back without padding.

    `lod` holds levels of offsets, outermost first. The last level indexes the rows of `array`, and
    each other level indexes the sequences of the next. The array is not copied. It may also come
    from PyTorch or any library that speaks Arrow or DLPack, and keeps its own LoD unless one is given.
    """

    __slots__ = ("_lod", "data")

    def __init__(self, array: ArrayLike, lod: Iterable[ArrayLike] = ()) -> None:
        data, own = unpacked(array)
        self.data: Array = as_array(data)
        self._lod: LoD = checked_lod(lod, self.data.shape) or own

    @classmethod
    def trusted(cls, data: Array, lod: LoD = ()) -> Self:
        """Wrap an array and frozen offsets that are known to fit, checking nothing."""
        tensor = object.__new__(cls)
        tensor.data, tensor._lod = data, lod
        return tensor

    @classmethod
    def from_lengths(cls, array: ArrayLike, levels: Iterable[ArrayLike]) -> Self:
        """Build from each level's sequence lengths, outermost first."""
        tensor = cls.trusted(as_array(array)) if type(array) is np.ndarray else cls(array)
        tensor._lod = lod_from_lengths(levels, tensor.data.shape) or tensor._lod
        return tensor

    @classmethod
    def from_sequences(
        cls, nested: Iterable[Any], lod_level: int = 1, dtype: DTypeLike | None = None
    ) -> Self:
        """Build from lists or arrays nested `lod_level` deep, around the rows."""
        if not isinstance(lod_level, int | np.integer) or lod_level < 1:
            raise InvalidError(f"lod_level must be a whole number from 1 up, but is {lod_level!r}")
        try:
            is_real = dtype is None or np.dtype(dtype).kind in "biuf"
        except TypeError:
            is_real = False
        if not is_real:
            raise WrongTypeError(f"dtype must be a type of real numbers, but is {dtype!r}")
        lod = []
        try:
            sequences = list(nested)
            for level in range(lod_level):
                if level:
                    sequences = list(chain.from_iterable(sequences))
                lod.append(offsets_of(np.fromiter(map(len, sequences), np.int64, len(sequences))))
        except TypeError:
            raise InvalidError(f"expected sequences nested {lod_level} deep around the rows") from None
        return cls(as_array(_joined(sequences, lod[-1]), dtype), lod)

    @classmethod
    def from_arrow(cls, array: Any, lod_level: int | None = None) -> Self:
        """View an Arrow array. Its lists become levels, and inner fixed-size lists the axes of a row.

        With `lod_level`, that many outer lists are levels, and each deeper one must have one length.
        """
        if lod_level is not None and (not isinstance(lod_level, int | np.integer) or lod_level < 0):
            raise InvalidError(f"lod_level must be a whole number from 0 up, but is {lod_level!r}")
        data, lod = arrow.from_arrow(array, lod_level)
        if lod_level is not None and len(lod) != lod_level:
            raise InvalidError(f"expected lists nested {lod_level} deep, but the Arrow array has {len(lod)}")
        return cls.trusted(data, lod)

    def to_arrow(self) -> Any:
        """An Arrow view: a large list for each level, and a fixed-size list for each axis of a row."""
        return arrow.to_arrow(np.asarray(self), self._lod)

    @classmethod
    def from_torch(cls, nested: Any) -> Self:
        """View a nested or plain PyTorch tensor, outside autograd. Gaps between sequences take a copy."""
        data, lod = pytorch.from_torch(nested)
        return cls.trusted(as_array(data), lod)

    def to_torch(self) -> Any:
        """A PyTorch view: a jagged nested tensor, or a plain one when dense. Read-only data is copied."""
        return pytorch.to_torch(self.data, self._lod)

    @property
    def lod(self) -> LoD:
        return self._lod

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def count(self) -> int:
        """The number of outermost sequences, or of rows when dense."""
        if not self.data.ndim:
            raise InvalidError("a 0-D tensor has no rows")
        return len(self._lod[0]) - 1 if self._lod else len(self.data)

    def take(self, indices: ArrayLike) -> Self:
        """The outermost sequences (rows when dense) at `indices`, copied in that order."""
        given = to_host(LoDTensor(indices).data)
        if given.dtype == bool:
            raise WrongTypeError("expected indices, but got a mask; pass np.flatnonzero(mask)")
        picked = as_array(given, np.int64).ravel()
        if picked.size and not 0 <= picked.min() <= picked.max() < self.count:
            bad = picked[(picked < 0) | (picked >= self.count)][0]
            raise OutOfRangeError(f"index {bad} is outside a tensor of {self.count} sequences")
        lod = []
        for offsets in self._lod:
            starts = offsets[picked]
            lod.append(frozen(offsets_of(offsets[picked + 1] - starts)))
            picked = ranges(starts, lod[-1])
        # NumPy's `take` is the faster gather, but it first copies the whole of a strided array.
        rows = self.data.take(picked, axis=0) if self.data.flags.c_contiguous else self.data[picked]
        return self.trusted(rows, tuple(lod))

    def __len__(self) -> int:
        if not self.data.ndim:
            raise WrongTypeError("a 0-D tensor has no length; take its value with float()")
        return self.count

    def __bool__(self) -> bool:
        """True even when empty, so that a kernel's `if ctx.grad("X"):` asks only whether there is one."""
        return True

    def __iter__(self) -> Iterator[Any]:
        return map(self._item, range(len(self)))

    def __getitem__(self, index: int | slice | ArrayLike) -> Any:
        """One outermost sequence, which is an array if no level is left; or a tensor of several.

        One sequence and a slice without a step are views. Other slices, indices and masks copy.
        """
        count = len(self)
        if isinstance(index, slice):
            picked = range(count)[index]
            if picked.step == 1:
                return self._between(picked.start, len(picked))
            return self.take(np.array(picked))
        if isinstance(index, tuple) or index is None or index is Ellipsis:
            raise WrongTypeError(
                "a LoDTensor is indexed by sequence alone; for other axes, index its `.data`"
            )
        given = to_host(LoDTensor(index).data)
        if given.dtype == bool:
            if given.shape != (count,):
                raise InvalidError(f"expected a mask of shape [{count}], but got {list(given.shape)}")
            return self.take(np.flatnonzero(given))
        given = as_array(given, np.int64)
        if given.ndim > 1:
            raise InvalidError(f"expected a list of indices, but got shape {list(given.shape)}")
        given = np.where((-count <= given) & (given < 0), given + count, given)
        return self._item(int(given)) if not given.ndim and 0 <= given < count else self.take(given)

    def _item(self, index: int) -> Any:
        if len(self._lod) > 1:
            one = self._between(index, 1)
            return self.trusted(one.data, one.lod[1:])
        return self.data[slice(*self._lod[0][index : index + 2]) if self._lod else index]

    def _between(self, start: int, count: int) -> Self:
        """A view of `count` outermost sequences."""
        lod, stop = [], start + count
        for offsets in self._lod:
            lod.append(frozen(offsets[start : stop + 1] - offsets[start]))
            start, stop = offsets.item(start), offsets.item(stop)
        return self.trusted(self.data[start:stop], tuple(lod))

    def tolist(self) -> Any:
        """The values as lists, nested by sequence."""
        items = to_host(self.data).tolist()
        for offsets in reversed(self._lod):
            items = [items[start:stop] for start, stop in pairwise(offsets.tolist())]
        return items

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(to_host(self.data), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        """The rows alone: DLPack has no place for a LoD."""
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.data.__dlpack_device__()

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __format__(self, spec: str) -> str:
        """A format such as `.3f` applies to the only element."""
        return format(self._number(), spec) if spec else str(self)

    def _number(self) -> float:
        if self.data.size != 1:
            raise WrongTypeError(f"only a tensor of one element is a number, but the shape is {self.shape}")
        return to_host(self.data).item()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data, self._lod)

    def __repr__(self) -> str:
        lod = f", lod=[{', '.join(map(show, self._lod))}]" if self._lod else ""
        return f"LoDTensor({np.array2string(np.asarray(self), separator=', ', prefix='LoDTensor(')}{lod})"


class NestedLists(LoDTensor):
    """A tensor read from lists, which do not say how many of their levels are sequences.

    `[[1, 2], [3, 4]]` is two rows or two sequences. The variable that it is fed to settles which.
    """

    __slots__ = ()


def unpacked(value: Any, lod_level: int | None = None) -> tuple[Any, LoD]:
    """Any library's tensor as something for `as_array`, and its checked LoD.

    `lod_level` settles what Arrow and NestedLists leave open: which of their lists are levels.
    """
    if isinstance(value, NestedLists) and lod_level is not None:
        return regrouped(value.data, value.lod, lod_level)
    if isinstance(value, LoDTensor):
        return value.data, value.lod
    if isinstance(value, np.ndarray | list) or is_instance(value, "cupy", "ndarray"):
        return value, ()
    if is_instance(value, "torch", "Tensor"):
        return pytorch.from_torch(value)
    if arrow.speaks_arrow(value):
        return arrow.from_arrow(value, lod_level)
    return pytorch.from_dlpack(value) if hasattr(value, "__dlpack__") else value, ()


def _joined(sequences: list[Any], offsets: Offsets) -> ArrayLike:
    """The rows of all sequences. Empty ones have no say in the dtype or the width."""
    for kind in set(map(type, sequences)):
        if issubclass(kind, str | bytes | Mapping | Set) and any(s for s in sequences if type(s) is kind):
            raise WrongTypeError(f"expected sequences of numbers, but one is a {kind.__name__}")
    first = next(filter(len, sequences), None)
    if first is None:
        return next((sequence for sequence in sequences if isinstance(sequence, np.ndarray)), [])
    if isinstance(first, list | tuple):
        if type(first[0]) in (int, float) and (numbers := _packed(sequences, offsets, first[0])) is not None:
            return numbers
        return list(chain.from_iterable(sequences))
    filled = list(filter(len, sequences))
    if set(map(type, filled)) != {np.ndarray}:
        filled = [_rows(sequence) for sequence in filled]
    try:
        return np.concatenate(filled)
    except (ValueError, TypeError) as error:
        raise InvalidError(f"all sequences must have rows of one shape: {error}") from None


def _rows(sequence: Any) -> Array:
    tensor = LoDTensor(sequence)
    if tensor.lod:
        raise InvalidError("expected sequences of rows, but one has a LoD of its own")
    return tensor.data


def _packed(sequences: list[Any], offsets: Offsets, example: float) -> np.ndarray | None:
    """Lists of numbers of the example's type, as one array; None if they hold anything else.

    `struct` reads Python's numbers several times as fast as NumPy. Blocks keep them in the cache.
    """
    code = "q" if type(example) is int else "d"
    numbers = np.empty(offsets[-1], np.int64 if code == "q" else np.float64)
    starts = np.unique(offsets.searchsorted(np.arange(0, len(numbers), _BLOCK))).tolist()
    with suppress(struct.error, TypeError):
        for start, stop in pairwise([*starts, len(sequences)]):
            flat: list[Any] = []
            deque(map(flat.extend, sequences[start:stop]), maxlen=0)  # a loop that runs in C
            layout = struct.Struct(f"{offsets[stop] - offsets[start]}{code}")
            partial(layout.pack_into, numbers.data, 8 * offsets.item(start))(*flat)  # `f(a, *b)` would copy b
        return numbers
    return None
