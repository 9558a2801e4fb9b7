"""A directory of checkpoints: their names, and how they appear and go while other processes use it, or die."""

import errno
import fcntl
import os
import re
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fjax.compiler.errors import ArgumentError
from fjax.train._errors import CheckpointNotFoundError
from fjax.train._format import Reader

PathLike = str | os.PathLike[str]

# Only the exact names that a save gives are ever listed or removed.
_FINISHED = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.safetensors")
_UNFINISHED = re.compile(r"\.step-[0-9]{8,}\.[0-9a-f]{16}\.fjax-partial")


def to_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise ArgumentError(f"{path!r:.60} is not a path.", "The first argument is the directory of the checkpoints.")
    return Path(path)


def file_of(directory: Path, step: int) -> Path:
    return directory / f"step-{step:08d}.safetensors"


def checkpoint_steps(directory: PathLike) -> list[int]:
    """The steps that a directory has checkpoints of, lowest first. There are none if it does not exist yet."""
    path = to_path(directory)
    listed = lambda: {int(found[1]) for name in os.listdir(path) if (found := _FINISHED.fullmatch(name))}
    try:
        # A listing is no snapshot: it can miss both the file that a saver adds and the one that it removes.
        return sorted(listed() or listed())
    except FileNotFoundError:
        return []


def latest_step(directory: PathLike) -> int | None:
    """The highest step that a directory has a checkpoint of, or None if there is none to resume from."""
    return max(checkpoint_steps(directory), default=None)


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if command := getattr(fcntl, "F_FULLFSYNC", None):  # On macOS, `fsync` stops at the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, command)


def flush(file: BinaryIO) -> None:
    file.flush()
    _flush(file.fileno())


def _flush_names(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        _flush(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no such operation.
            raise
    finally:
        os.close(descriptor)


def _create(directory: Path) -> None:
    new = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in new:
        with suppress(PermissionError):  # A parent may let us write to it, and not open it.
            _flush_names(path.parent)


def _clear_leftovers(directory: Path) -> None:
    """A saver locks its unfinished file, and the lock ends with its process. So a file that can be locked is dead."""
    for name in filter(_UNFINISHED.fullmatch, os.listdir(directory)):
        with suppress(OSError), open(directory / name, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(directory / name)


@contextmanager
def creating(final: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes its name only once all of it is on the disk."""
    _create(final.parent)
    _clear_leftovers(final.parent)  # First, since their space may be needed.
    while True:
        unfinished = final.with_name(f".{final.stem}.{secrets.token_hex(8)}.fjax-partial")
        try:
            with open(unfinished, "xb") as file:
                with suppress(OSError):  # Where there are no locks, no other saver gets one either.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if not unfinished.exists():  # Another saver cleared it in the moment before the lock.
                    continue
                yield file
                flush(file)
                os.replace(unfinished, final)
        except BaseException:
            with suppress(OSError):
                os.unlink(unfinished)
            raise
        _flush_names(final.parent)
        return


def prune(directory: Path, keep: int, saved: int) -> None:
    """The highest steps always stay, so savers that prune at once cannot remove each other's last checkpoint."""
    for step in checkpoint_steps(directory)[:-keep]:
        try:
            if step != saved:
                file_of(directory, step).unlink(missing_ok=True)
        except OSError as error:
            warnings.warn(f"step {saved} was saved, but an old checkpoint stays: {error}", RuntimeWarning, stacklevel=4)


def _after_damage(path: Path) -> str:
    found = _FINISHED.fullmatch(path.name)
    earlier = [step for step in checkpoint_steps(path.parent) if step < int(found[1])] if found else []
    if earlier:
        return (
            f"The checkpoint before it is step {earlier[-1]}: restore from the directory with `step={earlier[-1]}`, "
            f"or move the damaged file away. `fjax inspect {path.parent}` checks them all."
        )
    return "There is no earlier checkpoint beside it. " * bool(found) + "Copy or download the file again."


def _not_found(path: Path, step: int | None) -> CheckpointNotFoundError:
    if not path.is_dir():
        problem = f"{path} does not exist."
    elif steps := checkpoint_steps(path):
        advice = f"Its steps are {', '.join(map(str, steps))}."
        return CheckpointNotFoundError(f"{path} has no checkpoint of step {step}.", advice)
    else:
        problem = f"{path} has no checkpoints."
        if others := sorted(path.glob("*.safetensors")):
            return CheckpointNotFoundError(problem, f"To read a file of another name, pass its path: {others[0]}")
    return CheckpointNotFoundError(problem, "To resume only if there is one, ask `latest_step(directory)` first.")


def _open(path: Path, step: int | None) -> BinaryIO:
    if path.is_file():
        with suppress(FileNotFoundError):
            return open(path, "rb")
    while path.is_dir() and (chosen := latest_step(path) if step is None else step) is not None:
        try:
            return open(file_of(path, chosen), "rb")
        except FileNotFoundError:
            if file_of(path, chosen).is_symlink():
                problem = f"{file_of(path, chosen)} is a link to a file that does not exist."
                raise CheckpointNotFoundError(problem, "Mend the link, or remove it.") from None
            if step is not None:
                break
            # Otherwise a saver has just pruned it, so there is a newer one.
    raise _not_found(path, step)


@contextmanager
def reading(path: Path, step: int | None = None) -> Iterator[Reader]:
    """Opens a file, or a step in a directory, which is by default the highest."""
    with _open(path, step) as file:
        opened = Path(file.name)
        reader = Reader(file, opened, lambda: _after_damage(opened))
        if opened == path and step not in (None, reader.step):
            raise CheckpointNotFoundError(f"{path} is one file, and not of step {step}.", "Leave `step` out.")
        yield reader
