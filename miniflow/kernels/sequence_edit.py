"""Kernels that reorder, shorten or recut sequences."""

from typing import Any

from miniflow import jit
from miniflow.core.dtypes import DTYPES, INTS
from miniflow.jit import In, Out, SeqIn, SeqOut, Shared, Siblings, View, lanes, position
from miniflow.kernels.basic import view
from miniflow.ops import sequence_edit as ops

FEW_TOKENS = 64  # comparing with this many is as fast as a bisection


@jit.helper
def copy_from(x: View, first: int, fill: Any, out: View) -> None:
    """Copy the elements of `x` from `first` on to `out`. Those outside `x` count as `fill`."""
    if first >= 0 and first + out.size <= x.size:
        for i in lanes(out.size):
            out[i] = x[first + i]
    else:
        for i in lanes(out.size):
            out[i] = x[first + i] if 0 <= first + i < x.size else fill


@jit.per_row
def shift_row(x: Siblings, shifts: SeqIn, fill: Shared, out: Out) -> None:
    source = position() if shifts is None else position() + shifts[0]
    if fill is None or fill.size == 1 or 0 <= source < len(x):
        copy_from(x, source * x.width, 0 if fill is None or fill.size != 1 else fill[0], out)
    else:
        copy_from(fill, 0, 0, out)


@jit.per_sequence
def shift_sequence(x: In, shifts: SeqIn, fill: Shared, out: Out) -> None:
    copy_from(x, 0 if shifts is None else shifts[0] * x.width, 0 if fill is None else fill[0], out)


def shift(x: jit.Tensor, out: Any, shifts: jit.Tensor | None = None, fill: jit.Tensor | None = None) -> None:
    """Declare that row t of Out's sequence i is row `t + shifts[i]` of X's, or else `fill`, or else zeros."""
    if out is not None:
        flat = out.narrow and (fill is None or fill.size.size == 1)
        (shift_sequence if flat else shift_row)(x, shifts, fill, out, over=out.rows)


@jit.per_row
def reverse_row(x: Siblings, out: Out) -> None:
    mirrored = x.row(len(x) - 1 - position())
    for j in lanes(len(out)):
        out[j] = mirrored[j]


@jit.per_sequence
def reverse_column(x: In, out: Out) -> None:
    for i in lanes(x.size):
        out[i] = x[x.size - 1 - i]


@jit.kernel(ops.sequence_reverse, DTYPES)
def sequence_reverse(ctx: jit.Context) -> None:
    x = ctx.input("X")
    (reverse_column if x.width.size == 1 else reverse_row)(x, ctx.output("Y"))


@jit.kernel(ops.sequence_slice, DTYPES)
def sequence_slice(ctx: jit.Context) -> None:
    shift(ctx.input("X"), ctx.output("Out"), ctx.input("Offset"))


@jit.per_element
def negate(x: int) -> int:
    return -x


@jit.kernel(ops.sequence_slice.grad)
def sequence_slice_grad(ctx: jit.Context) -> None:
    offset = ctx.input("Offset")
    negate(offset, out=(back := ctx.temporary(offset.dims, "int64")))
    shift(ctx.grad("Out"), ctx.grad("X"), back)


@jit.per_sequence
def mark_kept(x: In, tokens: Shared, halves: tuple[int, ...], kept: Out, length: SeqOut) -> None:
    """Compares each id with all tokens, or with the one that a bisection by these `halves` finds."""
    count = 0
    for i in lanes(x.size):
        id, at, keep = x[i], 0, True
        for half in halves:
            at += half if tokens[at + half] <= id else 0
        if halves:
            keep = id != tokens[at]
        else:
            for t in range(len(tokens)):
                keep &= id != tokens[t]
        kept[i] = keep
        count += keep
    length[0] = count


@jit.per_sequence
def compact(x: In, kept: In, out: Out) -> None:
    """Copy the elements of `x` for which `kept` is true. `out` has exactly their number."""
    source = target = 0
    while target < out.size:  # without a branch, which could not be predicted
        out[target] = x[source]
        source, target = source + 1, target + kept[source]


@jit.kernel(ops.sequence_erase, INTS)
def sequence_erase(ctx: jit.Context) -> None:
    x, tokens = ctx.input("X"), ctx.attr("tokens")
    # The op keeps its tokens sorted. For a bisection, repeat the last up to a power of two.
    depth = (len(tokens) - 1).bit_length() if len(tokens) > FEW_TOKENS else 0
    tokens += tokens[-1:] * (2**depth - len(tokens))
    halves, kept = tuple(2**level for level in reversed(range(depth))), ctx.temporary(x.dims, "bool")
    mark_kept(x, ctx.constant(tokens, "int64"), halves, kept, ctx.output("Length"))
    compact(x, kept, ctx.output("Out"))


jit.kernel(ops.sequence_reshape, DTYPES)(view)
jit.kernel(ops.lod_reset, DTYPES)(view)
