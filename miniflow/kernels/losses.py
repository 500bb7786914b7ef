"""Kernels for losses."""

from math import exp, log1p

from miniflow import jit
from miniflow.ops import losses as ops


@jit.per_element
def logistic_loss(score: float, label: float) -> float:
    """log(1 + exp(score)) - label * score, without overflow or cancellation."""
    slope = 1.0 - label if score > 0.0 else -label
    return (slope * score if slope != 0.0 else 0.0) + log1p(exp(-abs(score)))


@jit.per_element
def logistic_loss_slope(score: float, label: float) -> float:
    """sigmoid(score) - label."""
    small = exp(-abs(score))
    tail = small / (1.0 + small)
    return 1.0 - label - tail if score > 0.0 else tail - label


@jit.per_element
def pair_loss(label: float, left: float, right: float) -> float:
    return logistic_loss(left - right, label)


@jit.per_element
def pair_loss_grad(label: float, left: float, right: float, d_out: float) -> tuple[float, float, float]:
    d_left = d_out * logistic_loss_slope(left - right, label)
    return d_out * (right - left), d_left, -d_left


@jit.kernel(ops.rank_loss)
def rank_loss(ctx: jit.Context) -> None:
    pair_loss(ctx.input("Label"), ctx.input("Left"), ctx.input("Right"), out=ctx.output("Out"))


@jit.kernel(ops.rank_loss.grad)
def rank_loss_grad(ctx: jit.Context) -> None:
    slots = "Label", "Left", "Right"
    pair_loss_grad(*map(ctx.input, slots), ctx.grad("Out"), out=[ctx.grad(slot) for slot in slots])
