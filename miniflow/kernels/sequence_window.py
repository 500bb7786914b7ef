"""Kernels that slide a window along each sequence."""

from miniflow import jit
from miniflow.core.dims import product
from miniflow.core.dtypes import INTS
from miniflow.jit import In, Out, Shared, Siblings, Sum, lanes, length, position, row
from miniflow.kernels.linalg import gemm
from miniflow.kernels.sequence_edit import copy_from, narrow
from miniflow.ops import sequence_window as ops


@jit.per_row
def unfold(x: Siblings, start: int, fill: int, window: Out) -> None:
    copy_from(x, (position() + start) * x.width, fill, window)


@jit.kernel(ops.sequence_enumerate, INTS)
def sequence_enumerate(ctx: jit.Context) -> None:
    unfold(ctx.input("X"), 0, ctx.attr("pad_value"), ctx.output("Out"))


@jit.per_row
def fold(d_windows: Siblings, start: int, taps: int, d_x: Out) -> None:
    """Sum over the windows that held this row. Tap k of the window of row `first - k` did."""
    first = position() - start
    for j in lanes(len(d_x)):
        total = 0.0
        for k in range(max(first - length() + 1, 0), min(first + 1, taps)):
            total += d_windows[first - k, k * len(d_x) + j]
        d_x[j] = total


def _windows(ctx: jit.Context) -> jit.Tensor:
    x = ctx.input("X")
    windows = ctx.temporary([x.rows, product([ctx.attr("context_length"), x.width])], x.dtype)
    unfold(x, ctx.attr("context_start"), 0, windows)
    return windows


# With a narrow window and few filters, BLAS would spend its time on each row's overhead. These bodies do its
# products instead, fused with `unfold`. They take the filters transposed, one to a row.


@jit.per_row
def transpose(x: Shared, out: Out) -> None:
    for j in lanes(len(out)):
        out[j] = x[j, row()]


@jit.per_row
def apply_filters(window: In, filters: Shared, out: Out) -> None:
    for m in range(len(out)):
        total = 0.0
        for k in lanes(len(window)):
            total += window[k] * filters[m, k]
        out[m] = total


@jit.per_row
def window_grad(d_out: In, filters: Shared, d_window: Out) -> None:
    for k in lanes(len(d_window)):
        total = 0.0
        for m in range(len(d_out)):
            total += d_out[m] * filters[m, k]
        d_window[k] = total


@jit.per_row
def filters_grad(d_out: In, window: In, d_filters: Sum) -> None:
    for m in range(len(d_out)):
        for k in lanes(len(window)):
            d_filters[m, k] += d_out[m] * window[k]


def _narrow_filters(ctx: jit.Context) -> jit.Tensor | None:
    filter = ctx.input("Filter")
    if not narrow(filter) or not narrow(filter.reshape(1, ctx.attr("context_length"), ctx.input("X").width)):
        return None
    transpose(filter, filters := ctx.temporary([filter.width, filter.rows.dense], filter.dtype))
    return filters


@jit.kernel(ops.sequence_conv)
def sequence_conv(ctx: jit.Context) -> None:
    if filters := _narrow_filters(ctx):
        apply_filters(_windows(ctx), filters, ctx.output("Out"))
    else:
        gemm(ctx, _windows(ctx), ctx.input("Filter"), ctx.output("Out"))


@jit.kernel(ops.sequence_conv.grad)
def sequence_conv_grad(ctx: jit.Context) -> None:
    filters, windows, d_out, d_filter = (
        _narrow_filters(ctx),
        _windows(ctx),
        ctx.grad("Out"),
        ctx.grad("Filter"),
    )
    d_windows = ctx.temporary(windows.dims, windows.dtype)
    if filters:
        filters_grad(d_out, windows, d_filters := ctx.temporary(filters.dims, filters.dtype))
        transpose(d_filters, d_filter)
        window_grad(d_out, filters, d_windows)
    else:
        gemm(ctx, windows, d_out, d_filter, trans_x=True)
        gemm(ctx, d_out, ctx.input("Filter"), d_windows, trans_y=True)
    fold(d_windows, ctx.attr("context_start"), ctx.attr("context_length"), ctx.grad("X"))
