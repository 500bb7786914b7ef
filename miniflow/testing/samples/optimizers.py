import numpy as np

from miniflow.testing import Sample, Value, floats, reference


@reference("sgd", Sample(floats(4, 3), floats(4, 3), [0.1]))
def sgd(param: Value, grad: Value, learning_rate: Value) -> object:
    return param - learning_rate.item() * grad


@reference("adagrad", Sample(floats(4, 3), floats(4, 3), [0.1], floats(4, 3, low=0), epsilon=0.01))
def adagrad(param: Value, grad: Value, learning_rate: Value, moment: Value, epsilon: float) -> object:
    total = moment + grad * grad
    return param - learning_rate.item() * grad / (np.sqrt(total) + epsilon), total
