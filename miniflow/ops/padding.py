"""Ops between ragged sequences and padded, dense ones."""

from typing import Annotated

import numpy as np
from pydantic import Field

from miniflow.core.dims import Dim, agree, as_dim, check, product
from miniflow.core.dtypes import DTYPES
from miniflow.core.errors import InvalidError, OutOfRangeError
from miniflow.core.lod import Lengths
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import DType, integers, same_dtype, twin
from miniflow.ops.sequence_edit import one_each

Steps = Annotated[int, Field(ge=-1, lt=2**48)]  # -1 asks for the longest


def _check_room(longest: int, steps: int) -> None:
    if longest > steps:
        raise OutOfRangeError(f"a sequence of {longest} rows does not fit in a padded length of {steps}")


def _check_pad_size(size: int, width: int) -> None:
    if size not in (1, width):
        raise InvalidError(f"PadValue must be one number or a row of {width}, but has {size} elements")


@op(outputs=["Out", "Length"])
def sequence_pad(x: Variable, pad_value: Variable, padded_length: Steps = -1) -> tuple[Variable, Variable]:
    """[N, ...] as [B, T, ...], and the int64 lengths [B]. Both keep X's outer LoD levels.

    PadValue, one number or one row, fills each sequence up to T: `padded_length`, or else the longest.
    """
    same_dtype(x, pad_value, among=DTYPES)
    check(_check_pad_size, product(pad_value.dims), product(x.dims[1:]))
    sequences, steps = x.rows.parent, x.rows.longest
    if padded_length >= 0:
        steps = as_dim(padded_length)
        check(_check_room, x.rows.longest, steps)
    return x.like([sequences, steps, *x.dims[1:]]), x.like([sequences], dtype="int64")


def _measured(length: Variable) -> Dim | None:
    """If `sequence_pad` made these lengths, its input's rows. Their LoD spares a run reading the lengths."""
    producer = length.producer
    if producer and producer.op is sequence_pad and length.ndim == 1:
        return producer.inputs["X"].rows
    return None


def _largest(lengths: np.ndarray) -> int:
    largest = 0
    for i in range(len(lengths)):
        largest = max(largest, lengths[i])
    return largest


def _unpadded(lengths: np.ndarray, steps: int) -> Lengths:
    for i in range(len(lengths)):
        if lengths[i] < 0:
            raise OutOfRangeError(f"a length cannot be negative, but one is {lengths.min()}")
        yield lengths[i]
    _check_room(_largest(lengths), steps)


@op(no_grad=["Length"])
def sequence_unpad(x: Variable, length: Variable) -> Variable:
    """The first `Length[i]` rows of each `X[i]`: [B, T, ...] as ragged [N, ...], and [B, T] as [N, 1]."""
    if len(x.dims) < 2:
        raise InvalidError(f"expected shape [B, T, ...], but got {x!r}")
    sequences, rows = one_each(x.rows, length), _measured(length)
    if rows and len(rows.levels) > len(sequences.levels):
        agree(sequences, rows.parent)
        check(_check_room, rows.longest, x.dims[1])
    else:
        rows = Dim.computed(_unpadded, length, x.dims[1], parent=sequences)
    return x.like([rows, *(x.dims[2:] or [1])])


# Not derived: one pass, where a derived one clears and then adds.
sequence_unpad.grad_maker(twin())


@op(outputs=["Y"], no_grad=True)
def sequence_mask(x: Variable, maxlen: Steps | None = None, dtype: DType = "int64") -> Variable:
    """`Y[..., j] = j < X[...]`, for j up to `maxlen`, or else up to the largest length in X."""
    integers(x)
    if maxlen is not None and maxlen >= 0:
        return x.like([*x.dims, maxlen], dtype=dtype)
    rows = _measured(x)
    return x.like([*x.dims, rows.longest if rows else Dim.computed(_largest, x)], dtype=dtype)
