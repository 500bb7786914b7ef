"""`profile()`: where the time of runs goes, as a table and as a Chrome trace."""

from __future__ import annotations

import json
import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from miniflow.core.errors import InvalidError
from miniflow.core.scope import Scope
from miniflow.core.tensor import LoDTensor
from miniflow.jit.backend import Bound
from miniflow.jit.steps import Call, commits
from miniflow.runtime.plan import Plan

active: list[Profile] = []  # the profiles that are open, in any thread


class Event(NamedTuple):
    name: str
    start: float
    seconds: float
    bytes: int
    thread: int


class Row(NamedTuple):
    """One line of the table. A fused kernel is named by its ops, joined with " + "."""

    name: str
    calls: int
    seconds: float
    bytes: int  # of the tensors that it read from memory or wrote to it
    share: float


class Profile:
    """The steps of every run made while it was open. Printing it gives the table."""

    def __init__(self) -> None:
        self.steps: list[Event] = []

    @property
    def rows(self) -> list[Row]:
        """By op, slowest first."""
        by_name = defaultdict(list)
        for event in self.steps:
            by_name[event.name].append(event)
        total, rows = sum(event.seconds for event in self.steps), []
        for name, events in by_name.items():
            seconds = sum(event.seconds for event in events)
            rows.append(Row(name, len(events), seconds, sum(e.bytes for e in events), seconds / total))
        return sorted(rows, key=lambda row: -row.seconds)

    def __repr__(self) -> str:
        lines = [f"{'calls':>7} {'time (ms)':>11} {'bytes':>15} {'share':>7}  op"]
        lines += [
            f"{row.calls:>7} {row.seconds * 1e3:>11.3f} {row.bytes:>15,} {row.share:>7.1%}  {row.name}"
            for row in self.rows
        ]
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace that Perfetto and chrome://tracing open."""
        origin = min((event.start for event in self.steps), default=0.0)
        events = [
            {"name": event.name, "ph": "X", "ts": (event.start - origin) * 1e6, "dur": event.seconds * 1e6}
            | {"pid": os.getpid(), "tid": event.thread, "args": {"bytes": event.bytes}}
            for event in self.steps
        ]
        try:
            Path(path).write_text(json.dumps({"traceEvents": events}))
        except OSError as error:
            raise InvalidError(f"cannot write the trace: {error}") from error


@contextmanager
def profile(trace: str | os.PathLike[str] | None = None) -> Iterator[Profile]:
    """Time each step of the runs inside `with mf.profile() as report:`. Compiling is not counted.

    With `trace`, a Chrome trace is written to that file at the end.
    """
    active.append(report := Profile())
    try:
        yield report
    finally:
        active.remove(report)
        if trace is not None:
            report.save(trace)


def _all_or_none(calls: list[Callable[[], object]]) -> None:
    """Once the first has run, Ctrl-C waits for the rest."""
    pending = iter(calls)
    try:
        for call in pending:
            call()
    except KeyboardInterrupt:
        _all_or_none(list(pending))
        raise


class _Stopwatch:
    """Runs a plan with a lap after each of its steps."""

    def __init__(self, plan: Plan) -> None:
        self.laps: list[float] = []
        self.names = [*map(_name, plan.steps)]
        self.meters = [lambda: 0, *(_meter(step, plan) for step in plan.steps)]
        laps, device = self.laps, plan.frame.device

        def lap() -> None:
            if device.stream is not None:
                device.stream.synchronize()
            laps.append(perf_counter())

        self.calls: list[Callable[[], object]] = [lap]
        commit: list[Callable[[], object]] = []
        for step in plan.steps:
            calls = commit if isinstance(step, Bound) and commits(step.group) else self.calls
            calls += [*plan.calls_for([step]), lap]
        self.calls.append(partial(_all_or_none, commit))

    def run(self, plan: Plan, feed: Mapping[str, Any], scope: Scope) -> list[LoDTensor]:
        calls, plan.calls = plan.calls, self.calls
        names = ["(first use of parameters)" if plan.state and not plan.scope else "(feeds)", *self.names]
        self.laps[:] = [perf_counter()]
        try:
            return plan.run(feed, scope)
        finally:
            plan.calls = calls
            timed = zip(names, self.meters, pairwise(self.laps), strict=False)  # a run may fail early
            thread = threading.get_native_id()
            events = [Event(name, start, end - start, meter(), thread) for name, meter, (start, end) in timed]
            for report in active:
                report.steps += events


_stopwatches: WeakKeyDictionary[Plan, _Stopwatch] = WeakKeyDictionary()


def run(plan: Plan, feed: Mapping[str, Any], scope: Scope) -> list[LoDTensor]:
    if plan not in _stopwatches:
        _stopwatches[plan] = _Stopwatch(plan)
    return _stopwatches[plan].run(plan, feed, scope)


def _name(step: Any) -> str:
    if not isinstance(step, Bound | Call):
        return "(sizes from data)"
    parts = step.group.launches if isinstance(step, Bound) else [step]
    return " + ".join(dict.fromkeys(part.operation.type for part in parts if part.operation)) or "(copies)"


def _meter(step: Any, plan: Plan) -> Callable[[], int]:
    """Counts a step's bytes. Of a whole matrix, a kernel is taken to touch a row for each row of its own."""
    frame = plan.frame
    storages, tables, rows = {*getattr(step, "reads", ()), *getattr(step, "writes", ())}, set(), None
    if isinstance(step, Bound):
        storages = {operand.storage for operand in step.group.operands} - step.group.private
        tables = {
            o.storage for o in step.group.operands if o.role.part == "whole" and len(o.storage.dims) > 1
        }
        rows = frame.getter(step.group.rows)
    shapes = [(s, frame.sizes(s.dims), np.dtype(s.dtype).itemsize) for s in storages & plan.storages]

    def count() -> int:
        total = 0
        for storage, sizes, itemsize in shapes:
            shape = sizes(frame.words)
            shape = (min(shape[0], rows()), *shape[1:]) if rows and storage in tables else shape
            total += math.prod(shape) * itemsize
        return total

    return count
