"""The first stage of making a plan: from a compiled graph to the actions of a run, in order.

Beside the graph's waves and calls, these compute sizes, find memory and upload feeds.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from miniflow.backends.backend import Upload
from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Bind, Call, Loop, Repeat, Wave, dims_of, loop_spans
from miniflow.core.dims import Dim
from miniflow.core.dtypes import Array
from miniflow.core.errors import blamed
from miniflow.jit.tensor import Storage
from miniflow.runtime.frame import Frame
from miniflow.runtime.loops import Repeated, loop_actions
from miniflow.runtime.memory import Layout, Lifetimes, Table, Workspace, fixed_bytes, room_for_offsets
from miniflow.runtime.sizes import comparison, computation

Action = Wave | Upload | Call | Repeated | Callable[[], object]
NewResult = Callable[[Frame, Storage], Callable[[], None]]  # makes what allocates a result on each run


class Actions:
    """Gives every size and address of a graph a word in the frame, and lists what a run does.

    `kept` holds the arrays of the storages of that kind. Any that it lacks are added to it.
    """

    def __init__(
        self,
        graph: Graph,
        frame: Frame,
        workspace: Workspace,
        kept: dict[Storage, Array],
        new_result: NewResult,
    ) -> None:
        self.graph, self.frame = graph, frame
        for task in (task for node in graph.nodes if isinstance(node, Wave) for task in node.tasks):
            graph.sizes.need(task.chunks, task.work, *dims_of(task.sources))
            frame.add(task)
        self.lifetimes = _lifetimes(graph)
        self.early: list[Callable[[], object]] = []  # allocate the results that the feeds alone size
        self.layouts: list[Layout] = []  # the plan must keep these alive
        self._allocating: dict[int, list[Action]] = defaultdict(list)  # by the stage that they follow
        self._find_memory(kept, new_result)
        self._lay_out_temporaries(workspace)
        self.ordered = self._in_order()

    def _find_memory(self, kept: dict[Storage, Array], new_result: NewResult) -> None:
        """For results, tables, constants and kept values. Feeds and state come with their own."""
        frame = self.frame
        for storage in self.lifetimes:
            frame.slot(storage)
            stage = self.graph.sizes.need(*storage.dims)
            if storage.kind == "result" and all(map(_is_fed, storage.dims)):
                self.early.append(new_result(frame, storage))
            elif storage.kind == "result":
                self._allocating[stage].append(new_result(frame, storage))
            elif storage.kind == "table":
                self._allocating[stage][:0] = Table(frame, storage).tests()
            elif storage.kind == "constant":
                frame.set_array(storage, frame.device.copy(storage.source))
            elif storage.kind == "kept":
                if storage not in kept:
                    kept[storage] = frame.device.allocate(fixed_bytes(storage))
                frame.set_array(storage, kept[storage])

    def _lay_out_temporaries(self, workspace: Workspace) -> None:
        """Those whose sizes become known at the same stage share a layout."""
        nodes, sizes = self.graph.nodes, self.graph.sizes
        by_stage: dict[int, Lifetimes] = defaultdict(dict)
        for storage, lifetime in self.lifetimes.items():
            if storage.kind == "temporary":
                by_stage[sizes.need(*storage.dims)][storage] = lifetime
        in_loops = {node for start, end in loop_spans(nodes) for node in nodes[start:end]}
        for stage, lifetimes in by_stage.items():
            layout = Layout(self.frame, workspace.arenas[stage], lifetimes, sizes.stages[stage] in in_loops)
            self.layouts.append(layout)
            sizes.need(*layout.capacities)
            self._allocating[stage][:0] = layout.tests()

    def _in_order(self) -> list[Action]:
        actions: list[Action] = []
        open_loops: list[tuple[Loop, int]] = []  # each with the index of its step's first action
        for node in self.graph.nodes:
            match node:
                case Bind():
                    actions += self._binding(node) + self._allocating[self.graph.sizes.stages.index(node)]
                case Loop():
                    open_loops.append((node, len(actions)))
                case Repeat():
                    loop, first = open_loops.pop()
                    actions[first:] = loop_actions(self.frame, loop, actions[first:], node)
                case Call():
                    actions.append(_with_arguments(self.frame, node))
                case Wave():
                    actions.append(node)
        return actions

    def _binding(self, stage: Bind) -> list[Action]:
        """Computes and compares a stage's sizes. Its offsets, and the feeds, go to the device in one copy."""
        frame, sizes, actions = self.frame, self.graph.sizes, list[Action]()
        for item in stage.items:
            if not isinstance(item, Dim):
                actions.append(comparison(frame, item))
            elif not item.copy_of:
                actions += computation(frame, item, sizes.sources(item), room_for_offsets)
        levels = [item for item in stage.items if isinstance(item, Dim) and item.ragged]
        if stage is not sizes.stages[0]:
            return [*actions, *frame.uploads(levels)]
        fed = (variable for variable in self.graph.tensors if variable in sizes.feeds and variable.dims)
        levels += [level for variable in fed for level in variable.rows.levels]
        return [*actions, *frame.uploads(levels, [s for s in self.lifetimes if s.kind == "feed"])]


def _lifetimes(graph: Graph) -> Lifetimes:
    lifetimes: Lifetimes = {}
    for index, node in enumerate(graph.nodes):
        for storage in node.reads + node.writes:
            lifetimes[storage] = lifetimes.get(storage, (index,))[0], index
    for result in graph.results:
        lifetimes.setdefault(result.storage, (0, 0))
    # A storage that is sized before a loop may carry a value from step to step, so it lives through the loop.
    for start, end in loop_spans(graph.nodes):
        step_stage = graph.sizes.need(cast(Loop, graph.nodes[start]).time)
        for node in graph.nodes[start:end]:
            for storage in node.reads + node.writes:
                if graph.sizes.need(*storage.dims) < step_stage:
                    first, last = lifetimes[storage]
                    lifetimes[storage] = min(first, start), max(last, end)
    return dict(sorted(lifetimes.items(), key=lambda item: item[1][0]))


def _with_arguments(frame: Frame, call: Call) -> Call:
    """The same call, with a function that takes its arguments from the frame."""
    function, operation, synchronize = call.function, call.operation, frame.device.synchronize
    getters = [frame.getter(argument) for argument in call.arguments]

    def run() -> None:
        try:
            function(*[get() for get in getters])
        except Exception as error:
            synchronize()  # raises a fault of earlier work, which this call may only have run into
            raise blamed(error, operation)  # noqa: B904

    return replace(call, function=run, arguments=())


def _is_fed(dim: Dim) -> bool:
    return _is_fed(dim.copy_of) if dim.copy_of else not dim.compute
