"""Brings sharded tables to rank 0, which writes the file, a block of rows at a time."""

import math
from collections.abc import Iterator

import numpy as np

from miniflow.core.shares import Share, block_rows
from miniflow.core.unnamed import given_name
from miniflow.distributed.communicator import Parts, World
from miniflow.distributed.exchange import check_one_table


def joined_blocks(ranks: World, name: str, rows: np.ndarray, share: Share) -> Iterator[np.ndarray]:
    """The whole table's rows in order, on rank 0. The others send theirs, and get empty blocks."""
    check_one_table(ranks, "save, as all ranks must,", given_name(name), share)
    step = math.ceil(block_rows(rows.shape, rows.dtype) / ranks.size)  # each rank's rows in one block
    most_rows = len(range(0, share.height, ranks.size))  # rank 0 has the largest share
    for start in range(0, most_rows, step):
        mine = rows[start : start + step]
        counts = ranks.meet("save rows of a sharded table", len(mine))
        sent = Parts.in_turn([len(mine)] + [0] * (ranks.size - 1))
        got = Parts.in_turn(counts if ranks.rank == 0 else [0] * ranks.size)
        received, block = (np.empty((sum(got.counts), *rows.shape[1:]), rows.dtype) for _ in range(2))
        ranks.all_to_all(mine, sent, received, got)
        for rank, (count, first) in enumerate(zip(*got, strict=True)):
            block[rank :: ranks.size] = received[first : first + count]
        yield block
