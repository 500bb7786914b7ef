"""Kernels that pick rows by id, and the merging of their sparse gradients."""

from itertools import accumulate

from miniflow import jit
from miniflow.core.dims import ONE, Dim, as_dim, product
from miniflow.core.dtypes import DTYPES, Array
from miniflow.jit import In, Out, Shared, SharedOut, lanes, prefetch, row
from miniflow.jit.language import LOOKAHEAD
from miniflow.jit.standard import ROW_BITS, ROW_MASK, add_rows, checked, copy
from miniflow.kernels.axes import take_rows
from miniflow.ops import lookup as ops
from miniflow.ops.concat import total


@jit.per_row
def pick_row(ids: Shared, table: Shared, out: Out, padding_idx: int | None) -> None:
    id = checked(ids[row()], len(table))
    prefetch(table, ids[min(row() + LOOKAHEAD, len(ids) - 1)])
    picked, is_padding = table.row(id), padding_idx is not None and id == padding_idx
    for j in lanes(len(out)):
        out[j] = 0 if is_padding else picked[j]


@jit.per_element
def unless_padding(gradient: float, id: int, padding_idx: int) -> float:
    return 0.0 if id == padding_idx else gradient


def _by_id(ids: jit.Tensor, rows: jit.Tensor, table: jit.Tensor) -> tuple[jit.Tensor, jit.Tensor]:
    """Ids of any shape as a column, and the rows that go with them as a matrix."""
    count = rows.reshape(*rows.dims[: len(rows.dims) - len(table.dims) + 1]).size
    return ids.reshape(count, 1), rows.reshape(count, table.width)


@jit.kernel(ops.lookup_table)
def lookup_table(ctx: jit.Context) -> None:
    table, padding_idx = ctx.input("W"), ctx.attr("padding_idx")
    ids, out = _by_id(ctx.input("Ids"), ctx.output("Out"), table)
    pick_row(ids, table, out, None if padding_idx < 0 else padding_idx)


@jit.kernel(ops.lookup_table.grad)
def lookup_table_grad(ctx: jit.Context) -> None:
    ids, rows = _by_id(ctx.input("Ids"), ctx.grad("Out"), ctx.grad("W"))
    if ctx.attr("padding_idx") >= 0:
        unless_padding(rows, ids, ctx.attr("padding_idx"), out=(rows := ctx.temporary(rows.dims, rows.dtype)))
    ctx.set_sparse(ctx.grad("W"), ctx.sparse_rows(ids, rows, ctx.grad("W").rows))


@jit.kernel(ops.gather, DTYPES)
def gather(ctx: jit.Context) -> None:
    ids, out = _by_id(ctx.input("Index"), ctx.output("Out"), ctx.input("X"))
    pick_row(ids, ctx.input("X"), out, None)


@jit.kernel(ops.gather.grad)
def gather_grad(ctx: jit.Context) -> None:
    d_x = ctx.grad("X")
    ctx.set_sparse(d_x, ctx.sparse_rows(*_by_id(ctx.input("Index"), ctx.grad("Out"), d_x), d_x.rows))


@jit.per_row
def place_keys(ids: In, first: int, keys: SharedOut) -> None:
    keys[first + row()] = ids[0] << ROW_BITS | first + row()


@jit.per_row
def number_runs(keys: Shared, distinct: SharedOut, numbers: SharedOut, count: SharedOut) -> None:
    last, id = -1, -1
    for i in range(len(keys)):
        last, id = last + (keys[i] >> ROW_BITS != id), keys[i] >> ROW_BITS
        distinct[last], numbers[keys[i] & ROW_MASK] = id, last
    count[0] = last + 1


def _number_runs_by_library(keys: Array, distinct: Array, numbers: Array, count: Array) -> None:
    """The same for a GPU, which one serial loop would leave idle."""
    ids = keys >> ROW_BITS
    begins = ids == ids
    begins[1:] = ids[1:] != ids[:-1]
    found = ids[begins]
    distinct[: len(found)], count[...] = found, len(found)
    numbers[keys & ROW_MASK] = begins.cumsum() - 1


def _first(values: Array) -> int:
    return values[0]


def merged(ctx: jit.Context, rows: jit.SparseRows, table: jit.Tensor) -> tuple[jit.Tensor, jit.Tensor]:
    """The distinct ids of a sparse gradient, and the sum of each one's rows."""
    if rows.distinct:
        return rows.parts[0]
    starts = [*accumulate((ids.rows for ids, _ in rows.parts), lambda a, b: total([a, b]), initial=as_dim(0))]
    keys, distinct, numbers = (ctx.temporary(starts[-1:], "int64") for _ in range(3))
    for (ids, _), first in zip(rows.parts, starts, strict=False):
        place_keys(ids, first, keys)
    ctx.sort(keys, table.rows)
    outputs = distinct, numbers, count = distinct, numbers, ctx.temporary([1], "int64")
    if ctx.on_host:
        number_runs(keys, *outputs, over=ONE, cost=product([keys.rows, 16]))
    else:
        ctx.call(_number_runs_by_library, keys, *outputs, writes=outputs)
    sums = ctx.temporary([Dim.computed(_first, count), table.width], table.dtype)
    copy(0.0, out=sums)
    for (_, values), first in zip(rows.parts, starts, strict=False):
        take_rows(numbers, own := ctx.temporary([values.rows], "int64"), first)
        add_rows(values, sums, ids=own)
    return distinct.reshape(sums.rows), sums
