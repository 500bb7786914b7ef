"""Devices: where arrays live."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from miniflow.core.dtypes import Array
from miniflow.core.errors import DeviceError, OutOfMemoryError

F = TypeVar("F", bound=Callable[..., Any])

# NumPy's C struct holds the data pointer right after the object's header. This views all memory as words,
# shifted by that much, because `array.ctypes.data` would take longer than a small kernel.
_AFTER_HEADER = memoryview((ctypes.c_char * 2**62).from_address(object.__basicsize__)).cast("B").cast("q")


class Device:
    """The CPU, and the interface of any device."""

    kind = name = "cpu"
    xp: Any = np

    @property
    def stream(self) -> Any:
        return None

    def entering(self, function: F) -> F:
        """`function`, made to run with this device current and to raise its faults as MiniflowErrors."""
        return function

    def synchronize(self) -> None:
        """Wait until the last run's work on this device is done."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        try:
            return self.xp.empty(shape, dtype)
        except (MemoryError, ValueError, OverflowError):
            size = math.prod(shape) * dtype.itemsize / 2**30
            raise OutOfMemoryError(
                f"no memory on {self.name} for {size:.3g} GiB; use smaller batches"
            ) from None

    def allocate(self, size: int) -> Array:
        """`size` bytes with undefined contents, aligned to a cache line."""
        block = self.empty((size + 63,), np.dtype("uint8"))
        return block[-self.address(block) % 64 :][:size]

    def view(self, block: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """The start of a contiguous array's memory, as another array."""
        return np.ndarray(shape, dtype, block)

    def aligned(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """An array with undefined contents, aligned to a cache line."""
        return self.view(self.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)

    def address(self, array: Array) -> int:
        return _AFTER_HEADER[id(array) >> 3]

    def holds(self, array: Array) -> bool:
        """Whether kernels can read this array where it is."""
        return type(array) is np.ndarray and (flags := array.flags).c_contiguous and flags.aligned

    def place(self, array: Array) -> Array:
        """The array on this device, contiguous and aligned; copied only if need be."""
        return np.require(to_host(array), requirements=["C", "A", "E"])

    def copy(self, array: Array) -> Array:
        """An aligned copy on this device."""
        result = self.aligned(array.shape, array.dtype)
        result[...] = to_host(array)
        return result


def to_host(array: Array) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    try:
        return array.get()
    except RuntimeError as error:  # a run may return before its kernels end
        raise DeviceError(f"the GPU failed: {error}") from error


CPU = Device()

if CPU.address(_probe := np.empty(2)[1:]) != _probe.ctypes.data:
    raise DeviceError(f"NumPy {np.__version__} does not keep an array's address where miniflow expects it")
