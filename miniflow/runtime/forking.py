"""A fork waits for other threads' updates, or its child would inherit a locked scope and half a step."""

import os
import threading
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

# A fork must take locks in the order that a run does: the scope's, and then the cache's. Python calls the
# newest hook first, so the cache must register its own before this module does.
import miniflow.backends.cache  # noqa: F401

_executors: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
_forker = threading.local()  # what the forking thread holds


def wait_for(executor: Any) -> None:
    """From now on, a fork waits for the lock of this executor's scope."""
    _executors[executor] = None


def _pause() -> None:
    _forker.locks, _forker.scopes = ExitStack(), []
    for reference in _executors.keyrefs():  # a list, so other threads may go on making executors
        if executor := reference():
            _forker.scopes.append(scope := executor.scope)
            _forker.locks.enter_context(scope.lock)


def _resume() -> None:
    _forker.scopes.clear()
    _forker.locks.close()


def _resume_in_child() -> None:
    for scope in _forker.scopes:
        scope.runs.forget_other_threads()
    _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume_in_child)
