"""Kernels that join tensors. Each input is copied to its place, and its gradient back from there."""

from collections.abc import Iterator

from miniflow import jit
from miniflow.core.dims import as_dim
from miniflow.core.dtypes import DTYPES
from miniflow.jit import In, InOut, Out, SeqIn, SeqOut, Shared, SharedOut, View, lanes, length, row
from miniflow.kernels.sequence_edit import shift
from miniflow.ops import concat as ops


@jit.helper
def put(part: View, first: int, whole: View) -> None:
    for i in lanes(part.size):
        whole[first + i] = part[i]


@jit.helper
def take(part: View, first: int, whole: View) -> None:
    for i in lanes(part.size):
        part[i] = whole[first + i]


@jit.per_row
def put_columns(part: In, first: int, whole: InOut) -> None:
    put(part, first, whole)


@jit.per_row
def take_columns(part: Out, first: int, whole: In) -> None:
    take(part, first, whole)


@jit.per_row
def put_rows(part: In, first: int, whole: SharedOut) -> None:
    put(part, 0, whole.row(first + row()))


@jit.per_row
def take_rows(part: Out, first: int, whole: Shared) -> None:
    take(part, 0, whole.row(first + row()))


def _copy_parts(ctx: jit.Context, parts: list[jit.Tensor], whole: jit.Tensor, bodies: tuple) -> None:
    """Launch the first body on each part if they are joined by rows, and else the second."""
    axis, first = ctx.attr("axis") % len(whole.dims), as_dim(0)
    whole = whole.as_rows(axis or 1)
    for part in (part.as_rows(axis or 1) for part in parts):
        bodies[axis > 0](part, first, whole)
        first = ops.total([first, part.width if axis else part.rows])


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
    parts, whole = ctx.inputs("X"), ctx.output("Out")
    if (axis := ctx.attr("axis") % len(whole.dims)) and len(parts) <= 6:
        join_columns(*(tensor.as_rows(axis) for tensor in (whole, *parts)), *[None] * (6 - len(parts)))
    else:
        _copy_parts(ctx, parts, whole, (put_rows, put_columns))


@jit.kernel(ops.concat.grad)
def concat_grad(ctx: jit.Context) -> None:
    _copy_parts(ctx, ctx.outputs("X@GRAD"), ctx.grad("Out"), (take_rows, take_columns))


@jit.per_sequence
def advance(starts: SeqIn, ends: SeqOut) -> None:
    ends[0] = length() if starts is None else starts[0] + length()


def _placed(ctx: jit.Context, parts: list[jit.Tensor]) -> Iterator[tuple[jit.Tensor, jit.Tensor | None]]:
    """Each part, with the position at which it starts in each joined sequence."""
    starts = None
    for part in parts:
        yield part, starts
        advance(starts, starts := ctx.temporary([part.rows.parent], "int64"), over=part.rows)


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
