"""Ops that hold, move or convert elements without computing on them."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import NonNegativeInt

from miniflow.core.dtypes import DTYPES, FLOATS, as_array
from miniflow.core.errors import InvalidError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import DType, Frozen, Int64, Ints, axis_of, same_dtype


def axes_of(x: Variable, axes: Ints) -> list[int]:
    """Axes counted from the front, none of them twice."""
    counted = [axis_of(x, axis) for axis in axes]
    if len(set(counted)) < len(counted):
        raise InvalidError(f"{list(axes)} names an axis of {x!r} twice")
    return counted


@op
def constant(
    shape: Annotated[Sequence[NonNegativeInt], Frozen],
    values: Annotated[Sequence[Int64 | float], Frozen],
    dtype: DType = "float32",
) -> Variable:
    """A tensor of these values, which are listed row by row."""
    if math.prod(shape) != len(values):
        raise InvalidError(f"the shape {list(shape)} does not hold {len(values)} values")
    if dtype not in FLOATS:
        as_array(values, dtype)
    return Variable(shape, dtype)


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
def drop_lod(x: Variable) -> Variable:
    """X without its LoD, so that ops may work across the rows of all sequences."""
    return x.like([dim.dense for dim in x.dims])


@drop_lod.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": g.grad()}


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
