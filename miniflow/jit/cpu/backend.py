"""Runs kernels on the CPU: a whole tape of them in one native call, without the GIL."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import partial

from miniflow.core.dims import ONE, Dim, as_dim
from miniflow.jit.backend import Backend, Bound
from miniflow.jit.cpu import native, pool
from miniflow.jit.cpu.maths import MATHS
from miniflow.jit.lowering import Lowering
from miniflow.jit.steps import WIDE, Group

CHUNK_WORK = 32768  # elements that make a chunk worth another thread's while
MAX_CHUNKS = 64


def _chunks(rows: int, sequences: int, width: int, cost: int, least_rows: int) -> int:
    items = rows + sequences
    return max(1, min(items * width * cost // CHUNK_WORK, items // least_rows, MAX_CHUNKS))


class CpuBackend(Backend):
    lowering = Lowering
    maths = MATHS
    sum_block = 2048

    def __init__(self) -> None:
        self.workers = pool.threads()

    def chunks(self, group: Group) -> Dim:
        rows, operands = group.rows, group.operands
        widths = [operand.tensor.width for operand in operands if operand.role.part != "whole"]
        width = max(widths, key=lambda dim: (dim.size is None, dim.size), default=ONE)
        # A narrow row costs about as much as a full vector, unless a loop runs across rows.
        by_row = any(launch.kind != "span" for launch in group.launches)
        if by_row and width.size is not None and width.size < WIDE:
            width = as_dim(WIDE)
        cost = min(len(operands), 8) // 2 + 1
        least_rows = 8 if any(operand.role.sums for operand in operands) else 1
        sequences = rows.parent if group.items == "sequences" else as_dim(0)
        return rows.derive(_chunks, rows, sequences, width, as_dim(cost), as_dim(least_rows))

    def tape(self, kernels: Sequence[Bound], frame: memoryview) -> Callable[[], object]:
        slots = [array("q", bound.slots) for bound in kernels]
        tape = [pool.handle(), ctypes.addressof(ctypes.c_char.from_buffer(frame))]
        for bound, indices in zip(kernels, slots, strict=True):
            tape += native.load("kernel", bound.kernel), indices.buffer_info()[0], bound.chunks
        play = partial(ctypes.CFUNCTYPE(None)(native.load("play")), (ctypes.c_int64 * (len(tape) + 1))(*tape))
        vars(play)["keeps_alive"] = slots, frame
        return play
