"""Kernels for reductions. An axis with more axes after it is reduced as sequences of one length."""

from collections.abc import Sequence
from itertools import groupby
from math import inf, isnan, log

from miniflow import jit
from miniflow.core.dims import ONE, Dim, product
from miniflow.core.dtypes import FLOATS, NUMBERS
from miniflow.jit import In, Out, lanes
from miniflow.jit.standard import copy
from miniflow.jit.tensor import MAX_LOCAL
from miniflow.kernels.axes import as_sequences, rows_along
from miniflow.kernels.elementwise import divide, multiply
from miniflow.kernels.long_sequences import column_maxima
from miniflow.kernels.sequence import pool_grad, pool_sum
from miniflow.kernels.softmax import softmax
from miniflow.ops import reductions as ops


def _axes(ctx: jit.Context, x: jit.Tensor) -> list[int]:
    dim = ctx.attr("axis" if "axis" in ctx.operation.attrs else "dim")
    return sorted(axis % len(x.dims) for axis in ops.listed_axes(dim, len(x.dims)))


def _runs(axes: Sequence[int]) -> list[range]:
    """Sorted axes as runs of neighbours."""
    runs = ([axis for _, axis in run] for _, run in groupby(enumerate(axes), lambda pair: pair[1] - pair[0]))
    return [range(run[0], run[-1] + 1) for run in runs]


def _ones_at(dims: Sequence[Dim], axes: Sequence[int]) -> list[Dim]:
    return [ONE if axis in axes else dim for axis, dim in enumerate(dims)]


def _is_inside(x: jit.Tensor, run: range) -> bool:
    """Whether this run of axes has others on both sides, in rows too long to take one at a time."""
    is_long = x.width.size is None or x.width.size > MAX_LOCAL
    return is_long and ONE not in (product(x.dims[: run.start]), product(x.dims[run.stop :]))


def summed(ctx: jit.Context, x: jit.Tensor) -> jit.Tensor:
    for run in reversed(_runs(_axes(ctx, x))):
        total = ctx.temporary(_ones_at(x.dims, run), x.dtype)
        if _is_inside(x, run):
            pool_sum(*as_sequences(x, run, total), "sum")
        else:
            copy(x, out=total)
        x = total
    return x


@jit.kernel(ops.reduce_sum, NUMBERS)
def reduce_sum(ctx: jit.Context) -> None:
    ctx.alias("Out", summed(ctx, ctx.input("X")))


@jit.kernel(ops.reduce_mean)
def reduce_mean(ctx: jit.Context) -> None:
    x, total = ctx.input("X"), summed(ctx, ctx.input("X"))
    divide(total, product(x.dims[axis] for axis in _axes(ctx, x)), out=ctx.output("Out").reshape(*total.dims))


@jit.per_row
def row_extreme(x: In, out: Out, index: Out, lowest: bool) -> None:
    best, first = x[0], len(x)
    for j in lanes(len(x)):
        if lowest:  # noqa: SIM108, since a reduction must be a statement of its own
            best = min(best, x[j])
        else:
            best = max(best, x[j])
    for j in lanes(len(x)):
        value = x[j]  # read once, or `or` would need a branch
        first = min(first, j if value == best or isnan(value) else len(x))
    out[0], index[0] = x[first], first  # not `best`, whose derived gradient would search again


def _columns_run(x: jit.Tensor, axes: Sequence[int]) -> range | None:
    """The axes as a range, if they are neighbours and more axes follow them; otherwise None."""
    runs = _runs(axes)
    return runs[0] if len(runs) == 1 and product(x.dims[runs[0].stop :]) is not ONE else None


def find_extreme(ctx: jit.Context, x: jit.Tensor, out: jit.Tensor, index: jit.Tensor, lowest: bool) -> None:
    axes = _axes(ctx, x)
    if x.dtype not in FLOATS or not (run := _columns_run(x, axes)):
        dims = _ones_at(x.dims, axes)
        with rows_along(ctx, axes, [x], [out.reshape(*dims), index.reshape(*dims)]) as matrices:
            row_extreme(*matrices, lowest)
    elif lowest:
        multiply(x, -1.0, out=(negated := ctx.temporary(x.dims, x.dtype)))
        find_extreme(ctx, negated, highest := ctx.temporary(out.dims, out.dtype), index, lowest=False)
        multiply(highest, -1.0, out=out)
    else:
        x, out, index = as_sequences(x, run, out, index)
        column_maxima(ctx, x, out, index)


@jit.kernel(ops.reduce_max, NUMBERS)
@jit.kernel(ops.reduce_min, NUMBERS)
def reduce_max(ctx: jit.Context) -> None:
    lowest = ctx.operation.op is ops.reduce_min
    find_extreme(ctx, ctx.input("X"), ctx.output("Out"), ctx.output("MaxIndex"), lowest)


@jit.kernel(ops.argmax, NUMBERS)
@jit.kernel(ops.argmin, NUMBERS)
def find_position(ctx: jit.Context) -> None:
    x, out = ctx.input("X"), ctx.output("Out")
    find_extreme(ctx, x, ctx.temporary(out.dims, x.dtype), out, lowest=ctx.operation.op is ops.argmin)


@jit.kernel(ops.reduce_min.grad)
@jit.kernel(ops.reduce_max.grad)
def reduce_max_grad(ctx: jit.Context) -> None:
    d_x = ctx.grad("X")
    if run := _columns_run(d_x, _axes(ctx, d_x)):  # a derived gradient would repeat the search
        d_x, d_out, index = as_sequences(d_x, run, ctx.grad("Out"), ctx.input("MaxIndex"))
        pool_grad(d_out, index, d_x, "max")
    else:
        ctx.derive()


@jit.per_row
def row_logsumexp(x: In, out: Out, shares: Out) -> None:
    shift, total = softmax(x, shares)
    out[0] = inf if shift == inf else shift + log(total)


@jit.kernel(ops.logsumexp)
def logsumexp(ctx: jit.Context) -> None:
    x = ctx.input("X")
    axes = _axes(ctx, x)
    outputs = ctx.output("Out").reshape(*_ones_at(x.dims, axes)), ctx.output("Softmax")
    with rows_along(ctx, axes, [x], outputs) as matrices:
        row_logsumexp(*matrices)


@jit.kernel(ops.logsumexp.grad)
def logsumexp_grad(ctx: jit.Context) -> None:
    shares = ctx.input("Softmax")
    multiply(ctx.grad("Out").reshape(*_ones_at(shares.dims, _axes(ctx, shares))), shares, out=ctx.grad("X"))
