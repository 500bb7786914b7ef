"""A plan: a program's steps for one list of fetches, with kernels compiled and memory laid out."""

import weakref
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from miniflow.core.device import Device
from miniflow.core.errors import MiniflowError, NotFoundError, OutOfRangeError, blamed, not_found
from miniflow.core.program import Operation, Program
from miniflow.core.registry import registry
from miniflow.core.scope import Scope
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import Variable
from miniflow.jit.backend import Bound, backend_of
from miniflow.jit.steps import Call, Group, Storage, commits, dims_of
from miniflow.runtime.declare import Declaration
from miniflow.runtime.feeds import Feed
from miniflow.runtime.frame import Frame, WithLoD
from miniflow.runtime.memory import plan_memory
from miniflow.runtime.nan_check import NanChecked
from miniflow.runtime.schedule import schedule
from miniflow.runtime.sizes import Stage


def _release(frame: Frame, stages: list[Stage]) -> None:
    """Free a dropped plan's memory now. Its parts refer to each other, so they wait for the collector."""
    frame.arrays.clear()
    for stage in stages:
        stage.actions.clear()
        stage.allocations.clear()


class Plan:
    def __init__(
        self,
        program: Program,
        fetches: list[Variable],
        device: Device,
        library: str,
        fuse: bool,
        check_bounds: bool,
        check_nan: bool = False,
        protect_inputs: bool = False,  # from plain kernels; `check_op` lets them write, to say where they did
    ) -> None:
        self.protect_inputs = protect_inputs and device.xp is np
        self.program, self.program_version, self.registry_version = program, program.version, registry.version
        self.frame = frame = Frame(device)
        self.backend = backend_of(device)
        self.failures: list[tuple[Operation | None, str]] = [(None, "")]  # by the code that a kernel reports
        declaration = (NanChecked if check_nan else Declaration)(
            program, fetches, frame, library, check_bounds
        )
        self.sizes = declaration.sizes

        self.steps: list[Any] = []  # bound kernels, calls and stages
        lifetimes: dict[Storage, tuple[int, int]] = {}
        for index, step in enumerate(self.backend.arrange(schedule(declaration, fuse))):
            bound, storages = (
                self._bind(step, check_bounds)
                if isinstance(step, Group)
                else (step, step.reads + step.writes)
            )
            self.steps.append(bound)
            for storage in storages:
                lifetimes[storage] = lifetimes.get(storage, (index,))[0], index
        for result in declaration.results:
            lifetimes.setdefault(result.storage, (0, 0))
        self._plan_memory(lifetimes)
        weakref.finalize(self, _release, frame, self.sizes.stages).atexit = False

        fed = {storage.source for storage in lifetimes if storage.kind == "feed"} | self.sizes.feeds.keys()
        self.feeds = [Feed(v, declaration.tensor(v).storage, frame) for v in program.feeds if v in fed]
        self.feed_names = {variable.name for variable in program.feeds}
        self.state = [storage for storage in lifetimes if storage.kind == "state"]
        self.commits = any(map(commits, declaration.steps))
        self.results = [(frame.getter(result), result.rows.levels) for result in declaration.results]
        self.borrowed = [feed.storage for feed in self.feeds] + [
            result.storage for result in declaration.results
        ]
        self._returned = dict.fromkeys(self.borrowed)
        self.scope: tuple[Scope, int] | None = None  # with its version, when the state was last looked up
        self.sized = False  # whether the first stage's sizes and memory suit the last feeds

        self.storages = lifetimes.keys()
        self._callers = {step: self._caller(step) for step in self.steps if isinstance(step, Call)}
        self.calls = self.calls_for(self.steps)

    def calls_for(self, steps: list[Any]) -> list[Callable[[], object]]:
        """What runs these steps. It shares the frame with native code, so the frame must be complete."""
        calls = []
        for are_kernels, alike in groupby(steps, lambda step: isinstance(step, Bound)):
            if are_kernels:
                calls.append(self.backend.tape(list(alike), memoryview(self.frame.words)))
            else:
                for step in alike:
                    if not (isinstance(step, Call) and step.harmless):
                        calls += self.backend.wait()
                    calls.append(self._callers.get(step, step))
        return calls + self.backend.wait()

    def _plan_memory(self, lifetimes: dict[Storage, tuple[int, int]]) -> None:
        """A method, so that `check_op` can put sentinels round the buffers."""
        plan_memory(lifetimes, self.frame, self.sizes)

    def _bind(self, group: Group, check_bounds: bool) -> tuple[Bound, list[Storage]]:
        lowering = self.backend.lowering(group, self.backend, check_bounds, len(self.failures))
        try:
            kernel, sources = lowering.kernel(), lowering.symbols.sources
        except MiniflowError as error:
            operation = lowering.symbols.launch.operation
            raise type(error)(error).at(operation) from error.__cause__
        self.failures += lowering.symbols.failures
        self.sizes.need(lowering.chunks, *dims_of(sources))
        bound = Bound(group, kernel, self.frame.slot(lowering.chunks), [*map(self.frame.slot, sources)])
        return bound, [source for source in sources if isinstance(source, Storage)]

    def _getter(self, argument: Any) -> Callable[[], Any]:
        get = self.frame.getter(argument)

        def read_only() -> LoDTensor:
            tensor = get()
            view = tensor.data.view()
            view.setflags(write=False)
            return LoDTensor.trusted(view, tensor.lod)

        protected = self.protect_inputs and isinstance(argument, WithLoD) and argument.is_input
        return read_only if protected else get

    def _caller(self, call: Call) -> Callable[[], None]:
        function, getters = call.function, [*map(self._getter, call.arguments)]

        def run() -> None:
            try:
                function(*[get() for get in getters])
            except Exception as error:
                raise blamed(error, call.operation)  # noqa: B904

        return run

    def run(self, feed: Mapping[str, Any], scope: Scope) -> list[LoDTensor]:
        frame, words = self.frame, self.frame.words
        try:
            self._bind_feeds(feed)
            if self.state and (
                self.scope is None or self.scope[0] is not scope or self.scope[1] != scope.version
            ):
                self._bind_state(scope)
            words[0] = 0
            for call in self.calls:
                call()
                if words[0]:
                    operation, message = self.failures[words[0]]
                    raise OutOfRangeError(message.format(words[1], words[2])).at(operation)
            if self.commits:
                scope.changes += 1
            results = []
            for get, levels in self.results:  # `LoDTensor.trusted` spelt out, as calls dominate a small run
                result = object.__new__(LoDTensor)
                result.data, result._lod = (
                    get(),
                    tuple(map(frame.offsets.__getitem__, levels)) if levels else (),
                )
                results.append(result)
            return results
        finally:
            frame.arrays.update(self._returned)

    def _bind_feeds(self, given: Mapping[str, Any]) -> None:
        if not self.feed_names.issuperset(given):
            raise not_found(
                "feed", next(name for name in given if name not in self.feed_names), self.feed_names
            )
        sized, self.sized = self.sized, False
        for feed in self.feeds:
            if feed.name not in given:
                missing = ", ".join(repr(other.name) for other in self.feeds if other.name not in given)
                raise NotFoundError(
                    f"this run needs the feed {missing} (declared at {feed.variable.location})"
                )
            if feed.bind(given[feed.name]):
                sized = False
        first = self.sizes.stages[0]
        if not sized:
            for action in first.actions:
                action()
        self.sized = True
        for allocate in first.allocations:
            allocate()

    def _bind_state(self, scope: Scope) -> None:
        arrays = scope.bind(self.program, [storage.source for storage in self.state], self.frame.device)
        for storage, array in zip(self.state, arrays, strict=True):
            self.frame.set_array(storage, array)
        self.scope = scope, scope.version
