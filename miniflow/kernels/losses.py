"""Kernels for losses."""

from dataclasses import dataclass
from math import exp, inf, nan
from typing import Any

from miniflow import jit
from miniflow.jit import In, Out, Shared, finfo, lanes, require
from miniflow.kernels import softmax as helpers
from miniflow.kernels.axes import rows_along
from miniflow.ops import losses as ops

# log1p(x) is 2 * atanh(x / (2 + x)). These terms of that series suffice up to x = 1, for each float type.
ATANH_SERIES = {bits: tuple(2 / k for k in range(last, 0, -2)) for bits, last in ((32, 13), (64, 33))}


@jit.helper
def log1p_to_one(x: float) -> float:
    """Half the work of `log1p`, which must handle any x."""
    s, total = x / (2.0 + x), 0.0
    for coefficient in ATANH_SERIES[finfo().bits]:
        total = total * (s * s) + coefficient
    return s * total


@jit.per_element
def logistic_loss(score: float, label: float) -> float:
    """log(1 + exp(score)) - label * score, without overflow or cancellation."""
    slope = 1.0 - label if score > 0.0 else -label
    return (slope * score if slope != 0.0 else 0.0) + log1p_to_one(exp(-abs(score)))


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


@jit.per_element
def hinge(label: float, x1: float, x2: float, margin: float) -> tuple[float, float]:
    excess = margin - label * (x1 - x2)
    return excess if excess > 0.0 else 0.0 if excess <= 0.0 else nan, 1.0 if excess > 0.0 else 0.0


@jit.kernel(ops.margin_rank_loss)
def margin_rank_loss(ctx: jit.Context) -> None:
    outputs = ctx.output("Out"), ctx.output("Activated")
    hinge(ctx.input("Label"), ctx.input("X1"), ctx.input("X2"), ctx.attr("margin"), out=outputs)


@jit.per_element
def is_counted(label: float, ignore_index: int) -> bool:
    return label != ignore_index


@jit.per_element
def binary_loss(x: float, label: float, count: int | None, ignore_index: int) -> float:
    loss = logistic_loss(x, label)
    return 0.0 if label == ignore_index else loss if count is None else loss / count


@jit.per_element
def binary_loss_grad(
    x: float, label: float, count: int | None, ignore_index: int, d_out: float
) -> tuple[float, float]:
    d_loss, counted = d_out if count is None else d_out / count, label != ignore_index
    return d_loss * logistic_loss_slope(x, label) if counted else 0.0, -d_loss * x if counted else 0.0


def _binary_inputs(ctx: jit.Context) -> tuple[jit.Tensor, jit.Tensor, jit.Tensor | None, int]:
    label, ignore_index = ctx.input("Label"), ctx.attr("ignore_index")
    count = ctx.temporary([], "int64") if ctx.attr("normalize") else None
    is_counted(label, ignore_index, out=count)
    return ctx.input("X"), label, count, ignore_index


@jit.kernel(ops.sigmoid_cross_entropy_with_logits)
def sigmoid_cross_entropy(ctx: jit.Context) -> None:
    binary_loss(*_binary_inputs(ctx), out=ctx.output("Out"))


@jit.kernel(ops.sigmoid_cross_entropy_with_logits.grad)
def sigmoid_cross_entropy_grad(ctx: jit.Context) -> None:
    binary_loss_grad(*_binary_inputs(ctx), ctx.grad("Out"), out=(ctx.grad("X"), ctx.grad("Label")))


@dataclass(frozen=True)
class Labels:
    """The attributes of a cross entropy that say how to read its labels."""

    soft: bool
    ignore_index: int
    smoothing: float


@jit.helper
def class_weight(weights: Any, j: int) -> float:
    return 1.0 if weights is None else weights[j]


@jit.helper
def target(label: In, weights: Any, j: int, classes: int, labels: Labels) -> float:
    """The factor of class j's `-log(softmax)` in the loss."""
    share = label[j] if labels.soft else 1.0 if j == label[0] else 0.0
    if labels.smoothing:
        share = (1.0 - labels.smoothing) * share + labels.smoothing / float(classes)
    return share * class_weight(weights, j)


@jit.helper
def checked_label(label: int, classes: int) -> int:
    require(0 <= label < classes, "label {} is not one of {} classes, counted from 0", label, classes)
    return label


@jit.per_row
def cross_entropy(x: In, label: In, softmax: Out, loss: Out, weights: Shared, labels: Labels) -> None:
    shift, weight = helpers.softmax(x, softmax)
    log_total, total = helpers.log_of_total(weight), 0.0
    if labels.soft or label[0] != labels.ignore_index:
        chosen = 0 if labels.soft else checked_label(label[0], len(x))
        if labels.soft or labels.smoothing:
            for j in lanes(len(x)):
                factor, surprisal = target(label, weights, j, len(x), labels), shift - x[j] + log_total
                total += factor * (surprisal if factor != 0.0 or surprisal < inf else 0.0)
        elif class_weight(weights, chosen) != 0.0:
            total = class_weight(weights, chosen) * (shift - x[chosen] + log_total)
    loss[0] = total


@jit.per_row
def logits_grad(softmax: In, label: In, d_loss: In, d_x: Out, weights: Shared, labels: Labels) -> None:
    counted, mass = labels.soft or label[0] != labels.ignore_index, 0.0
    if labels.soft or labels.smoothing or weights is not None:
        for j in lanes(len(d_x)):
            mass += target(label, weights, j, len(d_x), labels)
    else:
        mass = 1.0
    for j in lanes(len(d_x)):
        slope = softmax[j] * mass - target(label, weights, j, len(d_x), labels)
        d_x[j] = d_loss[0] * slope if counted else 0.0


def _with_class_axis(tensor: jit.Tensor, logits: jit.Tensor, axis: int) -> jit.Tensor:
    """A tensor of labels or losses, with a size of 1 where the logits have their classes."""
    axis %= len(logits.dims)
    return tensor.reshape(*logits.dims[:axis], 1, *logits.dims[axis + 1 :])


def _labels(ctx: jit.Context, logits: jit.Tensor) -> tuple[jit.Tensor, jit.Tensor | None, Labels]:
    """Label, with as many axes as the logits; the classes' weights; and how to read the two."""
    labels = Labels(*map(ctx.attr, ("soft_label", "ignore_index", "label_smoothing")))
    label = ctx.input("Label")
    label = label if labels.soft else _with_class_axis(label, logits, ctx.attr("axis"))
    return label, ctx.optional("Weight"), labels


@jit.kernel(ops.softmax_with_cross_entropy)
def softmax_with_cross_entropy(ctx: jit.Context) -> None:
    logits, axis = ctx.input("Logits"), ctx.attr("axis")
    label, *settings = _labels(ctx, logits)
    writes = ctx.output("Softmax"), _with_class_axis(ctx.output("Loss"), logits, axis)
    with rows_along(ctx, [axis], [logits, label], writes) as matrices:
        cross_entropy(*matrices, *settings)


@jit.kernel(ops.softmax_with_cross_entropy.grad)
def softmax_with_cross_entropy_grad(ctx: jit.Context) -> None:
    softmax, axis = ctx.input("Softmax"), ctx.attr("axis")
    label, *settings = _labels(ctx, softmax)
    d_loss = _with_class_axis(ctx.grad("Loss"), softmax, axis)
    with rows_along(ctx, [axis], [softmax, label, d_loss], [ctx.grad("Logits")]) as matrices:
        logits_grad(*matrices, *settings)
    ctx.derive("Label")
