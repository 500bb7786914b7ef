"""Executor: runs programs on a device."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

from miniflow import backends
from miniflow.compiler import pipeline, printer
from miniflow.compiler.nodes import Bind, Wave
from miniflow.core.device import CPU
from miniflow.core.errors import WrongTypeError, not_found
from miniflow.core.program import Program
from miniflow.core.registry import registry
from miniflow.core.scope import Scope
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import Variable
from miniflow.interop.arrow import columns_of
from miniflow.runtime import forking, profiler
from miniflow.runtime.memory import Workspace
from miniflow.runtime.plan import Plan

if TYPE_CHECKING:
    from miniflow.distributed.tables import OnShares

MAX_PLANS = 32  # that an executor keeps; the oldest goes first

Fetches = Sequence[Variable | str] | Variable | str | None
Plans = weakref.WeakKeyDictionary[Plan, weakref.ref[Program]]  # oldest first


class Executor:
    """Runs programs on one device, with their state in `scope`.

    `library` prefers that variant of each kernel, where there is one. `fuse=False` runs op by op.
    `check_bounds=True` makes `jit` kernels test every index, to debug one. `check_nan=True` fails a run
    at the first op that outputs a NaN or an infinity.
    """

    def __init__(
        self,
        device: str = "cpu",
        scope: Scope | None = None,
        *,
        library: str = "plain",
        fuse: bool = True,
        check_bounds: bool = False,
        check_nan: bool = False,
    ) -> None:
        if not isinstance(scope, Scope | None):
            raise WrongTypeError(f"scope must be a Scope, but is a {type(scope).__name__}")
        self._backend = backends.find(device)
        self.device = self._backend.device
        self.scope = Scope() if scope is None else scope
        self._options = pipeline.Options(library, fuse, check_bounds, check_nan)
        self._workspaces = [Workspace(self.device)]  # one for each of the runs that were ever at once
        # Programs hold their plans, since a plan's variables would keep its program alive from here.
        self._plans: Plans = weakref.WeakKeyDictionary()
        self._key = object()  # tells them from other executors'
        weakref.finalize(self, _drop_oldest, self._plans, 0).atexit = False
        self._stopwatch = profiler.Stopwatch(self.device)
        self._run = self.device.entering(Plan.run)
        forking.wait_for(self)

    def run(
        self,
        program: Program,
        feed: Any = None,
        fetch_list: Fetches = None,
    ) -> list[LoDTensor]:
        """Compute the fetches and apply the program's updates. A run that fails changes nothing.

        Fetches show the step's own values: a fetched parameter is the one that the step started from.
        On the CPU, threads' runs that write no state go in parallel, between those that do.
        """
        if type(feed) is not dict:
            feed = {} if feed is None else columns_of(feed, "feed")
        if type(fetch_list) is not list:
            fetch_list = _listed(fetch_list)
        scope, profiling, workspace = self.scope, bool(profiler.active), None
        key, runs = (self._key, profiling, *fetch_list), scope.runs
        try:
            with scope.lock:
                try:
                    plan = program.plans.get(key)
                except (AttributeError, TypeError):  # bad arguments, which planning will explain
                    plan = None
                if (
                    not plan
                    or plan.program_version != program.version
                    or plan.registry_version != registry.version
                    or (plan.scope is not scope and plan.scope is not None)
                    or (plan.divisions != scope.divisions and plan.divisions is not None)
                ):
                    plan = self.device.entering(self._plan)(program, fetch_list, key)
                alone = (
                    plan.exclusive
                    or (plan.kept.changes != scope.changes and plan.state)  # it may initialise and pack
                    or runs.waiting  # runs that went ahead of a waiting one could starve it
                )
                if alone and runs.active:
                    runs.wait()
                if plan.workspace.in_use:
                    plan = self.device.entering(self._twin)(plan, program, fetch_list)
                runs.active[workspace := plan.workspace] = get_ident()
                workspace.in_use = True
                if alone:
                    if profiling:
                        self._stopwatch.start(bool(plan.state and plan.scope is None))
                    return self._run(plan, program, feed, scope)
                if plan.changes != scope.changes:
                    plan.attach(program, scope)
            return self._run(plan, program, feed, None)
        except Exception as error:
            if workspace and plan and plan.give_up:
                plan.give_up(error)
            raise
        finally:
            if workspace:
                del runs.active[workspace]
                workspace.in_use = False
                if runs.waiting:
                    runs.notify()

    def explain(self, program: Program, fetch_list: Fetches = None, stage: str | None = None) -> str:
        """What the compiler makes of a program, after each stage or after the one of this name."""
        shown: dict[str, Any] = {}
        fetches = _fetches(program, _listed(fetch_list))
        options = replace(self._options, rewrite=self._on_shares(program, fetches) or list)
        for name, graph in pipeline.stages(program, fetches, self._backend, options):
            printer.verify(graph)
            shown[f"{name} again" if name in shown else name] = partial(printer.show, graph)
            shown.setdefault("bodies", partial(printer.show_bodies, graph))
        shown["loops"] = partial(printer.show_routines, graph)
        shown["code"] = partial(printer.show_routines, graph, self._backend.source)
        if stage is None:
            return "\n\n".join(f"## {name}\n\n{show()}" for name, show in shown.items())
        if stage not in shown:
            raise not_found("stage", stage, shown)
        return shown[stage]()

    def _plan(self, program: Program, fetch_list: list[Variable | str], key: tuple[Any, ...]) -> Plan:
        plan = self._new_plan(program, fetch_list, self._workspaces[0])
        self._plans[plan] = weakref.ref(program)
        program.plans[key] = plan
        _drop_oldest(self._plans, MAX_PLANS)
        return plan

    def _twin(self, plan: Plan, program: Program, fetch_list: list[Variable | str]) -> Plan:
        """The same plan with memory of its own, while another thread or an outer run has the first's."""
        workspace = next((each for each in self._workspaces[1:] if not each.in_use), None)
        if not workspace:
            self._workspaces.append(workspace := Workspace(self.device))
        if workspace not in plan.twins:
            plan.twins[workspace] = (
                Plan(program, plan.graph, self._backend, workspace, kept=plan.kept)
                if plan.graph
                else self._new_plan(program, fetch_list, workspace)
            )
        return plan.twins[workspace]

    def _new_plan(self, program: Program, fetch_list: list[Variable | str], workspace: Workspace) -> Plan:
        options = replace(self._options, last=(self._stopwatch.laps,)) if profiler.active else self._options
        fetches = _fetches(program, fetch_list)
        on_shares = self._on_shares(program, fetches)
        with _collector_paused():
            graph = pipeline.compiled(
                program, fetches, self._backend, replace(options, rewrite=on_shares or list)
            )
            plan = Plan(program, graph, self._backend, workspace)
        # A GPU's runs share its stream, and profiled runs the stopwatch.
        plan.exclusive = plan.commits or self.device is not CPU or bool(profiler.active)
        if on_shares and on_shares.is_collective:
            plan.exclusive, plan.give_up = True, on_shares.ranks.give_up
            for arena in workspace.arenas.values():
                arena.travels = self.device is CPU
        if program.for_test or not program.sharded:  # it takes each table as the scope has it
            plan.divisions = self.scope.divisions
        # Twins can share a graph that is all native. A Python call has state, such as its kernel's context.
        if not plan.exclusive and all(isinstance(node, Wave | Bind) for node in graph.nodes):
            plan.graph = graph
        return plan

    def _on_shares(self, program: Program, fetches: list[Variable]) -> OnShares | None:
        """What rewrites a run for a rank that has only its share of some tables."""
        if not (self.scope.shares or (program.sharded and not program.for_test)):
            return None
        from miniflow.distributed.tables import OnShares, shards_of

        with self.scope.lock:
            return OnShares(program, shards_of(program, self.scope), fetches)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes many objects that live on, and Python would search them for garbage again and again."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # else another thread may have paused it, and be about to resume it
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _drop_oldest(plans: Plans, keep: int) -> None:
    for plan, holder in list(plans.items())[::-1][keep:]:
        held = program.plans if (program := holder()) else {}
        for key, each in held.copy().items():
            if each is plan:
                del held[key]


def _listed(fetch_list: Fetches) -> list[Variable | str]:
    return [fetch_list] if isinstance(fetch_list, Variable | str) else list(fetch_list or ())


def _fetches(program: Program, fetch_list: list[Variable | str]) -> list[Variable]:
    if not isinstance(program, Program):
        raise WrongTypeError(f"expected a Program to run, but got a {type(program).__name__}")
    return [program.var(fetch).original for fetch in fetch_list]
