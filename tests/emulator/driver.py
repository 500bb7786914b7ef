"""driver.cpp, for Python."""

import ctypes
import functools
import threading

from emulator import machine

_current = threading.local()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        meaning = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(meaning))
        super().__init__(f"error {status}: {meaning.value.decode()}")
        self.status = status


class Counts(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("launches", "library_calls", "copies", "waits"))


@functools.cache
def library():
    machine.support_library("machine.cpp", ctypes.RTLD_GLOBAL)
    loaded = machine.support_library("driver.cpp", ctypes.RTLD_GLOBAL)
    for name in "new_stream", "new_event", "free_memory":
        getattr(loaded, name).restype = ctypes.c_uint64
    loaded.reclaim_memory.restype = ctypes.c_bool
    return loaded


def counts():
    """Since the process began."""
    return Counts.in_dll(library(), "counts")


def call(name, *words):
    return getattr(library(), name)(*map(ctypes.c_uint64, words))


def checked(name, *words):
    """As a call of CUDA's runtime, which makes a context current if the thread has none."""
    call("make_context_current")
    if status := call(name, *words):
        raise CUDARuntimeError(status)


def get_current_stream():
    return getattr(_current, "stream", Stream.null)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.ptr = call("new_event")

    def __del__(self):
        call("delete_event", self.ptr)

    def record(self, stream=None):
        checked("cuEventRecord", self.ptr, (stream or get_current_stream()).ptr)

    def synchronize(self):
        checked("cuEventSynchronize", self.ptr)


class Stream:
    """No two wait for each other, as if all were non-blocking."""

    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else call("new_stream")

    def __enter__(self):
        self._outer, _current.stream = get_current_stream(), self
        return self

    def __exit__(self, *_):
        _current.stream = self._outer

    def record(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        checked("cuStreamWaitEvent", self.ptr, event.ptr, 0)

    def synchronize(self):
        checked("cuStreamSynchronize", self.ptr)


Stream.null = Stream(null=True)


class PinnedMemoryPointer(bytearray):
    def __init__(self, size):
        super().__init__(size)
        self.ptr = ctypes.addressof(ctypes.c_char.from_buffer(self))
        call("pin", self.ptr, size)

    def __del__(self):
        call("unpin", self.ptr)
