"""A run's directory. Only rank 0 reads and writes it, unless the state is split over processes."""

import errno
import fcntl
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from fjax.backends.cluster.topology import topology
from fjax.train.checkpoints import durable
from fjax.train.checkpoints.boxes import holds_split
from fjax.train.checkpoints.collective import on_first
from fjax.train.checkpoints.directory import latest_step
from fjax.train.checkpoints.errors import CheckpointError, CheckpointMismatchError
from fjax.train.checkpoints.restoring import restore_checkpoint
from fjax.train.checkpoints.saving import save_checkpoint
from fjax.train.loop.steps import TrainState
from fjax.train.reporting.summaries import SummaryWriter

Positions = Sequence[Sequence[int]]  # That of each reader of the data.

_LOCK = ".fjax-run"
_held: dict[Path, object] = {}  # By this process, whose own locks do not keep it out.
os.register_at_fork(after_in_child=_held.clear)


def _in_use(directory: Path) -> CheckpointError:
    return CheckpointError(
        f"another run is using {directory}, and the two would resume from each other's checkpoints.",
        "Give each run its own `logdir`, or wait for that one to end. The ranks of one job need an MPI launcher.",
    )


def _release(lock: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child that exits unwinds the same stack.
        with suppress(OSError):
            lock.unlink()


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keeps other runs out. The lock is POSIX's, which ends with this process even if its forked children live on."""
    path, token = directory.resolve() / _LOCK, object()
    if _held.setdefault(path, token) is not token:
        raise _in_use(directory)
    with ExitStack() as stack:
        stack.callback(_held.pop, path, None)
        with suppress(OSError):  # The directory is read-only, or its file system has no locks.
            durable.create(directory)
            while True:
                file = stack.enter_context(open(path, "ab"))
                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as error:
                    if error.errno in (errno.EACCES, errno.EAGAIN):
                        raise _in_use(directory) from None
                if durable.is_named(file, path):
                    break
            stack.callback(_release, path, os.getpid())
        yield


def save_state(directory: Path, model: TrainState, step: int, positions: Positions, keep: int | None) -> None:
    if topology.rank == 0 or holds_split(model):
        save_checkpoint(directory, {**model._asdict(), "positions": np.array(positions, np.int64)}, step, keep)


def _positions(directory: Path, step: int) -> Positions:
    try:
        saved = restore_checkpoint(directory, step=step, rename={"positions": "positions", "": None})
    except CheckpointMismatchError as error:
        raise CheckpointMismatchError(
            f"the checkpoint of step {step} in {directory} was not saved by `train.run`.", "Name another directory."
        ) from error
    positions: Positions = saved["positions"].tolist()
    return positions


def resume(directory: Path, model: TrainState) -> tuple[TrainState, int, Positions] | None:
    """The latest checkpoint. Unless the model is split over processes, only rank 0 has its values."""
    step = on_first(lambda: latest_step(directory), "looks for a checkpoint")
    if step is None:
        return None
    positions = on_first(lambda: _positions(directory, step), "reads a checkpoint")
    if topology.rank == 0 or holds_split(model):
        model = TrainState(**restore_checkpoint(directory, model._asdict(), step, rename={"positions": None}))
    return model, step, positions


def positions_for(saved: Positions | None, readers: int) -> Positions:
    if saved is None:
        return [(0, -1)] * readers
    if len(saved) == readers:
        return saved
    taken = sum(position[0] for position in saved) // readers
    if topology.rank == 0:
        warnings.warn(
            f"the data was read in {len(saved)} shares, and now in {readers}. Each goes on after {taken} batches, "
            "so some examples may be repeated or skipped.",
            RuntimeWarning,
            stacklevel=4,
        )
    return [(taken, -1)] * readers


def open_writer(directory: Path, first_step: int) -> SummaryWriter | None:
    try:
        return SummaryWriter(directory, first_step=first_step)
    except ModuleNotFoundError as error:
        warnings.warn(f"this run writes no summaries. {error}", RuntimeWarning, stacklevel=4)
        return None
