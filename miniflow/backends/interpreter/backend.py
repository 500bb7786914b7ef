"""Runs the CPU's kernels in Python: slowly, but with `print`, and with every access tested."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from itertools import groupby
from weakref import WeakSet

import numpy as np

from miniflow import backends
from miniflow.backends.backend import FAILURE, RESUME, Backend, Frame
from miniflow.backends.interpreter import emit
from miniflow.backends.interpreter.memory import Memory, Watch
from miniflow.backends.interpreter.schedule import WatchedRoutine, WatchedSchedule, unfuse
from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Call, Launch, Task, Wave, loop_spans, ungrouped
from miniflow.core.device import CPU, Device
from miniflow.core.errors import DeviceError, MiniflowError
from miniflow.jit.language import SharedOut
from miniflow.jit.tensor import Storage
from miniflow.jit.tree import Buffer, Routine

_unwatched: WeakSet[Storage] = WeakSet()  # what Python writes or a loop fills, which counts as written


def note_calls(graph: Graph) -> Graph:
    """A pass that changes nothing: tapes do not see the calls between them."""
    _unwatched.update(storage for node in graph.nodes if isinstance(node, Call) for storage in node.writes)
    return graph


def note_loops(graph: Graph) -> Graph:
    """Another: nor do they see that a task runs again, and goes on filling the same tensor."""
    for start, end in loop_spans(graph.nodes):
        for launch in (node for node in ungrouped(graph.nodes[start:end]) if isinstance(node, Launch)):
            _unwatched.update(o.storage for o in launch.operands if o.role is SharedOut)
    return graph


def refuse_calls(graph: Graph) -> Graph:
    if any(isinstance(node, Call) for node in graph.nodes):
        raise DeviceError("it calls Python, which expects the device's own arrays")
    return graph


class Interpreter(Backend):
    """It runs the kernels that are registered for one kind of device, in the host's memory."""

    schedule = WatchedSchedule

    def __init__(self, kind: str = "cpu") -> None:
        self.device, self.passes = CPU, (unfuse, note_loops, note_calls)
        if kind != "cpu":
            self.device, self.passes = Device(), (unfuse, note_loops, refuse_calls)
            self.device.kind = kind
        self.first_user: dict[Storage, Task] = {}  # in a plan: it finds a temporary or a result unwritten
        self.written: dict[Storage, np.ndarray] = {}

    def for_plan(self) -> Backend:
        return Interpreter(self.device.kind)

    def source(self, routine: Routine) -> str:
        assert isinstance(routine, WatchedRoutine)
        return emit.source(routine)

    def tape(self, waves: Sequence[Wave], frame: Frame) -> Callable[[], object]:
        """The routines that compute sizes hold no body, and are left to the CPU's back end."""
        steps: list[Callable[[], object]] = []
        for watched, alike in groupby(waves, lambda wave: isinstance(wave.tasks[0].routine, WatchedRoutine)):
            if watched:
                steps += [Step(self, task, frame) for wave in alike for task in wave.tasks]
            else:
                steps.append(backends.find("cpu").tape([*alike], frame))
        return Tape(steps, frame)

    def written_of(self, storage: Storage, task: Task, size: int) -> np.ndarray:
        if storage.kind not in ("temporary", "result") or storage in _unwatched:
            return np.ones(size, bool)
        known = np.zeros(0, bool) if self.first_user[storage] is task else self.written[storage]
        self.written[storage] = np.pad(known, (0, size - len(known))) if size > len(known) else known
        return self.written[storage]


class Step:
    """Runs one task."""

    def __init__(self, interpreter: Interpreter, task: Task, frame: Frame) -> None:
        assert isinstance(task.routine, WatchedRoutine)
        self.interpreter, self.task, self.routine, self.words = interpreter, task, task.routine, frame.memory
        self.run = emit.compiled(emit.source(task.routine))
        given = [*zip(task.routine.parameters, task.sources, frame.slots(task)[2:], strict=True)]
        self.numbers = [(p.dtype, slot) for p, _, slot in given if not isinstance(p, Buffer)]
        self.buffers = {p.name: (p, source, slot) for p, source, slot in given if isinstance(p, Buffer)}
        self.locals = {local.name: local for local in task.routine.locals}
        self.state: list[tuple[np.ndarray, np.ndarray]] = []  # that it has changed, and the values before
        for storage in task.reads:
            interpreter.first_user.setdefault(storage, task)

    def __call__(self) -> None:
        self.watch = Watch(self.routine.where, self.routine.reads_anything)
        numbers = [np.frombuffer(self.words, dtype, 1, 8 * slot)[0] for dtype, slot in self.numbers]
        numbers = [number if number.dtype.kind == "f" else int(number) for number in numbers]
        try:
            failure = self.run(self.watch, self.memory, *numbers)
        except MiniflowError as error:
            raise error.at(self.task.group and self.task.group.launches[0].operation) from None
        for slot, word in enumerate(failure or (), FAILURE):
            self.words[slot] = word

    def memory(self, name: str, size: int) -> Memory:
        if buffer := self.locals.get(name):
            values, written = np.empty(size, buffer.dtype), np.zeros(size, bool)
        else:
            buffer, source, slot = self.buffers[name]
            block = (ctypes.c_char * (size * np.dtype(buffer.dtype).itemsize)).from_address(self.words[slot])
            values, written = np.frombuffer(memoryview(block), buffer.dtype), np.ones(size, bool)
            if isinstance(source, Storage):
                written = self.interpreter.written_of(source, self.task, size)
                if source.kind == "state" and source in self.task.writes:
                    self.state.append((values, values.copy()))
        private = buffer in self.routine.private
        label = "a `local`" if private else f"`{self.routine.labels.get(buffer, 'out')}`"
        memory = Memory(self.watch, label, values, written, buffer in self.routine.shared)
        self.watch.private += [memory] * private
        return memory


class Tape:
    def __init__(self, steps: list[Callable[[], object]], frame: Frame) -> None:
        self.steps, self.words, self.next = steps, frame.memory, 0

    def __call__(self) -> None:
        """Unlike other back ends, this one can fail while it changes the state, so it must undo that."""
        watched = [step for step in self.steps if isinstance(step, Step)]
        try:
            for number in range(self.next if self.words[RESUME] else 0, len(self.steps)):
                self.steps[number]()
                if self.words[FAILURE]:
                    self.next = number  # the CPU's tape then resumes within itself
                    return
        except BaseException:
            for values, before in reversed([change for step in watched for change in step.state]):
                values[:] = before
            raise
        finally:
            for step in watched:
                step.state.clear()
