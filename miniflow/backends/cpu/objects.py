"""Python's and NumPy's objects for native code that holds the GIL, in the kernel language.

An object is its address. `api` is the address of a block that starts with `api_words`. Every helper lends
what it returns: a list keeps each new object alive until `let_go`. So no caller counts references, and a
failed `require` leaks nothing. If a function has set an exception, ctypes raises it.
"""

import ctypes
import functools

import numpy as np

from miniflow.backends.cpu.intrinsics import invoke, peek
from miniflow.core.dims import MAX_SIZE
from miniflow.core.tensor import LoDTensor
from miniflow.jit.function import helper
from miniflow.jit.language import require

# Offsets in bytes: of an object's type, and of the fields of NumPy's `PyArrayObject_fields`.
HEAD = object.__basicsize__
TYPE = HEAD - 8
DATA, NDIM, SHAPE, _, _, DTYPE, FLAGS = range(HEAD, HEAD + 56, 8)
CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400
C_INT = 2**32 - 1  # the bits of a word that a C `int` fills

_PYTHON_FUNCTIONS = (
    *("Py_IncRef", "Py_DecRef", "PyObject_GetAttr", "PyObject_SetAttr", "PyType_GenericAlloc"),
    *("PyDict_GetItem", "PyDict_SetItem", "PyList_Size", "PyList_Append", "PyList_SetSlice"),
    *("PyTuple_New", "PyTuple_Size", "PyTuple_GetItem", "PyTuple_SetItem", "PyBytes_FromStringAndSize"),
    *("PyEval_SaveThread", "PyEval_RestoreThread"),
)
_NUMPY_FUNCTIONS = {"PyArray_Empty": 184, "PyArray_FromBuffer": 74, "PyArray_Newshape": 135}  # in its table
_OBJECTS = {
    "tuple": tuple,
    "ndarray": np.ndarray,
    "int64": np.dtype(np.int64),
    "LoDTensor": LoDTensor,
    "data": "data",
    "_lod": "_lod",
}
# The block's first three words are for `require`, as in a frame.
_AT = {name: 8 * i for i, name in enumerate([*_PYTHON_FUNCTIONS, *_NUMPY_FUNCTIONS, *_OBJECTS, "kept"], 3)}
API_SIZE = _AT["kept"] + 8


def api_words(kept: list[object]) -> list[int]:
    return [0, 0, 0, *_functions(), *map(id, _OBJECTS.values()), id(kept)]


@functools.cache
def _functions() -> list[int]:
    from numpy._core._multiarray_umath import _ARRAY_API

    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(_ARRAY_API, None)
    python = (ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in _PYTHON_FUNCTIONS)
    return [*python, *(table[index] for index in _NUMPY_FUNCTIONS.values())]


@helper
def named(api: int, name: str) -> int:
    """One of the functions or objects above."""
    return peek(api + _AT[name])


@helper
def check(status: int) -> None:
    """For a function that returns an `int`, which is 0 on success."""
    require(status & C_INT == 0, "")


@helper
def kept(api: int, new: int) -> int:
    """Turn a new reference, or NULL, into a borrowed one."""
    require(new != 0, "")
    status = invoke(named(api, "PyList_Append"), named(api, "kept"), new)
    invoke(named(api, "Py_DecRef"), new)
    check(status)
    return new


@helper
def let_go(api: int) -> None:
    check(invoke(named(api, "PyList_SetSlice"), named(api, "kept"), 0, MAX_SIZE, 0))


@helper
def given_away(api: int, item: int) -> int:
    """For an argument whose reference a function steals."""
    invoke(named(api, "Py_IncRef"), item)
    return item


@helper
def call_without_gil(api: int, function: int, argument: int) -> None:
    thread = invoke(named(api, "PyEval_SaveThread"))
    invoke(function, argument)
    invoke(named(api, "PyEval_RestoreThread"), thread)


@helper
def is_a(api: int, item: int, name: str) -> bool:
    """Exactly of this type: a subclass may mean something else."""
    return peek(item + TYPE) == named(api, name)


@helper
def attribute(api: int, owner: int, name: str) -> int:
    return kept(api, invoke(named(api, "PyObject_GetAttr"), owner, named(api, name)))


@helper
def look_up(api: int, mapping: int, key: int) -> int:
    value = invoke(named(api, "PyDict_GetItem"), mapping, key)
    require(value != 0, "")
    return value


@helper
def put(api: int, mapping: int, key: int, value: int) -> None:
    check(invoke(named(api, "PyDict_SetItem"), mapping, key, value))


@helper
def append(api: int, items: int, item: int) -> None:
    check(invoke(named(api, "PyList_Append"), items, item))


@helper
def list_length(api: int, items: int) -> int:
    return invoke(named(api, "PyList_Size"), items)


@helper
def require_tuple(api: int, items: int, length: int) -> None:
    require(is_a(api, items, "tuple") and invoke(named(api, "PyTuple_Size"), items) == length, "")


@helper
def item_of(api: int, items: int, index: int) -> int:
    return invoke(named(api, "PyTuple_GetItem"), items, index)


@helper
def new_tuple(api: int, length: int) -> int:
    """To be filled by `set_item`."""
    return kept(api, invoke(named(api, "PyTuple_New"), length))


@helper
def set_item(api: int, items: int, index: int, item: int) -> None:
    check(invoke(named(api, "PyTuple_SetItem"), items, index, given_away(api, item)))


@helper
def axis_length(array: int, axis: int) -> int:
    return peek(peek(array + SHAPE) + 8 * axis)


@helper
def require_array(api: int, array: int, dtype: int, ndim: int) -> None:
    """That kernels can read it where it is."""
    require(is_a(api, array, "ndarray"), "")
    require(peek(array + DTYPE) == dtype and peek(array + NDIM) & C_INT == ndim, "")
    require(peek(array + FLAGS) & (CONTIGUOUS | ALIGNED) == CONTIGUOUS | ALIGNED, "")


@helper
def empty(api: int, ndim: int, shape: int, dtype: int) -> int:
    return kept(api, invoke(named(api, "PyArray_Empty"), ndim, shape, given_away(api, dtype), 0))


@helper
def reshaped(api: int, array: int, dims: int) -> int:
    """`dims` is the address of two words: that of a shape, and its length."""
    return kept(api, invoke(named(api, "PyArray_Newshape"), array, dims, 0))


@helper
def frozen(api: int, offsets: int, count: int) -> int:
    """`lod.frozen` of the first `count` offsets."""
    copy = kept(api, invoke(named(api, "PyBytes_FromStringAndSize"), peek(offsets + DATA), 8 * count))
    dtype = given_away(api, named(api, "int64"))
    return kept(api, invoke(named(api, "PyArray_FromBuffer"), copy, dtype, count, 0))


@helper
def new_tensor(api: int, data: int, lod: int) -> int:
    """`LoDTensor.trusted`."""
    tensor = kept(api, invoke(named(api, "PyType_GenericAlloc"), named(api, "LoDTensor"), 0))
    check(invoke(named(api, "PyObject_SetAttr"), tensor, named(api, "data"), data))
    check(invoke(named(api, "PyObject_SetAttr"), tensor, named(api, "_lod"), lod))
    return tensor
