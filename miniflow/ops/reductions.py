"""Reductions over axes. `dim` is an axis, a list of them, or None for all. The LoD stays if the rows do."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator

from miniflow.core.dims import ONE, Dim, check, product
from miniflow.core.dtypes import NUMBERS
from miniflow.core.errors import InvalidError
from miniflow.core.inference import side_outputs
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.axes import axes_of
from miniflow.ops.checks import same_dtype, twin

Axes = Annotated[
    int | Sequence[int] | None, AfterValidator(lambda dim: tuple(dim) if isinstance(dim, Sequence) else dim)
]


def listed_axes(dim: Axes, rank: int) -> Sequence[int]:
    return range(rank) if dim is None else [dim] if isinstance(dim, int) else dim


def _reduced(x: Variable, dim: Axes, keep_dim: bool, needs_elements: bool = False) -> list[Dim]:
    if dim == ():
        raise InvalidError("dim is an empty list; to reduce over all axes, pass None")
    axes = axes_of(x, listed_axes(dim, len(x.dims)))
    if needs_elements:
        check(_check_not_empty, product(x.dims[axis] for axis in axes))
    return [ONE if axis in axes else size for axis, size in enumerate(x.dims) if keep_dim or axis not in axes]


def _check_not_empty(count: int) -> None:
    if not count:
        raise InvalidError("expected elements to take a maximum or minimum of, but the axis is empty")


@op(promote="int64")
def reduce_sum(x: Variable, dim: Axes = None, keep_dim: bool = False) -> Variable:
    """The sum over the axes `dim`, by default all."""
    same_dtype(x, among=NUMBERS)
    return x.like(_reduced(x, dim, keep_dim))


@op(promote="float32")
def reduce_mean(x: Variable, dim: Axes = None, keep_dim: bool = False) -> Variable:
    """The mean over the axes `dim`, by default all; NaN if they are empty."""
    same_dtype(x)
    return x.like(_reduced(x, dim, keep_dim))


def _extreme(x: Variable, dim: Axes, keep_dim: bool) -> Variable:
    same_dtype(x, among=NUMBERS)
    dims = _reduced(x, dim, keep_dim, needs_elements=True)
    side_outputs(MaxIndex=x.like(dims, dtype="int64"))
    return x.like(dims)


@op
def reduce_max(x: Variable, dim: Axes = None, keep_dim: bool = False) -> Variable:
    """The maximum over the axes `dim`, by default all; NaN if any element is.

    Also outputs MaxIndex, the flat position among those axes of the first maximum, which gets the gradient.
    """
    return _extreme(x, dim, keep_dim)


@op
def reduce_min(x: Variable, dim: Axes = None, keep_dim: bool = False) -> Variable:
    """The minimum, as `reduce_max` gives the maximum. MaxIndex is the position of the first minimum."""
    return _extreme(x, dim, keep_dim)


@op
def logsumexp(x: Variable, axis: Axes = -1, keep_dim: bool = False) -> Variable:
    """`log(sum(exp(X)))` over one or more axes, without overflow; -inf if they are empty or all -inf.

    Also outputs the Softmax over those axes, which is its derivative.
    """
    same_dtype(x)
    side_outputs(Softmax=x.like())
    return x.like(_reduced(x, axis, keep_dim))


# Not derived: Softmax spares it a second `exp`.
logsumexp.grad_maker(twin("Softmax"))


def _position_of_extreme(x: Variable, axis: int, keep_dim: bool) -> Variable:
    same_dtype(x, among=NUMBERS)
    return x.like(_reduced(x, axis, keep_dim, needs_elements=True), dtype="int64")


@op(no_grad=True)
def argmax(x: Variable, axis: int = -1, keep_dim: bool = False) -> Variable:
    """The position along an axis of the first maximum, or of the first NaN, as int64."""
    return _position_of_extreme(x, axis, keep_dim)


@op(no_grad=True)
def argmin(x: Variable, axis: int = -1, keep_dim: bool = False) -> Variable:
    """The position along an axis of the first minimum, or of the first NaN, as int64."""
    return _position_of_extreme(x, axis, keep_dim)
