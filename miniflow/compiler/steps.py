"""The passes over loops' steps."""

from collections import Counter

from miniflow.compiler.fusion import MAX_LAUNCHES, runs_alone
from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Group, Launch, Loop, Node, Running, loop_spans
from miniflow.compiler.sizes import Sizes, sizes_needed
from miniflow.core.dims import Dim
from miniflow.jit.tensor import Storage

MAX_STEP = 3 * MAX_LAUNCHES  # launches in a loop that becomes one routine


def hoist_invariants(graph: Graph) -> Graph:
    """Move before its loop what every step would compute alike, such as a packed weight."""
    nodes, sizes = list(graph.nodes), graph.sizes
    writers = Counter(storage for node in nodes for storage in set(node.writes))
    for start, end in loop_spans(graph.nodes):
        loop, before, step = nodes[start], list[Node](), list[Node]()
        assert isinstance(loop, Loop)
        changing = {storage for node in nodes[start:end] for storage in node.writes}
        for node in nodes[start:end]:
            invariant = (
                isinstance(node, Launch)
                and not node.body.effects.can_fail
                and all(writers[storage] == 1 for storage in node.writes)
                and changing.difference(node.writes).isdisjoint(node.reads)
                and not _per_step(sizes, loop, *sizes_needed(node))
            )
            (before if invariant else step).append(node)
            changing.difference_update(node.writes if invariant else ())
        nodes[start:end] = before + step
    return graph.with_nodes(nodes)


def _per_step(sizes: Sizes, loop: Loop, *dims: Dim) -> bool:
    return sizes.need(*dims) >= sizes.need(loop.time)


def fuse_loops(graph: Graph) -> Graph:
    """Make one group of each loop in which a sequence needs only its own rows.

    A thread can then take a block of sequences through all their steps, and waits for no other. The step's
    sizes are bound once, for time 0, at which every sequence counts as running.
    """
    nodes: list[Node | None] = list(graph.nodes)
    for start, end in loop_spans(graph.nodes):
        loop, bind, *step = graph.nodes[start:end]
        assert isinstance(loop, Loop)
        launches = [node for node in step if isinstance(node, Launch)]
        if loop.running and len(step) == len(launches) <= MAX_STEP:
            written = {storage for launch in launches for storage in launch.writes}
            if all(_row_by_row(launch, loop.running, written, graph.sizes) for launch in launches):
                fused = [bind, Group(launches, loop=loop)] if launches else [bind]
                nodes[start : end + 1] = [*fused, *[None] * (end + 1 - start - len(fused))]
    return graph.with_nodes(node for node in nodes if node)


def _row_by_row(launch: Launch, running: Running, written: set[Storage], sizes: Sizes) -> bool:
    if launch.needs_lod or runs_alone(launch) or not sizes.counts.same(launch.rows, running.count):
        return False
    return all(
        operand.role.part == "own" and sizes.counts.same(operand.tensor.rows, running.count)
        for operand in launch.operands
        if operand.storage in written and operand.storage not in running.stacked
    )
