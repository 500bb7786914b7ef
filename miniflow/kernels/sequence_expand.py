"""Kernels that repeat rows or sequences."""

from miniflow import jit
from miniflow.core.dtypes import DTYPES
from miniflow.core.lod import Lengths, Offsets, length_at
from miniflow.jit import In, Out, SeqIn, Siblings, View, lanes, length, position
from miniflow.kernels.concat import put
from miniflow.kernels.sequence import pool_sum
from miniflow.kernels.softmax import add_exactly
from miniflow.ops import sequence_expand as ops


@jit.per_row
def repeat_row(x: SeqIn, out: Out) -> None:
    put(x, 0, out)


@jit.kernel(ops.sequence_expand_as, DTYPES)
def sequence_expand_as(ctx: jit.Context) -> None:
    repeat_row(ctx.input("X"), ctx.output("Out"))


@jit.per_row
def cycle_row(x: Siblings, out: Out) -> None:
    put(x.row(position() % max(len(x), 1)), 0, out)


@jit.per_sequence
def cycle_sequence(x: In, out: Out) -> None:
    first = 0
    while first < out.size:
        put(x, first, out)
        first += x.size


@jit.helper
def sum_copies(d_out: View, start: int, d_x: View) -> None:
    """The gradient of the current sequence's elements from `start` on, by Kahan's sum."""
    copies, stride = len(d_out) // max(length(), 1), length() * d_out.width
    for i in lanes(d_x.size):
        total, lost = d_out[start + i] if copies else 0.0, 0.0
        for copy in range(1, copies):
            total, lost = add_exactly(total, lost, d_out[copy * stride + start + i])
        d_x[i] = total


@jit.per_row
def cycle_row_grad(d_out: Siblings, d_x: Out) -> None:
    sum_copies(d_out, position() * d_x.width, d_x)


@jit.per_sequence
def cycle_sequence_grad(d_out: In, d_x: Out) -> None:
    sum_copies(d_out, 0, d_x)


def _all_copies(offsets: Offsets, copies: Offsets) -> Lengths:
    for i in range(len(offsets) - 1):
        yield length_at(offsets, i) * length_at(copies, i)


def _by_original(ctx: jit.Context, x: jit.Tensor, out: jit.Tensor) -> jit.Tensor:
    """Out, cut so that sequence i holds all copies of X's row or sequence i."""
    rows = ctx.input("Y").rows.levels[ctx.attr("ref_level")]
    if x.rows.ragged:
        rows = rows.derive(_all_copies, x.rows.offsets, rows.offsets, parent=x.rows.parent)
    return out.reshape(rows, out.width)


@jit.kernel(ops.sequence_expand, DTYPES)
def sequence_expand(ctx: jit.Context) -> None:
    x = ctx.input("X")
    out = _by_original(ctx, x, ctx.output("Out"))
    cycle = cycle_sequence if x.narrow else cycle_row
    (cycle if x.rows.ragged else repeat_row)(x, out, over=out.rows)


@jit.kernel(ops.sequence_expand.grad)
def sequence_expand_grad(ctx: jit.Context) -> None:
    d_x = ctx.grad("X")
    d_out = _by_original(ctx, d_x, ctx.grad("Out"))
    if d_x.rows.ragged:
        (cycle_sequence_grad if d_x.narrow else cycle_row_grad)(d_out, d_x, over=d_x.rows)
    else:
        pool_sum(d_out, d_x, "sum")
