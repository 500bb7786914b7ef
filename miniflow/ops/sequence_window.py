"""Ops that slide a window along each sequence."""

from typing import Annotated

from pydantic import Field

from miniflow.core.dims import agree, product
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import (
    column,
    fits,
    integers,
    rank,
    same_dtype,
    twin,
)
from miniflow.ops.sequence_edit import Count


@op(no_grad=True)
def sequence_enumerate(x: Variable, win_size: Count, pad_value: int = 0) -> Variable:
    """N-grams: row t holds the `win_size` ids from t on, with `pad_value` past the end of its sequence."""
    integers(x)
    fits(pad_value, x.dtype)
    _ = column(x).parent
    return x.like([x.rows, win_size])


@op
def sequence_conv(
    x: Variable,
    filter: Variable,
    context_length: Count,
    context_start: Annotated[int, Field(gt=-(2**31), lt=2**31)] = 0,
) -> Variable:
    """Row t is `context_length` rows of X from `t + context_start` on, joined, times Filter.

    X is [N, D] and Filter is [context_length * D, M]. Rows outside the sequence count as zeros.
    """
    same_dtype(x, filter)
    (rows, width), (taps, filters) = rank(x, 2), rank(filter, 2)
    _ = rows.parent
    agree(product([context_length, width]), taps)
    return x.like([rows, filters])


# Not derived: each product chooses its own tiles, and on a GPU a large one is a call of cuBLAS.
sequence_conv.grad_maker(twin("X", "Filter"))
