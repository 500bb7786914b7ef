"""Fusion: gathers launches over the same rows into groups, each of which becomes one routine.

Two launches may share a group when each row, or each sequence, of the later one needs only the same
row or sequence of the earlier one. The pass looks at nothing but those accesses.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Bind, Call, Group, Launch, Node, Operand, Repeat, commits
from miniflow.compiler.sizes import Sizes
from miniflow.jit.language import Out, Siblings
from miniflow.jit.tensor import Storage

MAX_LAUNCHES = 40  # in a group: beyond this, compiling costs more than fusing saves


@dataclass
class _Access:
    place: int  # of the node in the fused list
    launch: Launch | None = None  # None for a node that is not a launch
    operand: Operand | None = None


def same_domain(group: Group, launch: Launch, sizes: Sizes) -> bool:
    with_lod = launch.needs_lod and any(member.needs_lod for member in group.launches)
    return (sizes.lods if with_lod else sizes.counts).same(group.rows, launch.rows)


def hoist_preparations(graph: Graph) -> Graph:
    """Move forward what needs no row of the batch, such as packing a weight, so that it splits no group."""
    nodes: list[Node] = []
    front, early, late = 0, set[Storage](), set[Storage]()  # what moved launches write; what others touch
    for node in graph.nodes:
        movable = isinstance(node, Launch) and not commits(node) and (node.rows.size == 1 or runs_alone(node))
        known = all(s in early or s.kind in ("state", "constant") for s in node.reads if s not in node.writes)
        if movable and known and late.isdisjoint(node.writes):
            nodes.insert(front, node)
            front += 1
            early.update(node.writes)
        else:
            nodes.append(node)
            front = len(nodes) if isinstance(node, Bind | Call | Repeat) else front
            late.update(node.reads, node.writes)
            early.difference_update(node.writes)
    return graph.with_nodes(nodes)


def group_singly(graph: Graph) -> Graph:
    """In place of fusion: each launch is a group by itself."""
    return graph.with_nodes(Group([node]) if isinstance(node, Launch) else node for node in graph.nodes)


def fuse(graph: Graph) -> Graph:
    """Each launch joins the last group that shares a tensor with it and admits it.

    The launches of the commit stay alone.
    """
    fused: list[Node] = []
    readers: dict[Storage, list[_Access]] = defaultdict(list)
    writers: dict[Storage, list[_Access]] = defaultdict(list)
    floor, sizes = 0, graph.sizes  # no launch may join a group before `floor`
    for node in graph.nodes:
        if not isinstance(node, Launch) or commits(node):
            fused.append(Group([node]) if isinstance(node, Launch) else node)
            floor = len(fused) if isinstance(node, Bind | Repeat) else floor
            for accesses, storages in ((readers, node.reads), (writers, node.writes)):
                for storage in storages:
                    accesses[storage].append(_Access(len(fused) - 1))
            continue
        # A launch may join the group of a launch that it depends on item by item, or any later group.
        earliest, connected = floor, set[int]()
        for operand in node.operands:
            read, written = readers[operand.storage], writers[operand.storage]
            for other in written + read if operand.role.writes else written:
                if not _exclusive(other.launch, node):
                    earliest = max(earliest, other.place + (not _item_by_item(other, node, operand, sizes)))
            connected.update(access.place for access in written + read[-1:])
        if not any(operand.role.reads and operand.role.part != "whole" for operand in node.operands):
            connected.update(_latest_group(fused))  # such as a loss's gradient, which starts backward
        open_places = [
            place for place in connected if place >= earliest and _admits(fused[place], node, sizes)
        ]
        place = max(open_places, default=len(fused))
        if not open_places:
            fused.append(Group([]))
        fused[place].launches.append(node)  # type: ignore[union-attr]
        for operand in node.operands:
            (writers if operand.role.writes else readers)[operand.storage].append(
                _Access(place, node, operand)
            )
    return graph.with_nodes(fused)


def _latest_group(fused: list[Node]) -> list[int]:
    """The place of the last group of several rows, if it has room for as many launches again."""
    for place in reversed(range(len(fused))):
        if not isinstance(group := fused[place], Group) or group.rows.size != 1:
            has_room = isinstance(group, Group) and 2 * len(group.launches) <= MAX_LAUNCHES
            return [place] if has_room else []
    return []


def _admits(group: Node, launch: Launch, sizes: Sizes) -> bool:
    if not isinstance(group, Group) or group.loop or runs_alone(launch) or runs_alone(group.launches[-1]):
        return False
    return len(group.launches) < MAX_LAUNCHES and same_domain(group, launch, sizes)


def runs_alone(launch: Launch) -> bool:
    """A scatter has its own order of rows, and a launch that states its cost has its own chunks."""
    return bool(launch.order or (launch.cost and launch.kind != "block"))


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
    if earlier.launch.kind == "block" and (earlier.operand.role, operand.role) == (Out, Siblings):
        own_lod = sizes.lods.same(operand.tensor.rows, launch.rows)
        return own_lod and _has_rows_of(earlier.launch, earlier.operand, sizes)
    if parts != {"own"}:
        return parts == {"sequence"}
    return _has_rows_of(earlier.launch, earlier.operand, sizes) and _has_rows_of(launch, operand, sizes)


def _has_rows_of(launch: Launch, operand: Operand, sizes: Sizes) -> bool:
    rows = operand.tensor.rows
    return (sizes.lods if launch.kind == "sequence" and rows.ragged else sizes.counts).same(rows, launch.rows)


def mark_private(graph: Graph) -> Graph:
    """Tell each group which values no other node touches: they need not reach memory."""
    users: dict[Storage, set[Node]] = defaultdict(set)
    for node in graph.nodes:
        for storage in (*node.reads, *node.writes):
            users[storage].add(node)

    def marked(group: Group) -> Group:
        private = {s for s in group.writes if s.kind == "temporary" and len(users[s]) == 1}
        for launch in group.launches:  # scratch is cut to the group's sequences, so no other LoD fits it
            ragged = [o for o in launch.operands if launch.kind == "sequence" and o.tensor.rows.ragged]
            private -= {o.storage for o in ragged if not _has_rows_of(launch, o, graph.sizes)}
        return replace(group, private=frozenset(private))

    return graph.with_nodes(marked(node) if isinstance(node, Group) else node for node in graph.nodes)
