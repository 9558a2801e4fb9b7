"""A training loop, and what goes around one: checkpoints, summaries and curves."""

from fjax._namespaces import explain_missing_names
from fjax.train._directory import checkpoint_steps, latest_step
from fjax.train._errors import CheckpointError, CheckpointMismatchError, CheckpointNotFoundError, DamagedCheckpointError
from fjax.train._hooks import Progress, every, print_progress, stop_on_plateau
from fjax.train._restoring import RestoreReport, restore_checkpoint, restore_partial
from fjax.train._running import run
from fjax.train._saving import save_checkpoint
from fjax.train.curves import Curves
from fjax.train.summaries import SummaryWriter

__all__ = [
    "CheckpointError",
    "CheckpointMismatchError",
    "CheckpointNotFoundError",
    "Curves",
    "DamagedCheckpointError",
    "Progress",
    "RestoreReport",
    "SummaryWriter",
    "checkpoint_steps",
    "every",
    "latest_step",
    "print_progress",
    "restore_checkpoint",
    "restore_partial",
    "run",
    "save_checkpoint",
    "stop_on_plateau",
]

explain_missing_names(__name__)
