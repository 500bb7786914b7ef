from typing import Any

import numpy as np

from miniflow.testing import Sample, Value, floats, reference

STEP = floats(4, 3), floats(4, 3), [0.1]  # the parameter, its gradient and the rate
ADAM = *STEP, floats(4, 3), floats(4, 3, low=0), [0.81], [0.9025], 0.9, 0.95


def _decay(param: Value, weight_decay: float) -> np.ndarray:
    return weight_decay * np.where(np.isinf(param), 0, param)


def _is_due(when: Value | None) -> bool:
    return when is None or when.item()


@reference("sgd", Sample(*STEP), Sample(*STEP, weight_decay=0.5, when=[True]))
def sgd(param: Value, grad: Value, learning_rate: Value, when: Value | None, weight_decay: float) -> object:
    return param - learning_rate.item() * (grad + _decay(param, weight_decay)) if _is_due(when) else param


@reference("momentum", Sample(*STEP, floats(4, 3), 0.9), Sample(*STEP, floats(4, 3), 0.5, True, 0.5))
def momentum(
    param: Value, grad: Value, learning_rate: Value, velocity: Value, when: Value | None, **attrs: Any
) -> object:
    if not _is_due(when):
        return param, velocity
    g = grad + _decay(param, attrs["weight_decay"])
    v = attrs["mu"] * velocity + g
    return param - learning_rate.item() * (g + attrs["mu"] * v if attrs["use_nesterov"] else v), v


@reference("adagrad", Sample(*STEP, floats(4, 3, low=0), epsilon=0.01, weight_decay=0.5))
def adagrad(
    param: Value, grad: Value, learning_rate: Value, moment: Value, when: Value | None, **attrs: Any
) -> object:
    if not _is_due(when):
        return param, moment
    g = grad + _decay(param, attrs["weight_decay"])
    total = moment + g * g
    return param - learning_rate.item() * g / (np.sqrt(total) + attrs["epsilon"]), total


@reference(
    "adam",
    Sample(*ADAM, 0.01, weight_decay=0.5),
    Sample(*ADAM, weight_decay=0.5, decoupled=True),
    Sample(*ADAM, when=[False]),
)
def adam(
    param: Value,
    grad: Value,
    learning_rate: Value,
    moment1: Value,
    moment2: Value,
    beta1_pow: Value,
    beta2_pow: Value,
    when: Value | None,
    **attrs: Any,
) -> object:
    if not _is_due(when):
        return param, moment1, moment2, beta1_pow, beta2_pow
    beta1, beta2, decay = attrs["beta1"], attrs["beta2"], _decay(param, attrs["weight_decay"])
    g = grad if attrs["decoupled"] else grad + decay
    m, v = beta1 * moment1 + (1 - beta1) * g, beta2 * moment2 + (1 - beta2) * g * g
    direction = m / (1 - beta1_pow.item()) / (np.sqrt(v / (1 - beta2_pow.item())) + attrs["epsilon"])
    moved = param - learning_rate.item() * (direction + decay if attrs["decoupled"] else direction)
    return moved, m, v, beta1_pow * beta1, beta2_pow * beta2


@reference("increment", Sample([41]), Sample([2**62]).only(["int64"]), Sample([41], [False]))
def increment(x: Value, when: Value | None) -> object:
    return x + 1 if _is_due(when) else x
