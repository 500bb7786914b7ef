import numpy as np

from miniflow.core.tensor import LoDTensor
from miniflow.testing import NESTED, Sample, Value, floats, ragged, reference


@reference("sequence_expand_as", Sample(floats(3, 2, 2), ragged(floats(7), NESTED)))
def sequence_expand_as(x: Value, y: Value) -> object:
    return y.like(x.repeat(y.lengths, axis=0))


@reference(
    "sequence_expand",
    Sample(floats(3, 2), ragged(floats(7))),
    Sample(ragged(floats(6, 3), [[3, 1, 2]]), ragged(floats(7), NESTED), ref_level=0),
    Sample(ragged(floats(6, 17), [[1, 2], [3, 1, 2]]), ragged(floats(7))),
)
def sequence_expand(x: Value, y: Value, ref_level: int) -> object:
    offsets = y.lod[ref_level]
    if not x.lod:
        return LoDTensor(x.data.repeat(np.diff(offsets), axis=0))
    copies = [rows for rows, count in zip(x.sequences, np.diff(offsets), strict=True) for _ in range(count)]
    outer = [*x.lod[:-2], offsets[x.lod[-2]]] if len(x.lod) > 1 else []
    return LoDTensor(np.concatenate([x.data[:0], *copies]), [*outer, np.cumsum([0, *map(len, copies)])])
