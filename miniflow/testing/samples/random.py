import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference


def _rounds(words: np.ndarray, *steps: tuple[int, int]) -> np.ndarray:
    for shift, multiplier in steps:
        words = (words ^ words >> shift) * np.uint32(multiplier)
    return words


def _mix(words: np.ndarray) -> np.ndarray:
    return _rounds(words, (16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))


def _words(x: Value, seed: Value, stride: int = 1, offset: int = 0) -> np.ndarray:
    """A random word for each element of `x`, from the index `stride * element + offset`."""
    low, high = (np.ravel(seed.data >> shift).astype(np.uint32) for shift in (0, 32))
    key = _mix(low ^ _mix(high))
    indices = stride * np.arange(x.size, dtype=np.uint32) + offset
    words = _rounds(indices ^ key, (16, 0x21F0AAAD)) ^ _mix(high ^ key)
    return _rounds(words, (15, 0x735A2D97), (15, 0x7FEB352D)).reshape(x.shape).astype(np.int64)


def _fractions(x: Value, seed: Value, stride: int, offset: int = 0) -> np.ndarray:
    return (_words(x, seed, stride, offset) + _words(x, seed, stride, offset + 1) / 2**32) / 2**32


@reference("dropout", Sample(ragged(floats(7, 3)), [2**40 + 5], 0.4), Sample(floats(4, 3), [-7], 0.1))
def dropout(x: Value, seed: Value, dropout_prob: float) -> object:
    return x.like(np.where(_words(x, seed) / 2**32 < dropout_prob, 0, x / (1 - dropout_prob)))


@reference("uniform_like", Sample(ragged(floats(7, 3)), np.array([5]), -1.0, 3.0))
def uniform_like(x: Value, seed: Value, low: float, high: float) -> object:
    share = _fractions(x, seed, 2)
    return x.like(low * (1 - share) + high * share)


@reference("normal_like", Sample(ragged(floats(7, 3)), np.array([5]), 1.0, 2.0))
def normal_like(x: Value, seed: Value, mean: float, std: float) -> object:
    radius = np.sqrt(-2 * np.log1p(-_fractions(x, seed, 4)))
    return x.like(mean + std * radius * np.cos(2 * np.pi * _fractions(x, seed, 4, 2)))


@reference("randint_like", Sample(ragged(floats(7, 3)), np.array([5]), -3, 1000))
def randint_like(x: Value, seed: Value, low: int, high: int) -> object:
    return x.like(low + (_fractions(x, seed, 2) * (high - low)).astype(np.int64))
