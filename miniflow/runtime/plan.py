"""A plan: a compiled graph with a frame and memory, as calls that a run makes in turn."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from miniflow.backends.backend import FAILURE, RESUME, Backend
from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import commits
from miniflow.core.dtypes import Array
from miniflow.core.errors import NotFoundError, not_found
from miniflow.core.program import Program
from miniflow.core.registry import registry
from miniflow.core.scope import Scope
from miniflow.core.tensor import LoDTensor
from miniflow.jit.tensor import Storage
from miniflow.runtime.actions import Actions, NewResult
from miniflow.runtime.calls import calls_of
from miniflow.runtime.feeds import Feed
from miniflow.runtime.frame import Frame
from miniflow.runtime.memory import Fetch, Result, Workspace
from miniflow.runtime.native_run import joined


@dataclass
class Kept:
    """Values that depend only on parameters, such as packed weights. Plans of one graph may share them."""

    arrays: dict[Storage, Array] = field(default_factory=dict)
    changes: int = -1  # the scope's count of changes when they were last computed


class Plan:
    def __init__(
        self,
        program: Program,
        graph: Graph,
        backend: Backend,
        workspace: Workspace,
        new_result: NewResult = Result,
        kept: Kept | None = None,
    ) -> None:
        self.program_version, self.registry_version = program.version, registry.version
        self.backend, self.workspace, self.kept = backend.for_plan(graph), workspace, kept or Kept()
        self.frame = frame = Frame(backend.device)
        actions = Actions(graph, frame, workspace, self.kept.arrays, new_result)
        self._layouts, storages = actions.layouts, actions.lifetimes

        fed = {storage.source for storage in storages if storage.kind == "feed"} | graph.sizes.feeds
        self.feeds = [Feed(v, graph.tensors[v].storage, frame) for v in program.feeds if v in fed]
        self.feed_names = {variable.name for variable in program.feeds}
        self._needed_names = {feed.name for feed in self.feeds}
        # The caller's arrays, each with None. The frame forgets them after a run.
        self._borrowed = dict.fromkeys([f.storage for f in self.feeds] + [r.storage for r in graph.results])

        self.state = [storage for storage in storages if storage.kind == "state"]
        self.commits = any(map(commits, graph.nodes))
        self.scope: Scope | None = None  # that was last attached
        self.version = self.changes = -1  # that scope's two counts at the time
        # The word that tells tasks to compute the kept values again, or 0 if there are none.
        self._stale = frame.slot(graph.recorder.stale) if self.kept.arrays else 0  # type: ignore[arg-type]

        # The executor sets these.
        self.exclusive = True  # whether a run needs the scope to itself
        self.replicas: dict[Workspace, Plan] = {}  # for runs that begin while its workspace is in use
        self.shared_graph: Graph | None = None  # if replicas need not compile their own
        self.divisions: int | None = None  # the scope's count of them, if the plan depends on that
        self.give_up: Callable[[Exception], None] | None = None  # tells the other ranks of a failure

        fetches = [Fetch(frame, result) for result in graph.results]
        middle = calls_of(actions.ordered, self.backend, frame)
        start, wait = self.backend.start(), self.backend.wait()
        self.calls: list[Callable[[], object]] = [*start, *self.feeds, *actions.early]
        self.calls += [*middle, *wait, *fetches]
        self._runs = 0  # counts up to 2

    def __del__(self) -> None:
        """Free its memory now. The frame refers to itself, so it would wait for the collector."""
        if frame := vars(self).get("frame"):
            frame.arrays.clear()
            frame.handlers.clear()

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
            words[FAILURE] = words[RESUME] = words[frame.calls_done] = 0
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
        """The second run joins the calls into a native one, which a single run would not repay."""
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
