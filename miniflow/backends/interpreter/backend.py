"""Runs the CPU's kernels in Python: slowly, but with `print`, and with every access tested."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from miniflow import backends
from miniflow.backends.backend import FAILURE, RESUME, Backend, Frame
from miniflow.backends.interpreter import emit
from miniflow.backends.interpreter.memory import Memory, Watch
from miniflow.backends.interpreter.schedule import WatchedRoutine, WatchedSchedule, unfuse
from miniflow.compiler.graph import Graph
from miniflow.compiler.nodes import Call, Task, Wave, loop_spans
from miniflow.core.device import CPU, Device
from miniflow.core.errors import DeviceError, MiniflowError
from miniflow.jit.language import SharedOut
from miniflow.jit.tensor import Storage
from miniflow.jit.tree import Buffer, Routine


def _unwatched(graph: Graph) -> set[Storage]:
    """The storages that count as written, since a tape cannot tell.

    It sees neither what Python writes, nor that a task in a loop goes on filling the same tensor.
    """
    storages = {storage for node in graph.nodes if isinstance(node, Call) for storage in node.writes}
    for start, end in loop_spans(graph.nodes):
        tasks = (task for node in graph.nodes[start:end] if isinstance(node, Wave) for task in node.tasks)
        operands = (operand for task in tasks if task.group for operand in task.group.operands)
        storages.update(operand.storage for operand in operands if operand.role is SharedOut)
    return storages


def refuse_calls(graph: Graph) -> Graph:
    if any(isinstance(node, Call) for node in graph.nodes):
        raise DeviceError("it calls Python, which expects the device's own arrays")
    return graph


class Interpreter(Backend):
    """It runs the kernels that are registered for one kind of device, in the host's memory."""

    schedule = WatchedSchedule

    def __init__(self, kind: str = "cpu") -> None:
        self.device, self.passes = CPU, (unfuse,)
        if kind != "cpu":
            self.device, self.passes = Device(), (unfuse, refuse_calls)
            self.device.kind = kind
        self.first_user: dict[Storage, Task] = {}  # in a plan, the task that finds it all unwritten
        self.written: dict[Storage, np.ndarray] = {}  # a flag for each element
        self.unwatched: set[Storage] = set()

    def for_plan(self, graph: Graph) -> Backend:
        interpreter = Interpreter(self.device.kind)
        interpreter.unwatched = _unwatched(graph)
        return interpreter

    def source(self, routine: Routine) -> str:
        assert isinstance(routine, WatchedRoutine)
        return emit.source(routine)

    def tape(self, waves: Sequence[Wave], frame: Frame) -> Callable[[], object]:
        """The routines that compute sizes hold no body, and are left to the CPU's back end."""
        runners: list[Callable[[], object]] = []
        for watched, alike in groupby(waves, lambda wave: isinstance(wave.tasks[0].routine, WatchedRoutine)):
            if watched:
                runners += [TaskRunner(self, task, frame) for wave in alike for task in wave.tasks]
            else:
                runners.append(backends.find("cpu").tape([*alike], frame))
        return Tape(runners, frame)

    def written_of(self, storage: Storage, task: Task, size: int) -> np.ndarray:
        if storage.kind not in ("temporary", "result") or storage in self.unwatched:
            return np.ones(size, bool)
        known = np.zeros(0, bool) if self.first_user[storage] is task else self.written[storage]
        self.written[storage] = np.pad(known, (0, size - len(known))) if size > len(known) else known
        return self.written[storage]


class TaskRunner:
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
    def __init__(self, runners: list[Callable[[], object]], frame: Frame) -> None:
        self.runners, self.words, self.next = runners, frame.memory, 0

    def __call__(self) -> None:
        """Unlike other back ends, this one can fail while it changes the state, so it must undo that."""
        watched = [runner for runner in self.runners if isinstance(runner, TaskRunner)]
        try:
            for number in range(self.next if self.words[RESUME] else 0, len(self.runners)):
                self.runners[number]()
                if self.words[FAILURE]:
                    self.next = number  # the CPU's tape then resumes within itself
                    return
        except BaseException:
            for values, before in reversed([change for runner in watched for change in runner.state]):
                values[:] = before
            raise
        finally:
            for runner in watched:
                runner.state.clear()
