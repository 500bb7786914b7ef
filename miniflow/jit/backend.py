"""What a device's back end provides to the lowering and to the plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from miniflow.core.cuda import Gpu
from miniflow.core.device import Device
from miniflow.core.dims import Dim
from miniflow.jit.steps import Group
from miniflow.jit.tree import Kernel

if TYPE_CHECKING:
    from miniflow.jit.lowering import Lowering

STATUS = 3  # the frame starts with the report of a failed `require`: its code, then two values


@dataclass
class Bound:
    """A kernel, and where in the frame its arguments are."""

    group: Group
    kernel: Kernel
    chunks: int  # the slot that holds the number of chunks
    slots: list[int]  # one for each parameter


class Backend(Protocol):
    maths: Mapping[str, Any]  # helpers that stand in for math functions
    sum_block: int  # how many terms a `lanes` loop adds plainly
    workers: int  # how many threads need scratch for a whole item; 0 keeps such values in memory

    @property
    def lowering(self) -> type[Lowering]: ...

    def arrange(self, steps: list[Any]) -> list[Any]:
        """A plan's steps, with their groups cut as suits the device."""
        return steps

    def chunks(self, group: Group) -> Dim:
        """How many shares the group's work is cut into. It depends on sizes alone, so sums are repeatable."""
        ...

    def tape(self, kernels: Sequence[Bound], frame: memoryview) -> Callable[[], object]:
        """A function that runs these kernels in turn, up to the first failure, which it leaves in the frame.

        The frame is int64 slots, holding sizes, addresses and the bits of numbers.
        """
        ...

    def wait(self) -> list[Callable[[], object]]:
        """What must be called before the frame shows the failures of the tapes made so far."""
        return []


def backend_of(device: Device) -> Backend:
    if isinstance(device, Gpu):
        from miniflow.jit.cuda.backend import CudaBackend

        return CudaBackend(device)
    from miniflow.jit.cpu.backend import CpuBackend

    return CpuBackend()
