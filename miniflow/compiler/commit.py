"""Passes that make a step atomic: all that can fail runs first, and then the commit writes the state."""

from collections import defaultdict
from dataclasses import replace

from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Copy, Group, Launch, Node, commits
from miniflow.core.program import Operation
from miniflow.jit import standard
from miniflow.jit.tensor import Storage, Tensor


def update_in_place(graph: Graph) -> Graph:
    """Let an update's launches write the state itself instead of a copy, where nothing can tell."""
    nodes = list(graph.nodes)
    users, writers = defaultdict[Storage, list[int]](list), defaultdict[Storage, list[int]](list)
    updates: dict[Operation | None, dict[Storage, Storage]] = defaultdict(dict)  # the state behind each copy
    for index, node in enumerate(nodes):
        for storage in {*node.reads, *node.writes}:
            users[storage].append(index)
        for storage in node.writes:
            writers[storage].append(index)
        if isinstance(node, Copy) and commits(node):
            updates[node.operation][node.source.storage] = node.target.storage
    in_place: dict[Operation | None, set[Storage]] = {}
    for operation, states in reversed(updates.items()):
        # The nodes that write the copies would move to the commit. That matters to whatever uses their
        # outputs later, or overwrites their inputs.
        places = sorted({index for storage in states for index in users[storage]})
        moved = [index for index in places if not states.keys().isdisjoint(nodes[index].writes)]
        outputs = {s for index in moved for s in nodes[index].writes if s.kind != "state"}
        later = [i for storage in outputs for i in users[storage]]
        later += [i for index in moved for s in nodes[index].reads if s.kind != "state" for i in writers[s]]
        involved = sorted({index for index in later if index >= moved[0]})
        if _can_move([nodes[index] for index in involved], operation, states, in_place):
            in_place[operation] = set(states.values())
            for index in places:
                nodes[index] = _with_storages(nodes[index], states)
    return graph.with_nodes(
        n for n in nodes if not (isinstance(n, Copy) and n.source.storage is n.target.storage)
    )


def _can_move(
    nodes: list[Node],
    operation: Operation | None,
    states: dict[Storage, Storage],
    in_place: dict[Operation | None, set[Storage]],
) -> bool:
    """Whether the nodes that write these copies can wait for the commit, and write the state there."""
    late_reads, late_writes = set[Storage](), set[Storage]()  # of the nodes that would move
    changed: set[Storage] = set()  # the state that would no longer hold its old value
    for node in nodes:
        writes = {states[storage] for storage in node.writes if storage in states}
        own = isinstance(node, Launch | Copy) and node.operation is operation
        if not writes:  # it stays, so it must not need a moved node's output, or overwrite its input
            stale = late_writes.intersection(node.reads)
            next_update = in_place.get(getattr(node, "operation", None), ()) if commits(node) else ()
            if not (own and commits(node)) and any(states.get(s) not in next_update for s in stale):
                return False
            if not late_reads.isdisjoint(node.writes) and not commits(node):
                return False
            continue
        if not own or (isinstance(node, Launch) and node.body.effects.can_fail):
            return False
        if isinstance(node, Launch):
            element_by_element = node.shape and all(
                o.role.part == "own" for o in node.operands if o.storage in writes
            )
            if not (changed if element_by_element else changed | writes).isdisjoint(node.reads):
                return False
            changed |= writes
        late_reads.update(node.reads)
        late_writes.update(node.writes)
    return all(storage.kind == "temporary" for storage in {*states, *late_writes})


def _with_storages(node: Node, substitutes: dict[Storage, Storage]) -> Node:
    if isinstance(node, Copy):
        source, target = (
            Tensor(substitutes.get(t.storage, t.storage), t.dims) for t in (node.source, node.target)
        )
        return Copy(source, target, node.operation)
    return node.with_storages(substitutes) if isinstance(node, Launch) else node


def launch_copies(graph: Graph) -> Graph:
    """The copies that remain become launches like any other."""
    return graph.with_nodes(new for node in graph.nodes for new in _as_launches(graph, node))


def _as_launches(graph: Graph, node: Node) -> list[Node]:
    if not isinstance(node, Copy):
        return [node]
    with graph.recorder.recording(node.operation) as launches:
        standard.copy(node.source, out=node.target.reshape(*node.source.dims))
    return launches


def commit_last(graph: Graph) -> Graph:
    return graph.with_nodes(sorted(graph.nodes, key=commits))


def snapshot_state(graph: Graph) -> Graph:
    """Copy the state that one operation reads in the commit, and another changes there."""
    commit = [node for node in graph.nodes if isinstance(node, Group) and commits(node)]
    updaters: dict[Storage, set[Operation | None]] = defaultdict(set)
    for launch in (launch for group in commit for launch in group.launches):
        for storage in (storage for storage in launch.writes if storage.kind == "state"):
            updaters[storage].add(launch.operation)
    snapshots: dict[Storage, Storage] = {}

    def reading_snapshots(launch: Launch) -> Launch:
        stale = [s for s in launch.reads if s in updaters and launch.operation not in updaters[s]]
        return launch.with_storages({s: snapshots.setdefault(s, Storage(s.dims, s.dtype)) for s in stale})

    commit = [replace(group, launches=[*map(reading_snapshots, group.launches)]) for group in commit]
    copies = (Copy(Tensor(old, old.dims), Tensor(new, old.dims), None) for old, new in snapshots.items())
    taken = [
        Group([launch])
        for copy in copies
        for launch in _as_launches(graph, copy)
        if isinstance(launch, Launch)
    ]
    return graph.with_nodes([*(node for node in graph.nodes if not commits(node)), *taken, *commit])
