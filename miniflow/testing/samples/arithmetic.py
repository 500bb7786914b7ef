import math

import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference
from miniflow.testing.samples.shared import with_lod

ROWS = Sample(ragged(floats(7, 3)))
PAIR = Sample(ragged(floats(7, 3)), floats(7, 3))


@reference("where", Sample(ragged(floats(7, 1) > 0), floats(7, 3), floats(3)))
def where(condition: Value, x: Value, y: Value) -> object:
    result = np.where(condition, x, y)
    return with_lod(condition, x if x.lod and x.ndim == result.ndim else y, result)


@reference("elementwise_max", PAIR)
def elementwise_max(x: Value, y: Value) -> object:
    return with_lod(x, y, np.maximum(x, y))


@reference("elementwise_min", PAIR)
def elementwise_min(x: Value, y: Value) -> object:
    return with_lod(x, y, np.minimum(x, y))


@reference("elementwise_floordiv", PAIR)
def elementwise_floordiv(x: Value, y: Value) -> object:
    return with_lod(x, y, x // y)


@reference("elementwise_mod", PAIR)
def elementwise_mod(x: Value, y: Value) -> object:
    return with_lod(x, y, x % y)


@reference("elementwise_pow", Sample(ragged(floats(7, 3, low=0.5)), floats(7, 3, low=0.1)))
def elementwise_pow(x: Value, y: Value) -> object:
    return with_lod(x, y, x**y)


@reference("pow", Sample(ragged(floats(7, 3)), 3), Sample(floats(4, low=0.5), -0.5).only(["float32"]))
def pow(x: Value, exponent: float) -> object:
    return x.like(x**exponent)


@reference("abs", ROWS)
def abs(x: Value) -> object:
    return x.like(np.abs(x))


@reference("sign", ROWS)
def sign(x: Value) -> object:
    return x.like(np.sign(x))


@reference("floor", ROWS)
def floor(x: Value) -> object:
    return x.like(np.floor(x))


@reference("sin", ROWS)
def sin(x: Value) -> object:
    return x.like(np.sin(x))


@reference("erf", ROWS)
def erf(x: Value) -> object:
    return x.like(np.vectorize(math.erf, [float])(x))


@reference("log1p", Sample(ragged(floats(7, 3, low=-0.5))))
def log1p(x: Value) -> object:
    return x.like(np.log1p(x))
