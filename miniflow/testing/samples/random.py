import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference


def _rounds(words: np.ndarray, *steps: tuple[int, int]) -> np.ndarray:
    for shift, multiplier in steps:
        words = (words ^ words >> shift) * np.uint32(multiplier)
    return words


def _mix(words: np.ndarray) -> np.ndarray:
    return _rounds(words, (16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))


@reference("dropout", Sample(ragged(floats(7, 3)), [2**40 + 5], 0.4), Sample(floats(4, 3), [-7], 0.1))
def dropout(x: Value, seed: Value, dropout_prob: float) -> object:
    low, high = (np.ravel(seed.data >> shift).astype(np.uint32) for shift in (0, 32))
    key = _mix(low ^ _mix(high))
    words = _rounds(np.arange(x.size, dtype=np.uint32) ^ key, (16, 0x21F0AAAD)) ^ _mix(high ^ key)
    words = _rounds(words, (15, 0x735A2D97), (15, 0x7FEB352D)).reshape(x.shape)
    return x.like(np.where(words / 2**32 < dropout_prob, 0, x / (1 - dropout_prob)))
