"""Arrow list arrays to rows and offsets, and back."""

import math
from typing import Any

import numpy as np

from miniflow.core.errors import InvalidError, WrongTypeError
from miniflow.core.lod import LoD, Offsets, frozen, lengths_of, offsets_of
from miniflow.core.optional import optional


def from_arrow(array: Any, lod_level: int | None) -> tuple[np.ndarray, LoD]:
    """The outer `lod_level` levels of lists become the LoD, and the others the axes of a row."""
    pa, compute = (optional(name, "reading Arrow arrays") for name in ("pyarrow", "pyarrow.compute"))
    if not hasattr(array, "__arrow_c_array__") and not hasattr(array, "__arrow_c_stream__"):
        raise WrongTypeError(f"expected an Arrow array, but got a {type(array).__name__}")
    items = pa.chunked_array([array] if isinstance(array, pa.Array) else array)
    count = len(items)
    levels: list[Offsets] = []
    widths: list[int | None] = []  # of each level, where its type fixes one
    while True:
        items = _plain(pa, items)
        if items.null_count:
            row = _outermost(compute.index(items.is_null(), True).as_py(), levels)
            raise InvalidError(f"row {row} of the Arrow array holds a null; fill or drop nulls first")
        if not hasattr(items.type, "value_field"):
            break
        widths.append(getattr(items.type, "list_size", None))
        levels.append(offsets_of(compute.list_value_length(items).to_numpy()))
        items = compute.list_flatten(items)

    if lod_level is None:
        lod_level = max((level + 1 for level, width in enumerate(widths) if width is None), default=0)
    lod = tuple(map(frozen, levels[:lod_level]))
    row_shape = [widths[level] or _width(levels, level) for level in range(len(lod), len(levels))]
    return _numbers(pa, items).reshape(lod[-1][-1] if lod else count, *row_shape), lod


def _plain(pa: Any, items: Any) -> Any:
    """The same items, without a dictionary or an extension type around them."""
    if isinstance(items.type, pa.FixedShapeTensorType) and len(items) and not items.null_count:
        return pa.chunked_array([to_arrow(c.to_numpy_ndarray(), ()) for c in items.chunks if len(c)])
    if isinstance(items.type, pa.BaseExtensionType):
        return pa.chunked_array([chunk.storage for chunk in items.chunks], items.type.storage_type)
    if pa.types.is_dictionary(items.type):
        return pa.chunked_array([chunk.dictionary_decode() for chunk in items.chunks], items.type.value_type)
    return items


def _numbers(pa: Any, items: Any) -> np.ndarray:
    types = pa.types
    if types.is_null(items.type):  # what Arrow infers when every list is empty
        return np.empty(0)
    if not (types.is_integer(items.type) or types.is_floating(items.type) or types.is_boolean(items.type)):
        hint = "; pass one column or field at a time" if types.is_struct(items.type) else ""
        raise WrongTypeError(f"expected an Arrow array of numbers, but it holds {items.type}{hint}")
    filled = [chunk for chunk in items.chunks if len(chunk)]
    return filled[0].to_numpy(zero_copy_only=False) if len(filled) == 1 else items.to_numpy()


def _width(levels: list[Offsets], level: int) -> int:
    """The one length of a level's lists."""
    lengths = lengths_of(levels[level])
    for odd in np.flatnonzero(lengths != lengths[:1])[:1]:
        raise InvalidError(
            f"expected lists of one length at depth {level + 1} of the Arrow array, but the first has "
            f"{lengths[0]} items and one in row {_outermost(odd, levels[:level])} has {lengths[odd]}; "
            f"lists of any length there need lod_level={level + 1}"
        )
    return int(lengths[0]) if len(lengths) else 0


def _outermost(index: int, levels: list[Offsets]) -> int:
    """The row of the whole array that holds an item of the last of these levels."""
    for offsets in reversed(levels):
        index = int(offsets.searchsorted(index, "right")) - 1
    return index


def to_arrow(data: np.ndarray, lod: LoD) -> Any:
    pa = optional("pyarrow", "making Arrow arrays")
    if not data.ndim:
        raise InvalidError("a 0-D tensor has no rows, so it cannot be an Arrow array")
    array = pa.array(data.astype(data.dtype.newbyteorder("="), copy=False).ravel())
    for axis in reversed(range(1, data.ndim)):
        kind = pa.list_(array.type, data.shape[axis])
        array = pa.Array.from_buffers(kind, math.prod(data.shape[:axis]), [None], children=[array])
    for offsets in reversed(lod):
        array = pa.LargeListArray.from_arrays(pa.array(offsets), array)
    return array
