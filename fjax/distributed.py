"""Starting a job of several processes, in the form that works for one."""

from typing import Any

from fjax._namespaces import explain_missing_names
from fjax.compiler.errors import UnsupportedError

__all__ = ["initialize", "is_initialized", "shutdown"]

_started = False


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *hints: Any,
    **named_hints: Any,
) -> None:
    """Joins a job whose only process is this one. It connects to nothing, so addresses and timeouts are only hints."""
    global _started
    if num_processes not in (None, 1) or process_id not in (None, 0):
        raise UnsupportedError(
            f"fjax cannot be process {process_id} of {num_processes}.", "Run one process; it uses every core."
        )
    _started = True


def is_initialized() -> bool:
    """Whether `initialize` has been called since the last `shutdown`."""
    return _started


def shutdown() -> None:
    """Leaves the job."""
    global _started
    _started = False


explain_missing_names(__name__)
