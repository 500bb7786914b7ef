import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference


@reference("softplus", Sample(ragged(floats(7, 3))), Sample(floats(4, 3), 2.0, 3.0))
def softplus(x: Value, beta: float, threshold: float) -> object:
    return x.like(np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta))


@reference("silu", Sample(ragged(floats(7, 3))))
def silu(x: Value) -> object:
    return x.like(x / (1 + np.exp(-x)))


@reference("elu", Sample(ragged(floats(7, 3)), 0.7))
def elu(x: Value, alpha: float) -> object:
    return x.like(np.where(x > 0, x, alpha * np.expm1(x)))


@reference("leaky_relu", Sample(ragged(floats(7, 3)), 0.2))
def leaky_relu(x: Value, slope: float) -> object:
    return x.like(np.where(x > 0, x, slope * x))
