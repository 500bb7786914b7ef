"""The pass that removes what no result, state or check depends on."""

from dataclasses import replace

from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Group, Launch, Loop, Node, Number, Operand
from miniflow.jit.language import Out, SeqOut
from miniflow.jit.tensor import Storage
from miniflow.jit.views import Window


def drop_dead_code(graph: Graph) -> Graph:
    needed: set[Storage] = set()

    def is_dead(storage: Storage) -> bool:
        return storage.kind == "temporary" and storage not in needed

    def live(node: Node) -> list:
        if isinstance(node, Group):
            needed.update(node.loop.reads if node.loop else ())
            launches = [kept for launch in reversed(node.launches) for kept in live(launch)]
            return [replace(node, launches=launches[::-1])] if launches else []
        if node.writes and all(map(is_dead, node.writes)):
            return []
        needed.update(node.reads)
        return [
            without_dead_outputs(node)
            if isinstance(node, Launch) and any(map(is_dead, node.writes))
            else node
        ]

    def without_dead_outputs(launch: Launch) -> Launch:
        def argument(given: Operand | Number | None, parameter: object) -> Operand | Number | None:
            if isinstance(given, Operand) and isinstance(parameter, Window) and given.role in (Out, SeqOut):
                if is_dead(given.storage) and parameter.buffer not in launch.body.effects.loads:
                    return replace(given, discarded=True)
            return given

        results = tuple(
            None if result is None or is_dead(result.storage) else result for result in launch.results
        )
        return replace(
            launch, arguments=(*map(argument, launch.arguments, launch.body.parameters),), results=results
        )

    # A step also serves the steps after it, which come earlier in the list. So loops take several sweeps.
    has_loops = any(isinstance(n, Loop) or (isinstance(n, Group) and n.loop) for n in graph.nodes)
    while True:
        count = len(needed)
        nodes = [kept for node in reversed(graph.nodes) for kept in live(node)]
        if not has_loops or len(needed) == count:
            return graph.with_nodes(nodes[::-1])
