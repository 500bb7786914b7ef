"""Runs tasks on a GPU: a whole tape of them is queued by one native call, without the GIL."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from miniflow.backends.backend import Backend, Command, Frame
from miniflow.backends.cuda import emit, waves
from miniflow.backends.cuda.commands import Queue
from miniflow.backends.cuda.device import Gpu
from miniflow.backends.cuda.schedule import TeamRoutine, TeamSchedule, split_groups
from miniflow.compiler.graph import Graph
from miniflow.jit.tree import Routine


class CudaBackend(Backend):
    device: Gpu
    passes = (split_groups,)
    schedule = TeamSchedule
    gather_waves = staticmethod(waves.gather_waves)
    runs_loops = True

    def __init__(self, gpu: Gpu) -> None:
        self.device = gpu
        self._queue: Queue | None = None

    def for_plan(self, graph: Graph) -> Backend:
        return CudaBackend(self.device)

    def source(self, routine: Routine) -> str:
        assert isinstance(routine, TeamRoutine)
        return emit.source(routine)

    def tape(self, waves: Sequence[Command], frame: Frame) -> Callable[[], object]:
        self._queue = self._queue or Queue(self.device, frame)
        return self._queue.tape(waves, self.source)

    def start(self) -> list[Callable[[], object]]:
        return [self._queue.start] if self._queue else []

    def wait(self) -> list[Callable[[], object]]:
        return [self._queue.wait] if self._queue else []
