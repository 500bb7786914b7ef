"""A stand-in for the part of CuPy that miniflow uses. With it, the real back end runs on the host."""

import ctypes
from types import SimpleNamespace

import numpy as np

from emulator import driver, machine
from emulator.arrays import array, asarray, ndarray, on_device

__all__ = ["array", "asarray", "cuda", "empty", "ndarray"]

# NumPy's names that CuPy has too.
TYPES = ("bool_", "dtype", "float32", "float64", "inf", "int32", "int64", "nan", "newaxis", "pi", "uint8")
ROUTINES = (
    "abs", "add", "arange", "argmax", "argsort", "clip", "concatenate", "copyto", "cos", "cumsum", "diff",
    "divide", "dot", "exp", "flatnonzero", "full", "full_like", "isfinite", "isnan", "log", "log1p", "max",
    "maximum", "mean", "median", "min", "minimum", "multiply", "nonzero", "ones", "ones_like", "repeat",
    "searchsorted", "sign", "sin", "sort", "sqrt", "square", "stack", "subtract", "sum", "take", "tanh",
    "unique", "where", "zeros", "zeros_like",
)  # fmt: skip


def __getattr__(name):
    if name not in TYPES + ROUTINES:
        raise AttributeError(f"the emulator has no cupy.{name}; if CuPy does, add it to emulator/cupy.py")
    return getattr(np, name) if name in TYPES else on_device(getattr(np, name))


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def matmul(x, y, *, out=None):
    """Unlike NumPy's, it takes `out` only by name."""
    return on_device(np.matmul)(x, y, out=out)


def _synchronize():
    driver.checked("cuCtxSynchronize")


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = device or 0

    def synchronize(self):
        _synchronize()


class Module:
    def load(self, cubin):
        self.library = machine.load(cubin)

    def get_function(self, name):
        return SimpleNamespace(ptr=ctypes.addressof(ctypes.c_char.in_dll(self.library, f"{name}_entry")))


cuda = SimpleNamespace(
    Device=Device,
    Event=driver.Event,
    Module=Module,
    alloc_pinned_memory=driver.PinnedMemoryPointer,
    Stream=driver.Stream,
    get_current_stream=driver.get_current_stream,
    driver=SimpleNamespace(CUDADriverError=driver.CUDARuntimeError, ctxGetCurrent=lambda: 0),
    runtime=SimpleNamespace(
        CUDARuntimeError=driver.CUDARuntimeError,
        deviceSynchronize=_synchronize,
        getDevice=lambda: 0,
        getDeviceCount=lambda: 1,
        setDevice=lambda device: driver.call("make_context_current"),
    ),
    nvrtc=SimpleNamespace(
        NVRTCError=driver.CUDARuntimeError,
        compileProgram=lambda program, options: None,
        createProgram=lambda source, name, headers, include_names: source,
        destroyProgram=lambda program: None,
        getCUBIN=machine.compile_kernels,
        getSupportedArchs=lambda: (80, 90),
        getVersion=machine.version,
    ),
)
