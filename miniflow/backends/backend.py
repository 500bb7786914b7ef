"""What a device's back end provides."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from miniflow.compiler import lowering
from miniflow.compiler.graph import Graph, Pass
from miniflow.compiler.nodes import Group, Task, Wave
from miniflow.compiler.schedule import Schedule
from miniflow.core.device import Device
from miniflow.core.dtypes import Array
from miniflow.jit.tree import Routine

# A frame's first words: the code of a failed `require` and its two values, then where a tape stopped.
FAILURE, RESUME, HEADER = 0, 3, 4


class Frame(Protocol):
    """One block of int64 words, which holds every size, address and number that a plan's tasks take."""

    # A failure's code is an index into these. Its handler gets its two values, and raises or lets it go on.
    handlers: list[Callable[[int, int], object]]

    @property
    def memory(self) -> memoryview: ...

    def slots(self, task: Task) -> Sequence[int]:
        """The words that hold a task's chunks, its work, and then each of its sources."""
        ...


@dataclass(eq=False)
class HostWave(Wave):
    """Its tasks compute or test sizes. Each is one chunk, and runs on the CPU whatever the plan's device."""


@dataclass(frozen=True)
class Transfer:
    """A feed or offsets, by the words of the frame that describe it."""

    source: int  # its address on the host, or 0 if it is on the device already
    target: int  # where its address on the device belongs
    axes: tuple[int, ...]
    item_size: int
    is_offsets: bool  # then there is one more element than `axes` says


@dataclass(eq=False)
class Upload:
    """Part of a tape that sends arrays to a device whose arrays are not NumPy's."""

    items: list[Transfer]
    block: Array = None  # in which the back end has put them


@dataclass(eq=False)
class While:
    """Part of a tape that is played again and again, for as long as a word of the frame is not 0."""

    word: int
    waves: "Sequence[Command]"


Command: TypeAlias = Wave | Upload | While


def waves_in(commands: Iterable[Command]) -> Iterator[Wave]:
    for command in commands:
        if isinstance(command, While):
            yield from waves_in(command.waves)
        elif isinstance(command, Wave):
            yield command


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

    def for_plan(self, graph: Graph) -> "Backend":
        """The back end that makes the tapes of this compiled graph. Override it if these share anything."""
        return self

    def tape(self, waves: Sequence[Wave], frame: Frame) -> Callable[[], object]:
        """A function that runs these waves in turn, up to the first failure, which it leaves in the frame.

        Its next call must resume after the task that failed.
        """
        raise NotImplementedError

    def start(self) -> list[Callable[[], object]]:
        """The functions that a run must call before any of the tapes."""
        return []

    def wait(self) -> list[Callable[[], object]]:
        """The functions to call before the frame shows the failures of the tapes made so far."""
        return []
