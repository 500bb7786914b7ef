"""The dense ops and losses in float32, forward plus backward, and one update of each optimizer.

Small is 48 rows and large is 32,000 (16 MB), of 128 columns. Large losses on one score have 500,000 rows.
A sparse update touches up to an eighth of the table's rows, and every row within 16 steps. torch.compile runs
the large cases of the ops that have most to fuse. The libraries' dropout masks differ, so they are not
compared. `reshape` and `stop_gradient` are views, which do no work. For `concat`, `transpose` and the
additions, PyTorch returns a view of the cotangent as a gradient, where the others write an array.
"""

from collections.abc import Iterator

from benchmarks import dense_ops, dense_updates
from benchmarks.case import Case, Options


def cases(options: Options) -> Iterator[Case]:
    for family in dense_ops, dense_updates:
        sizes = family.cases("small", 48, options.device), family.cases("large", 32_000, options.device)
        for pair in zip(*sizes, strict=True):
            yield from pair
