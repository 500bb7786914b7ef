import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference


@reference("softmax", Sample(ragged(floats(7, 5))), Sample(floats(2, 4, 3), axis=1))
def softmax(x: Value, axis: int) -> object:
    top = x.data.max(axis, keepdims=True, initial=-np.inf)
    weights = np.exp(x.data - top)
    return x.like(np.where(top == -np.inf, 0, weights / weights.sum(axis, keepdims=True)))


@reference(
    "layer_norm",
    Sample(ragged(floats(7, 2, 3)), floats(6), floats(6)),
    Sample(floats(2, 3, 5), begin_norm_axis=-1, epsilon=0.1),
)
def layer_norm(
    x: Value, scale: Value | None, bias: Value | None, begin_norm_axis: int, epsilon: float
) -> object:
    rows = x.data.reshape(*x.shape[:begin_norm_axis], np.prod(x.shape[begin_norm_axis:]))
    mean, variance = rows.mean(-1), rows.var(-1)
    y = (rows - mean[..., None]) / np.sqrt(variance[..., None] + epsilon)
    y = y * (1 if scale is None else scale) + (0 if bias is None else bias)
    like = x.like if mean.ndim else np.asarray
    return {"Y": x.like(y.reshape(x.shape)), "Mean": like(mean), "Variance": like(variance)}
