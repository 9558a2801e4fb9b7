"""Files and names that survive a crash, and the locks that tell a live writer's files from a dead one's."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# Seconds to wait for a directory's lock. It is held for a few renames, so a holder that takes longer is stopped.
_PATIENCE = 5.0


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if command := getattr(fcntl, "F_FULLFSYNC", None):  # On macOS, `fsync` stops at the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, command)


def flush(file: BinaryIO) -> None:
    file.flush()
    _flush(file.fileno())


def forget(file: BinaryIO) -> None:
    """Drops this host's cached copy of a file that has been flushed, so that what is read next is what is stored."""
    if advise := getattr(os, "posix_fadvise", None):
        with suppress(OSError):
            advise(file.fileno(), 0, 0, getattr(os, "POSIX_FADV_DONTNEED"))  # noqa: B009  (macOS has neither.)


def flush_names(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        _flush(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no such operation.
            raise
    finally:
        os.close(descriptor)


def create(directory: Path) -> None:
    new = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in new:
        with suppress(PermissionError):  # A parent may let us write to it, and not open it.
            flush_names(path.parent)


def is_named(file: BinaryIO, path: Path) -> bool:
    """Whether the path still leads to this open file. Until a file is locked, another process may remove it."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Takes turns with other savers, where the file system can lock a directory."""
    descriptor, deadline = os.open(directory, os.O_RDONLY), time.monotonic() + _PATIENCE
    try:
        with suppress(OSError):
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.001)
        yield
    finally:
        with suppress(OSError):  # Closing is not enough if a child was forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def keep_as(file: Path, name: Path) -> None:
    """Gives a file that is about to be replaced a second name. Without hard links it loses the first at once."""
    try:
        os.link(file, name)
    except OSError:
        os.rename(file, name)
