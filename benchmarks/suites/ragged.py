"""The ops on ragged input in float32, forward plus backward, fetching the output and the gradients.

Lengths are long-tailed. Small is 48 rows. Large is 16 MB in rows of 128, or 500,000 scores or ids; it is
4 MB before padding, and 20,000 scores for the quadratic `sequence_rank_loss`. torch.compile runs the large
cases. The peers get ready made every index array that follows from the LoD alone.
"""

from collections.abc import Iterator

import numpy as np

from benchmarks import ragged_columns, ragged_rows
from benchmarks.case import Case, Options
from benchmarks.data import cut
from benchmarks.ragged_batch import Batch

LARGE_ROWS = {
    ragged_rows.PACKED: 32_000,
    ragged_rows.PADDED: 8_000,
    ragged_columns.ON_SCORES + ragged_columns.ON_IDS: 500_000,
    (ragged_columns.rank_loss,): 20_000,
}


def cases(options: Options) -> Iterator[Case]:
    for ops, large in LARGE_ROWS.items():
        for op in ops:
            for size, rows, mean in ("small", 48, 8), ("large", large, 50):
                lengths = cut(np.random.default_rng(1), np.empty(rows), mean).lengths
                yield op(Batch(size, lengths, 128, options.device, compiled=size == "large"))
