import numpy as np

from miniflow.testing import Sample, Value, floats, ints, ragged, reference


@reference(
    "lookup_table",
    Sample(floats(5, 4), ragged(ints(7, high=5))),
    Sample(floats(5, 4), np.array([[2], [0], [2], [4]], "int32"), padding_idx=2),
)
def lookup_table(w: Value, ids: Value, padding_idx: int) -> object:
    return ids.like(np.where(ids[..., None] == padding_idx, 0, w[ids]))


@reference("gather", Sample(floats(5, 4), ragged(ints(7, 1, high=5))))
def gather(x: Value, index: Value) -> object:
    return index.like(x[index.ravel()])
