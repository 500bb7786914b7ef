"""Brings sharded tables to rank 0, which writes the file, a block of rows at a time."""

from collections.abc import Iterator

import numpy as np

from miniflow.core.shares import Share, block_rows
from miniflow.core.unnamed import given_name
from miniflow.distributed.exchange import check_one_table
from miniflow.distributed.world import Parts, World


def joined_blocks(ranks: World, name: str, rows: np.ndarray, share: Share) -> Iterator[np.ndarray]:
    """The whole table's rows in order, on rank 0. The others send theirs, and get empty blocks."""
    check_one_table(ranks, "save, as all ranks must,", given_name(name), share)
    step, nobody = -(-block_rows(rows.shape, rows.dtype) // ranks.size), [0] * (ranks.size - 1)
    for start in range(0, -(-share.height // ranks.size), step):
        mine = rows[start : start + step]
        counts = ranks.meet("save rows of a sharded table", len(mine))
        got = Parts.in_turn([0, *nobody] if ranks.rank else counts)
        received, block = (np.empty((sum(got.counts), *rows.shape[1:]), rows.dtype) for _ in range(2))
        ranks.all_to_all(mine, Parts.in_turn([len(mine), *nobody]), received, got)
        for rank, (count, first) in enumerate(zip(*got, strict=True)):
            block[rank :: ranks.size] = received[first : first + count]
        yield block
