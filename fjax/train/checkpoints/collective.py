"""Collective steps of saving or restoring: all ranks take them, and an error on one is raised on all."""

import pickle
from collections.abc import Callable, Sequence
from typing import TypeVar

from fjax.backends.cluster.topology import topology
from fjax.train.checkpoints.errors import CheckpointError

_Result = TypeVar("_Result")


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return CheckpointError(f"{type(error).__name__}: {error}")


def on_all(action: Callable[[], _Result], purpose: str) -> list[_Result]:
    """Each rank's result. If the action fails on any, each raises its own error, or else that of the lowest rank."""
    if topology.count == 1:
        return [action()]
    from fjax.backends.cluster import mpi

    try:
        result = action()
    except Exception as error:
        mpi.gather_objects((None, _portable(error)), purpose)
        raise
    outcomes = mpi.gather_objects((result, None), purpose)
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            failure.add_note(f"This happened on rank {rank} of {topology.count}.")
            raise failure
    return [result for result, _ in outcomes]


def exchange(values: Sequence[_Result], purpose: str) -> list[_Result]:
    """Sends each rank its entry of `values`, and returns what each has sent this one."""
    from fjax.backends.cluster import mpi

    mpi.agree(purpose)
    return list(mpi.world.alltoall(values))


def on_first(action: Callable[[], _Result], purpose: str) -> _Result:
    """The result of an action that only rank 0 takes, or its error."""
    return on_all(lambda: [action()] if topology.rank == 0 else [], purpose)[0][0]
