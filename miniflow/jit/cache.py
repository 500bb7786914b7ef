"""The disk cache of compiled code. Entries are named by a hash of all that shaped them, so none is stale."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

import platformdirs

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
            return entry[32:]
    code = build()
    with contextlib.suppress(OSError):  # a reader that sees half of this write takes it for damage
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        path.write_bytes(digest(code) + code)
    return code
