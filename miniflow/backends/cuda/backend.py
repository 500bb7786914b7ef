"""Runs tasks on a GPU. Launches take their arguments straight from the frame."""

from __future__ import annotations

import ctypes
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from miniflow.backends.backend import RESUME, Backend, Frame
from miniflow.backends.cuda import emit, nvrtc, waves
from miniflow.backends.cuda.device import Gpu, Pinned
from miniflow.backends.cuda.schedule import TeamRoutine, TeamSchedule, split_groups
from miniflow.backends.cuda.teams import FAN, teams_in_block
from miniflow.compiler.nodes import Task, Wave
from miniflow.jit import printer
from miniflow.jit.tree import Routine

STATUS = RESUME  # the words of the frame's header that report a failure
STRIDES = array("q", [FAN**power for power in range(6)])  # of the passes of a finish
Arguments = tuple[Any, ...]  # of cuLaunchKernel


class CudaBackend(Backend):
    device: Gpu
    passes = (split_groups,)
    schedule = TeamSchedule
    gather_waves = staticmethod(waves.gather_waves)
    runs_loops = True

    def __init__(self, gpu: Gpu) -> None:
        self.device = gpu
        self.status: Status | None = None
        self.unreported = False  # whether a tape that can fail has been made since the last wait
        self._sources: dict[Routine, str] = {}

    def for_plan(self) -> Backend:
        return CudaBackend(self.device)

    def source(self, routine: Routine) -> str:
        assert isinstance(routine, TeamRoutine)
        printer.verify(routine)
        return emit.source(routine)

    def tape(self, waves: Sequence[Wave], frame: Frame) -> Callable[[], object]:
        first, tasks = self.status is None, [task for wave in waves for task in wave.tasks]
        self.status = self.status or Status(self.device, frame.memory)
        self._sources |= {r: self.source(r) for r in {task.routine for task in tasks} - self._sources.keys()}
        functions = [Function(task, self._sources[task.routine], frame, self.status) for task in tasks]
        tape = Tape(self.device, functions, self.status, first)
        self.unreported |= bool(tape.fallible)
        return tape

    def wait(self) -> list[Callable[[], object]]:
        unreported, self.unreported = self.unreported, False
        return [self.status.read] if self.status and unreported else []


class Status:
    """A plan's report of a failed `require`. It is on the GPU, where later kernels see it and do nothing."""

    def __init__(self, gpu: Gpu, frame: memoryview) -> None:
        self.frame = frame
        self.words = gpu.xp.zeros(STATUS, np.int64)
        self.address = ctypes.c_int64(gpu.address(self.words))
        self.pinned = Pinned(gpu, self.words.nbytes)
        self.report = self.pinned.bytes.view(np.int64)
        self.clean = True  # whether the words are known to be zero
        self.failed = False  # whether they are known not to be

    def clear(self, stream: Any) -> None:
        self.words.data.memset_async(0, self.words.nbytes, stream)
        self.clean, self.failed = True, False

    def send(self, stream: Any) -> None:
        self.words.data.copy_to_host_async(self.pinned.address, self.words.nbytes, stream)
        self.pinned.copied.record(stream)

    def read(self) -> None:
        """Wait for the last kernel that can fail, though not for those behind it."""
        self.pinned.copied.synchronize()
        if self.report[0]:
            self.failed = True
            self.frame[:STATUS] = array("q", self.report.tolist())
        else:
            self.clean = True


class Function:
    """A task's kernels, with pointers to the words that hold their arguments."""

    def __init__(self, task: Task, source: str, frame: Frame, status: Status) -> None:
        routine, (self.chunks, _, *given) = task.routine, frame.slots(task)
        assert isinstance(routine, TeamRoutine)
        slots = dict(zip(routine.parameters, given, strict=True))
        self.frame, self.slices = frame.memory, routine.slices
        self.team, self.team_slot = routine.team.constant, slots.get(routine.team, 0)
        self.guards = [(slots[size], truth) for size, truth in routine.guards]
        self.source, self.can_fail, self.has_finish = source, bool(task.failures), bool(routine.finish)
        self.body = self.finish = 0  # handles, once it is loaded
        base = ctypes.addressof(ctypes.c_char.from_buffer(self.frame))
        self._pointers = [  # for each stride
            array(
                "q",
                [ctypes.addressof(status.address), base + 8 * self.chunks, STRIDES.buffer_info()[0] + 8 * i]
                + [base + 8 * slot for slot in given],
            )
            for i in range(len(STRIDES) if routine.finish else 1)
        ]
        self.arguments = [pointers.buffer_info()[0] for pointers in self._pointers]

    def has_work(self) -> bool:
        return not self.guards or any(bool(self.frame[slot]) == truth for slot, truth in self.guards)

    def link(self, module: nvrtc.Module) -> None:
        self._module = module
        self.finish = module.loaded.get_function("finish").ptr if self.has_finish else 0
        self.body = module.loaded.get_function("body").ptr

    def launches(self, stream: int) -> list[Arguments]:
        chunks, team = self.frame[self.chunks], self.team or self.frame[self.team_slot]
        rows = teams_in_block(team)
        rest = 1, 1, team, rows, 1, 0, stream  # the grid's y and z, the block, dynamic shared memory
        launches: list[Arguments] = [(self.body, -(-chunks // rows), *rest, self.arguments[0], 0)]
        if self.finish and (chunks > 1 or self.slices):
            for stride, arguments in zip(STRIDES, self.arguments, strict=True):
                teams = -(-chunks // stride)
                teams = max(teams, (teams - 1) // FAN * FAN + self.slices)
                launches.append((self.finish, -(-teams // rows), *rest, arguments, 0))
                if stride * FAN >= chunks:
                    break
        return launches


class Tape:
    def __init__(self, gpu: Gpu, functions: list[Function], status: Status, first: bool) -> None:
        self.gpu, self.status, self.first = gpu, status, first
        cut = max((index + 1 for index, function in enumerate(functions) if function.can_fail), default=0)
        self.fallible, self.safe = functions[:cut], functions[cut:]  # the commit is always among the safe
        self.launch = gpu.xp.cuda.driver.launchKernel
        self.load([function for function in functions if not function.guards])

    def load(self, functions: list[Function]) -> None:
        modules = nvrtc.load(self.gpu, [function.source for function in functions])
        for function, module in zip(functions, modules, strict=True):
            function.link(module)

    def __call__(self) -> None:
        stream, status = self.gpu.stream, self.status
        if status.failed or (self.first and not status.clean):
            status.clear(stream)
        if self.fallible:
            status.clean = False
            self.play(self.fallible, stream.ptr)
            status.send(stream)
        self.play(self.safe, stream.ptr)

    def play(self, functions: list[Function], stream: int) -> None:
        functions = [function for function in functions if function.has_work()]
        if unloaded := [function for function in functions if not function.body]:
            self.load(unloaded)
        launches = [launch for function in functions for launch in function.launches(stream)]
        # No Python code runs inside this line, so Ctrl-C cannot leave a commit half launched.
        deque(starmap(self.launch, launches), 0)
