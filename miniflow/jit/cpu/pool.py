"""The process's worker threads.

They are plain native threads that never take the GIL. No OpenMP or TBB runtime is involved, so there is
none to clash with BLAS or PyTorch, or to break in a forked child.
"""

import ctypes
import os

from miniflow.core.errors import InvalidError
from miniflow.jit import cache
from miniflow.jit.cpu import layout, native

_current = ctypes.c_int64(0)  # the pool's address. Tapes point here, so that a forked child can start anew.


def _python(name: str, *arguments: int) -> int:
    """Call a function of Python's C API, which has portable threads and locks."""
    types = [ctypes.c_void_p] * len(arguments)
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *types)((name, ctypes.pythonapi))(*arguments)


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _chosen_threads() -> int | None:
    for name in ("MINIFLOW_NUM_THREADS", "NUMBA_NUM_THREADS"):
        if value := os.environ.get(name):
            if not value.isdecimal() or not 1 <= int(value) <= 1024:
                raise InvalidError(f"{name} must be a whole number from 1 to 1024, but is {value!r}")
            return int(value)
    return None


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start(threads: int) -> None:
    size = layout.SEATS + layout.SEAT * threads
    address = (
        _python("PyMem_RawCalloc", size + 16, 8) + 127
    ) & -128  # never freed: the workers outlive Python
    pool = (ctypes.c_int64 * size).from_address(address)
    pool[layout.THREADS] = threads
    pool[layout.ACQUIRE] = _address(ctypes.pythonapi.PyThread_acquire_lock)
    pool[layout.RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)
    pool[layout.YIELD] = _address(ctypes.CDLL(None).sched_yield)
    for worker in range(1, threads):
        seat = layout.SEATS + layout.SEAT * worker
        pool[seat + layout.POOL], pool[seat + layout.WORKER] = address, worker
        pool[seat + layout.LOCK] = lock = _python("PyThread_allocate_lock")
        _python("PyThread_acquire_lock", lock, 1)
        _python("PyThread_start_new_thread", native.load("work"), address + 8 * seat)
    _current.value = address


def handle() -> int:
    """Where a tape finds the pool. The first call starts it."""
    with cache.compiling:
        if not _current.value:
            _start(_chosen_threads() or _cores())
            os.register_at_fork(after_in_child=lambda: _start(threads()))
    return ctypes.addressof(_current)


def _thread_count() -> ctypes.c_int64:
    handle()
    return ctypes.c_int64.from_address(_current.value + 8 * layout.THREADS)


def threads() -> int:
    return _thread_count().value


def limit(most: int) -> None:
    """Use at most this many threads from now on, unless the user has chosen a number."""
    if not _chosen_threads():
        _thread_count().value = max(1, min(threads(), most))
