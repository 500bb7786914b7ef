"""Kernels that join tensors. Each input is copied to its place."""

from collections.abc import Iterator

from miniflow import jit
from miniflow.core.dims import as_dim
from miniflow.core.dtypes import DTYPES
from miniflow.jit import In, InOut, Out, SeqIn, SeqOut, SharedOut, View, lanes, length, row
from miniflow.kernels.sequence_edit import shift
from miniflow.ops import concat as ops


@jit.helper
def put(part: View, first: int, whole: View) -> None:
    """Copy all elements of `part` into `whole`, from its element `first` on."""
    for i in lanes(part.size):
        whole[first + i] = part[i]


@jit.per_row
def put_columns(part: In, first: int, whole: InOut) -> None:
    put(part, first, whole)


@jit.per_row
def put_rows(part: In, first: int, whole: SharedOut) -> None:
    put(part, 0, whole.row(first + row()))


@jit.helper
def put_all(parts: tuple, whole: View, first: int = 0) -> None:
    if parts and parts[0] is not None:
        put(parts[0], first, whole)
        put_all(parts[1:], whole, first + len(parts[0]))


@jit.per_row
def join_columns(whole: Out, a: In, b: In, c: In, d: In, e: In, f: In) -> None:
    """One launch writes the whole row, so fusion may compute it again in place of storing it."""
    put_all((a, b, c, d, e, f), whole)


@jit.kernel(ops.concat, DTYPES)
def concat(ctx: jit.Context) -> None:
    axis, first = ctx.attr("axis") % len(ctx.output("Out").dims), as_dim(0)
    whole, *parts = (tensor.as_rows(axis or 1) for tensor in (ctx.output("Out"), *ctx.inputs("X")))
    ctx.write_once(whole)
    if axis and len(parts) <= 6:
        join_columns(whole, *parts, *[None] * (6 - len(parts)))
    else:
        for part in parts:
            (put_columns if axis else put_rows)(part, first, whole)
            first = ops.total([first, part.width if axis else part.rows])


@jit.per_sequence
def advance(starts: SeqIn, ends: SeqOut) -> None:
    ends[0] = length() if starts is None else starts[0] + length()


def _placed(ctx: jit.Context, parts: list[jit.Tensor]) -> Iterator[tuple[jit.Tensor, jit.Tensor | None]]:
    """Each part, with the position at which it starts in each joined sequence."""
    starts = None
    for part in parts:
        yield part, starts
        ends = ctx.temporary([part.rows.parent], "int64")
        advance(starts, ends, over=part.rows)
        starts = ends


@jit.per_sequence
def put_sequence(part: In, starts: SeqIn, whole: InOut) -> None:
    put(part, 0 if starts is None else starts[0] * part.width, whole)


@jit.kernel(ops.sequence_concat, DTYPES)
def sequence_concat(ctx: jit.Context) -> None:
    for part, starts in _placed(ctx, ctx.inputs("X")):
        put_sequence(part, starts, ctx.output("Out"))


@jit.kernel(ops.sequence_concat.grad)
def sequence_concat_grad(ctx: jit.Context) -> None:
    for d_part, starts in _placed(ctx, ctx.outputs("X@GRAD")):
        shift(ctx.grad("Out"), d_part, starts)
