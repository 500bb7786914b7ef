"""How a plan runs a loop: on its tape if the back end and the step allow, and else from Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from miniflow.backends.backend import FAILURE
from miniflow.compiler.nodes import Loop, Repeat
from miniflow.core.dims import as_dim
from miniflow.runtime.frame import Frame
from miniflow.runtime.sizes import native_assignment


@dataclass
class Repeated:
    """Actions that a run repeats for as long as a word of the frame is not 0."""

    word: int
    actions: list[Any]


def _all(steps: int) -> int:
    return steps


def _time(left: int, steps: int, backward: int) -> int:
    return left if backward else steps - left + 1


def _left_after(left: int, more: int) -> int:
    return left - 1 if more else 0


def loop_actions(frame: Frame, loop: Loop, step: list[Any], end: Repeat) -> list[Any]:
    """The actions that repeat a step. A word of the frame counts the steps that are left."""
    left = frame.word()
    time = native_assignment(frame, frame.slot(loop.time), _time, [left, loop.steps, as_dim(loop.backward)])
    return [
        native_assignment(frame, left, _all, [loop.steps]),
        Repeated(left, [time, *step, native_assignment(frame, left, _left_after, [left, end.more])]),
    ]


def repeat_calls(frame: Frame, word: int, calls: Sequence[Callable[[], object]]) -> None:
    """Run a loop from Python. It handles failures itself, since its caller would restart the whole step."""
    words = frame.words
    while words[word]:
        for call in calls:
            call()
            while words[FAILURE]:
                frame.handle_failure()
                call()
