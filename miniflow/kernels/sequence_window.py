"""Kernels that slide a window along each sequence."""

from miniflow import jit
from miniflow.core.dims import product
from miniflow.core.dtypes import INTS
from miniflow.jit import Out, Siblings, lanes, length, position
from miniflow.kernels.products import gemm
from miniflow.kernels.sequence_edit import copy_from
from miniflow.ops import sequence_window as ops


@jit.per_row
def unfold(x: Siblings, start: int, fill: int, window: Out) -> None:
    copy_from(x, (position() + start) * x.width, fill, window)


@jit.kernel(ops.sequence_enumerate, INTS)
def sequence_enumerate(ctx: jit.Context) -> None:
    unfold(ctx.input("X"), 0, ctx.attr("pad_value"), ctx.output("Out"))


@jit.per_row
def fold(d_windows: Siblings, start: int, taps: int, d_x: Out) -> None:
    """Sum this row's gradient over the windows that hold it. It is tap k in the window of row `first - k`."""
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


@jit.kernel(ops.sequence_conv)
def sequence_conv(ctx: jit.Context) -> None:
    gemm(ctx, _windows(ctx), ctx.input("Filter"), ctx.output("Out"))


@jit.kernel(ops.sequence_conv.grad)
def sequence_conv_grad(ctx: jit.Context) -> None:
    windows, d_out = _windows(ctx), ctx.grad("Out")
    d_windows = ctx.temporary(windows.dims, windows.dtype)
    gemm(ctx, windows, d_out, ctx.grad("Filter"), trans_x=True)
    gemm(ctx, d_out, ctx.input("Filter"), d_windows, trans_y=True)
    fold(d_windows, ctx.attr("context_start"), ctx.attr("context_length"), ctx.grad("X"))
