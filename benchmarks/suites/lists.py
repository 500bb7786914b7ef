"""Ops that pick, order, pair and judge the rows of lists, in float32; forward plus backward if they have one.

Lengths are long-tailed. Small is 48 rows. Large is 16 MB in rows of 128, 500,000 scores, or 100,000 for an op
that sorts. The products are of 4 or 256 pairs of a query of 8 to 32 rows and a document of 30 to 180. The
peers get ready made every index array that follows from the LoD alone, and ignore ties.
"""

from collections.abc import Iterator

import numpy as np

from benchmarks import list_measures, list_rows
from benchmarks.case import Case, Options
from benchmarks.data import cut
from benchmarks.ragged_batch import Batch

LARGE_ROWS = {list_rows.ON_ROWS: 32_000, list_rows.ON_SCORES: 500_000, list_measures.ALL: 100_000}


def cases(options: Options) -> Iterator[Case]:
    for ops, large in LARGE_ROWS.items():
        for op in ops:
            for size, rows, mean in ("small", 48, 8), ("large", large, 50):
                lengths = cut(np.random.default_rng(1), np.empty(rows), mean).lengths
                yield op(Batch(size, lengths, 128, options.device))
    for op in list_rows.PRODUCTS:
        for size, pairs in ("small", 4), ("large", 256):
            yield op(Batch(size, np.random.default_rng(1).integers(8, 33, pairs), 128, options.device))
