"""Kernels that move or convert elements, and helpers that let other kernels work along any axis."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np

from miniflow import jit
from miniflow.core.dims import ONE, Dim, product
from miniflow.core.dtypes import DTYPES, FLOATS, INTS
from miniflow.core.lod import equal_lengths
from miniflow.jit import In, Out, Shared, SharedOut, lanes, row
from miniflow.jit.standard import copy, truncate
from miniflow.kernels.basic import view
from miniflow.ops import axes as ops

STRIP = 256  # elements of a column that one item of a transpose moves

jit.kernel(ops.stop_gradient, DTYPES)(view)
jit.kernel(ops.drop_lod, DTYPES)(view)


@jit.kernel(ops.constant, DTYPES)
def constant(ctx: jit.Context) -> None:
    ctx.alias("Out", ctx.constant(ctx.attr("values"), ctx.output("Out").dtype))


@jit.per_element
def to_integer(x: float, low: int, high: int) -> int:
    return min(max(truncate(x), low), high)


@jit.kernel(ops.cast, DTYPES)
def cast(ctx: jit.Context) -> None:
    x, out, source = ctx.input("X"), ctx.output("Out"), ctx.operation.inputs["X"].producer
    if x.dtype == out.dtype:
        ctx.alias("Out", x)
    elif source and source.op is ops.constant and (x.dtype, out.dtype) == FLOATS:
        ctx.alias("Out", ctx.constant(source.attrs["values"], out.dtype))  # with all the digits it was given
    elif out.dtype in INTS:
        to_integer(x, np.iinfo(out.dtype).min, np.iinfo(out.dtype).max, out=out)
    else:
        copy(x, out=out)


@jit.per_row
def swap_blocks(x: Shared, out: Out, first: int, second: int, inner: int) -> None:
    """From [outer, first, second, inner] to [outer, second, first, inner]. A row is the last two."""
    start = row() // max(second, 1) * first * second + row() % max(second, 1)
    for i in range(first):
        for j in lanes(inner):
            out[i * inner + j] = x[(start + i * second) * inner + j]


@jit.per_row
def swap_strip(x: Shared, out: SharedOut, first: int, second: int) -> None:
    """`swap_blocks` for an `inner` of 1. An item moves a strip of one column.

    The next item moves the strip beside it, and so finds the same lines in the cache.
    """
    band, j, bands = row() // max(second, 1), row() % max(second, 1), (first + STRIP - 1) // STRIP
    start, top = band // max(bands, 1) * first * second, band % max(bands, 1) * STRIP
    for i in lanes(top, min(top + STRIP, first)):
        out[start + j * first + i] = x[start + i * second + j]


def _strips(outer: int, first: int, second: int) -> int:
    return outer * ((first + STRIP - 1) // STRIP) * second


def _swaps(dims: Sequence[Dim], perm: Sequence[int]) -> Iterator[list[Dim]]:
    """Break a transpose into swaps of neighbouring runs of axes, and give the sizes for `swap_blocks`.

    Most transposes need one swap. Moving an axis of size 1 needs none.
    """
    order = list(range(len(perm)))
    for place in range(len(perm)):
        start = order.index(perm[place])
        pairs = zip(order[start:], perm[place:], strict=False)
        stop = start + len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
        runs = order[:place], order[place:start], order[start:stop], order[stop:]
        order = runs[0] + runs[2] + runs[1] + runs[3]
        sizes = [product(dims[axis].dense for axis in run) for run in runs]
        if ONE not in sizes[1:3]:
            yield sizes


def permute(
    ctx: jit.Context, x: jit.Tensor, perm: Sequence[int], out: jit.Tensor | None = None
) -> jit.Tensor:
    """A transpose of `x`: in `out` if that is given, else in a temporary or in `x` itself."""
    dims, swaps = [x.dims[axis] for axis in perm], list(_swaps(x.dims, perm))
    for number, (outer, first, second, inner) in enumerate(swaps, 1):
        swapped = out if out and number == len(swaps) else ctx.temporary(dims, x.dtype)
        if inner is ONE:
            swap_strip(x, swapped, first, second, over=Dim.computed(_strips, outer, first, second))
        else:
            matrix = swapped.reshape(product([outer, second]), product([first, inner]))
            swap_blocks(x, matrix, first, second, inner)
        x = swapped
    if out and not swaps:
        copy(x.reshape(*out.dims), out=out)
    return out or x.reshape(*dims)


@contextmanager
def rows_along(
    ctx: jit.Context, axes: Sequence[int], reads: Sequence[Any], writes: Sequence[Any]
) -> Iterator[list[Any]]:
    """Give `reads` and then `writes` as matrices whose rows run along `axes`. None stays None.

    All the tensors have the same rank. If `axes` are not the last ones, the inputs are transposed before the
    block, and the outputs are transposed back after it.
    """
    dims = next(tensor for tensor in reads if tensor).dims
    axes = [axis % len(dims) for axis in axes]
    kept = [axis for axis in range(len(dims)) if axis not in axes]
    perm, rows = kept + axes, product(dims[axis] for axis in kept)
    moves = perm != sorted(perm)
    given = [tensor and permute(ctx, tensor, perm) for tensor in reads]
    made = [t and (ctx.temporary([t.dims[axis] for axis in perm], t.dtype) if moves else t) for t in writes]
    yield [tensor and tensor.reshape(rows, product(tensor.dims[len(kept) :])) for tensor in given + made]
    for result, output in zip(made, writes, strict=True):
        if result is not output:
            permute(ctx, result, np.argsort(perm).tolist(), output)


def as_sequences(x: jit.Tensor, run: range, *reduced: jit.Tensor) -> list[jit.Tensor]:
    """View `x` as sequences that run along these axes, and each of `reduced` as a row for each sequence."""
    parts = x.dims[: run.start], x.dims[run.start : run.stop], x.dims[run.stop :]
    count, length, width = (product(dims).dense for dims in parts)
    # A Dim caches the Dims derived from it, and a fixed Dim is never freed. So prefer one that is not fixed.
    owner = count if count.size is None else length
    rows = owner.derive(equal_lengths, count, length, parent=count)
    return [x.reshape(rows, width), *(tensor.reshape(count, width) for tensor in reduced)]


@jit.kernel(ops.transpose, DTYPES)
def transpose(ctx: jit.Context) -> None:
    x = ctx.input("X")
    ctx.alias("Out", permute(ctx, x, [axis % len(x.dims) for axis in ctx.attr("perm")]))


@jit.per_row
def take_columns(x: In, out: Out, start: int) -> None:
    for j in lanes(len(out)):
        out[j] = x[start + j]


@jit.per_row
def take_rows(x: Shared, out: Out, start: int) -> None:
    for j in lanes(len(out)):
        out[j] = x[start + row(), j]
