"""A plan: a compiled graph with a frame and memory, as calls that a run makes in turn."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from miniflow.backends.backend import FAILURE, RESUME, Backend, Command, Upload, While
from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Bind, Call, Loop, Repeat, Wave, commits, dims_of, loop_spans
from miniflow.core.dims import Dim
from miniflow.core.dtypes import Array
from miniflow.core.errors import NotFoundError, blamed, not_found
from miniflow.core.program import Program
from miniflow.core.registry import registry
from miniflow.core.scope import Scope
from miniflow.core.tensor import LoDTensor
from miniflow.jit.tensor import Storage
from miniflow.runtime.feeds import Feed
from miniflow.runtime.frame import Frame
from miniflow.runtime.loops import Repeated, loop_actions, repeat_calls
from miniflow.runtime.memory import Fetch, Layout, Result, Table, Workspace, fixed_bytes, room_for_offsets
from miniflow.runtime.native_run import joined
from miniflow.runtime.sizes import comparison, computation

Action = Wave | Upload | Call | Repeated | Callable[[], object]


@dataclass
class Kept:
    """What is computed from parameters alone, such as packed weights. Plans of one graph may share it."""

    arrays: dict[Storage, Array] = field(default_factory=dict)
    changes: int = -1  # of the scope, when it was last computed


class Plan:
    """`new_result` makes what gives a result its memory on each run."""

    def __init__(
        self,
        program: Program,
        graph: Graph,
        backend: Backend,
        workspace: Workspace,
        new_result: Callable[[Frame, Storage], Callable[[], None]] = Result,
        kept: Kept | None = None,
    ) -> None:
        self.program_version, self.registry_version = program.version, registry.version
        self.backend, self.workspace, self.kept = backend.for_plan(), workspace, kept or Kept()
        self.frame = frame = Frame(backend.device)
        lifetimes = self._enter_in_frame(graph)
        self._owned: list[object] = []  # what holds memory
        early, actions = self._actions(graph, lifetimes, new_result)

        fed = {storage.source for storage in lifetimes if storage.kind == "feed"} | graph.sizes.feeds
        self.feeds = [Feed(v, graph.tensors[v].storage, frame) for v in program.feeds if v in fed]
        self.feed_names = {variable.name for variable in program.feeds}
        self._needed_names = {feed.name for feed in self.feeds}
        self.state = [storage for storage in lifetimes if storage.kind == "state"]
        self.commits = any(map(commits, graph.nodes))
        self._borrowed = dict.fromkeys([f.storage for f in self.feeds] + [r.storage for r in graph.results])
        self._stale = frame.slot(graph.recorder.stale) if any(s.kind == "kept" for s in lifetimes) else 0  # type: ignore[arg-type]
        self.scope: Scope | None = None
        self.version = self.changes = -1  # of the scope, when it was last attached
        # What the executor needs to run this plan in parallel.
        self.exclusive = True
        self.twins: dict[Workspace, Plan] = {}
        self.graph: Graph | None = None
        # And on sharded tables: the scope's `divisions` that it was made for, and who must hear of a failure.
        self.divisions: int | None = None
        self.give_up: Callable[[Exception], None] | None = None
        fetches = [Fetch(frame, result) for result in graph.results]
        tapes = self._calls(actions)
        self.calls: list[Callable[[], object]] = [
            *self.backend.start(),
            *self.feeds,
            *early,
            *tapes,
            *fetches,
        ]
        self._runs = 0  # up to 2. The second joins the calls, which a single run would not repay.

    def __del__(self) -> None:
        """Free its memory now. The frame refers to itself, so it would wait for the collector."""
        if frame := vars(self).get("frame"):
            frame.arrays.clear()
            frame.handlers.clear()

    def _enter_in_frame(self, graph: Graph) -> dict[Storage, tuple[int, int]]:
        """Returns the first and the last node that use each storage."""
        lifetimes: dict[Storage, tuple[int, int]] = {}
        for index, node in enumerate(graph.nodes):
            for task in node.tasks if isinstance(node, Wave) else ():
                graph.sizes.need(task.chunks, task.work, *dims_of(task.sources))
                self.frame.add(task)
            for storage in node.reads + node.writes:
                lifetimes[storage] = lifetimes.get(storage, (index,))[0], index
        for result in graph.results:
            lifetimes.setdefault(result.storage, (0, 0))
        for start, end in loop_spans(graph.nodes):  # what a step does not size itself may outlast the step
            own_stage = graph.sizes.need(graph.nodes[start].time)  # type: ignore[union-attr]
            for storage in (
                storage for node in graph.nodes[start:end] for storage in node.reads + node.writes
            ):
                if graph.sizes.need(*storage.dims) < own_stage:
                    lifetimes[storage] = min(lifetimes[storage][0], start), max(lifetimes[storage][1], end)
        return dict(sorted(lifetimes.items(), key=lambda item: item[1][0]))

    def _actions(
        self,
        graph: Graph,
        lifetimes: dict[Storage, tuple[int, int]],
        new_result: Callable[..., Callable[[], None]],
    ) -> tuple[list[Callable[[], object]], list[Action]]:
        """What finds memory for the results that the feeds alone size; and everything else, in order."""
        frame, sizes, early = self.frame, graph.sizes, list[Callable[[], object]]()
        temporaries: dict[int, dict[Storage, tuple[int, int]]] = defaultdict(dict)
        reserving: dict[int, list[Action]] = defaultdict(list)
        for storage, lifetime in lifetimes.items():
            frame.slot(storage)
            stage = sizes.need(*storage.dims)
            if storage.kind == "temporary":
                temporaries[stage][storage] = lifetime
            elif storage.kind == "result":
                (early if all(map(_is_fed, storage.dims)) else reserving[stage]).append(
                    new_result(frame, storage)
                )
            elif storage.kind == "table":
                reserving[stage][:0] = Table(frame, storage).tests()
            elif storage.kind == "constant":
                frame.set_array(storage, frame.device.copy(storage.source))
            elif storage.kind == "kept":
                if storage not in self.kept.arrays:
                    self.kept.arrays[storage] = frame.device.allocate(fixed_bytes(storage))
                frame.set_array(storage, self.kept.arrays[storage])
        looped = {node for start, end in loop_spans(graph.nodes) for node in graph.nodes[start:end]}
        for stage, members in temporaries.items():
            layout = Layout(frame, self.workspace.arenas[stage], members, sizes.stages[stage] in looped)
            self._owned.append(layout)
            sizes.need(*layout.capacities)
            reserving[stage][:0] = layout.tests()
        actions: list[Action] = []
        open_loops: list[tuple[Loop, int]] = []  # each with the place of its step's first action
        for node in graph.nodes:
            if isinstance(node, Bind):
                actions += self._binding(node, graph, lifetimes) + reserving[sizes.stages.index(node)]
            elif isinstance(node, Loop):
                open_loops.append((node, len(actions)))
            elif isinstance(node, Repeat):
                loop, first = open_loops.pop()
                actions[first:] = loop_actions(frame, loop, actions[first:], node)
            else:
                actions.append(self._caller(node) if isinstance(node, Call) else node)  # type: ignore[arg-type]
        return early, actions

    def _binding(self, stage: Bind, graph: Graph, storages: Iterable[Storage]) -> list[Action]:
        """A stage's offsets go to the device together, and the first stage's with the feeds."""
        actions: list[Action] = []
        for item in stage.items:
            if not isinstance(item, Dim):
                actions.append(comparison(self.frame, item))
            elif not item.copy_of:
                actions += computation(self.frame, item, graph.sizes.sources(item), room_for_offsets)
        levels = [item for item in stage.items if isinstance(item, Dim) and item.ragged]
        if stage is not graph.sizes.stages[0]:
            return [*actions, *self.frame.uploads(levels)]
        fed = (v for v in graph.tensors if v in graph.sizes.feeds and v.dims)
        levels += [level for variable in fed for level in variable.rows.levels]
        return [*actions, *self.frame.uploads(levels, [s for s in storages if s.kind == "feed"])]

    def _caller(self, call: Call) -> Call:
        function, getters, operation = (
            call.function,
            [*map(self.frame.getter, call.arguments)],
            call.operation,
        )
        synchronize = self.frame.device.synchronize

        def run() -> None:
            try:
                function(*[get() for get in getters])
            except Exception as error:
                synchronize()  # raises a fault of earlier work, which this call may only have run into
                raise blamed(error, operation)  # noqa: B904

        return Call(run, (), call.reads, call.writes, operation, call.harmless)

    def _calls(self, actions: list[Action], is_step: bool = False) -> list[Callable[[], object]]:
        """Consecutive waves become a tape. It shares the frame, so that must be complete."""
        backend, calls, commit = self.backend, list[Callable[[], object]](), None

        def taped(action: Any) -> Any:
            if not (isinstance(action, Repeated) and backend.runs_loops):
                return action
            step = [*map(taped, action.actions)]
            return While(action.word, step) if all(isinstance(part, Command) for part in step) else action

        for on_tape, run in groupby(map(taped, actions), lambda action: isinstance(action, Command)):
            alike: list[Any] = list(run)
            if on_tape:
                writes_state = any(commits(wave) for wave in alike if isinstance(wave, Wave))
                commit = len(calls) if commit is None and writes_state else commit
                calls.append(backend.tape(alike, self.frame))
                continue
            for action in alike:
                if isinstance(action, Repeated):
                    step = self._calls(action.actions, is_step=True)
                    calls.append(partial(repeat_calls, self.frame, action.word, step))
                    continue
                calls += [] if getattr(action, "harmless", False) else backend.wait()
                calls.append(getattr(action, "function", action))
        if commit is not None and commit + 1 < len(calls):  # a profile has calls between the commit's waves
            calls[commit:] = [_AllOrNone(calls[commit:])]
        return calls if is_step else calls + backend.wait()

    def run(self, program: Program, feed: Mapping[str, Any], scope: Scope | None) -> list[LoDTensor]:
        """Without a scope, it reads the arrays that were last attached, and needs no lock."""
        frame, words = self.frame, self.frame.words
        if self._runs < 2:
            self._warm_up()
        try:
            frame.fed.clear()  # Ctrl-C may have cut short the end of the last run
            frame.fetched.clear()
            frame.fed.update(feed)
            if frame.fed.keys() != self._needed_names:
                self._check_names(frame.fed)
            if scope is not None:
                if self.version != scope.version or self.scope is not scope:
                    for each in self.feeds:  # a bad one must be refused before the scope changes
                        each()
                    self.attach(program, scope)
                self.changes = scope.changes = scope.changes + self.commits
            if self._stale:
                words[self._stale] = self.kept.changes != self.changes
            words[FAILURE] = words[RESUME] = words[frame.steps_done] = 0
            for call in self.calls:
                call()
                while words[FAILURE]:
                    frame.handle_failure()
                    call()
            self.kept.changes = self.changes
            return frame.fetched.copy()
        finally:
            frame.arrays.update(self._borrowed)
            frame.fed.clear()
            frame.fetched.clear()

    def _warm_up(self) -> None:
        if self._runs:
            self.calls = joined(self.frame, self.calls)
        self._runs += 1

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        for name in feed:
            if name not in self.feed_names:
                raise not_found("feed", name, self.feed_names)
        if missing := [each for each in self.feeds if each.name not in feed]:
            names = ", ".join(repr(each.name) for each in missing)
            raise NotFoundError(
                f"this run needs the feed {names} (declared at {missing[0].variable.location})"
            )

    def attach(self, program: Program, scope: Scope) -> None:
        """Look the state up in a scope, whose lock the caller holds."""
        if self.scope is not scope and self.scope is not None:
            self.version = self.kept.changes = -1
        if self.state and self.version != scope.version:
            arrays = scope.bind(program, [storage.source for storage in self.state], self.frame.device)
            for storage, array in zip(self.state, arrays, strict=True):
                self.frame.set_array(storage, array)
        self.scope, self.version, self.changes = scope, scope.version, scope.changes


class _AllOrNone:
    """Once the first has run, Ctrl-C waits for the rest."""

    def __init__(self, calls: Iterable[Callable[[], object]]) -> None:
        self.calls = list(calls)

    def __call__(self) -> None:
        pending = iter(self.calls)
        try:
            for call in pending:
                call()
        except KeyboardInterrupt:
            _AllOrNone(pending)()
            raise


def _is_fed(dim: Dim) -> bool:
    return _is_fed(dim.copy_of) if dim.copy_of else not dim.compute
