"""Runs tasks on the CPU: a whole tape of them in one native call, without the GIL."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import partial

from miniflow.backends.backend import FAILURE, Backend, Command, Frame, While, waves_in
from miniflow.backends.cpu import machine_code, pool, tape
from miniflow.backends.cpu.intrinsics import of_address
from miniflow.backends.cpu.schedule import CpuSchedule
from miniflow.compiler.nodes import Wave
from miniflow.core.device import CPU
from miniflow.jit.tree import Routine


class CpuBackend(Backend):
    device = CPU
    schedule = CpuSchedule
    runs_loops = True

    def source(self, routine: Routine) -> str:
        return machine_code.source(routine)

    def tape(self, waves: Sequence[Wave | While], frame: Frame) -> Callable[[], object]:
        codes = machine_code.load(task.routine for wave in waves_in(waves) for task in wave.tasks)
        words = [pool.handle(), ctypes.addressof(ctypes.c_char.from_buffer(frame.memory))]
        words += [0] * (tape.TASKS // 8 - len(words))
        slots = []

        def record(wave: Command) -> None:
            if isinstance(wave, While):
                start = len(words)
                words.extend((tape.JUMP, wave.word, 0))
                for inner in wave.waves:
                    record(inner)
                words.extend((tape.JUMP, FAILURE, 8 * (start - len(words))))  # FAILURE is 0 while a tape runs
                words[start + tape.DISTANCE // 8] = 8 * (len(words) - start)
                return
            assert isinstance(wave, Wave)
            for index, task in enumerate(wave.tasks):
                slots.append(array("q", frame.slots(task)))
                words.extend(
                    (codes[task.routine].address, slots[-1].buffer_info()[0], len(wave.tasks) - index)
                )

        for wave in waves:
            record(wave)
        play = ctypes.CFUNCTYPE(None)(machine_code.load_own(of_address, tape.play).address)
        call = partial(play, (ctypes.c_int64 * (len(words) + 1))(*words))
        vars(call)["keeps_alive"] = slots, codes, frame.memory
        return call


CPU_BACKEND = CpuBackend()
