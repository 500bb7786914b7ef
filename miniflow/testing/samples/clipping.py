import numpy as np

from miniflow.testing import Sample, Value, floats, reference


@reference("merge_rows", Sample(floats(4, 3)))
def merge_rows(x: Value) -> object:
    return x


@reference("squared_l2_norm", Sample(floats(4, 3)))
def squared_l2_norm(x: Value) -> object:
    return np.sum(x.data**2)


@reference("clip_by_global_norm", Sample(floats(4, 3), [8.0], 2), Sample(floats(4, 3), [0.5], 2))
def clip_by_global_norm(x: Value, norm: Value, clip_norm: float) -> object:
    return x * np.minimum(1, clip_norm / np.float64(norm.item()))
