"""The pass that says when each symbolic size is bound, and finds which sizes are equal.

Sizes are bound in stages. The first follows from the feeds; each size that depends on data opens another,
and so does each loop.
"""

from collections.abc import Mapping
from dataclasses import replace

from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Agreement, Bind, Call, Copy, Demand, Launch, Loop, Node, Repeat, dims_of
from miniflow.core.dims import Dim, as_dim
from miniflow.core.errors import CompileError
from miniflow.core.variable import Variable
from miniflow.jit.tensor import Storage, Tensor


class Classes:
    """Sets of dimensions known to be equal, as a union-find structure."""

    def __init__(self) -> None:
        self._leader: dict[Dim, Dim] = {}

    def find(self, dim: Dim) -> Dim:
        while (leader := self._leader.get(dim, dim)) is not dim:
            self._leader[dim] = self._leader.get(leader, leader)
            dim = leader
        return dim

    def same(self, first: Dim, second: Dim) -> bool:
        return first is second or self.find(first) is self.find(second)

    def join(self, first: Dim, second: Dim) -> None:
        self._leader[self.find(second)] = self.find(first)


class Sizes:
    def __init__(self, tensors: Mapping[Variable, Tensor]) -> None:
        self.stages = [Bind([])]
        self.feeds: set[Variable] = set()  # those that bind a needed size
        self.counts, self.lods = Classes(), Classes()  # equal in size; equal in their offsets too
        self._tensors = tensors
        self._stage_of: dict[Dim, int] = {}

    def sources(self, dim: Dim) -> list[object]:
        return [self._tensors[source] if isinstance(source, Variable) else source for source in dim.sources]

    def need(self, *dims: Dim) -> int:
        """Have these bound on every run. Returns the number of the stage by which they are."""
        stage = 0
        for dim in dims:
            if dim not in self._stage_of:
                self._stage_of[dim] = self._place(dim)
            stage = max(stage, self._stage_of[dim])
        return stage

    def _place(self, dim: Dim) -> int:
        if dim.feed is not None:
            self.feeds.add(dim.feed)
        if dim.size is not None:
            self.counts.join(as_dim(dim.size), dim)
        if not dim.compute:
            return 0
        sources = self.sources(dim)
        data = [source for source in sources if isinstance(source, Tensor)]
        stage = self.need(*dims_of(sources), *(t.size for t in data), *[dim.parent] if dim.ragged else [])
        if data:
            stage = len(self.stages)
            self.stages.append(Bind([], [tensor.storage for tensor in data]))
        elif dim.copy_of:
            self.counts.join(dim.copy_of, dim)
        self.stages[stage].items.append(dim)
        return stage

    def open_loop(self, loop: Loop) -> Bind:
        """The stage that each step binds anew."""
        self._stage_of[loop.time] = len(self.stages)
        self.stages.append(Bind([]))
        return self.stages[-1]

    def agree(self, agreement: Agreement) -> None:
        first, second = agreement.first, agreement.second
        stages = self.need(first), self.need(second)
        if (self.lods if agreement.lods else self.counts).same(first, second):
            return
        self.stages[max(stages)].items.append(agreement)
        if stages[0] == stages[1]:  # otherwise nodes before the check could lean on it
            self.counts.join(first, second)
            if agreement.lods:
                self.lods.join(first, second)
        if agreement.lods:
            parents = first.parent, second.parent
            self.agree(Agreement(*parents, agreement.origin, all(parent.ragged for parent in parents)))


def bind_sizes(graph: Graph) -> Graph:
    """Replace demands by stages. Each comes just before the first node that needs one of its sizes."""
    sizes = Sizes(graph.tensors)
    nodes: list[Node] = [*sizes.stages]
    written: set[Storage] = set()
    for node in graph.nodes:
        opened = len(sizes.stages)
        for item in sizes_needed(node):
            sizes.need(item) if isinstance(item, Dim) else sizes.agree(item)
        for stage in sizes.stages[opened:]:
            if isinstance(node, Call) and any(s in node.writes and s not in written for s in stage.reads):
                message = "one output's size comes from another, so it needs a @jit.kernel"
                raise CompileError(message).at(node.operation)
            nodes.append(stage)
        written.update(node.writes)
        if not isinstance(node, Demand):
            nodes.append(node)
        if isinstance(node, Loop):
            nodes.append(sizes.open_loop(node))
    return replace(graph, nodes=nodes, sizes=sizes)


def sizes_needed(node: Node) -> list[Dim | Agreement] | list[Dim]:
    match node:
        case Demand(items):
            return items
        case Launch():
            when = node.when and node.when[0]
            return dims_of((*node.arguments, *node.results, node.rows, when, node.cost))
        case Loop():
            return [node.steps]
        case Repeat():
            return [node.more]
        case Call(_, arguments):
            return dims_of(arguments)
    return dims_of([node.source]) if isinstance(node, Copy) else []
