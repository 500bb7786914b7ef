"""LoDTensor: an array whose rows are cut into sequences."""

from collections.abc import Iterable
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from miniflow.core.dtypes import Array, as_array
from miniflow.core.errors import InvalidError, OutOfRangeError, WrongTypeError
from miniflow.core.lod import LoD, checked_lod, frozen, integer_levels, offsets_of, ranges, show


class LoDTensor:
    """Sequences of different lengths, stored back to back without padding.

    `lod` holds levels of offsets, outermost first. The last level indexes the rows of `array`, and
    each other level indexes the sequences of the next. The array is not copied.
    """

    __slots__ = ("_lod", "data")

    def __init__(self, array: ArrayLike, lod: Iterable[ArrayLike] = ()) -> None:
        self.data: Array = as_array(array.data if isinstance(array, LoDTensor) else array)
        self._lod = checked_lod(lod, self.data.shape)
        if isinstance(array, LoDTensor) and not self._lod:
            self._lod = array.lod

    @classmethod
    def trusted(cls, data: Array, lod: LoD = ()) -> Self:
        """Wrap an array and frozen offsets that are known to fit, checking nothing."""
        tensor = object.__new__(cls)
        tensor.data, tensor._lod = data, lod
        return tensor

    @classmethod
    def from_lengths(cls, array: ArrayLike, levels: Iterable[ArrayLike]) -> Self:
        """Build from each level's sequence lengths, outermost first."""
        all_lengths = integer_levels(levels)
        for lengths in all_lengths:
            if lengths.size and lengths.min() < 0:
                raise InvalidError(f"lengths cannot be negative, but are {show(lengths)}")
        return cls(array, [offsets_of(lengths) for lengths in all_lengths])

    @classmethod
    def from_sequences(
        cls, nested: Iterable[Any], lod_level: int = 1, dtype: DTypeLike | None = None
    ) -> Self:
        """Build from lists or arrays nested `lod_level` deep, around the rows."""
        if not isinstance(lod_level, int) or lod_level < 1:
            raise InvalidError(f"lod_level must be a whole number from 1 up, but is {lod_level!r}")
        lod = []
        try:
            sequences = list(nested)
            for level in range(lod_level):
                if level:
                    sequences = list(chain.from_iterable(sequences))
                lod.append(offsets_of(np.fromiter(map(len, sequences), np.int64, len(sequences))))
        except TypeError:
            raise InvalidError(f"expected sequences nested {lod_level} deep around the rows") from None
        return cls(as_array(_joined(sequences), dtype), lod)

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
        return len(self._lod[0]) - 1 if self._lod else len(self.data)

    def take(self, indices: ArrayLike) -> Self:
        """The outermost sequences (rows when dense) at `indices`, copied in that order."""
        picked = as_array(indices, np.int64).ravel()
        if picked.size and not 0 <= picked.min() <= picked.max() < self.count:
            bad = picked[(picked < 0) | (picked >= self.count)][0]
            raise OutOfRangeError(f"index {bad} is outside a tensor of {self.count} sequences")
        lod = []
        for offsets in self._lod:
            starts = offsets[picked]
            lod.append(frozen(offsets_of(offsets[picked + 1] - starts)))
            picked = ranges(starts, lod[-1])
        return self.trusted(self.data.take(picked, axis=0), tuple(lod))

    def tolist(self) -> Any:
        """The values as lists, nested by sequence."""
        items = self.data.tolist()
        for offsets in reversed(self._lod):
            items = [items[start:stop] for start, stop in pairwise(offsets.tolist())]
        return items

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        host = self.data if isinstance(self.data, np.ndarray) else self.data.get()
        return np.asarray(host, dtype, copy=copy)

    def __float__(self) -> float:
        if self.data.size != 1:
            raise WrongTypeError(f"only a tensor of one element is a number, but the shape is {self.shape}")
        return float(self.data.item())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data, self._lod)

    def __repr__(self) -> str:
        lod = f", lod=[{', '.join(map(show, self._lod))}]" if self._lod else ""
        return f"LoDTensor({np.array2string(np.asarray(self), separator=', ', prefix='LoDTensor(')}{lod})"


def _joined(sequences: list[Any]) -> ArrayLike:
    """The rows of all sequences. Empty ones have no say in the dtype or the width."""
    filled = list(filter(len, sequences)) or [s for s in sequences if isinstance(s, np.ndarray)][:1]
    if not filled or not isinstance(filled[0], np.ndarray):
        return list(chain.from_iterable(filled))
    try:
        return np.concatenate(filled)
    except (ValueError, TypeError) as error:
        raise InvalidError(f"all sequences must have rows of one shape: {error}") from None
