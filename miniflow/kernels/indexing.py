"""Kernels that pick elements by slices or by ids, or add to them.

Along every axis but the first, a launch reads only its own row. So it fuses, and what it picks is not stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from miniflow import jit
from miniflow.core.dims import ONE, Dim, product
from miniflow.core.dtypes import DTYPES, INTS, NUMBERS
from miniflow.core.indexing import WHOLE
from miniflow.jit import In, Out, Shared, lanes, require, row
from miniflow.jit.standard import add_rows, check_ids, copy
from miniflow.kernels.lookup import gather, gather_grad
from miniflow.ops import indexing as ops


@dataclass(frozen=True)
class Fixed:
    """The constants of an indexing body. It sees a row as blocks, one for each entry of the indexed axis."""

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
def slice_rows(whole: Shared, part: Out, edge: int, fixed: Fixed) -> None:
    step = fixed.step
    for j in lanes(len(part)):
        part[j] = whole[(edge if step > 0 else edge - 1) + row() * step, j]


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


@jit.kernel(ops.slice, DTYPES)
@jit.kernel(ops.getitem, DTYPES)
def getitem(ctx: jit.Context) -> None:
    x = ctx.optional("X") or ctx.input("Input")
    for axis, length, edge, step in _cuts(ctx, x.dims):
        part = ctx.temporary([*x.dims[:axis], length, *x.dims[axis + 1 :]], x.dtype)
        size = product(x.dims[axis + 1 :])
        fixed = Fixed(size.size, step)
        if axis == 0:
            slice_rows(x, part, edge, fixed)
        else:
            slice_columns(x.as_rows(axis), part.as_rows(axis), edge, length, size, fixed)
        x = part
    ctx.alias("Out", x)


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


def _stretched(ctx: jit.Context, x: jit.Tensor, dims: Sequence[Dim]) -> jit.Tensor:
    """`x`, broadcast to these sizes."""
    if sum(dim.size != 1 for dim in x.dims) == sum(dim.size != 1 for dim in dims):
        return x.reshape(*dims)
    copy(x, out=(wide := ctx.temporary(dims, x.dtype)))
    return wide


@jit.kernel(ops.take_along_axis, DTYPES)
def take_along_axis(ctx: jit.Context) -> None:
    x, out = ctx.input("X"), ctx.output("Out")
    axis, index = ctx.attr("axis") % len(x.dims), ctx.input("Index")
    after = len(x.dims) - axis - 1
    if ctx.operation.op is ops.take:  # all rows get the same ids, which are checked even for none
        check_ids(index.reshape(index.size), x.dims[axis], checked := ctx.temporary([index.size], "int64"))
        index = checked.reshape(*[ONE] * axis, index.size, *[ONE] * after)
    lead, count, trail = out.dims[:axis], index.dims[axis], out.dims[len(out.dims) - after :]
    size, by_block = product(trail), all(dim.size == 1 for dim in index.dims[axis + 1 :])
    x = _stretched(ctx, x, [*lead, x.dims[axis], *trail])
    index = _stretched(ctx, index, [*lead, count, *([ONE] * after if by_block else trail)])
    matrices = (tensor.as_rows(axis) for tensor in (x, index, out))
    pick(*matrices, x.dims[axis], count, size, Fixed(size.size, by_block=by_block))


def _takes_rows(ctx: jit.Context, x: jit.Tensor) -> bool:
    return ctx.attr("axis") % len(x.dims) == 0


@jit.kernel(ops.take, DTYPES)
def take(ctx: jit.Context) -> None:
    (gather if _takes_rows(ctx, ctx.input("X")) else take_along_axis)(ctx)


@jit.kernel(ops.take.grad)
def take_grad(ctx: jit.Context) -> None:
    if _takes_rows(ctx, ctx.grad("X")):
        gather_grad(ctx)  # a sparse gradient
    else:
        ctx.derive()


@jit.kernel(ops.scatter_add, NUMBERS)
def scatter_add(ctx: jit.Context) -> None:
    index, out = ctx.input("Index"), ctx.output("Out")
    copy(ctx.input("X"), out=out)
    updates = _stretched(ctx, ctx.input("Updates"), [*index.dims, *out.dims[1:]])
    add_rows(updates.reshape(index.size, out.width), out, ids=index)


@jit.per_row
def mark(ids: In, out: Out) -> None:
    chosen = within(ids[0], len(out))
    for j in lanes(len(out)):
        out[j] = j == chosen


@jit.kernel(ops.one_hot, INTS)
def one_hot(ctx: jit.Context) -> None:
    out = ctx.output("Out").as_rows()
    mark(ctx.input("Ids").reshape(out.rows, 1), out)
