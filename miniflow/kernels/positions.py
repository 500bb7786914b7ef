"""Kernels that count rows, or pick them by position."""

from typing import Any

from miniflow import jit
from miniflow.core.dtypes import DTYPES, FLOATS, NUMBERS
from miniflow.jit import In, Out, SeqOut, Siblings, lanes, length, position, require, row
from miniflow.kernels.concat import put
from miniflow.kernels.sequence_edit import compact, copy_from
from miniflow.kernels.softmax import add_exactly
from miniflow.ops import positions as ops

RUN = 32  # rows that a running sum adds without compensation


@jit.per_sequence
def first_row(start: SeqOut) -> None:
    start[0] = row()


@jit.per_sequence
def count_rows(out: SeqOut) -> None:
    out[0] = length()


@jit.kernel(ops.sequence_lengths, DTYPES)
def sequence_lengths(ctx: jit.Context) -> None:
    count_rows(ctx.output("Out"), over=ctx.input("X").rows)


@jit.per_sequence
def number_rows(out: Out) -> None:
    for t in lanes(out.size):
        out[t] = t


@jit.kernel(ops.sequence_positions, DTYPES)
def sequence_positions(ctx: jit.Context) -> None:
    number_rows(ctx.output("Out"))


@jit.per_row
def shift_row(x: Siblings, out: Out, by: int, pad_value: Any) -> None:
    copy_from(x, (position() - min(max(by, -len(x)), len(x))) * x.width, pad_value, out)


@jit.per_sequence
def shift_sequence(x: In, out: Out, by: int, pad_value: Any) -> None:
    copy_from(x, -min(max(by, -len(x)), len(x)) * x.width, pad_value, out)


@jit.kernel(ops.sequence_shift, DTYPES)
def sequence_shift(ctx: jit.Context) -> None:
    x = ctx.input("X")
    pad_value = (float if x.dtype in FLOATS else int)(ctx.attr("pad_value"))
    (shift_sequence if x.narrow else shift_row)(x, ctx.output("Out"), ctx.attr("by"), pad_value)


@jit.per_sequence
def running_sum(x: In, out: Out, reverse: bool, is_float: bool) -> None:
    """Floats are summed in short runs, whose totals are added with compensation. So no error builds up."""
    zero = 0.0 if is_float else 0
    for j in lanes(x.width):
        before, lost = zero, zero
        for first in range(0, len(x), RUN):
            run = zero
            for step in range(first, min(first + RUN, len(x))):
                t = len(x) - 1 - step if reverse else step
                run += x[t, j]
                out[t, j] = before + run
            before, lost = add_exactly(before, lost, run) if is_float else (before + run, zero)


@jit.kernel(ops.sequence_cumsum, NUMBERS)
def sequence_cumsum(ctx: jit.Context) -> None:
    x = ctx.input("X")
    running_sum(x, ctx.output("Out"), ctx.attr("reverse"), x.dtype in FLOATS)


@jit.per_sequence
def count_true(mask: In, count: SeqOut) -> None:
    total = 0
    for t in lanes(mask.size):
        total += mask[t]
    count[0] = total


@jit.per_sequence
def keep_rows(x: In, mask: In, out: Out) -> None:
    kept = 0
    for t in range(len(x)):
        if mask[t]:
            put(x.row(t), kept * x.width, out)
            kept += 1


@jit.kernel(ops.sequence_filter, DTYPES)
def sequence_filter(ctx: jit.Context) -> None:
    x = ctx.input("X")
    mask = ctx.input("Mask").reshape(x.rows)
    count_true(mask, ctx.output("Length"))
    (compact if x.width.size == 1 else keep_rows)(x, mask, ctx.output("Out"))


@jit.per_sequence
def spread_rows(d_x: Out, mask: In, d_out: In) -> None:
    kept, last = 0, len(d_out) - 1
    for t in range(len(d_x)):
        is_kept = mask[t]
        for j in lanes(d_x.width):
            gradient = d_out[min(kept, last), j] if len(d_out) else 0.0  # so that the mask needs no branch
            d_x[t, j] = gradient if is_kept else 0.0
        kept += is_kept


@jit.kernel(ops.sequence_filter.grad)
def sequence_filter_grad(ctx: jit.Context) -> None:
    d_x = ctx.grad("X")
    spread_rows(d_x, ctx.input("Mask").reshape(d_x.rows), ctx.grad("Out"))


@jit.per_sequence
def sort_positions(x: In, out: Out, descending: bool) -> None:
    order, nans = jit.argsort(x, descending), 0
    if descending:  # NaNs are sorted last, but count as the largest
        for t in lanes(x.size):
            nans += x[t] != x[t]
    for t in lanes(x.size - nans):
        out[nans + t] = order[t]
    for t in lanes(nans):
        out[t] = order[x.size - nans + t]


@jit.kernel(ops.sequence_argsort, NUMBERS)
def sequence_argsort(ctx: jit.Context) -> None:
    sort_positions(ctx.input("X"), ctx.output("Out"), ctx.attr("descending"))


@jit.helper
def checked_position(at: int, rows: int) -> int:
    require(0 <= at < rows, "position {} is outside a sequence of {} rows", at, rows)
    return at


@jit.per_row
def gather_row(positions: In, x: Siblings, out: Out) -> None:
    put(x.row(checked_position(positions[0], len(x))), 0, out)


@jit.per_sequence
def gather_column(positions: In, x: In, out: Out) -> None:
    for t in range(out.size):
        out[t] = x[checked_position(positions[t], len(x))]


@jit.kernel(ops.sequence_gather, DTYPES)
def sequence_gather(ctx: jit.Context) -> None:
    x = ctx.input("X")
    (gather_column if x.width.size == 1 else gather_row)(ctx.input("Positions"), x, ctx.output("Out"))


@jit.per_sequence
def scatter_rows(out: Out, positions: In, x: In, weights: In) -> None:
    """Add up the rows of `x` by position. With `weights`, they are scaled, and `out` may be empty."""
    for i in lanes(out.size):
        out[i] = 0.0
    for t in range(len(x) if weights is None or len(out) else 0):
        at, weight = checked_position(positions[t], len(out)), 1.0 if weights is None else weights[t]
        for j in lanes(out.width):
            out[at, j] += weight * x[t, j]


@jit.kernel(ops.sequence_gather.grad)
def sequence_gather_grad(ctx: jit.Context) -> None:
    scatter_rows(ctx.grad("X"), ctx.input("Positions"), ctx.grad("Out"), None)
