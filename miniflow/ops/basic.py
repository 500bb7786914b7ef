"""Constants, views, sums and means."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, NonNegativeInt

from miniflow.core.dims import Dim, agree, product
from miniflow.core.dtypes import DTYPES, NUMBERS
from miniflow.core.errors import InvalidError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import (
    DType,
    Frozen,
    Int64,
    fits,
    same_dtype,
    same_shape,
    twin,
)


@op
def fill_constant(
    shape: Annotated[Sequence[NonNegativeInt], Frozen], value: Int64 | float, dtype: DType = "float32"
) -> Variable:
    """A tensor of one value."""
    fits(value, dtype)
    return Variable(shape, dtype)


@op(no_grad=True)
def fill_like(x: Variable, value: Int64 | float) -> Variable:
    """A tensor of one value, with X's shape, LoD and dtype."""
    fits(value, x.dtype)
    return x.like()


@op(no_grad=["Y"])
def assign_like(x: Variable, y: Variable) -> Variable:
    """X's values with Y's LoD. The shapes must agree, and so must the LoDs if both have one."""
    same_dtype(x, y, among=DTYPES)
    same_shape(y, x)
    return y.like()


@assign_like.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": g.grad()}


@op(promote="int64")
def add_n(x: Sequence[Variable]) -> Variable:
    """The sum of tensors of one shape. If all are sparse gradients, so is the sum."""
    same_dtype(*x, among=NUMBERS)
    return x[0].like(same_shape(*x))


@add_n.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": [g.grad()] * len(g.input("X"))}


@op(promote="float32")
def mean(x: Variable) -> Variable:
    """The mean of all elements, as a 0-D tensor; NaN if there are none."""
    same_dtype(x)
    return x.like([])


# Not derived: one launch, where a derived one takes two.
mean.grad_maker(twin())


def _quotient(size: int, others: int) -> int:
    if not others or size % others:
        raise InvalidError(f"cannot reshape {size} elements into rows of {others}")
    return size // others


@op
def reshape(x: Variable, shape: Annotated[Sequence[Annotated[int, Field(ge=-1)]], Frozen]) -> Variable:
    """The same elements in another shape. One size may be -1, for what is left; a 0 copies X's size.

    The LoD stays if the rows do.
    """
    if shape.count(-1) > 1 or 0 in shape[len(x.dims) :]:
        raise InvalidError(f"cannot reshape {x!r} to {list(shape)}")
    dims: list[Dim | int] = [x.dims[axis] if size == 0 else size for axis, size in enumerate(shape)]
    others = [dim for dim in dims if dim != -1]
    if x.dims and dims and -1 not in dims[1:] and product(dims[1:]) is product(x.dims[1:]):
        dims[0] = x.rows if dims[0] == -1 else agree(x.rows, dims[0])
    elif -1 in dims:
        # Sizes that both shapes have cancel, so that the rest may be known now.
        rest = list(x.dims)
        for dim in [dim for dim in others if dim in rest]:
            rest.remove(dim)
            others.remove(dim)
        size, known = product(rest), product(others)
        fixed = size.size is not None and known.size is not None
        dims[dims.index(-1)] = (
            _quotient(size.size or 0, known.size or 0) if fixed else Dim.computed(_quotient, size, known)
        )
    elif min(x.shape, default=0) >= 0 and 0 not in shape and math.prod(x.shape) != math.prod(shape):
        raise InvalidError(f"cannot reshape {x!r} to {list(shape)}")
    else:
        agree(product(x.dims).dense, product(dims).dense)
    return x.like(dims)
