"""Replacing a file atomically and durably."""

import errno
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from miniflow.core.errors import MiniflowError

_SAVING = ".miniflow-saving-"  # then the host, the process id and a random word


class FileError(MiniflowError, OSError):
    """A file that cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or directory that does not exist."""


def file_error(action: str, cause: Exception) -> FileError:
    kind = MissingFileError if isinstance(cause, FileNotFoundError) else FileError
    error = kind(f"{action}: {getattr(cause, 'strerror', None) or cause}")
    error.errno = getattr(cause, "errno", None)
    return error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write to. If the block ends well, that file is synced and takes `path`'s place."""
    target = Path(os.path.realpath(path))  # a link keeps pointing at the file
    if target.exists() and not target.is_file():
        raise FileError("it is not a regular file")
    if target.exists() and not os.access(target, os.W_OK):  # renaming would ask only the directory
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    prefix = f"{_SAVING}{platform.node()}-"
    _remove_abandoned(target.parent, prefix)
    # A directory, since the writer may make temporary files of its own.
    with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=target.parent) as directory:
        temporary = Path(directory, "new")
        temporary.touch()
        mode = (target if target.exists() else temporary).stat().st_mode  # the old file's, or the umask's
        yield temporary
        _sync(temporary)
        temporary.chmod(mode)
        temporary.replace(target)
    _sync(target.parent)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove what killed saves on this machine left behind."""
    for directory in parent.glob(f"{_SAVING}*"):
        # The whole name must match, since the prefix of the host `node` also begins that of `node-2`.
        if not (match := re.fullmatch(rf"{re.escape(prefix)}(\d+)-\w+", directory.name)):
            continue
        with suppress(OverflowError, PermissionError):
            try:
                os.kill(int(match[1]), 0)  # signal 0 only asks whether the process exists
            except ProcessLookupError:
                shutil.rmtree(directory, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
