"""Guesses at a sample with other sizes: narrow rows, wide rows and long sequences. The op may refuse any."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from miniflow.core.lod import lengths_of
from miniflow.core.tensor import LoDTensor
from miniflow.testing.sampling import Case

WIDE, LONG = 260, 300  # past the vectors, teams and blocks that back ends and authors cut work into
MAX_ELEMENTS = 2**20  # of one input


def with_narrow_rows(case: Case) -> Iterator[Case]:
    for old in _widths(case):
        for new in range(1, min(old, 5)):
            yield from _resized(case, old, new)


def with_wide_rows(case: Case) -> Iterator[Case]:
    """The new width is an odd multiple of the old, so heads still divide it and a vector's tail remains."""
    for old in _widths(case):
        yield from _resized(case, old, old * (math.ceil(WIDE / old) | 1))


def with_long_sequences(case: Case) -> Iterator[Case]:
    """The last sequence gets LONG more rows, or the batch does if the sample has no LoD."""
    batch = [tensor for tensor in case.tensors if case.is_batch(tensor) and len(tensor.data)]
    ragged = [tensor for tensor in batch if tensor.lod]
    rows = {len(tensor.data) for tensor in ragged}
    choices = (
        [tensor for tensor in batch if not ragged or len(tensor.data) in rows],
        ragged or [tensor for tensor in batch if tensor.data.ndim == batch[0].data.ndim],
        *([tensor for tensor in ragged if len(tensor.data) == count] for count in sorted(rows, reverse=True)),
    )
    for chosen in filter(None, choices):
        yield case.mapped(partial(_longer, chosen))


def _longer(chosen: list[LoDTensor], tensor: LoDTensor) -> LoDTensor:
    if tensor not in chosen:
        return tensor
    lengths = [*map(lengths_of, tensor.lod)]
    if lengths:
        lengths[-1][-1] += LONG
    data = _repeated(tensor.data, (len(tensor.data) + LONG, *tensor.shape[1:]))
    return LoDTensor.from_lengths(data, lengths) if lengths else LoDTensor(data)


def _widths(case: Case) -> list[int]:
    """The sizes of the inputs' last axes, those of floats first."""
    tensors = sorted(case.tensors, key=lambda tensor: tensor.dtype.kind != "f")
    return [*dict.fromkeys(t.shape[-1] for t in tensors if t.data.ndim > case.is_batch(t) and t.shape[-1])]


def _resized(case: Case, old: int, new: int) -> Iterator[Case]:
    """Guesses with the size `old` changed to `new`.

    They change all axes that are multiples of `old`, then all that equal it, then only last axes.
    """
    rules: list[Callable[[int, bool], bool]] = [
        lambda size, _: size % old == 0 and old > 1,
        lambda size, _: size == old and old > 1,
        lambda size, last: size == old and last,
    ]
    seen = [[tensor.shape for tensor in case.tensors]]
    for rule in rules:
        shapes = [
            tuple(
                size // old * new
                if axis >= case.is_batch(t) and rule(size, axis == t.data.ndim - 1)
                else size
                for axis, size in enumerate(t.shape)
            )
            for t in case.tensors
        ]
        if shapes not in seen and max(map(math.prod, shapes)) <= MAX_ELEMENTS:
            seen.append(shapes)
            yield _with_shapes(case, shapes)


def _with_shapes(case: Case, shapes: list[tuple[int, ...]]) -> Case:
    """Integers that could index an axis stay within it when it shrinks."""
    shape_of = dict(zip(map(id, case.tensors), shapes, strict=True))
    axes = [pair for t in case.tensors for pair in zip(t.shape, shape_of[id(t)], strict=True)]

    def resize(tensor: LoDTensor) -> LoDTensor:
        data = _repeated(tensor.data, shape_of[id(tensor)])
        if data.dtype.kind == "i" and data.size and data.min() >= 0:
            limits = [new for old, new in axes if new <= data.max() < old]
            data = data % min(limits) if limits else data
        return LoDTensor(data, tensor.lod)

    return case.mapped(resize)


def _repeated(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The array, cut or repeated along each axis.

    Unless its values are all whole numbers, they shrink a little at random, so that copies do not tie.
    """
    if shape == array.shape:
        return array
    picks = (np.arange(new) % max(old, 1) for new, old in zip(shape, array.shape, strict=True))
    result = array[np.ix_(*picks)]
    if array.dtype.kind == "f" and (array != np.floor(array)).any():
        result *= np.random.default_rng(array.size).uniform(0.9, 1, shape)
    return result


def nudged(case: Case) -> Case:
    """The case with each float moved by a few ulps, to measure how sensitive results are to rounding."""
    random = np.random.default_rng(0)

    def nudge(tensor: LoDTensor) -> LoDTensor:
        if tensor.dtype.kind != "f":
            return tensor
        factors = 1 - np.finfo(tensor.dtype).eps * random.integers(0, 5, tensor.shape)
        return LoDTensor(np.asarray(tensor.data * factors, tensor.dtype), tensor.lod)

    return case.mapped(nudge)
