"""Shuffled batches from a ragged data set."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from miniflow.core.errors import InvalidError, MiniflowError, WrongTypeError
from miniflow.core.lod import LoD, lengths_of, offsets_of
from miniflow.core.optional import is_instance
from miniflow.core.tensor import LoDTensor


def batches(
    columns: Mapping[str, LoDTensor | ArrayLike],
    size: int | None = None,
    *,
    rows: int | None = None,
    shuffle: bool = True,
    seed: int | np.random.Generator | None = None,
) -> Iterator[dict[str, LoDTensor]]:
    """Cut a data set into feeds for one epoch: of `size` examples, or of at most `rows` rows.

    An example is one outermost sequence, or one dense row, of each column. `rows` counts the rows of
    all ragged columns; an example that exceeds it gets a batch to itself. An Arrow table will do for
    `columns`.
    """
    if is_instance(columns, "pyarrow", "Table", "RecordBatch"):
        columns = dict(zip(columns.column_names, columns.columns, strict=True))  # type: ignore[attr-defined]
    if not isinstance(columns, Mapping):
        raise WrongTypeError(f"columns must map feed names to tensors, but is a {type(columns).__name__}")
    tensors = {name: _column(name, column) for name, column in columns.items()}
    counts = {name: tensor.count if tensor.shape else None for name, tensor in tensors.items()}
    count, *others = set(counts.values()) or {None}
    if others or count is None:
        raise InvalidError(f"all columns must hold the same number of examples, but they hold {counts}")
    budget = rows if size is None else size if rows is None else None
    if not isinstance(budget, int | np.integer) or budget < 1:
        raise InvalidError(f"give either size or rows, as a positive integer; got size={size}, rows={rows}")
    order = np.random.default_rng(seed).permutation(count) if shuffle else np.arange(count)
    ragged = [tensor.lod for tensor in tensors.values() if tensor.lod and rows]
    spent = offsets_of(np.sum([_rows_per_example(lod) for lod in ragged] or [np.ones(count, int)], 0)[order])
    budget = min(int(budget), int(spent[-1]))  # so that adding it cannot overflow

    def feeds() -> Iterator[dict[str, LoDTensor]]:
        start = 0
        while start < count:
            stop = max(start + 1, int(spent.searchsorted(spent[start] + budget, "right")) - 1)
            yield {name: tensor.take(order[start:stop]) for name, tensor in tensors.items()}
            start = stop

    return feeds()


def _column(name: str, value: LoDTensor | ArrayLike) -> LoDTensor:
    try:
        return LoDTensor(value)
    except MiniflowError as error:
        raise error.at(f"column {name!r}") from None


def _rows_per_example(lod: LoD) -> np.ndarray:
    bounds = lod[0]
    for offsets in lod[1:]:
        bounds = offsets[bounds]
    return lengths_of(bounds)
