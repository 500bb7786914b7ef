"""Ops that move or convert elements without computing on them."""

import builtins

from miniflow.core.dims import Dim, as_dim
from miniflow.core.dtypes import DTYPES
from miniflow.core.errors import InvalidError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import DType, Ints, axis_of, same_dtype, twin


def axes_of(x: Variable, axes: Ints) -> list[int]:
    """Axes counted from the front, none of them twice."""
    counted = [axis_of(x, axis) for axis in axes]
    if len(set(counted)) < len(counted):
        raise InvalidError(f"{list(axes)} names an axis of {x!r} twice")
    return counted


@op
def cast(x: Variable, dtype: DType) -> Variable:
    """X in another dtype. To an integer type: rounded towards zero, limited to its range, and 0 for NaN."""
    same_dtype(x, among=DTYPES)
    return x.like(dtype=dtype)


@cast.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": cast(g.grad(), g.input("X").dtype)}


@op(no_grad=True)
def stop_gradient(x: Variable) -> Variable:
    """X, as a constant for backward."""
    return x.like()


@op
def transpose(x: Variable, perm: Ints) -> Variable:
    """Axis i of the result is axis `perm[i]` of X. The LoD stays if the first axis does."""
    if len(perm) != len(x.dims):
        raise InvalidError(f"perm must list every axis of {x!r}, but is {list(perm)}")
    return x.like([x.dims[axis] for axis in axes_of(x, perm)])


@transpose.grad_maker
def _(g: GradContext) -> Grads:
    perm = axes_of(g.input("X"), g.attr("perm"))
    return {"X": transpose(g.grad(), [perm.index(axis) for axis in range(len(perm))])}


@op
def slice(input: Variable, axes: Ints, starts: Ints, ends: Ints) -> Variable:
    """`start:end` along each of `axes`, by Python's rules. Slicing the first axis drops the LoD."""
    if not len(axes) == len(starts) == len(ends):
        raise InvalidError(f"expected a start and an end for each axis, but got {axes}, {starts} and {ends}")
    dims = list(input.dims)
    for axis, start, end in zip(axes_of(input, axes), starts, ends, strict=True):
        dims[axis] = _sliced(dims[axis], builtins.slice(start, end))
    return input.like(dims)


def _sliced(dim: Dim, part: builtins.slice) -> Dim:
    def length(size: int) -> int:
        return len(range(size)[part])

    return Dim.computed(length, dim) if dim.size is None else as_dim(length(dim.size))


slice.grad_maker(twin())
