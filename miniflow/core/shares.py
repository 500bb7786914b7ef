"""One rank's share of a table whose rows are dealt out to the ranks in turn."""

import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from miniflow.core.checksum import checksum
from miniflow.core.device import CPU
from miniflow.core.variable import Parameter

BLOCK_BYTES = 2**20  # of a whole table, that a rank holds at once


@dataclass(frozen=True)
class Share:
    """The rows `rank::ranks` of a table. Small ids are often the frequent ones, and this spreads them."""

    rank: int
    ranks: int
    height: int  # of the whole table
    source: int = 0  # a checksum of the table that it was cut from; 0 if that was an initializer's

    @property
    def rows(self) -> int:
        return len(range(self.rank, self.height, self.ranks))


class Shard(Parameter):
    """Stands in a plan for a parameter of which the scope holds a share."""

    def __init__(self, whole: Parameter, share: Share) -> None:
        super().__init__([share.rows, *whole.dims[1:]], whole.dtype, whole.init, whole.trainable)
        self.name, self.whole, self.share = whole.name, whole, share

    def own_rows(self, blocks: Iterable[np.ndarray]) -> np.ndarray:
        """This rank's rows of a table that comes block by block."""
        rank, ranks, dtype = self.share.rank, self.share.ranks, np.dtype(self.dtype)
        out = CPU.aligned(self.shape, dtype)
        seen = filled = 0
        for block in blocks:
            mine = block[(rank - seen) % ranks :: ranks]
            out[filled : filled + len(mine)] = mine
            seen, filled = seen + len(block), filled + len(mine)
        return out

    def cut(self, table: np.ndarray) -> tuple[np.ndarray, Share]:
        """This rank's rows of a whole table, and a share that says which table that was."""
        return self.own_rows(blocks_of(table)), replace(self.share, source=checksum(blocks_of(table)) + 1)


def block_rows(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return max(1, BLOCK_BYTES // max(1, int(np.prod(shape[1:])) * dtype.itemsize))


def is_mapped(array: object) -> bool:
    """Whether it is a view of a file, which takes memory only for the parts that are read."""
    return isinstance(getattr(array, "base", None), mmap.mmap)


def blocks_of(array: np.ndarray) -> Iterator[np.ndarray]:
    """An array's rows, some at a time. One that is mapped gives each block's memory back."""
    rows = np.atleast_1d(array)
    step = block_rows(rows.shape, rows.dtype)
    for start in range(0, len(rows), step):
        yield rows[start : start + step]
        if is_mapped(array):
            array.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
