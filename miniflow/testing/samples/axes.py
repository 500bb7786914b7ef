import numpy as np

from miniflow.core.dtypes import FLOATS, INTS
from miniflow.core.tensor import LoDTensor
from miniflow.testing import Sample, Value, floats, ragged, reference


@reference("constant", Sample([2, 2], [1, 0, 1, 1]), Sample([3], [0.1, -np.inf, 2]).only(FLOATS))
def constant(shape: tuple[int, ...], values: tuple[float, ...], dtype: str) -> object:
    return np.array(values, dtype).reshape(shape)


@reference(
    "cast",
    *(Sample(ragged(floats(7, 3)), dtype) for dtype in ("float64", "int32", "bool")),
    Sample(floats(7, 3), "float32").only(INTS),  # its rounding would swamp a finite difference
)
def cast(x: Value, dtype: str) -> object:
    if dtype not in INTS:
        return x.like(x.astype(dtype))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    limited = [int(min(max(value, low), high)) for value in np.nan_to_num(x.data).ravel().tolist()]
    return x.like(np.array(limited, dtype).reshape(x.shape))


@reference("stop_gradient", Sample(ragged(floats(7, 3))))
def stop_gradient(x: Value) -> object:
    return x.like(x)


@reference("drop_lod", Sample(ragged(floats(7, 3))))
def drop_lod(x: Value) -> object:
    return LoDTensor(x.data)


@reference("transpose", Sample(ragged(floats(7, 2, 3)), [0, 2, 1]), Sample(floats(4, 2, 3), [-1, 1, 0]))
def transpose(x: Value, perm: tuple[int, ...]) -> object:
    return x.data.transpose(perm) if perm and perm[0] % x.ndim else x.like(x.data.transpose(perm))
