from collections.abc import Callable
from typing import Any

import numpy as np

from miniflow.core.dtypes import FLOATS, INTS
from miniflow.testing import Sample, Value, floats, ragged, reference
from miniflow.testing.samples.shared import log_sum_exp

SAMPLES = [
    Sample(ragged(floats(7, 3))),
    Sample(ragged(floats(7, 3)), -1),
    Sample(ragged(floats(7, 4, 3)), [1], keep_dim=True),
    Sample(floats(4, 2, 3), [0, 2]),
]
INTEGERS = Sample(ragged(floats(7, 4, 3)), 1).only(INTS)


def _reduce(function: Callable[..., Any], x: Value, dim: Any, keep_dim: bool) -> object:
    result = function(x.data, dim, keepdims=keep_dim)
    return result if dim is None or 0 in np.ravel(dim) % x.ndim else x.like(result)


@reference("reduce_sum", *SAMPLES)
def reduce_sum(x: Value, dim: Any, keep_dim: bool) -> object:
    return _reduce(np.sum, x, dim, keep_dim)


@reference("reduce_mean", *SAMPLES)
def reduce_mean(x: Value, dim: Any, keep_dim: bool) -> object:
    return _reduce(np.mean, x, dim, keep_dim)


@reference("reduce_max", *(Sample(*s.args, **s.kwargs).only(FLOATS) for s in SAMPLES), INTEGERS)
def reduce_max(x: Value, dim: Any, keep_dim: bool) -> object:
    return _reduce(np.max, x, dim, keep_dim)


@reference("reduce_min", SAMPLES[2])
def reduce_min(x: Value, dim: Any, keep_dim: bool) -> object:
    return _reduce(np.min, x, dim, keep_dim)


@reference("logsumexp", Sample(ragged(floats(7, 3))), Sample(floats(4, 2, 3), [0, 2], keep_dim=True))
def logsumexp(x: Value, axis: Any, keep_dim: bool) -> object:
    return _reduce(log_sum_exp, x, axis, keep_dim)


@reference("argmin", Sample(ragged(floats(7, 5))))
def argmin(x: Value, axis: int, keep_dim: bool) -> object:
    return _reduce(np.argmin, x, axis, keep_dim)


@reference("argmax", Sample(ragged(floats(7, 5))), Sample(floats(4, 3), 0, keep_dim=True))
def argmax(x: Value, axis: int, keep_dim: bool) -> object:
    return _reduce(np.argmax, x, axis, keep_dim)
