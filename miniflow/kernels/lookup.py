"""Kernels that pick rows by id, and the merging of their sparse gradients."""

from itertools import accumulate

from miniflow import jit
from miniflow.compiler.schedule import count_below
from miniflow.core.dims import ONE, Dim, as_dim, product
from miniflow.core.dtypes import DTYPES, Array
from miniflow.jit import In, Out, Shared, SharedOut, row
from miniflow.jit.context import SortedIds
from miniflow.jit.standard import ROW_BITS, ROW_MASK, add_rows, copy, pick_row
from miniflow.kernels.axes import take_rows
from miniflow.ops import lookup as ops
from miniflow.ops.concat import total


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
        given, rows = rows, ctx.temporary(rows.dims, rows.dtype)
        unless_padding(given, ids, ctx.attr("padding_idx"), out=rows)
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
    """List the distinct ids of sorted keys, count them, and give each key's row the slot of its id."""
    last, id = -1, -1
    for i in range(len(keys)):
        last, id = last + (keys[i] >> ROW_BITS != id), keys[i] >> ROW_BITS
        distinct[last], numbers[keys[i] & ROW_MASK] = id, last
    count[0] = last + 1


def first_value(values: Array) -> int:
    """A size function, for a size that a launch has counted."""
    return values[0]


@jit.per_row
def find_slot(ids: In, keys: Shared, height: int, slot: Out) -> None:
    """An id's slot on a GPU: the position of its first key, or the id itself if keys outnumber rows.

    The lowest id always gets slot 0.
    """
    first = count_below(keys, keys.size, ids[0] << ROW_BITS, 0)
    slot[0] = ids[0] if keys.size > height and first else first


@jit.per_row
def id_of_slot(keys: Shared, height: int, ids: Out) -> None:
    """The inverse of `find_slot`. A spare slot repeats the id before it."""
    key = row()
    if keys.size > height:
        key = max(count_below(keys, keys.size, row() << ROW_BITS | ROW_MASK, 0) - 1, 0)
    ids[0] = keys[key] >> ROW_BITS


def _fewer(keys: int, height: int) -> int:
    return min(keys, height)


@jit.helper
def is_new(ids: Shared) -> bool:
    """Whether this row of a merged gradient holds its id's sum, and is not one that repeats the id."""
    return row() == 0 or ids[row()] != ids[max(row() - 1, 0)]


def merged(ctx: jit.Context, rows: jit.SparseRows, table: jit.Tensor) -> tuple[jit.Tensor, jit.Tensor]:
    """The ids of a sparse gradient in rising order, and the sum of each one's rows. Any repeats get zeros.

    The host gives each distinct id a slot. To learn their number from a GPU would take a wait. So there the
    slots are as many as the keys or the table's rows, whichever are fewer, and spare ones repeat an id.
    """
    if rows.distinct:
        return rows.parts[0]
    starts = [*accumulate((ids.rows for ids, _ in rows.parts), lambda a, b: total([a, b]), initial=as_dim(0))]
    keys, distinct, numbers = (ctx.temporary(starts[-1:], "int64") for _ in range(3))
    for (ids, _), first in zip(rows.parts, starts, strict=False):
        place_keys(ids, first, keys)
    keys = ctx.sorted(keys, table.rows)
    if ctx.on_host:
        count = ctx.temporary([1], "int64")
        number_runs(keys, distinct, numbers, count, over=ONE, cost=product([keys.rows, 16]))
        distinct = distinct.reshape(Dim.computed(first_value, count))
    else:
        distinct = distinct.reshape(keys.rows.derive(_fewer, keys.rows, table.rows))
        id_of_slot(keys, table.rows, distinct)
    copy(0.0, out=(sums := ctx.temporary([distinct.rows, table.width], table.dtype)))
    for (ids, values), first in zip(rows.parts, starts, strict=False):
        slots = ctx.temporary([values.rows], "int64")
        if ctx.on_host:
            take_rows(numbers, slots, first)
        else:
            find_slot(ids, keys, table.rows, slots)
        add_rows(values, sums, ids=SortedIds(slots, keys) if len(rows.parts) == 1 else slots)
    return distinct, sums
