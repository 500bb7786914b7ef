import numpy as np

from miniflow.testing import NESTED, Sample, Value, floats, ragged, reference


@reference(
    "sequence_softmax",
    Sample(ragged(floats(40), [[1, 36, 3]])),
    Sample(ragged([900.0, 901.0, -np.inf, -np.inf, 0.5, -1.0, 2.0], NESTED)),
    Sample(ragged(floats(12, 19), [[1, 0, 11]])),
    Sample(ragged(floats(7, 2, 3), NESTED)),
)
def sequence_softmax(x: Value) -> object:
    def softmax(scores: np.ndarray) -> np.ndarray:
        if np.all(scores == -np.inf):
            return np.zeros_like(scores)
        weights = np.exp(scores - scores.max(axis=0))
        return weights / weights.sum(axis=0)

    return x.map(softmax)


POOLS = {
    "sum": lambda rows: rows.sum(axis=0),
    "average": lambda rows: rows.mean(axis=0),
    "mean": lambda rows: rows.mean(axis=0),
    "sqrt": lambda rows: rows.sum(axis=0) / np.sqrt(len(rows)),
    "max": lambda rows: rows.max(axis=0),
    "min": lambda rows: rows.min(axis=0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


@reference(
    "sequence_pool",
    *(Sample(ragged(floats(7, 3), NESTED), pool_type, pad_value=0.5) for pool_type in POOLS),
    Sample(ragged(floats(40, 2), [[37, 3]]), "max"),
    Sample(ragged(floats(7, 3)), "sum"),
)
def sequence_pool(x: Value, pool_type: str, pad_value: float) -> object:
    return x.pool(lambda rows: POOLS[pool_type](rows) if len(rows) else np.full(x.shape[1:], pad_value))


@reference("add_position_encoding", Sample(ragged(floats(7, 6)), 0.5, 2.0), Sample(floats(2, 3, 2)))
def add_position_encoding(x: Value, alpha: float, beta: float) -> object:
    half = x.shape[-1] // 2
    rates = 1e-4 ** (np.arange(half) / (half - 1) if half > 1 else np.ones(half))

    def encode(rows: np.ndarray) -> np.ndarray:
        angles = np.outer(np.arange(rows.shape[-2]), rates)
        return alpha * rows + beta * np.hstack([np.sin(angles), np.cos(angles)])

    return x.map(encode) if x.lod else encode(x)
