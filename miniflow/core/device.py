"""Devices: where arrays live."""

import ctypes
from typing import Any

import numpy as np

from miniflow.core.dtypes import Array
from miniflow.core.errors import DeviceError

_DATA_FIELD = object.__basicsize__  # NumPy's C struct holds the data pointer right after the header
_pointer_at = ctypes.c_int64.from_address


class Device:
    """The CPU, and the interface of any device."""

    kind = name = "cpu"
    xp: Any = np
    stream: Any = None

    def allocate(self, size: int) -> Array:
        """`size` bytes with undefined contents, aligned to a cache line."""
        block = np.empty(size + 63, np.uint8)
        return block[-self.address(block) % 64 :][:size]

    def view(self, block: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """The start of a contiguous array's memory, as another array."""
        return np.ndarray(shape, dtype, block)

    def address(self, array: Array) -> int:
        return _pointer_at(id(array) + _DATA_FIELD).value  # `array.ctypes.data` takes five times as long

    def place(self, array: Array) -> Array:
        """The array on this device, contiguous and aligned; copied only if need be."""
        return np.require(to_host(array), requirements=["C", "A", "E"])

    def copy(self, array: Array) -> Array:
        """A copy on this device, in memory fit for kernels."""
        result = self.view(self.allocate(array.nbytes), array.shape, array.dtype)
        result[...] = to_host(array) if self.xp is np else self.place(array)
        return result


def to_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


CPU = Device()


def find_device(name: str) -> Device:
    if name == "cpu":
        return CPU
    raise DeviceError(f"the device must be 'cpu', but is {name!r}")
