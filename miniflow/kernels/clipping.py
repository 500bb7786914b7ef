"""Kernels for clipping by global norm."""

from miniflow import jit
from miniflow.jit.standard import copy
from miniflow.kernels.elementwise import multiply, scaled_rows
from miniflow.kernels.lookup import merged
from miniflow.ops import clipping as ops


@jit.kernel(ops.merge_rows)
def merge_rows(ctx: jit.Context) -> None:
    x = ctx.input("X")
    if rows := ctx.sparse(x):
        ctx.set_sparse(ctx.output("Out"), jit.SparseRows((merged(ctx, rows, x),), distinct=True))
    else:
        ctx.alias("Out", x)


@jit.kernel(ops.squared_l2_norm)
def squared_l2_norm(ctx: jit.Context) -> None:
    x = ctx.input("X")
    if rows := ctx.sparse(x):
        x = merged(ctx, rows, x)[1]
    copy(x, out=(wide := ctx.temporary(x.dims, "float64")))
    multiply(wide, wide, out=ctx.output("Out"))


@jit.per_element
def shrinkage(norm: float, clip_norm: float) -> float:
    return min(1.0, clip_norm / norm)


@jit.kernel(ops.clip_by_global_norm)
def clip_by_global_norm(ctx: jit.Context) -> None:
    x, out = ctx.input("X"), ctx.output("Out")
    norm = ctx.input("Norm").reshape()
    if (norm.dtype, x.dtype) == ("float32", "float64"):
        copy(norm, out=(wide := ctx.temporary([], "float64")))
        norm = wide
    shrinkage(norm, ctx.attr("clip_norm"), out=(factor := ctx.temporary([], x.dtype)))
    if rows := ctx.sparse(x):
        ctx.set_sparse(out, scaled_rows(ctx, rows, factor))
    else:
        multiply(x, factor, out=out)
