"""Fusion: gathers launches over the same rows into groups, each of which becomes one kernel.

Two launches may share a group when each row, or each sequence, of the later one needs only the same
row or sequence of the earlier one. The pass looks at nothing but those accesses.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from miniflow.jit.steps import Group, Launch, Operand, Storage
from miniflow.runtime.sizes import Sizes, Stage

MAX_LAUNCHES = 40  # in a group: beyond this, compiling costs more than fusing saves


@dataclass
class _Access:
    place: int  # of the step in the fused list
    launch: Launch | None = None  # None for a step that is not a launch
    operand: Operand | None = None


def live(steps: list[Any]) -> list[Any]:
    """The steps that results, state or checks depend on."""
    needed: set[Storage] = set()
    kept = []
    for step in reversed(steps):
        if isinstance(step, Group):
            step.launches = [launch for launch in reversed(step.launches) if _matters(launch, needed)][::-1]
        if step.launches if isinstance(step, Group) else _matters(step, needed):
            kept.append(step)
    return kept[::-1]


def _matters(step: Any, needed: set[Storage]) -> bool:
    if step.writes and all(storage.kind == "temporary" and storage not in needed for storage in step.writes):
        return False
    needed.update(step.reads)
    return True


def same_domain(group: Group, launch: Launch, sizes: Sizes) -> bool:
    with_lod = launch.needs_lod and any(member.needs_lod for member in group.launches)
    return (sizes.lods if with_lod else sizes.counts).same(group.rows, launch.rows)


def fuse(steps: list[Any], sizes: Sizes) -> list[Any]:
    """The same work with launches in groups. A launch joins the last connected group that it can."""
    fused: list[Any] = []
    readers: dict[Storage, list[_Access]] = defaultdict(list)
    writers: dict[Storage, list[_Access]] = defaultdict(list)
    floor = 0
    for step in steps:
        if not isinstance(step, Launch):
            fused.append(step)
            floor = len(fused) if isinstance(step, Stage) else floor
            for accesses, storages in ((readers, step.reads), (writers, step.writes)):
                for storage in storages:
                    accesses[storage].append(_Access(len(fused) - 1))
            continue
        earliest, connected = floor, set[int]()
        for operand in step.operands:
            read, written = readers[operand.storage], writers[operand.storage]
            for other in written + read if operand.role.writes else written:
                if not _exclusive(other.launch, step):
                    earliest = max(earliest, other.place + (not _item_by_item(other, step, operand, sizes)))
            connected.update(access.place for access in written + read[-1:])
        open_places = [
            place for place in connected if place >= earliest and _admits(fused[place], step, sizes)
        ]
        place = max(open_places, default=len(fused))
        if not open_places:
            fused.append(Group([]))
        fused[place].launches.append(step)
        for operand in step.operands:
            (writers if operand.role.writes else readers)[operand.storage].append(
                _Access(place, step, operand)
            )
    return fused


def _admits(group: Any, launch: Launch, sizes: Sizes) -> bool:
    if not isinstance(group, Group) or launch.order or group.launches[-1].order:
        return False
    return len(group.launches) < MAX_LAUNCHES and same_domain(group, launch, sizes)


def _exclusive(first: Launch | None, second: Launch) -> bool:
    """Whether no run has both."""
    return bool(first and first.when and second.when == (first.when[0], not first.when[1]))


def _item_by_item(earlier: _Access, launch: Launch, operand: Operand, sizes: Sizes) -> bool:
    """Whether both accesses touch only the current item's part of the storage, and the same part."""
    if not (earlier.launch and earlier.operand):
        return False
    parts = {earlier.operand.role.part, operand.role.part}
    if not sizes.counts.same(earlier.operand.tensor.width, operand.tensor.width):
        return False
    if parts != {"own"}:
        return parts == {"sequence"}
    return _has_rows_of(earlier.launch, earlier.operand, sizes) and _has_rows_of(launch, operand, sizes)


def _has_rows_of(launch: Launch, operand: Operand, sizes: Sizes) -> bool:
    rows = operand.tensor.rows
    return (sizes.lods if launch.kind == "sequence" and rows.ragged else sizes.counts).same(rows, launch.rows)


def mark_private(steps: list[Any], sizes: Sizes) -> None:
    """Tell each group which values no other step touches: they need not reach memory."""
    users: dict[Storage, set[Any]] = defaultdict(set)
    for step in steps:
        for storage in (*step.reads, *step.writes):
            users[storage].add(step)
    for storage, (step, *others) in users.items():
        if storage.kind == "temporary" and isinstance(step, Group) and not others:
            step.private.add(storage)
    for group in (step for step in steps if isinstance(step, Group)):
        for launch in group.launches:  # scratch is cut to the group's sequences, so no other LoD fits it
            ragged = [o for o in launch.operands if launch.kind == "sequence" and o.tensor.rows.ragged]
            group.private -= {o.storage for o in ragged if not _has_rows_of(launch, o, sizes)}
