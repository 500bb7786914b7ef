"""What an op's body declares beyond its return value, collected while it runs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING

from miniflow.core.errors import InvalidError, MiniflowError

if TYPE_CHECKING:
    from miniflow.core.dims import Dim
    from miniflow.core.variable import Variable


def user_line() -> str:
    """The file and line of the nearest caller outside miniflow."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("miniflow."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@dataclass(eq=False)
class Inference:
    """One use of an op: where the user built it, and what each run must check for it."""

    type: str
    location: str = field(default_factory=user_line)
    agreements: list[tuple[Dim, Dim]] = field(default_factory=list)
    checks: list[Dim] = field(default_factory=list)
    side_outputs: dict[str, Variable] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.type} (built at {self.location})"

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Collect declarations here, and name this op in the errors raised meanwhile."""
        token = current_inference.set(self)
        try:
            yield
        except MiniflowError as error:
            error.at(self)
            raise
        finally:
            current_inference.reset(token)


current_inference: ContextVar[Inference | None] = ContextVar("current_inference", default=None)


def side_outputs(**slots: Variable) -> None:
    """Give the op being inferred more outputs, which `append_op` returns but a plain call does not."""
    if inference := current_inference.get():
        inference.side_outputs.update(slots)


_restoring: ContextVar[bool] = ContextVar("restoring", default=False)


@contextmanager
def restoring() -> Iterator[None]:
    """Infer operations that were built before, from a file or a pickle."""
    token = _restoring.set(True)
    try:
        yield
    finally:
        _restoring.reset(token)


def refuse_mistake(message: str) -> None:
    """Refuse a call that could run, but is hardly what was meant. A saved program with one still opens."""
    if not _restoring.get():
        raise InvalidError(message)
