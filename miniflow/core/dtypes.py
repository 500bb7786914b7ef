"""The dtypes that variables may have, and conversion of users' data to them."""

from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from miniflow.core.errors import InvalidError, OutOfRangeError, WrongTypeError

Array: TypeAlias = Any  # a NumPy or CuPy array

FLOATS = ("float32", "float64")
INTS = ("int32", "int64")
NUMBERS = FLOATS + INTS
DTYPES = (*NUMBERS, "bool")


def dtype_name(dtype: DTypeLike) -> str:
    """The name of a supported dtype, given in any of NumPy's spellings."""
    if type(dtype) is str and dtype in DTYPES:  # every variable comes this way, and NumPy's `name` is slow
        return dtype
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in DTYPES:
        raise WrongTypeError(f"dtype must be one of {', '.join(DTYPES)}, but is {name}")
    return name


def as_array(value: object, dtype: DTypeLike | None = None) -> Array:
    """`value` as an array of numbers, on the device where it already is."""
    array: Array = value
    if type(array) is np.ndarray and array.dtype.kind in "biuf" and (dtype is None or array.dtype == dtype):
        return array
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InvalidError("expected numbers, but got an array with masked entries; fill them first")
    if not hasattr(value, "__cuda_array_interface__"):
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            hint = "; for sequences of different lengths use LoDTensor.from_sequences"
            raise InvalidError(f"expected a rectangular array ({error}){hint}") from None
    if array.dtype.kind not in "biuf":
        found = f"data of dtype {array.dtype}{_object_hint(value, array)}"
        raise WrongTypeError(f"expected real numbers, but got {found}")
    return array if dtype is None else _converted(array, np.dtype(dtype))


def _object_hint(value: object, array: Array) -> str:
    """Why an array has the dtype `object`, as pandas gives for a column of lists, and what to do."""
    if array.dtype != object:
        return ""
    for item in array.flat:
        if not isinstance(item, Real | list | tuple | np.ndarray):
            return f", such as {item!r:.60}"
    return "; pass its `.tolist()`" if value is array else ""


def _converted(array: Array, dtype: np.dtype) -> Array:
    """Convert, refusing whatever would change an integer or a truth value."""
    if array.size and dtype.kind != "f" and not np.can_cast(array.dtype, dtype):
        if array.dtype.kind == "f":
            raise WrongTypeError(f"expected {dtype} values, but got {array.dtype}")
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for value in (int(array.min()), int(array.max())):
            if not low <= value <= high:
                raise OutOfRangeError(f"expected {dtype} values, but got {value}")
    return array.astype(dtype, copy=False)
