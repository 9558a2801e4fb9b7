"""What goes around a training loop: checkpoints, summaries and curves."""

from fjax._namespaces import explain_missing_names
from fjax.train._directory import checkpoint_steps, latest_step
from fjax.train._errors import CheckpointError, CheckpointMismatchError, CheckpointNotFoundError, DamagedCheckpointError
from fjax.train._restoring import RestoreReport, restore_checkpoint, restore_partial
from fjax.train._saving import save_checkpoint
from fjax.train.curves import Curves
from fjax.train.summaries import SummaryWriter

__all__ = [
    "CheckpointError",
    "CheckpointMismatchError",
    "CheckpointNotFoundError",
    "Curves",
    "DamagedCheckpointError",
    "RestoreReport",
    "SummaryWriter",
    "checkpoint_steps",
    "latest_step",
    "restore_checkpoint",
    "restore_partial",
    "save_checkpoint",
]

explain_missing_names(__name__)
