"""The functions of NVIDIA's driver that a tape calls, by address.

CuPy's streams, events, kernels and memory are the driver's own handles, in the context that it makes current.
"""

import ctypes
import functools

from miniflow.core.errors import DeviceError, MiniflowError, OutOfMemoryError

# cuda.h turns the copies' plain names into these. The symbols without `_v2` take 32-bit addresses, and those
# that end in `_ptsz` would read CuPy's stream 0 as another stream.
FUNCTIONS = (
    "cuLaunchKernel",
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuEventRecord",
    "cuEventSynchronize",
)
OUT_OF_MEMORY = 2  # the code of both the driver and the runtime


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def error_of(device: str, code: int, words: object) -> MiniflowError:
    """A GPU reports a fault at whichever call comes next, so the error names no op."""
    if code == OUT_OF_MEMORY:
        advice = "use smaller batches, or free other arrays and executors on this GPU"
        return OutOfMemoryError(f"{device}: {words}; {advice}")
    return DeviceError(f"{device} failed: {words}")


def describe(code: int) -> str:
    name, meaning = ctypes.c_char_p(), ctypes.c_char_p()
    library().cuGetErrorName(code, ctypes.byref(name))
    library().cuGetErrorString(code, ctypes.byref(meaning))
    if not (name.value and meaning.value):
        return f"code {code}"
    return f"{name.value.decode()}: {meaning.value.decode()}"
