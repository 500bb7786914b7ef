"""A stand-in for CuPy's arrays. Like them, these are not NumPy arrays and refuse to mix with any."""

import ctypes
from collections import deque

import numpy as np

from emulator.driver import call, checked, counts, get_current_stream

# Of NumPy's attributes and methods, those that CuPy's arrays have too. The first launch nothing.
VIEWING = (
    "T", "dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides", "ravel", "reshape",
    "squeeze", "swapaxes", "transpose", "view",
)  # fmt: skip
COMPUTING = (
    "all", "any", "argmax", "argmin", "argsort", "astype", "clip", "copy", "cumsum", "dot", "fill",
    "flatten", "max", "mean", "min", "nonzero", "prod", "repeat", "sort", "std", "sum", "take", "var",
)  # fmt: skip
WAITING = ("argsort", "flatnonzero", "nonzero", "sort", "unique")  # for a size, or inside Thrust

_freed = deque()  # memory that queued work may still use, oldest first


class Memory:
    """An allocation, full of NaN or -1."""

    def __init__(self, size):
        self.size = 0  # if the next line fails
        self.bytes = np.empty(size, np.uint8)
        self.ptr, self.size = self.bytes.ctypes.data, size
        self.__array_interface__ = self.bytes.__array_interface__
        ctypes.memset(self.ptr, 0xFF, size)
        if size:
            call("add_memory", self.ptr, size)

    def __del__(self):
        if self.size:
            _freed.append((self.ptr, call("free_memory", self.ptr), self.bytes))


def _allocate(size):
    while _freed:
        oldest = _freed.popleft()
        if not call("reclaim_memory", *oldest[:2]):
            _freed.appendleft(oldest)
            break
    return np.asarray(Memory(size))


def _memory_of(host):
    while isinstance(host, np.ndarray):
        host = host.base
    return host if isinstance(host, Memory) else None


class MemoryPointer:
    device_id = 0

    def __init__(self, host):
        self.mem = _memory_of(host)
        self.ptr = host.ctypes.data if self.mem.size else 0

    def memset_async(self, value, size, stream=None):
        checked("cuMemsetD8Async", self.ptr, value, size, (stream or get_current_stream()).ptr)


def wrap(value):
    """NumPy's result as CuPy's."""
    if not isinstance(value, np.ndarray | np.generic):
        return type(value)(map(wrap, value)) if type(value) in (tuple, list) else value
    array = object.__new__(ndarray)
    array._host = value
    if not _memory_of(value):
        strides = np.empty_like(value).strides
        array._host = np.ndarray(value.shape, value.dtype, _allocate(value.nbytes), strides=strides)
        array._host[...] = value
    return array


def unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, tuple | list):
        return type(value)(map(unwrap, value))
    return value._host if isinstance(value, ndarray) else value


def on_device(function):
    """A NumPy function, as CuPy would have it."""
    name = function.__name__

    def routine(*arguments, **keywords):
        arguments, keywords = unwrap(arguments), {key: unwrap(value) for key, value in keywords.items()}
        index = arguments[-1] if name == "__getitem__" else ()
        arrays = [
            part for part in (index if type(index) is tuple else [index]) if isinstance(part, np.ndarray)
        ]
        launches = name not in VIEWING and (name != "__getitem__" or arrays)
        checked("library_call" if launches else "catch_up", get_current_stream().ptr)
        if name in WAITING or any(part.dtype == bool for part in arrays):
            get_current_stream().synchronize()
        with np.errstate(all="ignore"):
            return wrap(function(*arguments, **keywords))

    return routine


class ndarray:
    __slots__ = ("_host",)
    __array_ufunc__ = __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None):
        if memptr is None:
            self._host = np.ndarray(shape, dtype, _allocate(np.empty(shape, dtype).nbytes))
        else:
            offset = memptr.ptr and memptr.ptr - memptr.mem.ptr
            self._host = np.ndarray(shape, dtype, np.asarray(memptr.mem), offset)

    @property
    def data(self):
        return MemoryPointer(self._host)

    @property
    def __cuda_array_interface__(self):
        return self._host.__array_interface__

    def __getattr__(self, name):
        if name not in VIEWING + COMPUTING:
            raise AttributeError(f"the emulator's arrays have no {name!r}; if CuPy's do, add it to arrays.py")
        value = getattr(self._host, name)
        return on_device(value) if callable(value) else wrap(value)

    def get(self):
        counts().copies += 1
        get_current_stream().synchronize()
        return self._host.copy()

    def __len__(self):
        return len(self._host)

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __reduce__(self):
        return array, (self.get(),)

    def __repr__(self):
        return repr(self.get())


def _add_operators():
    binary = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
    binary += ["and", "or", "xor", "lshift", "rshift"]
    others = ["lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "getitem", "setitem"]
    for name in [prefix + name for name in binary for prefix in ("", "r", "i")] + others:
        setattr(ndarray, f"__{name}__", on_device(getattr(np.ndarray, f"__{name}__")))
    for kind in (bool, int, float):
        setattr(ndarray, f"__{kind.__name__}__", lambda self, kind=kind: kind(self.get()))


_add_operators()


def array(source, dtype=None, copy=True, order="K", *, blocking=False):
    if isinstance(source, ndarray):
        return on_device(np.array)(source, dtype, order=order)
    result = np.array(source, dtype, order=order)
    counts().copies += 1
    if blocking:
        get_current_stream().synchronize()
    return wrap(result.astype(result.dtype.newbyteorder("="), copy=False))


def asarray(source, dtype=None):
    return source if isinstance(source, ndarray) and dtype in (None, source.dtype) else array(source, dtype)
