"""Executor: runs programs on a device."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Sequence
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
        self._workspaces = [Workspace(self.device)]  # as many as runs have ever overlapped
        # Programs hold their plans, since a plan's variables would keep its program alive from here.
        self._plans: Plans = weakref.WeakKeyDictionary()
        self._key = object()  # tells this executor's plans in a program from the others'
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
                    plan = self.device.entering(self._plan)(program, fetch_list, profiling)
                # A run that goes alone waits for the others, and holds the lock to its end.
                alone = (
                    plan.exclusive
                    or (plan.kept.changes != scope.changes and plan.state)  # it may initialise and pack
                    or runs.waiting  # runs that went ahead of a waiting one could starve it
                )
                if alone and runs.active:
                    runs.wait()
                if plan.workspace.in_use:
                    plan = self.device.entering(self._replica)(plan, program, fetch_list, profiling)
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
            if workspace:  # Ctrl-C strikes only at calls and loops, so not before the workspace is free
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

    def _plan(self, program: Program, fetch_list: list[Variable | str], profiling: bool) -> Plan:
        plan = self._new_plan(program, fetch_list, profiling, self._workspaces[0])
        self._plans[plan] = weakref.ref(program)
        program.plans[self._key, profiling, *fetch_list] = plan
        _drop_oldest(self._plans, MAX_PLANS)
        return plan

    def _replica(
        self, plan: Plan, program: Program, fetch_list: list[Variable | str], profiling: bool
    ) -> Plan:
        """The same plan in a free workspace, for when another thread or an outer run is using its own."""
        workspace = next((each for each in self._workspaces[1:] if not each.in_use), None)
        if not workspace:
            self._workspaces.append(workspace := Workspace(self.device))
        if workspace not in plan.replicas:
            plan.replicas[workspace] = (
                Plan(program, plan.shared_graph, self._backend, workspace, kept=plan.kept)
                if plan.shared_graph
                else self._new_plan(program, fetch_list, profiling, workspace)
            )
        return plan.replicas[workspace]

    def _new_plan(
        self, program: Program, fetch_list: list[Variable | str], profiling: bool, workspace: Workspace
    ) -> Plan:
        fetches = _fetches(program, fetch_list)
        on_shares = self._on_shares(program, fetches)
        last = (self._stopwatch.laps,) if profiling else self._options.last
        options = replace(self._options, rewrite=on_shares or list, last=last)
        # Planning makes many objects that live on, which the garbage collector would search again and again.
        was_collecting = gc.isenabled()
        try:
            if was_collecting:  # else another thread may have paused it, and be about to resume it
                gc.disable()
            graph = pipeline.compiled(program, fetches, self._backend, options)
            plan = Plan(program, graph, self._backend, workspace)
        finally:
            if was_collecting:
                gc.enable()
        # A GPU's runs share its stream, and profiled runs the stopwatch.
        plan.exclusive = plan.commits or self.device is not CPU or profiling
        if on_shares and on_shares.is_collective:
            plan.exclusive, plan.give_up = True, on_shares.ranks.give_up
            for arena in workspace.arenas.values():
                arena.huge_pages = self.device is CPU
        if program.for_test or not program.sharded:  # it takes each table as the scope has it
            plan.divisions = self.scope.divisions
        # Replicas can share only a graph that is all native. A Python call has state, such as its context.
        if not plan.exclusive and all(isinstance(node, Wave | Bind) for node in graph.nodes):
            plan.shared_graph = graph
        return plan

    def _on_shares(self, program: Program, fetches: list[Variable]) -> OnShares | None:
        """The rewrite of a run for a rank that has only its share of some tables, or None if it has all."""
        if not (self.scope.shares or (program.sharded and not program.for_test)):
            return None
        from miniflow.distributed.tables import OnShares, shards_of

        with self.scope.lock:
            return OnShares(program, shards_of(program, self.scope), fetches)


def _drop_oldest(plans: Plans, keep: int) -> None:
    for plan, holder in list(plans.items())[::-1][keep:]:
        held = program.plans if (program := holder()) else {}
        for key, each in held.copy().items():
            if each is plan:
                del held[key]


def _listed(fetch_list: Fetches) -> list[Variable | str]:
    if isinstance(fetch_list, Variable | str):
        return [fetch_list]
    if not isinstance(fetch_list, Iterable | None):
        raise WrongTypeError(f"fetch_list must list variables or names, but is a {type(fetch_list).__name__}")
    return [] if fetch_list is None else list(fetch_list)


def _fetches(program: Program, fetch_list: list[Variable | str]) -> list[Variable]:
    if not isinstance(program, Program):
        raise WrongTypeError(f"expected a Program to run, but got a {type(program).__name__}")
    return [program.var(fetch).original for fetch in fetch_list]
