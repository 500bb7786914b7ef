import numpy as np

from miniflow.core.lod import lengths_of
from miniflow.core.tensor import LoDTensor
from miniflow.testing import Sample, Value, floats, ragged, reference


@reference("sequence_matmul", Sample(ragged(floats(53, 3), [[2, 50, 1]]), ragged(floats(7, 3), [[3, 4, 0]])))
def sequence_matmul(x: Value, y: Value) -> object:
    products = [row for left, right in zip(x.sequences, y.sequences, strict=True) for row in left @ right.T]
    column = np.concatenate([np.empty(0), *products])[:, None]
    return LoDTensor.from_lengths(column, [*map(lengths_of, x.lod), [*map(len, products)]])
