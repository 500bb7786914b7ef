"""Runs tasks on the CPU: a whole tape of them in one native call, without the GIL."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import partial

from miniflow.backends.backend import Backend, Frame
from miniflow.backends.cpu import machine_code, pool, tape
from miniflow.backends.cpu.intrinsics import of_address
from miniflow.backends.cpu.schedule import CpuSchedule
from miniflow.compiler.nodes import Wave
from miniflow.core.device import CPU
from miniflow.jit.tree import Routine


class CpuBackend(Backend):
    device = CPU
    schedule = CpuSchedule

    def source(self, routine: Routine) -> str:
        return machine_code.source(routine)

    def tape(self, waves: Sequence[Wave], frame: Frame) -> Callable[[], object]:
        codes = machine_code.load(task.routine for wave in waves for task in wave.tasks)
        words = [pool.handle(), ctypes.addressof(ctypes.c_char.from_buffer(frame.memory))]
        words += [0] * (tape.TASKS // 8 - len(words))
        slots = []
        for wave in waves:
            for index, task in enumerate(wave.tasks):
                slots.append(array("q", frame.slots(task)))
                words += codes[task.routine].address, slots[-1].buffer_info()[0], len(wave.tasks) - index
        play = ctypes.CFUNCTYPE(None)(machine_code.load_own(of_address, tape.play).address)
        call = partial(play, (ctypes.c_int64 * (len(words) + 1))(*words))
        vars(call)["keeps_alive"] = slots, codes, frame.memory
        return call


CPU_BACKEND = CpuBackend()
