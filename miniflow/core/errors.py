"""The errors that miniflow raises on purpose."""

import difflib
from collections.abc import Iterable
from typing import Self


class MiniflowError(Exception):
    """Base of every deliberate error. Each subclass is also the fitting built-in."""

    _located = False

    def __str__(self) -> str:  # KeyError would quote the message
        return " ".join(map(str, self.args))

    def at(self, place: object) -> Self:
        """Prefix the message with the op or feed it concerns, unless an inner caller already has."""
        if not self._located and place is not None:
            self.args, self._located = (f"{place}: {self}",), True
        return self


class InvalidError(MiniflowError, ValueError):
    """A shape, LoD, attribute or other value that cannot be used."""


class WrongTypeError(MiniflowError, TypeError, ValueError):
    """An argument of the wrong type, or data of the wrong dtype."""


class OutOfRangeError(MiniflowError, IndexError, ValueError):
    """An id or index outside its tensor."""


class NotFoundError(MiniflowError, KeyError, ValueError):
    """An unknown name, or a missing feed, parameter or kernel."""


class DeviceError(MiniflowError, RuntimeError):
    """A device that is absent or cannot do the work."""


class OutOfMemoryError(MiniflowError, MemoryError):
    """A tensor that does not fit on its device."""


class KernelError(MiniflowError, RuntimeError):
    """An exception from a kernel's own code, which is its `__cause__`."""


class CompileError(MiniflowError, ValueError):
    """A `jit` body that the kernel language cannot express."""


def blamed(error: Exception, place: object) -> MiniflowError:
    """Any exception from an op's code, as an error that names the op."""
    if isinstance(error, MiniflowError):
        return error.at(place)
    wrapper = (OutOfMemoryError if isinstance(error, MemoryError) else KernelError)(
        f"{type(error).__name__}: {error}"
    )
    wrapper.__cause__ = error
    return wrapper.at(place)


def not_found(kind: str, name: object, known: Iterable[str]) -> NotFoundError:
    """An error for an unknown name that suggests the nearest known one."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    if near := difflib.get_close_matches(str(name).lower(), by_lower, n=1):
        hint = f"; did you mean {by_lower[near[0]]!r}?"
    else:
        hint = f"; there are: {', '.join(by_lower.values())}" if 0 < len(by_lower) <= 12 else ""
    return NotFoundError(f"no {kind} named {name!r}{hint}")
