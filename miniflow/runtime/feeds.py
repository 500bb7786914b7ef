"""Checks and converts what the user feeds, and binds its sizes."""

from typing import Any

import numpy as np

from miniflow.core.device import CPU, Device
from miniflow.core.dtypes import Array, as_array
from miniflow.core.errors import InvalidError, MiniflowError
from miniflow.core.lod import LoD
from miniflow.core.tensor import LoDTensor, unpacked
from miniflow.core.variable import Variable
from miniflow.jit.tensor import Storage
from miniflow.runtime.frame import Frame


class Feed:
    """Calling it binds this run's value of one feed."""

    def __init__(self, variable: Variable, storage: Storage, frame: Frame) -> None:
        self.variable, self.storage, self.frame = variable, storage, frame
        self.name, self.dtype = variable.name, np.dtype(variable.dtype)
        frame.slot(storage)
        self.on_host = frame.host_slot(storage)
        levels = variable.rows.levels if variable.dims else ()
        self.set_levels = [frame.offsets_setter(level) for level in levels]
        self.sequences = frame.slot(levels[0].parent) if levels else 0
        self.axes = [(dim.size, frame.slot(dim)) for dim in variable.dims]

    def __call__(self) -> None:
        value = self.frame.fed[self.name]
        array, lod = (value.data, value._lod) if type(value) is LoDTensor else (value, ())
        try:
            if not (self.home_of(array).holds(array) and array.dtype is self.dtype):
                array, lod = self.converted(value)
            self.bind_sizes(array.shape, lod)
        except MiniflowError as error:
            raise error.at(f"feed {self.name!r} (declared at {self.variable.location})") from None
        if isinstance(array, np.ndarray):  # the tape uploads it, if the device is not the host
            self.frame.arrays[self.storage], self.frame.words[self.on_host] = array, CPU.address(array)
        else:
            self.frame.words[self.on_host] = 0
            self.frame.set_array(self.storage, array)
        self.frame.fed[self.name] = LoDTensor.trusted(array, lod)  # binding it again converts nothing

    def home_of(self, array: Array) -> Device:
        return CPU if isinstance(array, np.ndarray) else self.frame.device

    def converted(self, value: Any) -> tuple[Array, LoD]:
        if self.set_levels and isinstance(value, list | tuple):
            value = self.from_lists(value)
        array, lod = unpacked(value, len(self.set_levels))
        array = as_array(array, self.dtype)
        if array.shape == (0,) and len(self.axes) > 1:  # an empty list cannot show its width
            array = array.reshape(0, *(size or 0 for size, _ in self.axes[1:]))
        return self.home_of(array).place(array), lod

    def from_lists(self, nested: Any) -> LoDTensor:
        """Lists for a ragged variable are its sequences, if they nest deeply enough to be."""
        tensor = LoDTensor.from_sequences(nested, len(self.set_levels))
        if tensor.data.size and tensor.data.ndim != len(self.axes):
            raise InvalidError(
                "expected lists of sequences, but got lists that hold only rows; feed a LoDTensor"
            )
        return tensor

    def bind_sizes(self, shape: tuple[int, ...], lod: LoD) -> None:
        words = self.frame.words
        if len(lod) != len(self.set_levels):
            hint = "declare it with lod_level, or feed its .data" if lod else "feed a LoDTensor"
            raise InvalidError(f"expected lod_level {len(self.set_levels)}, but got {len(lod)}; {hint}")
        fits = len(shape) == len(self.axes)
        for size, (fixed, slot) in zip(shape, self.axes, strict=False):
            if fixed is None:
                words[slot] = size
            elif fixed != size:
                fits = False
        if not fits:
            raise InvalidError(f"expected shape {list(self.variable.shape)}, but got {list(shape)}")
        if lod:
            if lod[-1].item(-1) != shape[0]:
                raise InvalidError(f"its LoD covers {lod[-1][-1]} rows, but its data has {shape[0]}")
            words[self.sequences] = len(lod[0]) - 1
            for set_level, offsets in zip(self.set_levels, lod, strict=True):
                set_level(offsets)
