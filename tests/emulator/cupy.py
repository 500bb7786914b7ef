"""A stand-in for the part of CuPy that miniflow uses. With it, the real back end runs on the host."""

import ctypes
from types import SimpleNamespace

import numpy as np

from emulator import machine
from emulator.arrays import CUDARuntimeError, array, asarray, ndarray, on_device, synchronize

__all__ = ["array", "asarray", "cuda", "empty", "ndarray"]


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    value = getattr(np, name)
    return on_device(value) if callable(value) and not isinstance(value, type) else value


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def matmul(x, y, *, out=None):
    """Unlike NumPy's, it takes `out` only by name."""
    return on_device(np.matmul)(x, y, out=out)


class Stream:
    ptr = 0

    def record(self, event=None):
        return event or Event()

    def wait_event(self, event):
        pass

    def synchronize(self):
        synchronize()


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        pass

    def record(self, stream=None):
        pass

    def synchronize(self):
        synchronize()


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = device or 0

    def synchronize(self):
        synchronize()


class Module:
    def load(self, cubin):
        self.library = machine.load(cubin)

    def get_function(self, name):
        return SimpleNamespace(ptr=ctypes.addressof(ctypes.c_char.in_dll(self.library, f"{name}_entry")))


class PinnedMemoryPointer(bytearray):
    @property
    def ptr(self):
        return ctypes.addressof(ctypes.c_char.from_buffer(self))


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Module=Module,
    alloc_pinned_memory=PinnedMemoryPointer,
    Stream=Stream,
    get_current_stream=lambda: Stream(),
    driver=SimpleNamespace(
        CUDADriverError=CUDARuntimeError, ctxGetCurrent=lambda: 0, launchKernel=machine.machine().launch
    ),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        deviceSynchronize=synchronize,
        getDevice=lambda: 0,
        getDeviceCount=lambda: 1,
        setDevice=lambda device: None,
    ),
    nvrtc=SimpleNamespace(
        NVRTCError=CUDARuntimeError,
        compileProgram=lambda program, options: None,
        createProgram=lambda source, name, headers, include_names: source,
        destroyProgram=lambda program: None,
        getCUBIN=machine.compile_kernels,
        getSupportedArchs=lambda: (80, 90),
        getVersion=machine.version,
    ),
)
