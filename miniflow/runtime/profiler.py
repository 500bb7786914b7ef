"""`profile()`: where the time of runs goes, as a table and as a Chrome trace."""

from __future__ import annotations

import json
import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Bind, Call, Group, Node, Wave, ungrouped
from miniflow.core.device import Device
from miniflow.core.dims import ONE, Dim
from miniflow.core.errors import InvalidError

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
    """The events of every run made while it was open. Printing it gives the table."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    @property
    def rows(self) -> list[Row]:
        """By op, slowest first."""
        by_name = defaultdict(list)
        for event in self.events:
            by_name[event.name].append(event)
        total, rows = sum(event.seconds for event in self.events), []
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
        origin = min((event.start for event in self.events), default=0.0)
        events = [
            {"name": event.name, "ph": "X", "ts": (event.start - origin) * 1e6, "dur": event.seconds * 1e6}
            | {"pid": os.getpid(), "tid": event.thread, "args": {"bytes": event.bytes}}
            for event in self.events
        ]
        try:
            Path(path).write_text(json.dumps({"traceEvents": events}))
        except OSError as error:
            raise InvalidError(f"cannot write the trace: {error}") from error


@contextmanager
def profile(trace: str | os.PathLike[str] | None = None) -> Iterator[Profile]:
    """Time each kernel and call of the runs inside `with mf.profile() as report:`. Compiling is not counted.

    With `trace`, a Chrome trace is written to that file at the end.
    """
    report = Profile()
    try:
        active.append(report)
        yield report
    finally:
        active.remove(report)
        if trace is not None:
            report.save(trace)


class Stopwatch:
    """Times an executor's runs. `laps` is the pass that makes a plan call `lap` after each node."""

    def __init__(self, device: Device) -> None:
        self.device, self.last, self.first_name = device, 0.0, ""

    def start(self, binds_state: bool) -> None:
        self.first_name, self.last = "(first use of parameters)" if binds_state else "(feeds)", perf_counter()

    def lap(self, name: str | None, count_bytes: Callable[..., int], *sizes: int) -> None:
        if self.device.stream is not None:
            self.device.stream.synchronize()
        seconds = perf_counter() - self.last
        event = Event(
            name or self.first_name, self.last, seconds, count_bytes(*sizes), threading.get_native_id()
        )
        for report in active:
            report.events.append(event)
        self.last = perf_counter()

    def laps(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        for index, (source, run) in enumerate(groupby(graph.nodes, _source)):
            count_bytes, sizes = _meter(source)
            lap = partial(self.lap, _name(source) if index else None, count_bytes)
            nodes += [*run, Call(lap, sizes, [], [], None)]
        return graph.with_nodes(nodes)


def _source(node: Node) -> Node:
    """The group that a node's task came from, or else the node."""
    return (isinstance(node, Wave) and node.tasks[0].group) or node


def _name(node: Node) -> str:
    if isinstance(node, Bind):
        return "(sizes from data)"
    operations = (getattr(part, "operation", None) for part in ungrouped([node]))
    return " + ".join(dict.fromkeys(operation.type for operation in operations if operation)) or "(copies)"


def _meter(node: Node) -> tuple[Callable[..., int], tuple[Dim, ...]]:
    """A function that counts the bytes that a node touches, and the sizes to call it with.

    Of a table that a launch indexes freely, it counts one row for each of the launch's rows.
    """
    storages, tables, rows = [*dict.fromkeys(node.reads + node.writes)], set(), ONE
    if isinstance(node, Group):
        storages, rows = [storage for storage in storages if storage not in node.private], node.rows
        launches = [launch for launch in node.launches if not launch.body.effects.multiplies]
        tables = {
            o.storage for n in launches for o in n.operands if o.role.part == "whole" and o.storage.dims[1:]
        }

    def count(rows: int, *sizes: int) -> int:
        total, given = 0, iter(sizes)
        for storage in storages:
            shape = [next(given) for _ in storage.dims]
            shape = [min(shape[0], rows), *shape[1:]] if storage in tables else shape
            total += math.prod(shape) * np.dtype(storage.dtype).itemsize
        return total

    return count, (rows, *(dim for storage in storages for dim in storage.dims))
