import builtins

import numpy as np

from miniflow.core.dtypes import INTS
from miniflow.testing import Sample, Value, floats, ragged, reference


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


@reference("transpose", Sample(ragged(floats(7, 2, 3)), [0, 2, 1]), Sample(floats(4, 2, 3), [-1, 1, 0]))
def transpose(x: Value, perm: tuple[int, ...]) -> object:
    return x.data.transpose(perm) if perm and perm[0] % x.ndim else x.like(x.data.transpose(perm))


@reference(
    "slice",
    Sample(ragged(floats(7, 5, 2)), [1], [1], [-1]),
    Sample(floats(6, 5), [-1, 0], [-3, 2], [99, 5]),
)
def slice(input: Value, axes: tuple[int, ...], starts: tuple[int, ...], ends: tuple[int, ...]) -> object:
    parts = [builtins.slice(None)] * input.ndim
    for axis, start, end in zip(axes, starts, ends, strict=True):
        parts[axis] = np.s_[start:end]
    return input.data[*parts] if {0, -input.ndim} & {*axes} else input.like(input.data[*parts])
