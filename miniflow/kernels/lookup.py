"""Kernels that pick rows by id, and the merging of their sparse gradients."""

from miniflow import jit
from miniflow.core.dims import Dim
from miniflow.core.dtypes import DTYPES, Array
from miniflow.jit import Out, Shared, lanes, prefetch, row
from miniflow.jit.launching import add_rows, checked, copy
from miniflow.jit.tree import LOOKAHEAD
from miniflow.ops import lookup as ops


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


def merged(ctx: jit.Context, rows: jit.SparseRows, table: jit.Tensor) -> tuple[jit.Tensor, jit.Tensor]:
    """The distinct ids of a sparse gradient, and the sum of each one's rows."""
    if rows.distinct:
        return rows.parts[0]
    xp = ctx.xp
    ids = [ids for ids, _ in rows.parts]
    slots = [ctx.temporary([values.rows], "int64") for _, values in rows.parts]
    distinct = ctx.temporary(
        [Dim.computed(lambda *counts: sum(counts), *(part.rows for part in ids))], "int64"
    )
    count = ctx.temporary([], "int64")

    def number(distinct: Array, count: Array, *arrays: Array) -> None:
        joined = xp.concatenate(arrays[: len(ids)])
        keys = joined << 32 | xp.arange(len(joined))
        keys.sort()  # several times as fast as the argsort inside `unique`
        ordered = keys >> 32
        begins = xp.ones(len(joined), bool)
        begins[1:] = ordered[1:] != ordered[:-1]
        found = ordered[begins]
        distinct[: len(found)], count[...] = found, len(found)
        joined[keys & 0xFFFFFFFF] = begins.cumsum() - 1
        for numbers in arrays[len(ids) :]:
            numbers[...], joined = joined[: len(numbers)], joined[len(numbers) :]

    ctx.call(number, distinct, count, *ids, *slots, writes=[distinct, count, *slots])
    sums = ctx.temporary([Dim.computed(int, count), table.width], table.dtype)
    copy(0.0, out=sums)
    for (_, values), numbers in zip(rows.parts, slots, strict=True):
        add_rows(values, sums, ids=numbers)
    return distinct.reshape(sums.rows), sums
