"""Kernels that normalise along axes."""

from math import inf, sqrt

from miniflow import jit
from miniflow.jit import In, Out, Shared, finfo, lanes
from miniflow.jit.launching import copy
from miniflow.kernels import sequence
from miniflow.kernels.axes import rows_along
from miniflow.ops import normalization as ops

softmax_row, softmax_row_grad = jit.per_row(sequence.softmax), jit.per_row(sequence.softmax_grad)


@jit.kernel(ops.softmax)
def softmax(ctx: jit.Context) -> None:
    with rows_along(ctx, [ctx.attr("axis")], [ctx.input("X")], [ctx.output("Out")]) as matrices:
        softmax_row(*matrices)


@jit.kernel(ops.softmax.grad)
def softmax_grad(ctx: jit.Context) -> None:
    with rows_along(
        ctx, [ctx.attr("axis")], [ctx.input("Out"), ctx.grad("Out")], [ctx.grad("X")]
    ) as matrices:
        softmax_row_grad(*matrices)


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
    normalize_row(x, ctx.optional("Scale"), ctx.optional("Bias"), y, *statistics, ctx.attr("epsilon"))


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
