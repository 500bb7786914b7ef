"""NumPy's broadcasting, put in terms of rows and columns."""

from collections.abc import Callable, Sequence

import numpy as np

from miniflow.core.dims import ONE, Dim, product
from miniflow.core.dtypes import Array
from miniflow.jit.steps import MAX_LOCAL

Dims = tuple[Dim, ...]


def _padded(dims: Dims, rank: int) -> Dims:
    return (ONE,) * (rank - len(dims)) + dims


def full_dims(shapes: Sequence[Dims], equal: Callable[[Dim, Dim], None]) -> Dims:
    """The broadcast of these shapes. Sizes that are not fixed at 1 are reported to `equal`."""
    rank = max(map(len, shapes))
    full = []
    for dims in zip(*(_padded(shape, rank) for shape in shapes), strict=True):
        sized = [dim for dim in dims if dim.size != 1] or dims
        full.append(max(sized, key=lambda dim: (dim.ragged, dim.size is not None)))
        for dim in sized:
            equal(dim, full[-1])
    return tuple(full)


def _coverage(dims: Dims, full: Dims, axes: slice) -> set[bool]:
    """For the axes that matter: whether a tensor runs along them, or is repeated."""
    pairs = zip(_padded(dims, len(full))[axes], full[axes], strict=True)
    return {dim.size != 1 for dim, whole in pairs if whole.size != 1}


def is_plain(dims: Dims, full: Dims) -> bool:
    """Whether a tensor has either all the elements or just one."""
    return len(_coverage(dims, full, slice(None))) < 2


def extent(dims: Dims, full: Dims, axis: int) -> tuple[bool, bool]:
    """Whether a tensor runs down the rows, and across the columns, when `full` is split at `axis`."""
    down, across = _coverage(dims, full, slice(axis)), _coverage(dims, full, slice(axis, None))
    return False not in (down or across), False not in across


def split_axis(full: Dims, shapes: Sequence[Dims]) -> int | None:
    """Where to split `full` so that each shape is a matrix, a row, a column or a number; None if nowhere.

    The first axis is best, since fusion follows it, unless its rows are too long to share out.
    """

    def fits(axis: int) -> bool:
        sides = slice(axis), slice(axis, None)
        return all(len(_coverage(dims, full, side)) < 2 for dims in shapes for side in sides)

    def unwieldy(axis: int) -> bool:
        width = product(full[axis:]).size
        return width is None or width > MAX_LOCAL

    return min(filter(fits, range(1, max(len(full), 1) + 1)), key=unwieldy, default=None)


def sum_into(large: Array, small: Array) -> None:
    """Undo a broadcast, by summing."""
    shape = (1,) * (large.ndim - small.ndim) + small.shape
    axes = tuple(axis for axis, size in enumerate(shape) if size != large.shape[axis])
    small[...] = large.sum(axes, np.float64 if large.dtype.kind == "f" else None).reshape(small.shape)
