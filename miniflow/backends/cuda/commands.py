"""Writes a plan's waves as the commands that `tape.py` plays. They take their arguments from the frame."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from miniflow.backends.backend import FAILURE, Command, Frame, HostWave, Upload, While, waves_in
from miniflow.backends.cpu import machine_code
from miniflow.backends.cpu.intrinsics import of_address
from miniflow.backends.cuda import driver, nvrtc, tape
from miniflow.backends.cuda.device import Gpu, Pinned
from miniflow.backends.cuda.schedule import TeamRoutine
from miniflow.compiler.nodes import Task, in_commit
from miniflow.jit.tree import Routine


@functools.cache
def _player() -> machine_code.Code:
    routine = of_address(tape.play)
    return machine_code.load([routine])[routine]


class Record:
    """Words that native code reads and writes, indexed by their offsets in bytes."""

    def __init__(self, fields: Mapping[int, int], end: int, rest: Iterable[int]) -> None:
        """Fields that are not given are 0. From the offset `end` on come the `rest`, and then a 0."""
        self.words = array("q", [*(fields.get(offset, 0) for offset in range(0, end, 8)), *rest, 0])
        self.address = self.words.buffer_info()[0]

    def __getitem__(self, offset: int) -> int:
        return self.words[offset // 8]

    def __setitem__(self, offset: int, value: int) -> None:
        self.words[offset // 8] = value


def _record(*words: int) -> Record:
    return Record({}, 0, words)


class Queue:
    """What a plan's tapes share: the stream, an event, and the status of a failed `require`.

    The status is on the GPU, where later kernels see it and do nothing.
    """

    def __init__(self, gpu: Gpu, frame: Frame) -> None:
        self.gpu, self.handlers, self.slots = gpu, frame.handlers, frame.slots
        self.frame = ctypes.addressof(ctypes.c_char.from_buffer(frame.memory))
        self.event = gpu.xp.cuda.Event(disable_timing=True)
        self.status, report = gpu.allocate(tape.STATUS_SIZE), Pinned(gpu, tape.STATUS_SIZE, self.event)
        functions = [driver.library()[name] for name in driver.FUNCTIONS]
        functions += [ctypes.CDLL(None)[name] for name in tape.C_FUNCTIONS]
        fields = {
            tape.FRAME: self.frame,
            tape.STATUS: gpu.address(self.status),
            tape.REPORT: report.address,
            tape.UNREAD: True,  # so the first run clears it
            tape.EVENT: self.event.ptr,
            tape.WAITS: 1,
            tape.FAULT: self.handler(partial(_raise_fault, gpu.name)),
        }
        addresses = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
        self.record = Record(fields, tape.FUNCTIONS, addresses)
        self._pointed_to = self.record, frame.memory, self.event, self.status, report
        self.wait = self._playing([_record(tape.READ_REPORT)])
        self.in_commit = False  # whether the launches written so far have reached it
        self._sources: dict[Routine, str] = {}

    def word(self, slot: int) -> int:
        return self.frame + 8 * slot

    def handler(self, handle: Callable[[int, int], object]) -> int:
        """The failure code by which a tape stops to have this function called."""
        self.handlers.append(handle)
        return len(self.handlers) - 1

    def start(self) -> None:
        record, stream = self.record, self.gpu.stream
        record[tape.STREAM] = stream.ptr
        if record[tape.UNREAD]:
            self.status.data.memset_async(0, tape.STATUS_SIZE, stream)
            record[tape.UNREAD] = False

    def tape(self, waves: Sequence[Command], source: Callable[[Routine], str]) -> Callable[[], object]:
        on_host = (wave for wave in waves_in(waves) if isinstance(wave, HostWave))
        codes = machine_code.load(task.routine for wave in on_host for task in wave.tasks)
        commands, launches = list[Record](), list[Launch]()

        def write(command: Command) -> None:
            match command:
                case While(word, step):
                    first = len(commands)
                    commands.append(leave := _record(tape.JUMP, self.word(word), 0))
                    for part in step:
                        write(part)
                    commands.append(_record(tape.JUMP, self.word(FAILURE), first))  # 0 while a tape runs
                    leave[tape.TARGET] = len(commands)
                case Upload():
                    commands.append(Staging(self, command))
                case HostWave(tasks):
                    for task in tasks:
                        _, _, *sources = self.slots(task)
                        commands.append(_record(tape.HOST_TASK, codes[task.routine].address, *sources))
                case _:
                    for task in command.tasks:
                        if task.routine not in self._sources:
                            self._sources[task.routine] = source(task.routine)
                        launches.append(Launch(self, task, self._sources[task.routine]))
                        commands.append(launches[-1])

        # The report follows the last kernel that can fail, so a run need not wait for its commit.
        fallible = [any(task.failures for wave in waves_in([w]) for task in wave.tasks) for w in waves]
        for index, command in enumerate(waves):
            write(command)
            if fallible[index] and not any(fallible[index + 1 :]):
                commands.append(_record(tape.SEND_REPORT))
        load(self.gpu, [launch for launch in launches if not launch.is_lazy])
        return self._playing(commands, codes)

    def _playing(self, commands: list[Record], *needs: object) -> Callable[[], object]:
        words = [self.record.address, *(command.address for command in commands), 0]
        call = partial(ctypes.CFUNCTYPE(None)(_player().address), (ctypes.c_int64 * len(words))(*words))
        vars(call)["keeps_alive"] = commands, needs, self._pointed_to
        return call


def _raise_fault(device: str, code: int, _: int) -> None:
    raise driver.error_of(device, code, driver.describe(code))


class Launch(Record):
    """The launch of a task's kernel. A kernel that few runs need is compiled by the first that does."""

    def __init__(self, queue: Queue, task: Task, source: str) -> None:
        routine, (chunks, _, *given) = task.routine, map(queue.word, queue.slots(task))
        assert isinstance(routine, TeamRoutine)
        words = dict(zip(routine.parameters, given, strict=True))
        self.source = source
        self.module: nvrtc.Module | None = None
        # The commit is never lazy: if it stopped for Python, Ctrl-C could leave it half launched.
        queue.in_commit |= in_commit(task)
        self.is_lazy = bool(routine.guards) and not queue.in_commit
        self.team = _record(routine.team.constant or 0)
        self.arguments = _record(queue.record.address + tape.STATUS, chunks, *given)
        gpu = queue.gpu
        fields = {
            tape.KIND: tape.LAUNCH,
            tape.HANDLER: queue.handler(lambda *_: load(gpu, [self])) if self.is_lazy else 0,
            tape.CHUNKS_WORD: chunks,
            tape.TEAM_WORD: words.get(routine.team, self.team.address),
            tape.CAN_FAIL: bool(task.failures),
            tape.ARGUMENTS: self.arguments.address,
        }
        guards = (word for size, truth in routine.guards for word in (words[size], truth))
        super().__init__(fields, tape.GUARDS, guards)


