"""Kernels that normalise along axes."""

from math import exp, inf, sqrt

import numpy as np

from miniflow import jit
from miniflow.core.dims import ONE, product
from miniflow.jit import In, InOut, Out, SeqIn, SeqSum, Shared, finfo, lanes
from miniflow.jit.standard import copy
from miniflow.kernels import softmax as helpers
from miniflow.kernels.axes import as_sequences
from miniflow.kernels.long_sequences import column_maxima
from miniflow.ops import normalization as ops


@jit.per_row
def softmax_row(x: In, out: Out) -> None:
    helpers.softmax(x, out)


softmax_row_grad = jit.per_row(helpers.softmax_grad)


@jit.per_row
def column_weights(x: In, top: SeqIn, weights: Out, total: SeqSum) -> None:
    for j in lanes(len(x)):
        weights[j] = weight = exp(x[j] - helpers.shift_for(top[j]))
        total[j] += weight


@jit.per_row
def column_shares(out: InOut, total: SeqIn) -> None:
    for j in lanes(len(out)):
        out[j] = 0.0 if total[j] == 0.0 else out[j] / total[j]


@jit.per_row
def column_dots(out: In, d_out: In, dot: SeqSum) -> None:
    for j in lanes(len(out)):
        dot[j] += out[j] * d_out[j]


@jit.per_row
def column_softmax_grad(out: In, d_out: In, dot: SeqIn, d_x: Out) -> None:
    for j in lanes(len(out)):
        d_x[j] = out[j] * (d_out[j] - dot[j])


def _along_axis(ctx: jit.Context, *tensors: jit.Tensor) -> tuple[bool, list[jit.Tensor]]:
    """Whether only sizes of 1 follow the axis; and the tensors, as rows if so and otherwise as sequences."""
    axis = ctx.attr("axis") % len(tensors[0].dims)
    if product(tensors[0].dims[axis + 1 :]) is ONE:
        return True, [tensor.as_rows(axis) for tensor in tensors]
    (first,) = as_sequences(tensors[0], range(axis, axis + 1))
    return False, [tensor.reshape(*first.dims) for tensor in tensors]


@jit.kernel(ops.softmax)
def softmax(ctx: jit.Context) -> None:
    in_rows, (x, out) = _along_axis(ctx, ctx.input("X"), ctx.output("Out"))
    if in_rows:
        softmax_row(x, out)
        return
    top, total, index = (ctx.temporary([x.rows.parent, x.width], t) for t in (x.dtype, x.dtype, "int64"))
    column_maxima(ctx, x, top, index)
    column_weights(x, top, out, total)
    column_shares(out, total)


@jit.kernel(ops.softmax.grad)
def softmax_grad(ctx: jit.Context) -> None:
    in_rows, (out, d_out, d_x) = _along_axis(ctx, ctx.input("Out"), ctx.grad("Out"), ctx.grad("X"))
    if in_rows:
        softmax_row_grad(out, d_out, d_x)
        return
    column_dots(out, d_out, dot := ctx.temporary([out.rows.parent, out.width], out.dtype))
    column_softmax_grad(out, d_out, dot, d_x)


@jit.helper
def moments(x: In, unit: float) -> tuple[float, float]:
    """The mean and variance of `x * unit`. Counting from the first element makes a constant row exact."""
    origin, total, squares = x[0] * unit if len(x) else 0.0, 0.0, 0.0
    for j in lanes(len(x)):
        total += x[j] * unit - origin
    mean = origin + total / len(x)
    for j in lanes(len(x)):
        squares += (x[j] * unit - mean) ** 2
    return mean, squares / len(x)


@jit.per_row
def normalize_row(
    x: In, scale: Shared, bias: Shared, y: Out, mean: Out, variance: Out, inverse_std: Out, epsilon: float
) -> None:
    centre, spread = moments(x, 1.0)
    factor = 1.0 / sqrt(spread + epsilon)
    if not spread < inf:  # the squares overflowed, so measure in a larger unit
        unit = 2.0 ** -(finfo().maxexp * 5 // 8)
        small_centre, small_spread = moments(x, unit)
        centre, spread, factor = small_centre / unit, small_spread / unit / unit, unit / sqrt(small_spread)
    mean[0], variance[0], inverse_std[0] = centre, spread, factor
    for j in lanes(len(x)):
        scaled = (x[j] - centre) * factor * (1.0 if scale is None else scale[j])
        y[j] = scaled if bias is None else scaled + bias[j]


@jit.per_row
def normalize_row_grad(x: In, scale: Shared, mean: In, inverse_std: In, d_y: In, d_x: Out) -> None:
    centre, factor, total, dot = mean[0], inverse_std[0], 0.0, 0.0
    for j in lanes(len(x)):
        d_unit = d_y[j] * (1.0 if scale is None else scale[j])
        total += d_unit
        dot += d_unit * ((x[j] - centre) * factor)
    shift, slope = total / len(x), dot / len(x)
    for j in lanes(len(x)):
        d_unit = d_y[j] * (1.0 if scale is None else scale[j])
        d_x[j] = factor * (d_unit - shift - (x[j] - centre) * factor * slope)


@jit.per_element
def scale_grad(d_y: float, x: float, mean: float, inverse_std: float) -> float:
    return d_y * ((x - mean) * inverse_std)


@jit.kernel(ops.layer_norm)
def layer_norm(ctx: jit.Context) -> None:
    x, y = (tensor.as_rows(ctx.attr("begin_norm_axis")) for tensor in (ctx.input("X"), ctx.output("Y")))
    statistics = (ctx.output(slot).reshape(x.rows, 1) for slot in ("Mean", "Variance", "InverseStd"))
    # An epsilon that rounded to zero would make a constant row NaN.
    epsilon = max(ctx.attr("epsilon"), float(np.finfo(x.dtype).smallest_subnormal))
    normalize_row(x, ctx.optional("Scale"), ctx.optional("Bias"), y, *statistics, epsilon)


@jit.kernel(ops.layer_norm.grad)
def layer_norm_grad(ctx: jit.Context) -> None:
    x, d_y, d_x = (
        tensor and tensor.as_rows(ctx.attr("begin_norm_axis"))
        for tensor in (ctx.input("X"), ctx.grad("Y"), ctx.grad("X"))
    )
    mean, inverse_std = (ctx.input(slot).reshape(x.rows, 1) for slot in ("Mean", "InverseStd"))
    normalize_row_grad(x, ctx.optional("Scale"), mean, inverse_std, d_y, d_x)
    scale_grad(d_y, x, mean, inverse_std, out=ctx.grad("Scale"))
    copy(d_y, out=ctx.grad("Bias"))
