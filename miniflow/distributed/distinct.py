"""Finds the distinct ids among several lookups, and groups them by the rank that owns their rows.

The ids go into a hash table, which is faster than sorting them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from miniflow import jit
from miniflow.core.dims import ONE, Dim, as_dim, product
from miniflow.core.shares import Share
from miniflow.jit import In, Out, Shared, SharedOut
from miniflow.jit.standard import copy
from miniflow.ops.concat import total

SCRAMBLE = 0x3C6EF372FE94F82B  # odd, and near 2**64 times an irrational number, so products spread evenly
EMPTY = -1  # in a slot of the hash table


class Distinct(NamedTuple):
    """A batch's distinct ids, grouped by owner. This rank's come first, then the next rank's, and so on."""

    wanted: jit.Tensor  # for each distinct id, its row in its owner's share; the rest is undefined
    ends: jit.Tensor  # where each owner's group ends in `wanted`
    numbers: list[jit.Tensor]  # for each lookup, the place in `wanted` of each of its ids


def _slot_count(ids: int, height: int) -> int:
    """A slot for every possible id, if that is not many more. Else a power of two that stays half empty."""
    if height <= 8 * ids:
        return height
    slots = 1
    while slots < 2 * ids:
        slots *= 2
    return slots


@jit.per_row
def insert_ids(ids: Shared, height: int, slots: SharedOut, chosen: SharedOut) -> None:
    """Put each id in a slot, and note in `chosen` which one that is."""
    if slots.size >= height:  # each id has its own slot, so the slots list the ids in rising order
        for i in range(ids.size):
            id = ids[i]
            slots[id], chosen[i] = id, id
    else:
        mask = slots.size - 1
        for i in range(ids.size):
            id = ids[i]
            slot = id * SCRAMBLE >> 31 & mask
            while slots[slot] != EMPTY and slots[slot] != id:
                slot = slot + 1 & mask
            slots[slot], chosen[i] = id, slot


@jit.per_row
def group_by_owner(
    slots: SharedOut, filled: SharedOut, place: tuple[int, int], wanted: SharedOut, ends: SharedOut
) -> None:
    """A counting sort of the ids in `slots`. Each is then replaced by its place in `wanted`."""
    rank, ranks = place  # compiled in, which makes the divisions cheap
    count = 0
    for slot in range(slots.size):  # with no branch to mispredict, but it writes one element too many
        filled[count] = slot
        count += slots[slot] != EMPTY
    for turn in range(ranks):
        ends[turn] = 0
    for i in range(count):
        ends[(slots[filled[i]] + ranks - rank) % ranks] += 1
    before = 0
    for turn in range(ranks):
        ends[turn], before = before, before + ends[turn]
    for i in range(count):
        slot = filled[i]
        id = slots[slot]
        turn = (id + ranks - rank) % ranks
        at = ends[turn]
        wanted[at], slots[slot], ends[turn] = id // ranks, at, at + 1


@jit.per_row
def read_slots(chosen: In, slots: Shared, out: Out) -> None:
    out[0] = slots[chosen[0]]


def distinct_by_owner(ctx: jit.Context, columns: Sequence[jit.Tensor], share: Share) -> Distinct:
    """`columns` has each lookup's ids, which must have been checked against the table's height."""
    size = total([as_dim(1), *(ids.rows for ids in columns)])
    slot_count = Dim.computed(_slot_count, size, as_dim(share.height))
    slots = ctx.temporary([slot_count], "int32" if share.height < 2**31 else "int64")
    filled, wanted, ends = (ctx.temporary([n], "int64") for n in (size, size, share.ranks))
    chosen, numbers = ([ctx.temporary([ids.rows], "int64") for ids in columns] for _ in range(2))
    copy(EMPTY, out=slots)
    for ids, own in zip(columns, chosen, strict=True):
        insert_ids(ids, share.height, slots, own, over=ONE, cost=product([ids.rows, 16]))
    group_by_owner(slots, filled, (share.rank, share.ranks), wanted, ends, over=ONE, cost=product([size, 8]))
    for own, out in zip(chosen, numbers, strict=True):
        read_slots(own, slots, out)
    return Distinct(wanted, ends, numbers)
