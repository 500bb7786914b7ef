"""Kernels for constants, views, sums and means."""

from miniflow import jit
from miniflow.core.dtypes import DTYPES, FLOATS, NUMBERS
from miniflow.jit.standard import copy
from miniflow.kernels.elementwise import add, divide
from miniflow.ops import basic as ops


@jit.kernel(ops.fill_constant, DTYPES)
@jit.kernel(ops.fill_like, DTYPES)
def fill(ctx: jit.Context) -> None:
    out, value = ctx.output("Out"), ctx.attr("value")
    if out.size.size == 1 and not out.rows.ragged:
        ctx.alias("Out", ctx.constant(value, out.dtype))
    else:
        copy(float(value) if out.dtype in FLOATS else int(value), out=out)


@jit.kernel(ops.assign_like, DTYPES)
@jit.kernel(ops.reshape, DTYPES)
def view(ctx: jit.Context) -> None:
    ctx.alias("Out", ctx.input("X"))


@jit.kernel(ops.add_n, NUMBERS)
def add_n(ctx: jit.Context) -> None:
    terms, out = ctx.inputs("X"), ctx.output("Out")
    sparse = [rows for rows in map(ctx.sparse, terms) if rows]
    if len(sparse) == len(terms):
        ctx.set_sparse(out, jit.SparseRows(tuple(part for rows in sparse for part in rows.parts)))
        return
    total = terms[0]
    for term in terms[1:]:
        before, total = total, ctx.temporary(out.dims, out.dtype)
        add(before, term, out=total)
    ctx.alias("Out", total)


@jit.kernel(ops.mean)
def mean(ctx: jit.Context) -> None:
    x = ctx.input("X")
    total = ctx.temporary([], x.dtype)
    copy(x, out=total)
    divide(total, x.size, out=ctx.output("Out"))


@jit.kernel(ops.mean.grad)
def mean_grad(ctx: jit.Context) -> None:
    divide(ctx.grad("Out"), ctx.grad("X").size, out=ctx.grad("X"))
