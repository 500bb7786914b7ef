"""Kernels that pick elements by slices or by ids, or add to them.

Along every axis but the first, a launch reads only its own row. So it fuses, and what it picks is not stored.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from miniflow import jit
from miniflow.core.dims import ONE, Dim, product
from miniflow.core.dtypes import DTYPES, INTS, NUMBERS
from miniflow.core.indexing import WHOLE
from miniflow.jit import In, Out, Shared, lanes, require, row
from miniflow.jit.function import Function
from miniflow.jit.standard import add_rows, check_ids, copy
from miniflow.kernels.lookup import gather, gather_grad, pick_row
from miniflow.ops import indexing as ops


@dataclass(frozen=True)
class Fixed:
    """What a body is compiled for. It sees a row as blocks, one for each entry of the indexed axis."""

    size: int | None = None  # of a block, if that is known
    step: int = 1
    by_block: bool = False  # whether a block has one index, or one for each element


class Cut(NamedTuple):
    """A slice of one axis."""

    axis: int
    length: Dim
    edge: Dim  # how many elements lie before it, or for a negative step up to its end
    step: int


@jit.per_row
def slice_columns(whole: In, part: Out, edge: int, count: int, size: int, fixed: Fixed) -> None:
    """Take `count` blocks of `size` elements from a row."""
    step, block = fixed.step, fixed.size or size
    start = (edge if step > 0 else edge - 1) * block
    if step == 1 or fixed.size == 1:
        for j in lanes(len(part)):
            part[j] = whole[start + j * step]
    else:
        for i in range(count):
            for j in lanes(block):
                part[i * block + j] = whole[start + i * step * block + j]


@jit.per_row
def slice_columns_grad(whole: Out, part: In, edge: int, count: int, size: int, fixed: Fixed) -> None:
    step, block = fixed.step, fixed.size or size
    start = (edge if step > 0 else edge - 1) * block
    for j in lanes(len(whole)):
        whole[j] = 0.0
    if step == 1 or fixed.size == 1:
        for j in lanes(len(part)):
            whole[start + j * step] = part[j]
    else:
        for i in range(count):
            for j in lanes(block):
                whole[start + i * step * block + j] = part[i * block + j]


@jit.per_row
def slice_rows(whole: Shared, part: Out, edge: int, fixed: Fixed) -> None:
    step = fixed.step
    for j in lanes(len(part)):
        part[j] = whole[(edge if step > 0 else edge - 1) + row() * step, j]


@jit.per_row
def slice_rows_grad(whole: Out, part: Shared, edge: int, fixed: Fixed) -> None:
    distance, stride = row() - edge if fixed.step > 0 else edge - 1 - row(), abs(fixed.step)
    is_taken = 0 <= distance // stride < len(part) and distance % stride == 0
    for j in lanes(len(whole)):
        whole[j] = part[distance // stride, j] if is_taken else 0.0


def _cuts(ctx: jit.Context, dims: Sequence[Dim]) -> list[Cut]:
    """The cuts that `slice` or `getitem` makes in a tensor of these sizes."""
    if "key" not in ctx.operation.attrs:
        bounds = zip(*map(ctx.attr, ("axes", "starts", "ends")), strict=True)
        return [Cut(axis % len(dims), *ops.sliced(dims[axis], slice(*ends))) for axis, *ends in bounds]
    cuts = []
    for axis, entry in enumerate(entry for entry in ctx.attr("key") if entry is not None):
        if isinstance(entry, int):
            cuts.append(Cut(axis, *ops.sliced(dims[axis], slice(entry, None)))._replace(length=ONE))
        elif entry != WHOLE:
            cuts.append(Cut(axis, *ops.sliced(dims[axis], slice(*entry))))
    return cuts


def _stages(ctx: jit.Context, whole: jit.Tensor, cuts: list[Cut]) -> list[jit.Tensor]:
    """`whole`, and a new tensor for what is left after each cut."""
    stages, dims = [whole], list(whole.dims)
    for cut in cuts:
        dims[cut.axis] = cut.length
        stages.append(ctx.temporary(dims, whole.dtype))
    return stages


def _launch(for_rows: Function, for_columns: Function, whole: jit.Tensor, part: jit.Tensor, cut: Cut) -> None:
    if cut.axis == 0:
        for_rows(whole, part, cut.edge, Fixed(step=cut.step))
    else:
        size = product(whole.dims[cut.axis + 1 :])
        matrices = whole.as_rows(cut.axis), part.as_rows(cut.axis)
        for_columns(*matrices, cut.edge, cut.length, size, Fixed(size.size, cut.step))


@jit.kernel(ops.slice, DTYPES)
@jit.kernel(ops.getitem, DTYPES)
def getitem(ctx: jit.Context) -> None:
    x = ctx.optional("X") or ctx.input("Input")
    stages = _stages(ctx, x, cuts := _cuts(ctx, x.dims))
    for stage in zip(stages, stages[1:], cuts, strict=False):
        _launch(slice_rows, slice_columns, *stage)
    ctx.alias("Out", stages[-1])


@jit.kernel(ops.slice.grad)
@jit.kernel(ops.getitem.grad)
def getitem_grad(ctx: jit.Context) -> None:
    slot = "X@GRAD" if ctx.has_output("X@GRAD") else "Input@GRAD"
    stages = _stages(ctx, ctx.output(slot), cuts := _cuts(ctx, ctx.output(slot).dims))
    stages[-1] = ctx.grad("Out").reshape(*stages[-1].dims)
    for stage in reversed([*zip(stages, stages[1:], cuts, strict=False)]):
        _launch(slice_rows_grad, slice_columns_grad, *stage)
    ctx.alias(slot, stages[0])


@jit.helper
def within(index: int, size: int) -> int:
    require(0 <= index < size, "index {} is outside an axis of size {}", index, size)
    return index


@jit.per_row
def pick(x: In, index: In, out: Out, length: int, count: int, size: int, fixed: Fixed) -> None:
    """From `length` blocks of `size` elements, take `count`."""
    block = fixed.size or size
    if fixed.size == 1:
        for i in lanes(len(out)):
            out[i] = x[within(index[i], length)]
    else:
        for i in range(count):
            for j in lanes(block):
                source = within(index[i if fixed.by_block else i * block + j], length)
                out[i * block + j] = x[source * block + j]


@jit.per_row
def pick_grad(d_x: Out, index: In, d_out: In, length: int, count: int, size: int, fixed: Fixed) -> None:
    block = fixed.size or size
    for j in lanes(len(d_x)):
        d_x[j] = 0.0
    if fixed.size == 1:
        for i in range(len(d_out)):
            d_x[within(index[i], length)] += d_out[i]
    else:
        for i in range(count):
            for j in lanes(block):
                source = within(index[i if fixed.by_block else i * block + j], length)
                d_x[source * block + j] += d_out[i * block + j]


@contextmanager
def _stretched(
    ctx: jit.Context, x: jit.Tensor, dims: Sequence[Dim], sums: bool = False
) -> Iterator[jit.Tensor]:
    """`x`, broadcast to these sizes. With `sums`, a tensor to write, which is then summed into `x`."""
    if sum(dim.size != 1 for dim in x.dims) == sum(dim.size != 1 for dim in dims):
        yield x.reshape(*dims)
        return
    wide = ctx.temporary(dims, x.dtype)
    if not sums:
        copy(x, out=wide)
    yield wide
    if sums:
        copy(wide, out=x)


def _pick_along(ctx: jit.Context, body: Function, x: jit.Tensor, out: jit.Tensor) -> None:
    """Launch `pick` or `pick_grad`, for `take` or `take_along_axis`."""
    axis, index = ctx.attr("axis") % len(x.dims), ctx.input("Index")
    after = len(x.dims) - axis - 1
    if ctx.operation.type in ("take", "take_grad"):
        # All rows get the same ids, which are checked even if there are no rows.
        check_ids(index.reshape(index.size), x.dims[axis], checked := ctx.temporary([index.size], "int64"))
        index = checked.reshape(*[ONE] * axis, index.size, *[ONE] * after)
    lead, count, trail = out.dims[:axis], index.dims[axis], out.dims[len(out.dims) - after :]
    size, by_block = product(trail), all(dim.size == 1 for dim in index.dims[axis + 1 :])
    with (
        _stretched(ctx, x, [*lead, x.dims[axis], *trail], sums=body is pick_grad) as x,
        _stretched(ctx, index, [*lead, count, *([ONE] * after if by_block else trail)]) as index,
    ):
        matrices = (tensor.as_rows(axis) for tensor in (x, index, out))
        body(*matrices, x.dims[axis], count, size, Fixed(size.size, by_block=by_block))


def _takes_rows(ctx: jit.Context, x: jit.Tensor) -> bool:
    return ctx.attr("axis") % len(x.dims) == 0


@jit.kernel(ops.take_along_axis, DTYPES)
def take_along_axis(ctx: jit.Context) -> None:
    _pick_along(ctx, pick, ctx.input("X"), ctx.output("Out"))


@jit.kernel(ops.take_along_axis.grad)
def take_along_axis_grad(ctx: jit.Context) -> None:
    _pick_along(ctx, pick_grad, ctx.grad("X"), ctx.grad("Out"))


@jit.kernel(ops.take, DTYPES)
def take(ctx: jit.Context) -> None:
    (gather if _takes_rows(ctx, ctx.input("X")) else take_along_axis)(ctx)


@jit.kernel(ops.take.grad)
def take_grad(ctx: jit.Context) -> None:
    (gather_grad if _takes_rows(ctx, ctx.grad("X")) else take_along_axis_grad)(ctx)


@jit.kernel(ops.scatter_add, NUMBERS)
def scatter_add(ctx: jit.Context) -> None:
    index, out = ctx.input("Index"), ctx.output("Out")
    copy(ctx.input("X"), out=out)
    with _stretched(ctx, ctx.input("Updates"), [*index.dims, *out.dims[1:]]) as updates:
        add_rows(updates.reshape(index.size, out.width), out, ids=index)


@jit.kernel(ops.scatter_add.grad)
def scatter_add_grad(ctx: jit.Context) -> None:
    index, d_out = ctx.input("Index"), ctx.grad("Out")
    if ctx.grad("X"):
        ctx.alias("X@GRAD", d_out)
    if ctx.grad("Updates"):
        with _stretched(ctx, ctx.grad("Updates"), [*index.dims, *d_out.dims[1:]], sums=True) as d_updates:
            pick_row(index.reshape(index.size, 1), d_out, d_updates.reshape(index.size, d_out.width), None)


@jit.per_row
def mark(ids: In, out: Out) -> None:
    chosen = within(ids[0], len(out))
    for j in lanes(len(out)):
        out[j] = j == chosen


@jit.kernel(ops.one_hot, INTS)
def one_hot(ctx: jit.Context) -> None:
    out = ctx.output("Out").as_rows()
    mark(ctx.input("Ids").reshape(out.rows, 1), out)
