"""A stand-in for CuPy's arrays. Like them, these are not NumPy arrays and refuse to mix with any."""

import ctypes
import weakref

import numpy as np

from emulator.machine import machine

_known = set()  # addresses of the allocations that the machine has been told of


class CUDARuntimeError(RuntimeError):
    status = 700


def synchronize():
    if fault := machine().first_fault():
        raise CUDARuntimeError(f"the emulator found {fault.decode()}")


def _forget(address):
    _known.discard(address)
    machine().freed(address)


class MemoryPointer:
    device_id = 0

    def __init__(self, array):
        self.mem = array
        while isinstance(self.mem.base, np.ndarray):
            self.mem = self.mem.base
        start = self.mem.ctypes.data
        self.ptr = array.ctypes.data if self.mem.size else 0
        self.offset = array.ctypes.data - start
        if self.mem.size and start not in _known:
            _known.add(start)
            machine().allocated(start, self.mem.nbytes)
            weakref.finalize(self.mem, _forget, start)

    def _fitting(self, size):
        assert self.offset + size <= self.mem.nbytes
        return size

    def copy_from_host_async(self, mem, size, stream=None):
        ctypes.memmove(self.ptr, mem, self._fitting(size))

    def copy_to_host_async(self, mem, size, stream=None):
        ctypes.memmove(mem, self.ptr, self._fitting(size))

    def memset_async(self, value, size, stream=None):
        ctypes.memset(self.ptr, value, self._fitting(size))


def wrap(value):
    if isinstance(value, np.ndarray | np.generic):
        array = object.__new__(ndarray)
        array._host = np.asarray(value)
        return array
    return tuple(map(wrap, value)) if isinstance(value, tuple) else value


def unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, tuple | list):
        return type(value)(map(unwrap, value))
    return value._host if isinstance(value, ndarray) else value


def on_device(function):
    """A NumPy function, as CuPy would have it."""

    def call(*arguments, **keywords):
        with np.errstate(all="ignore"):
            return wrap(
                function(*unwrap(arguments), **{key: unwrap(value) for key, value in keywords.items()})
            )

    return call


class ndarray:
    __slots__ = ("_host",)
    __array_ufunc__ = __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None):
        if memptr is None:
            self._host = np.empty(shape, dtype)
            ctypes.memset(self._host.ctypes.data, 0xFF, self._host.nbytes)  # NaN, or -1
        else:
            self._host = np.ndarray(shape, dtype, memptr.mem, memptr.offset)

    @property
    def data(self):
        return MemoryPointer(self._host)

    @property
    def __cuda_array_interface__(self):
        return self._host.__array_interface__

    def __getattr__(self, name):
        if name.startswith("_") or name == "ctypes":
            raise AttributeError(name)
        value = getattr(self._host, name)
        return on_device(value) if callable(value) else wrap(value)

    def get(self):
        synchronize()
        return self._host.copy()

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
    binary = [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "matmul",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ]
    others = ["lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "len", "getitem", "setitem"]
    for name in [prefix + name for name in binary for prefix in ("", "r", "i")] + others:
        setattr(ndarray, f"__{name}__", on_device(getattr(np.ndarray, f"__{name}__")))
    for kind in (bool, int, float):
        setattr(ndarray, f"__{kind.__name__}__", lambda self, kind=kind: kind(self.get()))


_add_operators()


def array(source, dtype=None, copy=True, order="K", *, blocking=False):
    result = np.array(source._host if isinstance(source, ndarray) else source, dtype, order=order)
    return wrap(result.astype(result.dtype.newbyteorder("="), copy=False))


def asarray(source, dtype=None):
    return source if isinstance(source, ndarray) and dtype in (None, source.dtype) else array(source, dtype)
