import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference
from miniflow.testing.samples.shared import log_sum_exp


@reference("log_softmax", Sample(ragged(floats(7, 3))), Sample(floats(4, 3), 0).only(["float32"]))
def log_softmax(x: Value, axis: int) -> object:
    norm = log_sum_exp(x.data, axis, keepdims=True)
    return x.like(x - np.select([norm == -np.inf, norm == np.inf], [0, np.nan], norm))


@reference("cumsum", Sample(ragged(floats(7, 3))), Sample(floats(2, 4, 3), 1, reverse=True).only(["float32"]))
def cumsum(x: Value, axis: int, reverse: bool) -> object:
    return x.like(np.flip(np.flip(x.data, axis).cumsum(axis), axis) if reverse else x.data.cumsum(axis))


@reference("topk", Sample(ragged(floats(7, 5)), 2))
def topk(x: Value, k: int) -> object:
    indices = x.shape[-1] - 1 - x.data[..., ::-1].argsort(stable=True)[..., ::-1][..., :k]
    return x.like(np.take_along_axis(x.data, indices, -1)), x.like(indices)


@reference("l2_normalize", Sample(ragged(floats(7, 3))), Sample(floats(4, 3), 0).only(["float32"]))
def l2_normalize(x: Value, axis: int) -> object:
    norm = np.hypot.reduce(x.data, axis, keepdims=True, initial=0)
    return x.like(x / np.where(norm == 0, 1, norm))


@reference("rms_norm", Sample(ragged(floats(7, 3)), 0.1))
def rms_norm(x: Value, epsilon: float) -> object:
    root = np.hypot.reduce(x.data, -1, keepdims=True, initial=0) / np.sqrt(max(x.shape[-1], 1))
    return x.like(x / np.hypot(root, np.sqrt(epsilon)))
