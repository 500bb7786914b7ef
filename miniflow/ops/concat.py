"""Ops that join tensors."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

import numpy as np

from miniflow.core.dims import Dim, agree, as_dim
from miniflow.core.dtypes import DTYPES
from miniflow.core.errors import InvalidError
from miniflow.core.lod import Offsets
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import axis_of, same_dtype, same_shape, twin


def _sum(*terms: Offsets) -> int | Offsets:
    return sum(terms)


def _add(first: int, second: int) -> int:
    return first + second


def total(dims: Sequence[Dim]) -> Dim:
    """The sum of these sizes, without a LoD."""
    if any(dim.size is None for dim in dims):
        return reduce(lambda first, second: Dim.computed(_add, first, second), dims, as_dim(0))
    return as_dim(sum(dim.size or 0 for dim in dims))


def _in_turn(*levels: Offsets) -> Offsets:
    starts = accumulate((level[-1] for level in levels), initial=0)
    return np.concatenate([[0], *(level[1:] + start for level, start in zip(levels, starts, strict=False))])


def _stacked(dims: Sequence[Dim]) -> Dim:
    """These leading dimensions end to end, at every level."""
    if not dims[0].ragged:
        return total(dims)
    parent = _stacked([dim.parent for dim in dims])
    return Dim.computed(_in_turn, *(dim.offsets for dim in dims), parent=parent)


def _check_levels(x: Sequence[Variable]) -> None:
    for other in x:
        if other.lod_level != x[0].lod_level:
            raise InvalidError(f"{x[0]!r} and {other!r} must have the same lod_level; see lod_reset")


@op
def concat(x: Sequence[Variable], axis: int = 0) -> Variable:
    """NumPy's `concatenate`. Along axis 0 the sequences follow in turn; along others the LoD stays."""
    same_dtype(*x, among=DTYPES)
    axis = axis_of(x[0], axis)
    for other in x:
        sizes = enumerate(zip(x[0].shape, other.shape, strict=False))
        if len(other.dims) != len(x[0].dims) or any(i != axis and -1 != a != b != -1 for i, (a, b) in sizes):
            raise InvalidError(f"the shapes of {x[0]!r} and {other!r} must agree apart from axis {axis}")
    if axis == 0:
        _check_levels(x)
    axes = zip(*(variable.dims for variable in x), strict=True)
    return x[0].like(_stacked(dims) if i == axis else agree(*dims) for i, dims in enumerate(axes))


concat.grad_maker(twin())


@op
def sequence_concat(x: Sequence[Variable]) -> Variable:
    """Sequence i joins sequence i of every input, in order. Outer LoD levels must be the same in all."""
    same_dtype(*x, among=DTYPES)
    sequences = agree(*(variable.rows.parent for variable in x))
    _check_levels(x)
    rows = Dim.computed(_sum, *(variable.rows.offsets for variable in x), parent=sequences)
    return x[0].like([rows, *same_shape(*x, start=1)])


sequence_concat.grad_maker(twin())
