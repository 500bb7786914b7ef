import builtins
from typing import Any

import numpy as np

from miniflow.testing import Sample, Value, floats, ints, ragged, reference

WHOLE = None, None, 1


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


@reference(
    "getitem",
    Sample(ragged(floats(7, 5, 2)), [WHOLE, None, (None, None, -2), -1]),
    Sample(floats(6, 5), [(1, None, 2), (1, -1, 1)]).only(["float32"]),
)
def getitem(x: Value, key: tuple[Any, ...]) -> object:
    picked = x.data[*(builtins.slice(*entry) if isinstance(entry, tuple) else entry for entry in key)]
    return x.like(picked) if x.lod else picked


def _with_lod_of(picked: np.ndarray, *inputs: Value) -> object:
    return next((v.like(picked) for v in inputs if v.lod and len(v) == len(picked)), picked)


@reference(
    "take",
    Sample(floats(5, 3), ragged(ints(7, 2, high=5))),
    Sample(ragged(floats(7, 4)), [3, 0, 3], 1).only(["float32"]),
)
def take(x: Value, index: Value, axis: int) -> object:
    return _with_lod_of(x.data.take(index.data, axis), x if axis % x.ndim else index)


@reference(
    "take_along_axis",
    Sample(ragged(floats(7, 4)), ints(7, 3, high=4), -1),
    Sample(floats(1, 4, 3), ragged(ints(7, 2, 1, high=4)), 1).only(["float32"]),  # both broadcast
)
def take_along_axis(x: Value, index: Value, axis: int) -> object:
    return _with_lod_of(np.take_along_axis(x.data, index.data, axis), x, index)


@reference(
    "scatter_add",
    Sample(floats(5, 3), ragged(ints(7, high=5)), floats(7, 3)),
    Sample(floats(5, 3), ints(2, 2, high=5), floats(3)).only(["float32"]),
)
def scatter_add(x: Value, index: Value, updates: Value) -> object:
    result = x.data.copy()
    np.add.at(result, index.data, updates.data)
    return x.like(result)


@reference("one_hot", Sample(ragged(ints(7, 2, high=3)), 3))
def one_hot(ids: Value, depth: int, dtype: str) -> object:
    return ids.like((ids.data[..., None] == np.arange(depth)).astype(dtype))
