"""Ops that join tensors."""

from collections.abc import Callable, Sequence

from miniflow.core.dims import Dim, agree, as_dim
from miniflow.core.dtypes import DTYPES
from miniflow.core.errors import InvalidError
from miniflow.core.lod import Lengths, Offsets, length_at
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import axis_of, same_dtype, same_shape, twin


def _pairwise(join: Callable[[Dim, Dim], Dim], dims: Sequence[Dim]) -> Dim:
    """Like `reduce`, but as a balanced tree, so that many inputs make no long chain of sizes."""
    half = len(dims) // 2
    return join(_pairwise(join, dims[:half]), _pairwise(join, dims[half:])) if half else dims[0]


def _add(first: int, second: int) -> int:
    return first + second


def total(dims: Sequence[Dim]) -> Dim:
    """The sum of these sizes, without a LoD."""
    if any(dim.size is None for dim in dims):
        return _pairwise(lambda first, second: Dim.computed(_add, first, second), [as_dim(0), *dims])
    return as_dim(sum(dim.size or 0 for dim in dims))


def _in_turn(first: Offsets, second: Offsets) -> Lengths:
    for offsets in (first, second):
        for i in range(len(offsets) - 1):
            yield length_at(offsets, i)


def _stacked(dims: Sequence[Dim]) -> Dim:
    """These leading dimensions end to end, at every level."""

    def stack(first: Dim, second: Dim) -> Dim:
        parent = _stacked([first.parent, second.parent])
        return Dim.computed(_in_turn, first.offsets, second.offsets, parent=parent)

    return _pairwise(stack, dims) if dims[0].ragged else total(dims)


def _joined(first: Offsets, second: Offsets) -> Lengths:
    for i in range(len(first) - 1):
        yield length_at(first, i) + length_at(second, i)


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
        differ = any(i != axis and a != b and -1 not in (a, b) for i, (a, b) in sizes)
        if differ or other.ndim != x[0].ndim:
            raise InvalidError(f"the shapes of {x[0]!r} and {other!r} must agree apart from axis {axis}")
    if axis == 0:
        _check_levels(x)
    axes = zip(*(variable.dims for variable in x), strict=True)
    return x[0].like(_stacked(dims) if i == axis else agree(*dims) for i, dims in enumerate(axes))


@op
def sequence_concat(x: Sequence[Variable]) -> Variable:
    """Sequence i joins sequence i of every input, in order. Outer LoD levels must be the same in all."""
    same_dtype(*x, among=DTYPES)
    sequences = agree(*(variable.rows.parent for variable in x))
    _check_levels(x)
    rows = _pairwise(
        lambda first, second: Dim.computed(_joined, first.offsets, second.offsets, parent=sequences),
        [variable.rows for variable in x],
    )
    return x[0].like([rows, *same_shape(*x, start=1)])


# Not derived: it writes rows in parallel, where a derived one takes a sequence at a time.
sequence_concat.grad_maker(twin())
