import numpy as np

from miniflow.testing import Sample, Value, floats, reference


@reference("assign", Sample(floats(4, 3), floats(3)))
def assign(x: Value, value: Value) -> object:
    return np.broadcast_to(value.data, x.shape)


@reference("moving_average", Sample(floats(4, 3), floats(4, 3), [0.1]))
def moving_average(x: Value, value: Value, rate: Value) -> object:
    return x.data + rate.data.item() * (value.data - x.data)


@reference("if_training", Sample(floats(4, 3), floats(4, 3)))
def if_training(x: Value, y: Value) -> object:
    return x.data
