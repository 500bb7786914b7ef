"""What a device's back end provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from miniflow.compiler import lowering
from miniflow.compiler.graph import Pass
from miniflow.compiler.nodes import Group, Task, Wave
from miniflow.compiler.schedule import Schedule
from miniflow.core.device import Device
from miniflow.jit.tree import Routine

# A frame's first words: the code of a failed `require` and its two values, then where a tape stopped.
FAILURE, RESUME, HEADER = 0, 3, 4


class Frame(Protocol):
    """One block of int64 words, which holds every size, address and number that a plan's tasks take."""

    @property
    def memory(self) -> memoryview: ...

    def slots(self, task: Task) -> Sequence[int]:
        """The words that hold a task's chunks, its work, and then each of its sources."""
        ...


@dataclass(eq=False)
class While:
    """Part of a tape that is played again and again, for as long as a word of the frame is not 0."""

    word: int
    waves: "Sequence[Wave | While]"


class Backend:
    device: Device  # where its arrays live
    passes: Sequence[Pass] = ()  # its own, which get the groups just before they are lowered
    schedule: Callable[[Group], Schedule]
    gather_waves: Pass = staticmethod(lowering.gather_waves)  # puts its tasks in order
    # Whether its tapes take a `While`, and its schedule a group's `loop`. If not, Python drives the steps.
    runs_loops = False

    def source(self, routine: Routine) -> str:
        """The code that it generates for a routine."""
        raise NotImplementedError

    def for_plan(self) -> "Backend":
        """A back end for one plan's tapes, if these share anything."""
        return self

    def tape(self, waves: Sequence[Wave], frame: Frame) -> Callable[[], object]:
        """A function that runs these waves in turn, up to the first failure, which it leaves in the frame.

        On a device with NumPy arrays, its next call must resume after the task that failed.
        """
        raise NotImplementedError

    def wait(self) -> list[Callable[[], object]]:
        """What must be called before the frame shows the failures of the tapes made so far."""
        return []
