"""Kernels between ragged and padded sequences. They see a padded tensor as sequences of one length."""

from typing import Any

from miniflow import jit
from miniflow.core.dims import ONE, product
from miniflow.core.dtypes import DTYPES, INTS
from miniflow.core.lod import equal_lengths
from miniflow.jit import In, Out, lanes
from miniflow.kernels.logic import less_than
from miniflow.kernels.positions import count_rows
from miniflow.kernels.sequence_edit import shift
from miniflow.ops import padding as ops


def _as_sequences(padded: Any) -> Any:
    sequences, steps, *row = padded.dims
    return padded.reshape(sequences.derive(equal_lengths, sequences, steps, parent=sequences), product(row))


@jit.kernel(ops.sequence_pad, DTYPES)
def sequence_pad(ctx: jit.Context) -> None:
    x, fill = ctx.input("X"), ctx.input("PadValue")
    shift(x, _as_sequences(ctx.output("Out")), fill=fill.reshape(ONE, fill.size))
    count_rows(ctx.output("Length"), over=x.rows)


@jit.kernel(ops.sequence_pad.grad)
def sequence_pad_grad(ctx: jit.Context) -> None:
    shift(_as_sequences(ctx.grad("Out")), ctx.grad("X"))  # a derived gradient would take two passes
    ctx.derive("PadValue")


@jit.kernel(ops.sequence_unpad, DTYPES)
def sequence_unpad(ctx: jit.Context) -> None:
    shift(_as_sequences(ctx.input("X")), ctx.output("Out"))


@jit.kernel(ops.sequence_unpad.grad)
def sequence_unpad_grad(ctx: jit.Context) -> None:
    shift(ctx.grad("Out"), _as_sequences(ctx.grad("X")))


@jit.per_row
def mask_row(length: In, out: Out) -> None:
    """Two plain fills, which for a wide row are quicker than 64-bit comparisons."""
    ones = min(max(length[0], 0), len(out))
    for j in lanes(ones):
        out[j] = 1
    for j in lanes(ones, len(out)):
        out[j] = 0


@jit.kernel(ops.sequence_mask, INTS)
def sequence_mask(ctx: jit.Context) -> None:
    out = ctx.output("Y").as_rows()
    lengths = ctx.input("X").reshape(out.rows, 1)
    if out.narrow:
        less_than(ctx.constant(range(out.width.size or 0), "int64"), lengths, out=out)
    else:
        mask_row(lengths, out)
