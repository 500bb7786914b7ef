from typing import Any

import numpy as np

from miniflow.testing import Sample, Value, floats, ints, ragged, reference


@reference(
    "rank_loss",
    Sample(floats(5, 1, low=0, high=1), floats(5, 1), floats(5, 1)),
    Sample([[1.0], [0.0], [0.5]], [[-150.0], [120.0], [0.0]], [[0.0], [0.0], [0.0]]),
)
def rank_loss(label: Value, left: Value, right: Value) -> object:
    return np.logaddexp(0, left - right) - label * (left - right)


@reference("margin_rank_loss", Sample(np.sign(floats(7, 1)), ragged(floats(7, 1)), floats(7, 1), 0.3))
def margin_rank_loss(label: Value, x1: Value, x2: Value, margin: float) -> object:
    loss = np.maximum(0, margin - label * (x1 - x2))
    return {"Out": x1.like(loss, x2, label), "Activated": x1.like(np.sign(loss), x2, label)}


@reference(
    "sigmoid_cross_entropy_with_logits",
    Sample(ragged(floats(7, 3)), floats(7, 3, low=0, high=1)),
    Sample([[-150.0, 120.0, 0.5]], [[1.0, 0.25, 0.0]], normalize=True),
)
def sigmoid_cross_entropy_with_logits(x: Value, label: Value, ignore_index: int, normalize: bool) -> object:
    counted = label.data != ignore_index
    loss = np.where(counted, np.logaddexp(0, x) - x * label, 0)
    return x.like(loss / max(counted.sum(), 1) if normalize else loss, label)


@reference(
    "softmax_with_cross_entropy",
    Sample(ragged(floats(7, 4)), [[0], [3], [1], [2], [1], [0], [3]], ignore_index=1),
    Sample(floats(2, 4, 3), ints(2, 3, high=4), axis=1, weight=floats(4, low=0)),
    Sample(floats(5, 4), [0, 3, -100, 2, 2], weight=floats(4, low=0), label_smoothing=0.2),
    Sample(floats(5, 4), floats(5, 4, low=0.1, high=1), True, weight=floats(4, low=0), label_smoothing=0.2),
)
def softmax_with_cross_entropy(
    logits: Value, label: Value, weight: Value | None, soft_label: bool, axis: int, **attrs: Any
) -> object:
    shifted = logits.data - logits.data.max(axis, keepdims=True, initial=-np.inf)
    logs = shifted - np.logaddexp.reduce(shifted, axis, keepdims=True)
    classes = np.arange(logits.shape[axis]).reshape(-1, *[1] * (logits.ndim - 1 - axis % logits.ndim))
    given = label.data if label.ndim == logits.ndim else np.expand_dims(label.data, axis)
    smoothing = attrs["label_smoothing"]
    target = (1 - smoothing) * (given if soft_label else given == classes) + smoothing / max(len(classes), 1)
    target = target if weight is None else target * weight.data[classes]
    loss = -np.where(target == 0, 0, target * logs).sum(axis, keepdims=True)
    if not soft_label:
        loss = np.where(given == attrs["ignore_index"], 0, loss).reshape(label.shape)
    along_rows = axis % logits.ndim == 0
    return {"Loss": loss if along_rows else logits.like(loss, label), "Softmax": logits.like(np.exp(logs))}
