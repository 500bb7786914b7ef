"""A fork waits for other threads' runs, or its child would inherit a locked scope and half a step."""

import os
import threading
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

# Hooks run last first, and a run takes its scope's lock before the cache's, so the cache's hook comes first.
import miniflow.backends.cache  # noqa: F401

_executors: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
_forker = threading.local()


def wait_for(executor: Any) -> None:
    _executors[executor] = None


def _pause() -> None:
    _forker.locks = ExitStack()
    for reference in _executors.keyrefs():  # a list, so other threads may go on making executors
        if executor := reference():
            _forker.locks.enter_context(executor.scope.lock)


def _resume() -> None:
    _forker.locks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
