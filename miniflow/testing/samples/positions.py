import numpy as np

from miniflow.core.dtypes import FLOATS
from miniflow.core.tensor import LoDTensor
from miniflow.testing import NESTED, Sample, Value, floats, ragged, reference

MASK = np.array([1, 0, 0, 1, 1, 0, 1], bool)


@reference("sequence_lengths", Sample(ragged(floats(7, 3), NESTED)))
def sequence_lengths(x: Value) -> object:
    return x.pool(len)


@reference("sequence_positions", Sample(ragged(floats(7, 3), NESTED)))
def sequence_positions(x: Value) -> object:
    return x.map(lambda rows: np.arange(len(rows)))


@reference(
    "sequence_shift",
    Sample(ragged(floats(7, 3), NESTED), 1, 1),
    Sample(ragged(floats(7, 16)), -2).only(FLOATS),
)
def sequence_shift(x: Value, by: int, pad_value: float) -> object:
    def shift(rows: np.ndarray) -> np.ndarray:
        shifted = np.full_like(rows, pad_value)
        for t in range(max(by, 0), min(len(rows) + by, len(rows))):
            shifted[t] = rows[t - by]
        return shifted

    return x.map(shift)


@reference(
    "sequence_cumsum",
    Sample(ragged(floats(40), [[1, 36, 3]])),
    Sample(ragged(floats(7, 2, 3), NESTED), reverse=True).only(FLOATS),
)
def sequence_cumsum(x: Value, reverse: bool) -> object:
    step = -1 if reverse else 1
    return x.map(lambda rows: rows[::step].cumsum(0)[::step])


@reference(
    "sequence_filter",
    Sample(ragged(floats(7), NESTED), ragged(MASK, NESTED)),
    Sample(ragged(floats(7, 3)), MASK[:, None]).only(FLOATS),
)
def sequence_filter(x: Value, mask: Value) -> object:
    return x.map(lambda rows, kept: rows[kept], LoDTensor(mask.data.ravel(), x.lod[-1:]))


@reference(
    "sequence_gather",
    Sample(ragged(floats(7), NESTED), ragged([1, 1, 0, 3, 0], [[2, 0, 1], [3, 0, 2]])),
    Sample(ragged(floats(7, 3)), ragged([[1], [0], [0], [2], [2]], [[1, 2, 2]])).only(FLOATS),
)
def sequence_gather(x: Value, positions: Value) -> object:
    return positions.map(lambda picked, rows: rows[picked.ravel()], x.sequences)


@reference(
    "sequence_argsort",
    Sample(ragged(floats(140).round(1), [[1, 136, 3]])),
    Sample(ragged([[1.0], [np.nan], [2], [np.nan], [np.inf], [0], [np.nan]], NESTED), True).only(FLOATS),
)
def sequence_argsort(x: Value, descending: bool) -> object:
    def order(rows: np.ndarray) -> np.ndarray:
        ranks = np.unique(rows.ravel(), return_inverse=True)[1]  # all NaNs share the last
        return np.argsort(-ranks if descending else ranks, kind="stable").reshape(rows.shape)

    return x.map(order)
