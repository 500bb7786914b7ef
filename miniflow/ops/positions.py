"""Ops that count the rows of each sequence of the last LoD level, or pick rows by their positions there."""

from typing import Annotated

from pydantic import Field

from miniflow.core.dims import Dim, agree, as_dim, check
from miniflow.core.dtypes import FLOATS, NUMBERS
from miniflow.core.errors import OutOfRangeError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.inference import side_outputs
from miniflow.core.lod import given_lengths
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import (
    Int64,
    column,
    fits,
    integers,
    same_dtype,
    twin,
)


@op(no_grad=True)
def sequence_lengths(x: Variable) -> Variable:
    """The number of rows in each sequence, as int64 [B]."""
    return x.like([x.rows.parent], dtype="int64")


def _check_length(longest: int, limit: int) -> None:
    if longest > limit:
        raise OutOfRangeError(f"a sequence has {longest} rows, but there are only {limit} positions")


@op(no_grad=True)
def sequence_positions(x: Variable, limit: Annotated[int, Field(ge=0, lt=2**63)] | None = None) -> Variable:
    """Each row's position in its sequence, from 0, as int64 [N] with X's LoD.

    A sequence of more than `limit` rows is an error.
    """
    _ = x.rows.parent
    if limit is not None:
        check(_check_length, x.rows.longest, as_dim(limit))
    return x.like([x.rows], dtype="int64")


@op
def sequence_shift(
    x: Variable, by: Annotated[int, Field(gt=-(2**63), lt=2**63)], pad_value: Int64 | float = 0
) -> Variable:
    """Row t is row `t - by` of its sequence, or `pad_value` where there is none."""
    fits(pad_value, x.dtype)
    _ = x.rows.parent
    return x.like()


@sequence_shift.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": sequence_shift(g.grad(), -g.attr("by"))}


@op(promote="int64")
def sequence_cumsum(x: Variable, reverse: bool = False) -> Variable:
    """Row t is the sum of its sequence's rows up to and including t; with `reverse`, from t on."""
    same_dtype(x, among=NUMBERS)
    _ = x.rows.parent
    return x.like(dtype=x.dtype if x.dtype in FLOATS else "int64")


@sequence_cumsum.grad_maker
def _(g: GradContext) -> Grads:
    return {"X": sequence_cumsum(g.grad(), not g.attr("reverse"))}


@op(no_grad=["Mask"])
def sequence_filter(x: Variable, mask: Variable) -> Variable:
    """The rows where Mask, a bool [N] or [N, 1], is true. An emptied sequence stays.

    Also outputs the new Length of each.
    """
    same_dtype(mask, among=["bool"])
    agree(x.rows, column(mask))
    side_outputs(Length=(length := x.like([x.rows.parent], dtype="int64")))
    return x.like(rows=Dim.computed(given_lengths, length, parent=x.rows.parent))


# Not derived: one pass without a branch.
sequence_filter.grad_maker(twin("Mask"))


@op(no_grad=True, promote="int64")
def sequence_argsort(x: Variable, descending: bool = False) -> Variable:
    """The int64 positions that put each sequence of X, which is [N] or [N, 1], in order.

    Ties keep their order either way, and NaN counts as the largest. `sequence_gather` applies the result.
    """
    same_dtype(x, among=NUMBERS)
    _ = column(x).parent
    return x.like(dtype="int64")


@op(no_grad=["Positions"])
def sequence_gather(x: Variable, positions: Variable) -> Variable:
    """From sequence i of X, the rows at sequence i of Positions, which is [M] or [M, 1] and gives its LoD.

    Positions count from the start of their sequence. One outside it is an error.
    """
    integers(positions)
    agree(x.rows.parent, column(positions).parent)
    return x.like(rows=positions.rows)


# Not derived: a derived one is slower, and would keep Out only to know that the positions were checked.
sequence_gather.grad_maker(twin("Positions"))
