"""The ragged ops on shapes that they were not tuned for, forward plus backward.

Each input has about a million elements, in long-tailed sequences of rows of 128 in float32 unless its name
says otherwise. "singles" is a million sequences of one row of width 1; "one giant" is one sequence beside
three of one row. The quadratic `sequence_rank_loss` gets 3,000 scores, and lists of two in place of singles,
which hold no pair. The peers are those of `ragged`, without torch.compile.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks import ragged_columns, ragged_rows
from benchmarks.case import Case, Options
from benchmarks.data import cut
from benchmarks.ragged_batch import Batch

ELEMENTS = 1_000_000


def long_tailed(label: str, elements: int, width: int, device: str) -> Batch:
    lengths = cut(np.random.default_rng(1), np.empty(elements // width), 20).lengths
    return Batch(label, lengths, width, device)


def odd_batches(elements: int, width: int, device: str) -> Iterator[Batch]:
    yield Batch("one giant", np.array([1, elements // width, 1, 1]), width, device)
    yield replace(long_tailed("float64", elements, width, device), dtype="float64")


def cases(options: Options) -> Iterator[Case]:
    device = options.device
    singles = Batch("singles", np.ones(ELEMENTS, np.int64), 1, device)
    widths = [long_tailed(f"width {width}", ELEMENTS, width, device) for width in (1, 3, 4096)]
    for op in ragged_rows.PACKED + ragged_rows.PADDED:
        if op is not ragged_rows.reshape:  # a view is the same in every shape
            yield from map(op, [*widths, singles, *odd_batches(ELEMENTS, 128, device)])
    giant, float64 = odd_batches(ELEMENTS, 1, device)
    for op in ragged_columns.ON_SCORES:
        yield from map(op, [singles, giant, float64])
    for op in ragged_columns.ON_IDS:
        yield from map(op, [singles, giant])
    twos = Batch("lists of two", np.full(ELEMENTS // 2, 2), 1, device)
    yield from map(ragged_columns.rank_loss, [twos, *odd_batches(3000, 1, device)])
