import numpy as np

from miniflow.testing import Sample, Value, floats, reference


@reference(
    "rank_loss",
    Sample(floats(5, 1, low=0, high=1), floats(5, 1), floats(5, 1)),
    Sample([[1.0], [0.0], [0.5]], [[-150.0], [120.0], [0.0]], [[0.0], [0.0], [0.0]]),
)
def rank_loss(label: Value, left: Value, right: Value) -> object:
    return np.logaddexp(0, left - right) - label * (left - right)
