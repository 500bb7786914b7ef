"""Finds the distinct ids among several lookups' and groups them by the rank that owns their rows.

A hash table does it in one pass, and takes a third of the time of a sort.
"""

from collections.abc import Sequence

from miniflow import jit
from miniflow.core.dims import ONE, Dim, as_dim, product
from miniflow.core.shares import Share
from miniflow.jit import In, Out, Shared, SharedOut
from miniflow.jit.standard import copy
from miniflow.ops.concat import total

SCRAMBLE = 0x3C6EF372FE94F82B  # odd, and near 2**64 times an irrational number, so products spread evenly


def _slot_count(ids: int, height: int) -> int:
    """A slot for every possible id, if that is not many more. Else a power of two that stays half empty."""
    if height <= 16 * ids:
        return height
    slots = 1
    while slots < 2 * ids:
        slots *= 2
    return slots


@jit.per_row
def note_ids(
    ids: Shared, height: int, slots: SharedOut, distinct: SharedOut, count: SharedOut, places: SharedOut
) -> None:
    """Append the new ids to `distinct`, and give each id's place there. A slot holds such a place, or -1."""
    found, mask = count[0], slots.size - 1
    for i in range(ids.size):
        id = ids[i]
        if slots.size >= height:  # no collisions, and so no branch to mispredict
            is_new, distinct[found] = slots[id] < 0, id
            place = found if is_new else slots[id]
            slots[id], places[i], found = place, place, found + is_new
        else:
            slot = id * SCRAMBLE >> 31 & mask
            while slots[slot] >= 0 and distinct[max(slots[slot], 0)] != id:
                slot = slot + 1 & mask
            if slots[slot] < 0:
                slots[slot], distinct[found], found = found, id, found + 1
            places[i] = slots[slot]
    count[0] = found


@jit.per_row
def group_by_owner(
    distinct: SharedOut, count: Shared, place: tuple[int, int], wanted: SharedOut, ends: SharedOut
) -> None:
    """A counting sort. Each of `distinct` is replaced by its place in `wanted`."""
    rank, ranks = place  # compiled in, which makes the divisions cheap
    for turn in range(ranks):
        ends[turn] = 0
    for i in range(count[0]):
        ends[(distinct[i] + ranks - rank) % ranks] += 1
    before = 0
    for turn in range(ranks):
        ends[turn], before = before, before + ends[turn]
    for i in range(count[0]):
        id = distinct[i]
        turn = (id + ranks - rank) % ranks
        at = ends[turn]
        wanted[at], distinct[i], ends[turn] = id // ranks, at, at + 1


@jit.per_row
def renumber(place: In, numbers: Shared, out: Out) -> None:
    out[0] = numbers[place[0]]


def distinct_by_owner(
    ctx: jit.Context, columns: Sequence[jit.Tensor], share: Share
) -> tuple[jit.Tensor, jit.Tensor, list[jit.Tensor]]:
    """Three things about ids that were checked. The owners take turns, from this rank on.

    `wanted` starts with each distinct id's row in its owner's share; `ends` says where each owner's rows end
    there; and each column gets the place in `wanted` of each of its ids.
    """
    size = total([as_dim(1), *(ids.rows for ids in columns)])
    slots = ctx.temporary([Dim.computed(_slot_count, size, as_dim(share.height))], "int32")
    distinct, wanted, count, ends = (ctx.temporary([n], "int64") for n in (size, size, 1, share.ranks))
    places, numbers = ([ctx.temporary([ids.rows], "int64") for ids in columns] for _ in range(2))
    copy(-1, out=slots)
    copy(0, out=count)
    for ids, own in zip(columns, places, strict=True):
        note_ids(ids, share.height, slots, distinct, count, own, over=ONE, cost=product([ids.rows, 16]))
    group_by_owner(
        distinct, count, (share.rank, share.ranks), wanted, ends, over=ONE, cost=product([size, 8])
    )
    for own, out in zip(places, numbers, strict=True):
        renumber(own, distinct, out)
    return wanted, ends, numbers
