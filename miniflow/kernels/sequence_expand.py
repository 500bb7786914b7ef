"""Kernels that repeat rows or sequences."""

from miniflow import jit
from miniflow.core.dtypes import DTYPES
from miniflow.core.lod import Offsets, lengths_of, offsets_of
from miniflow.jit import Out, SeqIn, Siblings, lanes, length, position
from miniflow.jit.sums import SUM_ROWS
from miniflow.kernels.sequence import pool_sum
from miniflow.ops import sequence_expand as ops


@jit.per_row
def repeat_row(x: SeqIn, out: Out) -> None:
    for j in lanes(len(out)):
        out[j] = x[j]


@jit.kernel(ops.sequence_expand_as, DTYPES)
def sequence_expand_as(ctx: jit.Context) -> None:
    repeat_row(ctx.input("X"), ctx.output("Out"))


@jit.per_row
def repeat_sequence(x: Siblings, out: Out) -> None:
    source = x.row(position() % len(x))
    for j in lanes(len(out)):
        out[j] = source[j]


@jit.per_row
def sum_copies(d_out: Siblings, d_x: Out) -> None:
    copies = len(d_out) // length()
    for j in lanes(len(d_x)):
        total = 0.0
        for first in range(0, copies, SUM_ROWS):
            part = 0.0
            for copy in range(first, min(first + SUM_ROWS, copies)):
                part += d_out[copy * length() + position(), j]
            total += part
        d_x[j] = total


def _all_copies(offsets: Offsets, copies: Offsets) -> Offsets:
    return offsets_of(lengths_of(offsets) * lengths_of(copies))


def _by_original(ctx: jit.Context, x: jit.Tensor, out: jit.Tensor) -> jit.Tensor:
    """Out, cut so that sequence i holds all copies of X's row or sequence i."""
    rows = ctx.input("Y").rows.levels[ctx.attr("ref_level")]
    if x.rows.ragged:
        rows = rows.derive(_all_copies, x.rows.offsets, rows.offsets, parent=x.rows.parent)
    return out.reshape(rows, out.width)


@jit.kernel(ops.sequence_expand, DTYPES)
def sequence_expand(ctx: jit.Context) -> None:
    x = ctx.input("X")
    (repeat_sequence if x.rows.ragged else repeat_row)(x, _by_original(ctx, x, ctx.output("Out")))


@jit.kernel(ops.sequence_expand.grad)
def sequence_expand_grad(ctx: jit.Context) -> None:
    d_x = ctx.grad("X")
    d_out = _by_original(ctx, d_x, ctx.grad("Out"))
    if d_x.rows.ragged:
        sum_copies(d_out, d_x)
    else:
        pool_sum(d_out, d_x, "sum")
