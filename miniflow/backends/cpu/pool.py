"""The process's worker threads.

They are plain native threads that never take the GIL. No OpenMP or TBB runtime is involved, so there is
none to clash with BLAS or PyTorch, or to break in a forked child.
"""

import contextlib
import ctypes
import os
import time
from pathlib import Path

from miniflow.backends import cache
from miniflow.backends.cpu import machine_code, tape
from miniflow.backends.cpu.intrinsics import of_address
from miniflow.core.errors import InvalidError

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_current = ctypes.c_int64(0)  # the pool's address. Tapes point here, so that a forked child can start anew.


def _python(name: str, *arguments: int) -> int:
    """Call a function of Python's C API, which has portable threads and locks."""
    types = [ctypes.c_void_p] * len(arguments)
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *types)((name, ctypes.pythonapi))(*arguments)


def _word(address: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address)


def _chosen_threads() -> int | None:
    if not (value := os.environ.get("MINIFLOW_NUM_THREADS")):
        return None
    if not value.isdecimal() or not 1 <= int(value) <= 1024:
        raise InvalidError(f"MINIFLOW_NUM_THREADS must be a whole number from 1 to 1024, but is {value!r}")
    return int(value)


def usable_cores() -> int:
    """Those that the process may run on, within the CPU quota of each control group that it is in."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        root, own = CGROUPS / controllers, Path(path.lstrip("/"))
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1, or 2
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(
                    int, " ".join((root / group / file).read_text() for file in files).split()
                )
                limits += [max(quota // period, 1)] if quota > 0 else []
    return min(limits)


def _start(threads: int, work: int) -> None:
    size = tape.SEATS + tape.SEAT_SIZE * threads
    pool = (_python("PyMem_RawCalloc", size + 128, 1) + 127) & -128  # never freed: the workers outlive Python
    _word(pool + tape.THREADS).value, _word(pool + tape.MONOTONIC).value = threads, time.CLOCK_MONOTONIC
    for field, function in (
        (tape.ACQUIRE, ctypes.pythonapi.PyThread_acquire_lock),
        (tape.RELEASE, ctypes.pythonapi.PyThread_release_lock),
        (tape.YIELD, ctypes.CDLL(None).sched_yield),
        (tape.CLOCK, ctypes.CDLL(None).clock_gettime),
    ):
        _word(pool + field).value = ctypes.cast(function, ctypes.c_void_p).value or 0
    for worker in range(1, threads):
        seat = pool + tape.SEATS + tape.SEAT_SIZE * worker
        _word(seat + tape.POOL).value, _word(seat + tape.WORKER).value = pool, worker
        _word(seat + tape.LOCK).value = lock = _python("PyThread_allocate_lock")
        _python("PyThread_acquire_lock", lock, 1)
        _python("PyThread_start_new_thread", work, seat)
    _current.value = pool


def handle() -> int:
    """Where a tape finds the pool. The first call starts it."""
    with cache.compiling:
        if not _current.value:
            work = machine_code.load_own(of_address, tape.work).address
            os.register_at_fork(after_in_child=lambda: _start(threads(), work))
            _start(_chosen_threads() or usable_cores(), work)
    return ctypes.addressof(_current)


def threads() -> int:
    handle()
    return _word(_current.value + tape.THREADS).value


def limit(most: int) -> None:
    """Use at most this many threads from now on, unless the user has chosen a number."""
    if not _chosen_threads():
        count = max(1, min(threads(), most))
        _word(_current.value + tape.THREADS).value = count
