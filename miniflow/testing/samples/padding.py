import numpy as np

from miniflow.core.tensor import LoDTensor
from miniflow.testing import NESTED, Sample, Value, floats, ints, ragged, reference


@reference(
    "sequence_pad",
    Sample(ragged(floats(7, 3), NESTED), floats(1)),
    Sample(ragged(floats(7, 3)), floats(3), padded_length=5),
)
def sequence_pad(x: Value, pad_value: Value, padded_length: int) -> object:
    steps = max(x.lengths.max(initial=0), padded_length)
    out = np.full((len(x.lengths), steps, *x.shape[1:]), np.resize(pad_value.data, x.shape[1:]))
    out[np.arange(steps) < x.lengths[:, None]] = x
    return LoDTensor(out, x.lod[:-1]), LoDTensor(x.lengths, x.lod[:-1])


@reference(
    "sequence_unpad",
    Sample(ragged(floats(3, 4, 17), [[1, 2]]), [2, 0, 4]),
    Sample(floats(3, 4), np.array([[1], [3], [0]], "int32")),
)
def sequence_unpad(x: Value, length: Value) -> object:
    rows = x.data[np.arange(x.shape[1]) < length.reshape(-1, 1)]
    outer = x.lod or length.lod
    return LoDTensor(rows if x.ndim > 2 else rows[:, None], [*outer, np.cumsum([0, *length.ravel()])])


@reference(
    "sequence_mask",
    Sample(ragged([3, 0, 21, -2, 16, 1, 9])),
    Sample(ints(3, 2, low=-1, high=6), 4, dtype="bool"),
)
def sequence_mask(x: Value, maxlen: int | None, dtype: str) -> object:
    steps = x.data.max(initial=0) if maxlen in (None, -1) else maxlen
    return x.like((np.arange(steps) < x.data[..., None]).astype(dtype))
