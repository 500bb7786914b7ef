import math

import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference


@reference("fill_constant", Sample([2, 3], 1), Sample([], 0))
def fill_constant(shape: tuple[int, ...], value: float, dtype: str) -> np.ndarray:
    return np.full(shape, value, dtype)


@reference("fill_like", Sample(ragged(floats(7, 3)), 1))
def fill_like(x: Value, value: float) -> object:
    return x.like(np.full_like(x, value))


@reference("assign_like", Sample(floats(7, 3), ragged(floats(7, 3))))
def assign_like(x: Value, y: Value) -> object:
    return y.like(x)


@reference("add_n", Sample([floats(7, 3), ragged(floats(7, 3)), floats(7, 3)]))
def add_n(x: list[Value]) -> object:
    return max(x, key=lambda term: len(term.lod)).like(sum(x))


@reference("mean", Sample(ragged(floats(7, 3))))
def mean(x: Value) -> object:
    return x.sum() / x.size


@reference("reshape", Sample(ragged(floats(7, 6)), [-1, 2, 3]), Sample(floats(4, 6), [0, 3, -1]))
def reshape(x: Value, shape: tuple[int, ...]) -> object:
    sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if -1 in sizes and 0 in sizes:  # NumPy cannot divide by the empty axes, so they cancel
        kept = [size for axis, size in enumerate(x.shape) if size or shape[axis : axis + 1] != (0,)]
        sizes[sizes.index(-1)] = math.prod(kept) // math.prod(size for size in sizes if size > 0)
    return x.data.reshape(sizes)
