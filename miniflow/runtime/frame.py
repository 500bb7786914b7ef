"""The frame: every size, address and number that a plan's kernels read, in one block of words."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from miniflow.core.device import Device, to_host
from miniflow.core.dims import Dim, OffsetsOf
from miniflow.core.dtypes import Array
from miniflow.core.lod import LoD, Offsets
from miniflow.core.tensor import LoDTensor
from miniflow.jit.backend import STATUS
from miniflow.jit.steps import Number, Storage, Tensor
from miniflow.jit.symbols import Source


@dataclass(frozen=True)
class WithLoD:
    """An argument of a call that should arrive as a LoDTensor."""

    tensor: Tensor
    is_input: bool


class Frame:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.words = array("q", [0] * STATUS)
        self.arrays: dict[Storage, Array] = {}  # what holds each storage's memory
        self.offsets: dict[Dim, Offsets] = {}  # on the host
        self._placed_offsets: dict[Dim, Array] = {}
        self._slots: dict[Source, int] = {}

    def slot(self, source: Source) -> int:
        """The index of the word that holds a size, an address or a number."""
        if isinstance(source, Number):
            self.words.append(source.word)
            return len(self.words) - 1
        if source not in self._slots:
            self._slots[source] = len(self.words)
            self.words.append((source.size or 0) if isinstance(source, Dim) else 0)
        return self._slots[source]

    def set_array(self, storage: Storage, array: Array) -> None:
        self.arrays[storage] = array
        self.words[self._slots[storage]] = self.device.address(array)

    def offsets_setter(self, dim: Dim) -> Callable[[Offsets], None]:
        words, size, address, device = self.words, self.slot(dim), self.slot(dim.offsets), self.device
        upload = None if device.xp is np else device.uploader()

        def set_offsets(offsets: Offsets) -> None:
            self.offsets[dim] = offsets
            self._placed_offsets[dim] = placed = upload(offsets) if upload else offsets
            words[size], words[address] = offsets.item(-1), device.address(placed)

        return set_offsets

    def sizes(self, dims: Sequence[Dim]) -> Callable[[Any], tuple[int, ...]]:
        """A function from the words to these sizes."""
        slots = [self.slot(dim) for dim in dims]
        if len(slots) > 1:
            return itemgetter(*slots)
        return (lambda words: (words[slots[0]],)) if slots else lambda _: ()

    def lod(self, dims: Sequence[Dim]) -> LoD:
        return tuple([self.offsets[level] for level in dims[0].levels]) if dims else ()

    def host_getter(self, item: Any) -> Callable[[], Any]:
        get = self.getter(item)
        return (lambda: to_host(get())) if isinstance(item, Tensor) and self.device.xp is not np else get

    def getter(self, item: Any) -> Callable[[], Any]:
        """A function that gives the current value of a call's argument."""
        words, arrays = self.words, self.arrays
        match item:
            case Dim():
                slot = self.slot(item)
                return lambda: words[slot]
            case OffsetsOf(dim):
                return lambda: self.offsets[dim]
            case WithLoD(tensor):
                data = self.getter(tensor)
                return lambda: LoDTensor.trusted(data(), self.lod(tensor.dims))
            case Tensor(storage, dims):
                if dims == storage.dims and storage.kind not in ("temporary", "table"):
                    return partial(arrays.__getitem__, storage)
                view, shape, dtype = self.device.view, self.sizes(dims), np.dtype(storage.dtype)
                return lambda: view(arrays[storage], shape(words), dtype)
        return lambda: item
