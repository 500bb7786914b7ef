import numpy as np

from miniflow.core.tensor import LoDTensor
from miniflow.testing import NESTED, Sample, Value, ints, ragged, reference


@reference(
    "edit_distance",
    Sample(ragged(ints(7, 1, high=3), NESTED), ragged(ints(9, high=3), [[2, 0, 1], [4, 0, 5]])),
    Sample(ragged(ints(204, high=3), [[140, 64]]), ragged(ints(190, high=3), [[120, 70]])),
)
def edit_distance(a: Value, b: Value) -> object:
    def distance(first: np.ndarray, second: np.ndarray) -> list[float]:
        row = list(range(len(second) + 1))
        for i, id in enumerate(first.ravel(), 1):
            above, row = row, [i]
            for j, other in enumerate(second.ravel()):
                row.append(min(above[j] + (id != other), above[j + 1] + 1, row[j] + 1))
        return [float(row[-1])]

    return LoDTensor(a.pool(distance, b.sequences), b.lod[:-1])
