import math

import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference

ANY = Sample(ragged(floats(7, 3, low=-4, high=4)))
POSITIVE = Sample(ragged(floats(7, 3, low=0.2, high=9)))


@reference("relu", ANY)
def relu(x: Value) -> object:
    return x.like(np.maximum(x, 0))


@reference("tanh", ANY)
def tanh(x: Value) -> object:
    return x.like(np.tanh(x))


@reference("sigmoid", ANY)
def sigmoid(x: Value) -> object:
    return x.like(1 / (1 + np.exp(-x)))


@reference("exp", ANY)
def exp(x: Value) -> object:
    return x.like(np.exp(x))


@reference("log", POSITIVE)
def log(x: Value) -> object:
    return x.like(np.log(x))


@reference("sqrt", POSITIVE)
def sqrt(x: Value) -> object:
    return x.like(np.sqrt(x))


@reference("cos", ANY)
def cos(x: Value) -> object:
    return x.like(np.cos(x))


@reference("gelu", ANY, Sample(floats(7, 3, low=-4, high=4), approximate=True))
def gelu(x: Value, approximate: bool) -> object:
    if approximate:
        return x.like(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)
    return x.like(x * (1 + np.vectorize(math.erf, [float])(x.data / math.sqrt(2))) / 2)


@reference("clip", Sample(ragged(floats(7, 3)), -1, 0.5), Sample(floats(7, 3), max=0))
def clip(x: Value, min: float, max: float) -> object:
    return x.like(np.clip(x.data, min, max))
