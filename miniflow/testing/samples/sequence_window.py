import numpy as np

from miniflow.testing import NESTED, Sample, Value, floats, ints, ragged, reference


def windows(rows: np.ndarray, size: int, start: int, fill: int) -> np.ndarray:
    """[T, D] as [T, size * D]."""
    out = np.full((len(rows), size, rows.shape[1]), fill, rows.dtype)
    for t, k in np.ndindex(len(rows), size):
        if 0 <= t + start + k < len(rows):
            out[t, k] = rows[t + start + k]
    return out.reshape(len(rows), size * rows.shape[1])


@reference("sequence_enumerate", Sample(ragged(ints(7, high=9), NESTED), 3, pad_value=-1))
def sequence_enumerate(x: Value, win_size: int, pad_value: int) -> object:
    return x.map(lambda ids: windows(ids.reshape(-1, 1), win_size, 0, pad_value))


@reference(
    "sequence_conv",
    Sample(ragged(floats(7, 3), NESTED), floats(9, 2), 3, -1),
    Sample(ragged(floats(7, 3)), floats(6, 2), 2, 2),
    Sample(ragged(floats(7, 3)), floats(6, 2), 2, -3),
)
def sequence_conv(x: Value, filter: Value, context_length: int, context_start: int) -> object:
    return x.map(lambda rows: windows(rows, context_length, context_start, 0) @ filter.data)
