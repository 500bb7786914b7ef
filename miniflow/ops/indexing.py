"""Ops that pick elements by slices or by ids, or add to them. An id outside its axis is an error."""

import builtins
from collections.abc import Callable, Sequence
from typing import Annotated

from pydantic import Field

from miniflow.core.dims import ONE, Dim, as_dim, check
from miniflow.core.dtypes import DTYPES, NUMBERS
from miniflow.core.errors import InvalidError, OutOfRangeError
from miniflow.core.indexing import WHOLE
from miniflow.core.op import op
from miniflow.core.variable import MAX_ELEMENTS, Variable
from miniflow.ops.axes import axes_of
from miniflow.ops.checks import (
    DType,
    Frozen,
    Ints,
    axis_of,
    axis_within_rows,
    broadcast,
    integers,
    rank,
    same_dtype,
)

Key = Annotated[Sequence[int | tuple[int | None, int | None, int] | None], Frozen]


def _edge(size: int, index: int, backwards: int) -> int:
    """How many elements lie before a slice's start or stop. Going backwards, the edge follows the element."""
    return min(max((index + size if index < 0 else index) + backwards, 0), size)


def _count(low: int, high: int, stride: int) -> int:
    return (max(high - low, 0) + stride - 1) // max(stride, 1)


def _size(function: Callable[..., int], *sources: Dim | int) -> Dim:
    dims = [*map(as_dim, sources)]
    if unknown := [dim for dim in dims if dim.size is None]:
        return unknown[0].derive(function, *dims)
    return as_dim(function(*(dim.size for dim in dims)))


def sliced(dim: Dim, part: builtins.slice) -> tuple[Dim, Dim, int]:
    """The length of a slice of an axis, the edge at which it starts, and its step."""
    step = part.step or 1
    ends = (0, MAX_ELEMENTS) if step > 0 else (MAX_ELEMENTS, -MAX_ELEMENTS - 1)
    given = (
        end if index is None else index for index, end in zip((part.start, part.stop), ends, strict=True)
    )
    start, stop, step = (min(max(n, -MAX_ELEMENTS - 1), MAX_ELEMENTS) for n in (*given, step))
    first, last = (_size(_edge, dim, index, step < 0) for index in (start, stop))
    return _size(_count, *((first, last) if step > 0 else (last, first)), abs(step)), first, step


@op
def slice(input: Variable, axes: Ints, starts: Ints, ends: Ints) -> Variable:
    """`start:end` along each of `axes`, by Python's rules. Slicing the first axis drops the LoD."""
    if not len(axes) == len(starts) == len(ends):
        raise InvalidError(f"expected a start and an end for each axis, but got {axes}, {starts} and {ends}")
    dims = list(input.dims)
    for axis, start, end in zip(axes_of(input, axes), starts, ends, strict=True):
        dims[axis] = sliced(dims[axis], builtins.slice(start, end))[0]
    return input.like(dims)


def _check_index(index: int, dim: Dim) -> None:
    def check_index(size: int) -> None:
        if not -size <= index < size:
            raise OutOfRangeError(f"index {index} is outside an axis of size {size}")

    check(check_index, dim)


@op
def getitem(x: Variable, key: Key) -> Variable:
    """`X[key]`. For each axis, `key` has an integer or a (start, stop, step); a None adds an axis of size 1.

    The rows of a variable with a LoD can only be taken whole.
    """
    if len(key) - key.count(None) != x.ndim:
        raise InvalidError(f"the key must have an entry for each axis of {x!r}, but is {list(key)}")
    if x.lod_level and key[0] != WHOLE:
        axis_within_rows(x, 0, "L.sequence_slice or L.sequence_first_step")
    dims, axes = list[Dim](), iter(x.dims)
    for entry in key:
        if entry is None:
            dims.append(ONE)
        elif isinstance(entry, int):
            _check_index(entry, next(axes))
        elif entry[2] == 0:
            raise InvalidError("the step of a slice cannot be 0")
        else:
            dims.append(next(axes) if entry == WHOLE else sliced(next(axes), builtins.slice(*entry))[0])
    return x.like(dims)


@op
def take(x: Variable, index: Variable, axis: int = 0) -> Variable:
    """NumPy's `take`: the axes of Index replace one of X.

    Along axis 0 the result has the LoD of Index, and X's gradient is sparse. Elsewhere Index has no LoD.
    """
    same_dtype(x, among=DTYPES)
    integers(index)
    if (axis := axis_of(x, axis)) and index.lod_level:
        raise InvalidError(
            f"this would give each row the ids of all rows of {index!r}; use L.take_along_axis to give it "
            "its own, or L.drop_lod(ids) to mean all"
        )
    return x.like([*x.dims[:axis], *index.dims, *x.dims[axis + 1 :]])


@op
def take_along_axis(x: Variable, index: Variable, axis: int = -1) -> Variable:
    """NumPy's `take_along_axis`. X and Index have as many axes, and those other than `axis` broadcast."""
    same_dtype(x, among=DTYPES)
    integers(index)
    rank(index, x.ndim)
    axis = axis_within_rows(x, axis, "L.sequence_gather")
    return x.like(broadcast([*x.dims[:axis], ONE, *x.dims[axis + 1 :]], index.dims))


@op
def scatter_add(x: Variable, index: Variable, updates: Variable) -> Variable:
    """X, with each row of Updates added to the row that Index names, as by NumPy's `add.at`.

    Updates broadcasts to the shape of `X[Index]`. The rows of one id are summed in a fixed order.
    """
    same_dtype(x, updates, among=NUMBERS)
    integers(index)
    picked = (*index.dims, *x.dims[axis_of(x, 0) + 1 :])
    together = broadcast(picked, updates.dims)
    stretched = any(a.size == 1 and b.size != 1 for a, b in zip(picked, together, strict=False))
    if stretched or len(together) > len(picked):
        raise InvalidError(f"{updates!r} does not broadcast to the picked rows, which are {list(picked)}")
    return x.like()


@op(no_grad=True)
def one_hot(ids: Variable, depth: Annotated[int, Field(ge=1)], dtype: DType = "float32") -> Variable:
    """A new last axis of `depth` zeros, with a 1 at each id."""
    integers(ids)
    return ids.like([*ids.dims, depth], dtype=dtype)
