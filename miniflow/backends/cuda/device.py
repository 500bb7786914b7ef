"""An NVIDIA GPU as a device, through CuPy."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Any

import numpy as np

from miniflow.backends.cuda.driver import OUT_OF_MEMORY, error_of
from miniflow.core.device import Device, F
from miniflow.core.dtypes import Array
from miniflow.core.errors import DeviceError, MiniflowError


def find_gpu(number: int) -> Gpu:
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            "CUDA needs CuPy: install miniflow's extra `cuda12` or `cuda13` to match the driver, "
            f"as in `pip install '.[cuda12]'` ({error})"
        ) from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"no GPU can be used ({error}); check that `nvidia-smi` lists one, and that its driver "
            "supports this CuPy's CUDA version, or use the device 'cpu'"
        ) from error
    if number >= count:
        raise DeviceError(
            f"there is no device 'cuda:{number}': this process sees {count}, numbered from 0; "
            "check CUDA_VISIBLE_DEVICES"
        )
    return _gpu(cupy, number)


@functools.cache
def _gpu(cupy: Any, number: int) -> Gpu:
    return Gpu(cupy, number)


class Gpu(Device):
    """Work goes to the calling thread's current CuPy stream."""

    kind = "cuda"

    def __init__(self, cupy: Any, number: int) -> None:
        self.xp, self.number, self.name = cupy, number, f"cuda:{number}"
        self.runtime = cupy.cuda.runtime
        self._last_stream: Any = None  # it is behind the work of all runs that have returned
        self._switching = threading.Lock()

    @property
    def stream(self) -> Any:
        return self.xp.cuda.get_current_stream()

    def entering(self, function: F) -> F:
        runtime, driver = self.runtime, self.xp.cuda.driver

        def entered(*arguments: Any) -> Any:
            outer = runtime.getDevice()
            had_context = outer != self.number and driver.ctxGetCurrent()
            try:
                runtime.setDevice(self.number)  # which also gives a new thread the context that launches need
                self._follow_stream()
                try:
                    return function(*arguments)
                finally:
                    self._follow_stream()  # another thread's may have become the last meanwhile
            except MiniflowError:
                raise
            except (MemoryError, runtime.CUDARuntimeError, driver.CUDADriverError) as error:
                code = OUT_OF_MEMORY if isinstance(error, MemoryError) else error.status
                raise error_of(self.name, code, error) from error
            finally:
                # A thread starts on GPU 0, and since CUDA 12 going back to it would make a context there.
                if had_context:
                    runtime.setDevice(outer)

        return entered  # type: ignore[return-value]

    def synchronize(self) -> None:
        if self._last_stream is not None:
            self.entering(self._last_stream.synchronize)()

    def _follow_stream(self) -> None:
        """A run may return before its kernels end, so one on another stream must queue behind them."""
        with self._switching:
            stream, last = self.stream, self._last_stream
            if last is not None and last.ptr != stream.ptr:
                stream.wait_event(last.record())
            self._last_stream = stream

    def allocate(self, size: int) -> Array:
        return self.xp.empty(size, np.uint8)

    def view(self, block: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return self.xp.ndarray(shape, dtype, block.data)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def holds(self, array: Array) -> bool:
        """Kernels take every tensor to start on a 16-byte boundary."""
        if not (isinstance(array, self.xp.ndarray) and array.flags.c_contiguous):
            return False
        pointer = array.data
        return pointer.device_id == self.number and not pointer.ptr % 16

    def place(self, array: Array) -> Array:
        return array if self.holds(array) else self.copy(array)

    def copy(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return self.xp.array(array, order="C", blocking=True)
        return self.xp.array(array, order="C")


class Pinned:
    """Page-locked host memory, which a GPU can copy from or to while the host goes on."""

    def __init__(self, gpu: Gpu, size: int, copied: Any) -> None:
        """The event `copied` must be recorded after each copy."""
        memory = gpu.xp.cuda.alloc_pinned_memory(size)
        self.address: int = memory.ptr
        weakref.finalize(self, _release, copied, memory, gpu.runtime.CUDARuntimeError).atexit = False


def _release(copied: Any, memory: Any, fault: type[Exception]) -> None:
    """Keeps `memory` out of CuPy's pool until the GPU has done with it."""
    with contextlib.suppress(fault):  # it stays on the device, for the next call to report
        copied.synchronize()
