"""Columns and tables that speak the Arrow C interface, to rows and offsets; and tensors to Arrow arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from miniflow.core.errors import InvalidError, MiniflowError, WrongTypeError
from miniflow.core.lod import LoD, Offsets, frozen, offsets_of, outermost, regrouped
from miniflow.core.optional import is_instance, optional

_HUGGING_FACE = "datasets.arrow_dataset"


def speaks_arrow(value: object) -> bool:
    protocols = "__arrow_c_stream__", "__arrow_c_array__", "__arrow_array__"
    exports = any(hasattr(type(value), protocol) for protocol in protocols)
    return exports or is_instance(value, _HUGGING_FACE, "Dataset", "Column")


def columns_of(table: object, role: str) -> dict[Any, Any]:
    """The columns of a mapping or of any library's table, by name. `role` names it in an error."""
    if isinstance(table, Mapping):
        return dict(table)
    if not speaks_arrow(table) or not _is_table(records := _imported(table)):
        raise WrongTypeError(f"{role} must map names to values or be a table, not a {type(table).__name__}")
    names = [field.name for field in records.type]
    if len(set(names)) < len(names):
        raise InvalidError(f"{role} must have one column of each name, but has {names}")
    return dict(zip(names, records.flatten(), strict=True))


def from_arrow(value: Any, lod_level: int | None) -> tuple[np.ndarray, LoD]:
    """The outer `lod_level` levels of lists become the LoD, and the others the axes of a row.

    By default the levels end with the last list whose type fixes no length. A table is a matrix.
    """
    if not speaks_arrow(value):
        raise WrongTypeError(f"expected an Arrow array, but got a {type(value).__name__}")
    items = _imported(value)
    if _is_table(items):
        return _matrix(items), ()
    data, lod = _column(items)
    return (data, lod) if lod_level is None else regrouped(data, lod, lod_level)


def _imported(value: Any) -> Any:
    """A pyarrow ChunkedArray on the same memory. A table arrives as an array of structs."""
    pa = optional("pyarrow", f"reading a {type(value).__name__} through Arrow")
    try:
        if is_instance(value, _HUGGING_FACE, "Dataset", "Column"):
            value = _from_hugging_face(pa, value)
        elif is_instance(value, "pandas", "DataFrame"):
            value = value.reset_index(drop=True)  # or else the index would be exported as a column
        if isinstance(value, pa.Array):
            return pa.chunked_array([value])
        return pa.chunked_array(value if hasattr(value, "__arrow_c_stream__") else pa.array(value))
    except (pa.ArrowException, OverflowError, ValueError) as error:
        raise WrongTypeError(f"cannot read a {type(value).__name__} through Arrow: {error}") from error


def _from_hugging_face(pa: Any, value: Any) -> Any:
    """A data set or its column exports nothing itself, and its `.data` ignores `shuffle` and `select`."""
    if is_instance(value, _HUGGING_FACE, "Column"):
        source = value.source
        stored = is_instance(source, _HUGGING_FACE, "Dataset") and source.format["type"] != "custom"
        return source.with_format("arrow")[value.column_name] if stored else pa.array(value[:])
    if value.format["type"] == "custom":  # a transform, which runs as rows are read
        return pa.table(dict(value[:]))
    shown = None if value.format["output_all_columns"] else value.format["columns"]
    return value.with_format("arrow")[:].select(shown or value.column_names)


def _is_table(items: Any) -> bool:
    return optional("pyarrow", "reading tables").types.is_struct(items.type)


def _matrix(records: Any) -> np.ndarray:
    columns = []
    for field, column in zip(records.type, records.flatten(), strict=True):
        try:
            data, lod = _column(column)
            if lod or data.ndim > 1:
                raise WrongTypeError("a matrix cannot hold lists; pass one column at a time")
        except MiniflowError as error:
            raise type(error)(f"column {field.name!r}: {error}") from None  # the feed's name comes before
        columns.append(data)
    return np.column_stack(columns) if columns else np.empty((len(records), 0))


def _column(items: Any) -> tuple[np.ndarray, LoD]:
    pa, compute = (optional(name, "reading Arrow arrays") for name in ("pyarrow", "pyarrow.compute"))
    count = len(items)
    levels: list[Offsets] = []
    widths: list[Any] = []  # of each level, where its type fixes one
    while True:
        items = _plain(pa, items)
        if items.null_count:
            row = outermost(compute.index(items.is_null(), True).as_py(), levels)
            raise InvalidError(f"row {row} holds a null (in pandas, also a NaN); fill or drop those first")
        if not hasattr(items.type, "value_field"):
            break
        widths.append(getattr(items.type, "list_size", None))
        levels.append(offsets_of(compute.list_value_length(items).to_numpy()))
        items = compute.list_flatten(items)

    depth = max((level + 1 for level, width in enumerate(widths) if width is None), default=0)
    lod = tuple(map(frozen, levels[:depth]))
    return _numbers(pa, items).reshape(lod[-1][-1] if lod else count, *widths[depth:]), lod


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
