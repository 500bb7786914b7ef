"""Kernels for products of matrices and vectors."""

from math import sqrt
from typing import Any

from miniflow import jit
from miniflow.jit import In, Out, Shared, Sum, View, finfo, lanes
from miniflow.kernels.elementwise import multiply
from miniflow.kernels.products import gemm
from miniflow.ops import linalg as ops


@jit.kernel(ops.mv)
def mv(ctx: jit.Context) -> None:
    out = ctx.output("Out")
    multiply(ctx.input("X"), ctx.input("Vec"), out=out.reshape(out.rows, 1))


@jit.kernel(ops.mv.grad)
def mv_grad(ctx: jit.Context) -> None:
    d_out = ctx.grad("Out").reshape(ctx.input("X").rows, 1)
    multiply(d_out, ctx.input("Vec"), out=ctx.grad("X"))
    multiply(d_out, ctx.input("X"), out=ctx.grad("Vec"))


def _as_matrices(ctx: jit.Context, x: Any, y: Any, out: Any) -> tuple[Any, Any, Any, bool, bool]:
    """Views with the shapes of X, Y and Out, in which vectors are matrices; and the transposes."""
    x_dims, y_dims, out_dims = ctx.input("X").dims, ctx.input("Y").dims, list(out.dims)
    trans_x, trans_y = ctx.attr("trans_x") and len(x_dims) > 1, ctx.attr("trans_y") and len(y_dims) > 1
    if len(y_dims) == 1:
        y, out_dims = y and y.reshape(*y_dims, 1), [*out_dims, 1]
    if len(x_dims) == 1:
        x, out_dims = x and x.reshape(1, *x_dims), [*out_dims[:-1], 1, out_dims[-1]]
    out = out.reshape(*out_dims)
    if len(y_dims) <= 2 and not trans_x:  # a stack of rows times one matrix is one product
        x, out = x and x.as_rows(), out.as_rows()
    return x, y, out, trans_x, trans_y


@jit.kernel(ops.matmul)
def matmul(ctx: jit.Context) -> None:
    gemm(ctx, *_as_matrices(ctx, ctx.input("X"), ctx.input("Y"), ctx.output("Out")))


@jit.kernel(ops.matmul.grad)
def matmul_grad(ctx: jit.Context) -> None:
    x, y, d_out, trans_x, trans_y = _as_matrices(ctx, ctx.input("X"), ctx.input("Y"), ctx.grad("Out"))
    d_x, d_y, *_ = _as_matrices(ctx, ctx.grad("X"), ctx.grad("Y"), ctx.grad("Out"))
    gemm(ctx, *((y, d_out, d_x, trans_y, True) if trans_x else (d_out, y, d_x, False, not trans_y)))
    gemm(ctx, *((d_out, x, d_y, True, trans_x) if trans_y else (x, d_out, d_y, not trans_x, False)))


@jit.helper
def largest(x: View) -> float:
    top = 0.0
    for j in lanes(x.size):
        top = max(top, abs(x[j]))
    return top


@jit.helper
def products(x: View, y: View, x_scale: float, y_scale: float) -> tuple[float, float, float]:
    xx = xy = yy = 0.0
    for j in lanes(x.size):
        u, v = x[j] * x_scale, y[j] * y_scale
        xx += u * u
        xy += u * v
        yy += v * v
    return xx, xy, yy


@jit.helper
def inverse(size: float) -> float:
    return 0.0 if size == 0.0 else 1.0 / max(size, finfo().tiny)


@jit.helper
def cosine(x: View, y: View) -> tuple[float, float, float]:
    """The cosine and both norms. Rows whose squares would overflow or vanish are scaled first."""
    xx, xy, yy = products(x, y, 1.0, 1.0)
    x_scale = y_scale = 1.0
    low, high = finfo().tiny / finfo().eps, finfo().max
    if not (low < xx < high and low < yy < high):
        x_scale, y_scale = inverse(min(largest(x), high / 4)), inverse(min(largest(y), high / 4))
        xx, xy, yy = products(x, y, x_scale, y_scale)
        x_scale, y_scale = inverse(x_scale), inverse(y_scale)
    x_norm, y_norm = sqrt(xx), sqrt(yy)
    return min(max(xy * inverse(x_norm * y_norm), -1.0), 1.0), x_norm * x_scale, y_norm * y_scale


