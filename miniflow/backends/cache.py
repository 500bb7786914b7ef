"""The disk cache of compiled code. Entries are named by a hash of all that shaped them, so none is stale."""

import _thread
import atexit
import contextlib
import hashlib
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

import platformdirs

MAX_BYTES = 256 * 2**20  # past this, the entries that were used longest ago go, down to three quarters
T = TypeVar("T")

# Held while compiling. A fork waits for it, since the child could not finish another thread's work. So does
# the end of the process, which would pull a compiler's memory from under it.
compiling = threading.RLock()
atexit.register(compiling.acquire)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release
    )


def directory() -> Path:
    return Path(os.environ.get("MINIFLOW_CACHE_DIR") or platformdirs.user_cache_dir("miniflow"))


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry under `key`, built if it is missing or damaged. A cache that cannot be written is skipped."""
    path = directory() / key

    def digest(code: bytes) -> bytes:
        return hashlib.sha256(key.encode() + code).digest()

    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == digest(entry[32:]):
            with contextlib.suppress(OSError):
                path.touch()
            return entry[32:]
    code = build()
    with contextlib.suppress(OSError):  # a reader that sees half of this write takes it for damage
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        path.write_bytes(digest(code) + code)
        if int.from_bytes(digest(code)[:4]) < 2**32 * 16 * max(len(code), 4096) // MAX_BYTES:
            trim()  # by chance, about once for each sixteenth of the limit that is written
    return code


def trim() -> None:
    """Keep the cache within its size. Files that are not its entries stay."""
    entries = [entry for entry in os.scandir(directory()) if re.fullmatch("[0-9a-f]{64}", entry.name)]
    sizes = {entry: max(entry.stat().st_size, 4096) for entry in entries}
    if (total := sum(sizes.values())) <= MAX_BYTES:
        return
    for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime):
        if total > MAX_BYTES * 3 // 4:
            Path(entry).unlink(missing_ok=True)
            total -= sizes[entry]


def in_background(jobs: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """Run a compiler on other threads. Ctrl-C reaches only the main one, so it cannot leave that half way.

    Only primitives written in C are used. Ctrl-C can leave a lock of `concurrent.futures` held, and that
    module refuses work once the main thread has ended.
    """
    pending, results = deque(enumerate(jobs)), dict[int, T]()
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
    busy = [threading.Lock() for _ in jobs[:threads]]  # a worker holds its own until it ends

    def work(lock: threading.Lock) -> None:
        with lock, contextlib.suppress(IndexError):  # nothing is pending
            while True:
                index, job = pending.popleft()
                try:
                    results[index] = job()
                    outcomes.put(None)
                except BaseException as error:
                    outcomes.put(error)

    with compiling:
        try:
            for lock in busy:
                _thread.start_new_thread(work, (lock,))
            for _ in jobs:
                if error := outcomes.get():
                    raise error
        finally:
            pending.clear()
            for lock in busy:
                with lock:  # waits for the job that is under way
                    pass
    return [results[index] for index in range(len(jobs))]
