import numpy as np

from miniflow.core.tensor import LoDTensor
from miniflow.testing import NESTED, Sample, Value, floats, ints, ragged, reference


@reference("sequence_reverse", Sample(ragged(floats(7, 3), NESTED)), Sample(ragged(floats(40), [[37, 3]])))
def sequence_reverse(x: Value) -> object:
    return x.map(lambda rows: rows[::-1])


@reference(
    "sequence_slice",
    Sample(ragged(floats(7, 3), NESTED), [[1], [1], [1]], [[1], [0], [2]]),
    Sample(ragged(floats(7, 17)), np.array([0, 0, 2], "int32"), np.array([0, 1, 2], "int32")),
)
def sequence_slice(x: Value, offset: Value, length: Value) -> object:
    return x.map(lambda rows, start, count: rows[start : start + count], offset.ravel(), length.ravel())


@reference(
    "sequence_erase",
    Sample(ragged([2, 5, 2, 7, 3, 5, 1], NESTED), [2, 3]),
    Sample(ragged(ints(90, 1, low=-9, high=220), [[70, 20]]), list(range(200, 0, -2))),
)
def sequence_erase(x: Value, tokens: tuple[int, ...]) -> object:
    return x.map(lambda ids: ids[np.isin(ids.ravel(), tokens, invert=True)])


@reference(
    "sequence_reshape", Sample(ragged(floats(7, 4), NESTED), 2), Sample(ragged(floats(9), [[6, 3]]), 3)
)
def sequence_reshape(x: Value, new_dim: int) -> object:
    return x.map(lambda rows: rows.reshape(-1, new_dim))


@reference(
    "lod_reset",
    Sample(floats(7, 3), ragged(floats(7), NESTED)),
    Sample(ragged(floats(7, 3)), np.array([0, 5, 5, 7], "int32")),
    Sample(ragged(floats(7, 3)), target_lod=[0, 3, 7]),
)
def lod_reset(x: Value, y: Value | None, target_lod: tuple[int, ...]) -> object:
    return LoDTensor(x.data, [target_lod] if y is None else y.lod or [y.data])