@jit.per_row
def cos_sim_pair(x: In, y: In, out: Out, x_norm: Out, y_norm: Out) -> None:
    out[0], x_norm[0], y_norm[0] = cosine(x, y)


@jit.per_row
def cos_sim_against_one(x: In, y: Shared, out: Out, x_norm: Out) -> None:
    out[0], x_norm[0], _ = cosine(x, y)


def _equal(first: int, second: int) -> int:
    return first == second


def _pairing(ctx: jit.Context) -> tuple[Any, Any]:
    """Launch conditions for a Y with X's rows, and for a one-row Y. One is None if that case cannot arise."""
    x_rows, y_rows = ctx.input("X").rows, ctx.input("Y").rows
    if x_rows is y_rows or y_rows.size not in (None, 1):
        return {}, None
    if y_rows.size == 1:
        return None, {}
    paired = x_rows.derive(_equal, x_rows, y_rows)
    return {"when": paired}, {"unless": paired}


@jit.kernel(ops.cos_sim)
def cos_sim(ctx: jit.Context) -> None:
    x, y = ctx.input("X"), ctx.input("Y")
    out, x_norm, y_norm = map(ctx.output, ("Out", "XNorm", "YNorm"))
    paired, single = _pairing(ctx)
    if single is not None:
        one = y.reshape(1, y.width)
        cos_sim_pair(one, one, None, None, y_norm.reshape(1, 1), **single)
        cos_sim_against_one(x, one, out, x_norm, **single)
    if paired is not None:
        cos_sim_pair(x, y.reshape(*x.dims), out, x_norm, y_norm.reshape(*out.dims), **paired)


@jit.helper
def add_cosine_grad(
    x: View, y: View, x_norm: float, y_norm: float, out: float, d_out: float, d_x: Any, sums: bool
) -> None:
    """The gradient for X. Each factor is applied in turn, since their product could overflow."""
    x_unit, y_unit = inverse(x_norm), inverse(y_norm)
    weight = d_out * x_unit
    for j in lanes(x.size):
        gradient = (y[j] * y_unit - x[j] * x_unit * out) * weight
        if sums:
            d_x[j] += gradient
        else:
            d_x[j] = gradient


@jit.per_row
def pair_grad(x: In, y: In, x_norm: In, y_norm: In, out: In, d_out: In, d_x: Out, d_y: Out) -> None:
    add_cosine_grad(x, y, x_norm[0], y_norm[0], out[0], d_out[0], d_x, False)
    add_cosine_grad(y, x, y_norm[0], x_norm[0], out[0], d_out[0], d_y, False)


@jit.per_row
def against_one_grad(
    x: In, y: Shared, x_norm: In, y_norm: Shared, out: In, d_out: In, d_x: Out, d_y: Sum
) -> None:
    add_cosine_grad(x, y, x_norm[0], y_norm[0], out[0], d_out[0], d_x, False)
    add_cosine_grad(y, x, y_norm[0], x_norm[0], out[0], d_out[0], d_y, True)


@jit.per_element
def add_norm_grad(gradient: float, x: float, norm: float, d_norm: float) -> float:
    return gradient + x * inverse(norm) * d_norm


@jit.kernel(ops.cos_sim.grad)
def cos_sim_grad(ctx: jit.Context) -> None:
    x, y, x_norm, y_norm, out = map(ctx.input, ("X", "Y", "XNorm", "YNorm", "Out"))
    d_out, d_x, d_y = map(ctx.grad, ("Out", "X", "Y"))
    paired, single = _pairing(ctx)
    if single is not None:
        one, d_one = (tensor and tensor.reshape(1, y.width) for tensor in (y, d_y))
        against_one_grad(x, one, x_norm, y_norm, out, d_out, d_x, d_one, **single)
    if paired is not None:
        rows, d_rows = (tensor and tensor.reshape(*x.dims) for tensor in (y, d_y))
        pair_grad(x, rows, x_norm, y_norm.reshape(*out.dims), out, d_out, d_x, d_rows, **paired)
    for slot, norm in (("X", x_norm), ("Y", y_norm)):
        if ctx.grad(slot) and ctx.grad(f"{slot}Norm"):
            gradient = ctx.grad(slot).as_rows(1)
            add_norm_grad(gradient, ctx.input(slot).as_rows(1), norm, ctx.grad(f"{slot}Norm"), out=gradient)
