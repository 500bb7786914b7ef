"""The disk cache of compiled code. Entries are named by a hash of all that shaped them, so none is stale."""

import contextlib
import hashlib
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import platformdirs

MAX_BYTES = 256 * 2**20  # past this, the entries that were used longest ago go, down to three quarters
T = TypeVar("T")

# Held while compiling. A fork waits for it, since the child could not finish another thread's work.
compiling = threading.RLock()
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
    total = sum(sizes := [max(entry.stat().st_size, 4096) for entry in entries])
    by_age = sorted(zip(entries, sizes, strict=True), key=lambda pair: pair[0].stat().st_mtime)
    for entry, size in by_age if total > MAX_BYTES else ():
        if total > MAX_BYTES * 3 // 4:
            Path(entry).unlink(missing_ok=True)
            total -= size


def in_background(jobs: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """Run a compiler on other threads. Ctrl-C reaches only the main one, so it cannot leave that half way."""
    with compiling:
        pool = ThreadPoolExecutor(threads)
        try:
            return [future.result() for future in [pool.submit(job) for job in jobs]]
        finally:
            pool.shutdown(cancel_futures=True)
