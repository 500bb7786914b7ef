"""Kernels that work along one axis."""

from math import sqrt

from miniflow import jit
from miniflow.core.dims import ONE, product
from miniflow.core.dtypes import FLOATS, NUMBERS
from miniflow.jit import In, Out, Shared, finfo, lanes
from miniflow.kernels.axes import as_sequences, rows_along
from miniflow.kernels.linalg import inverse, largest, products
from miniflow.kernels.softmax import log_softmax, log_softmax_grad
from miniflow.kernels.top_k import top_k
from miniflow.ops import axiswise as ops

log_softmax_row = jit.per_row(log_softmax)
log_softmax_row_grad = jit.per_row(log_softmax_grad)


@jit.kernel(ops.log_softmax)
def log_softmax_kernel(ctx: jit.Context) -> None:
    with rows_along(ctx, [ctx.attr("axis")], [ctx.input("X")], [ctx.output("Out")]) as matrices:
        log_softmax_row(*matrices)


@jit.kernel(ops.log_softmax.grad)
def log_softmax_grad_kernel(ctx: jit.Context) -> None:
    with rows_along(
        ctx, [ctx.attr("axis")], [ctx.input("Out"), ctx.grad("Out")], [ctx.grad("X")]
    ) as matrices:
        log_softmax_row_grad(*matrices)


@jit.per_row
def running_sum(zero: Shared, x: In, out: Out, reverse: bool) -> None:
    for j in lanes(len(x)):  # vector loads fetch many cache lines at once, where the sum would wait for each
        out[j] = x[j]
    total = zero[0]
    for step in range(len(x)):
        j = len(x) - 1 - step if reverse else step
        total += out[j]
        out[j] = total


@jit.per_sequence
def running_sums(zero: Shared, x: In, out: Out, reverse: bool) -> None:
    for j in lanes(x.width):
        total = zero[0]
        for step in range(len(x)):
            t = len(x) - 1 - step if reverse else step
            total += x[t, j]
            out[t, j] = total


@jit.kernel(ops.cumsum, NUMBERS)
def cumsum(ctx: jit.Context) -> None:
    x, out = ctx.input("X"), ctx.output("Out")
    axis = ctx.attr("axis") % len(x.dims)
    zero = ctx.constant(0, "float64" if x.dtype in FLOATS else "int64")  # it gives the totals their type
    if product(x.dims[axis + 1 :]) is ONE:
        running_sum(zero, x.as_rows(axis), out.as_rows(axis), ctx.attr("reverse"))
    else:
        (x,) = as_sequences(x, range(axis, axis + 1))
        running_sums(zero, x, out.reshape(*x.dims), ctx.attr("reverse"))


row_top_k = jit.per_row(top_k)


@jit.kernel(ops.topk, NUMBERS)
def topk(ctx: jit.Context) -> None:
    row_top_k(ctx.input("X").as_rows(), ctx.output("Out").as_rows(), ctx.output("Indices").as_rows())


@jit.per_row
def to_unit_norm(x: In, out: Out, factor: Out, epsilon: float, of_mean: bool) -> None:
    """A row whose squares would overflow or vanish is scaled first."""
    count, scale = max(len(x), 1) if of_mean else 1, 1.0
    square = products(x, x, scale, scale)[0] / count + epsilon
    if not finfo().tiny / finfo().eps < square < finfo().max:
        scale = inverse(min(max(largest(x), sqrt(epsilon)), finfo().max / 4))
        square = products(x, x, scale, scale)[0] / count + epsilon * scale * scale
    rest = inverse(sqrt(square))
    factor[0] = min(scale * rest, finfo().max)
    for j in lanes(len(x)):
        out[j] = x[j] * scale * rest


@jit.kernel(ops.l2_normalize)
def l2_normalize(ctx: jit.Context) -> None:
    outputs = ctx.output("Out"), ctx.output("Factor")
    with rows_along(ctx, [ctx.attr("axis")], [ctx.input("X")], outputs) as matrices:
        to_unit_norm(*matrices, 0.0, False)


@jit.kernel(ops.rms_norm)
def rms_norm(ctx: jit.Context) -> None:
    tensors = ctx.input("X"), ctx.output("Out"), ctx.output("Factor")
    to_unit_norm(*(tensor.as_rows() for tensor in tensors), ctx.attr("epsilon"), True)
