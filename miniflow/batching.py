"""Shuffled batches from a ragged data set."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

import numpy as np

from miniflow.core.errors import InvalidError, MiniflowError
from miniflow.core.lod import LoD, lengths_of, offsets_of, regrouped
from miniflow.core.tensor import LoDTensor, NestedLists
from miniflow.interop.arrow import columns_of, speaks_arrow


class Batches(Iterator[dict[str, LoDTensor]]):
    """The feeds of one epoch. Its length is their number in all, however many have been taken."""

    def __init__(self, tensors: dict[str, LoDTensor], order: np.ndarray, bounds: Sequence[int]) -> None:
        self._tensors, self._order = tensors, order
        self._count, self._spans = len(bounds) - 1, pairwise(bounds)

    def __len__(self) -> int:
        return self._count

    def __next__(self) -> dict[str, LoDTensor]:
        picked = self._order[slice(*next(self._spans))]
        return {name: tensor.take(picked) for name, tensor in self._tensors.items()}


def batches(
    columns: Any,
    size: int | None = None,
    *,
    rows: int | None = None,
    shuffle: bool = True,
    seed: int | np.random.Generator | None = None,
) -> Batches:
    """Cut a data set into feeds for one epoch: of `size` examples, or of at most `rows` rows.

    An example is one outermost sequence, or one dense row, of each column. `rows` counts the rows of
    all ragged columns; an example that exceeds it gets a batch to itself. `columns` maps feed names to
    anything that can be fed, or is a table of Arrow, Polars, pandas or Hugging Face.
    """
    tensors = {name: _column(name, column) for name, column in columns_of(columns, "columns").items()}
    counts = {name: tensor.count if tensor.shape else None for name, tensor in tensors.items()}
    count, *others = set(counts.values()) or {None}
    if others or count is None:
        raise InvalidError(f"all columns must hold the same number of examples, but they hold {counts}")
    budget = rows if size is None else size
    if None not in (size, rows) or not isinstance(budget, int | np.integer) or budget < 1:
        raise InvalidError(f"give either size or rows, as a positive integer; got size={size}, rows={rows}")
    order = np.random.default_rng(seed).permutation(count) if shuffle else np.arange(count)
    ragged = [_rows_per_example(tensor.lod) for tensor in tensors.values() if tensor.lod and rows]
    if not ragged:
        return Batches(tensors, order, range(0, count + int(budget), int(budget)))
    spent, bounds = offsets_of(np.sum(ragged, 0)[order]), [0]
    budget = min(int(budget), int(spent[-1]))  # so that adding it cannot overflow
    while (start := bounds[-1]) < count:
        bounds.append(max(start + 1, int(spent.searchsorted(spent[start] + budget, "right")) - 1))
    return Batches(tensors, order, bounds)


def _column(name: str, value: Any) -> LoDTensor:
    is_list = isinstance(value, list | tuple)
    try:
        tensor = _from_lists(value) if is_list else LoDTensor(value)
    except MiniflowError as error:
        raise error.at(f"column {name!r}") from None
    if not (is_list or speaks_arrow(value) or isinstance(value, NestedLists)):
        return tensor
    data, lod = tensor.data, tensor.lod
    with suppress(InvalidError):  # inner lists of one length count as rows, until a variable says otherwise
        while len(lod) > 1:
            data, lod = regrouped(data, lod, len(lod) - 1)
    return NestedLists.trusted(data, lod)


def _from_lists(nested: Any) -> LoDTensor:
    """Dense if the lists are rectangular, and otherwise with a level for each depth of lists."""
    with suppress(InvalidError):
        return LoDTensor(nested)
    depth, items = 0, nested
    while items and isinstance(items[0], list | tuple):
        depth += 1
        items = list(chain.from_iterable(item for item in items if isinstance(item, list | tuple)))
    around_arrays = bool(items) and np.ndim(items[0]) > 0
    return LoDTensor.from_sequences(nested, max(depth + around_arrays, 1))


def _rows_per_example(lod: LoD) -> np.ndarray:
    bounds = lod[0]
    for offsets in lod[1:]:
        bounds = offsets[bounds]
    return lengths_of(bounds)
