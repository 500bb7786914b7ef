import numpy as np

from miniflow.core.tensor import LoDTensor
from miniflow.testing import NESTED, Sample, Value, floats, ragged, reference


@reference(
    "concat",
    Sample([ragged(floats(7, 2), NESTED), ragged(floats(3, 2), [[2], [0, 3]])]),
    Sample([floats(7, 2), ragged(floats(7, 3)), ragged(floats(7, 1))], axis=-1),
    Sample([floats(2, 3, 2), floats(2, 3, 4)], axis=2),
)
def concat(x: list[Value], axis: int) -> object:
    joined = np.concatenate([part.data for part in x], axis)
    if axis % joined.ndim:
        return max(x, key=lambda part: len(part.lod)).like(joined)
    levels = zip(*(part.lod for part in x), strict=True)
    return LoDTensor.from_lengths(joined, [np.concatenate([*map(np.diff, level)]) for level in levels])


@reference(
    "sequence_concat",
    Sample([ragged(floats(7, 3), NESTED), ragged(floats(4, 3), [NESTED[0], [0, 3, 1]])]),
    Sample([ragged(floats(7, 17)), ragged(floats(3, 17), [[1, 0, 2]]), ragged(floats(7, 17))]),
)
def sequence_concat(x: list[Value]) -> object:
    return x[0].map(lambda *parts: np.concatenate(parts), *(part.sequences for part in x[1:]))
