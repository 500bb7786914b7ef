"""The passes on a loop along sequences: hoisting what its steps share, and fusing a whole step."""

from collections import Counter

from miniflow.compiler.fusion import MAX_LAUNCHES, runs_alone
from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Bind, Group, Launch, Loop, Node, Repeat, Running, loop_spans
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

    A CPU's thread or a GPU's team can then take a block of sequences through all their steps, and waits for
    no other. The step's sizes are bound once, for time 0, at which every sequence counts as running. That is
    done as early as can be, so that two such loops can share a wave.
    """
    nodes: list[Node] = []
    starts: list[int] = []
    for node in graph.nodes:
        if isinstance(node, Loop):
            starts.append(len(nodes))
        elif isinstance(node, Repeat):
            loop, bind, *step = nodes[(start := starts.pop()) :]
            if group := _fused(loop, step, graph.sizes):
                nodes[start:] = [group] if step else []
                last = max(place for place, other in enumerate(nodes) if isinstance(other, Bind | Repeat))
                nodes.insert(last + 1, bind)
                continue
        nodes.append(node)
    return graph.with_nodes(nodes)


def _fused(loop: Node, step: list[Node], sizes: Sizes) -> Group | None:
    launches = [node for node in step if isinstance(node, Launch)]
    if not (isinstance(loop, Loop) and loop.running and len(step) == len(launches) <= MAX_STEP):
        return None
    written = {storage for launch in launches for storage in launch.writes}
    fits = all(_row_by_row(launch, loop.running, written, sizes) for launch in launches)
    return Group(launches, loop=loop) if fits else None


def _row_by_row(launch: Launch, running: Running, written: set[Storage], sizes: Sizes) -> bool:
    if launch.needs_lod or runs_alone(launch) or not sizes.counts.same(launch.rows, running.count):
        return False
    return all(
        operand.role.part == "own" and sizes.counts.same(operand.tensor.rows, running.count)
        for operand in launch.operands
        if operand.storage in written and operand.storage not in running.stacked
    )