def load(gpu: Gpu, launches: list[Launch]) -> None:
    for launch, module in zip(launches, nvrtc.load(gpu, [each.source for each in launches]), strict=True):
        launch.module, launch[tape.KERNEL] = module, module.loaded.get_function("body").ptr


class Staging(Record):
    """An upload, with pinned memory on the host and as much on the GPU."""

    def __init__(self, queue: Queue, upload: Upload) -> None:
        self.gpu, self.event, self.upload, word = queue.gpu, queue.event, upload, queue.word
        self.items = [
            _record(
                word(item.source), word(item.target), item.is_offsets, item.item_size, *map(word, item.axes)
            )
            for item in upload.items
        ]
        fields = {tape.KIND: tape.UPLOAD, tape.HANDLER: queue.handler(self.reserve), tape.MOST: -1}
        super().__init__(fields, tape.ITEMS, (item.address for item in self.items))

    def reserve(self, size: int, _: int) -> None:
        self[tape.MOST], self[tape.SENT], self[tape.SENT_AFTER] = -1, 0, 0  # until the memory is there
        most = size + size // 4 + 512
        self.pinned, self.upload.block = Pinned(self.gpu, most, self.event), self.gpu.allocate(most)
        self[tape.PINNED], self[tape.BLOCK] = self.pinned.address, self.gpu.address(self.upload.block)
        self[tape.LEAST], self[tape.MOST] = most // 8 if most > 2**20 else 0, most
