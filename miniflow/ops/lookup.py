"""Picking rows by id."""

from typing import Annotated

from pydantic import Field

from miniflow.core.dims import check
from miniflow.core.dtypes import DTYPES
from miniflow.core.errors import OutOfRangeError
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import column, integers, rank, same_dtype, twin


@op
def lookup_table(
    w: Variable, ids: Variable, padding_idx: Annotated[int, Field(ge=-1, lt=2**63)] = -1
) -> Variable:
    """The rows of W at Ids, with shape `Ids.shape + [D]`. W's gradient is sparse.

    The id `padding_idx` reads zeros, and its row gets no gradient.
    """
    same_dtype(w)
    integers(ids)
    height, width = rank(w, 2)

    def check_padding(rows: int) -> None:
        if padding_idx >= rows:
            raise OutOfRangeError(f"padding_idx {padding_idx} is outside a table of {rows} rows")

    if padding_idx >= 0:
        check(check_padding, height)
    return w.like([*ids.dims, width])


# Not derived: the gradient is sparse.
lookup_table.grad_maker(twin("Ids"))


@op
def gather(x: Variable, index: Variable) -> Variable:
    """The rows of X at Index, which is [N] or [N, 1] and gives the result its LoD. X's gradient is sparse."""
    same_dtype(x, among=DTYPES)
    integers(index)
    _ = x.rows
    return x.like(rows=column(index))


# Not derived: the gradient is sparse.
gather.grad_maker(twin("Index"))
