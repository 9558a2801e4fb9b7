"""A run's directory. Only rank 0 reads and writes it, unless the state is `Sharded`."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fjax._sharded import holds_sharded
from fjax.backends.seat import seat
from fjax.train import _team
from fjax.train._directory import latest_step
from fjax.train._errors import CheckpointMismatchError
from fjax.train._restoring import restore_checkpoint
from fjax.train._saving import save_checkpoint
from fjax.train._stepping import Model
from fjax.train.summaries import SummaryWriter

Positions = Sequence[Sequence[int]]  # That of each reader of the data.


def save(directory: Path, model: Model, step: int, positions: Positions, keep: int | None) -> None:
    if seat.rank == 0 or holds_sharded(model):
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


def resume(directory: Path, model: Model) -> tuple[Model, int, Positions] | None:
    """The latest checkpoint. Unless the model is `Sharded`, only rank 0 has its values."""
    step = latest_step(directory) if seat.rank == 0 else None
    step, positions = _team.broadcast(
        (step, step is not None and _positions(directory, step)), "looks for a checkpoint"
    )
    if step is None:
        return None
    if seat.rank == 0 or holds_sharded(model):
        model = Model(**restore_checkpoint(directory, model._asdict(), step, rename={"positions": None}))
    return model, step, positions


def positions_for(saved: Positions | None, readers: int) -> Positions:
    if saved is None:
        return [(0, -1)] * readers
    if len(saved) == readers:
        return saved
    taken = sum(position[0] for position in saved) // readers
    if seat.rank == 0:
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
