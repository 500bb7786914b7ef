"""Kernels for parameter updates. Their outputs arrive holding the old state, and change in place."""

from math import sqrt

from miniflow import jit
from miniflow.jit import In, Scatter, Shared, SharedOut, lanes
from miniflow.kernels.lookup import merged
from miniflow.ops import optimizers as ops


@jit.per_element
def sgd_step(param: float, grad: float, rate: float) -> float:
    return param - rate * grad


@jit.per_row
def sgd_rows(grad: In, rate: Shared, param: Scatter) -> None:
    factor = -rate[0]
    for j in lanes(len(grad)):
        param[j] += factor * grad[j]


@jit.kernel(ops.sgd)
def sgd(ctx: jit.Context) -> None:
    param, grad, rate = ctx.output("ParamOut"), ctx.input("Grad"), ctx.input("LearningRate").reshape()
    if rows := ctx.sparse(grad):
        for ids, values in rows.parts:
            sgd_rows(values, rate, param, ids=ids)
    else:
        sgd_step(param, grad, rate, out=param)


@jit.per_element
def adagrad_step(
    param: float, moment: float, grad: float, rate: float, epsilon: float
) -> tuple[float, float]:
    squares = moment + grad * grad
    return param - rate * grad / (sqrt(squares) + epsilon), squares


@jit.per_row
def adagrad_rows(
    grad: In, ids: In, param: SharedOut, moment: SharedOut, rate: Shared, epsilon: float
) -> None:
    p, m, lr = param.row(ids[0]), moment.row(ids[0]), rate[0]
    for j in lanes(len(grad)):
        p[j], m[j] = adagrad_step(p[j], m[j], grad[j], lr, epsilon)


@jit.kernel(ops.adagrad)
def adagrad(ctx: jit.Context) -> None:
    param, moment, grad = ctx.output("ParamOut"), ctx.output("MomentOut"), ctx.input("Grad")
    rate, epsilon = ctx.input("LearningRate").reshape(), ctx.attr("epsilon")
    if rows := ctx.sparse(grad):
        ids, sums = merged(ctx, rows, param)
        adagrad_rows(sums, ids, param, moment, rate, epsilon)
    else:
        adagrad_step(param, moment, grad, rate, epsilon, out=(param, moment))
