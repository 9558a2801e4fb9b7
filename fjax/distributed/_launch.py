"""Joins the job that a launcher has started, and sees to it that a failure in one rank ends them all."""

import atexit
import os
import signal
import socket
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from fjax._api import snapshots
from fjax._api.jit import clear_caches
from fjax._extras import require
from fjax.backends.devices import defaults
from fjax.backends.seat import Seat, seat
from fjax.compiler.errors import ArgumentError, DistributedError

# What MPICH, Intel MPI, Open MPI and Slurm's srun call the number of ranks. PMIx gives only each one's own.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_FLUSH_SECONDS = 0.2  # A launcher drops what it has not yet read from a job that is aborted.

_is_started = False
_joined: Seat | None = None  # MPI starts only once in a process, so a job is kept after `shutdown`.


def _launched_count() -> int | None:
    """How many ranks a launcher has started: 1 without one, and None if it does not say."""
    counts = [int(size) for name in _SIZE_VARIABLES if (size := os.environ.get(name, "")).isdecimal()]
    return counts[0] if counts else None if {"PMIX_RANK", "PMI_RANK"} & os.environ.keys() else 1


def _join(expected: int | None) -> Seat:
    from fjax.backends import job
    from fjax.backends.cpu.runtime.cores import allowed_cores

    if expected not in (None, job.count):
        raise DistributedError(
            f"the launcher started {expected} ranks, and MPI sees {job.count}: the two do not belong together.",
            "Use the `mpiexec` of the MPI that mpi4py has loaded, or with Slurm try `srun --mpi=pmi2`.",
        )
    pid, report = os.getpid(), sys.excepthook

    def abort(*error: Any) -> None:
        if os.getpid() == pid:
            print(f"Rank {job.rank} of {job.count} failed:", file=sys.stderr)
        report(*error)
        if os.getpid() == pid:
            _abort()

    sys.excepthook = abort
    atexit.register(lambda: _leave() if os.getpid() == pid else None)
    group = Path("/proc/self/cgroup")
    own = socket.gethostname(), allowed_cores(), group.exists() and group.read_text(), os.getenv("CUDA_VISIBLE_DEVICES")
    neighbours = [pair for pair in enumerate(job.gather_objects(own, "starts")) if pair[1][0] == own[0]]
    same_gpus = [rank for rank, other in neighbours if other[3] == own[3]]
    return Seat(
        job.rank,
        job.count,
        sharing_cores=sum(not other[1].isdisjoint(own[1]) for _, other in neighbours),
        sharing_quota=sum(other[2] == own[2] for _, other in neighbours),
        sharing_gpus=len(same_gpus),
        gpu_place=same_gpus.index(job.rank),
    )


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    time.sleep(_FLUSH_SECONDS)


def guard_start() -> None:
    """MPICH's launcher leaves the others waiting for a rank that fails before it joins, unless a signal ends it."""
    pid, report, leave, has_failed = os.getpid(), sys.excepthook, sys.exit, False

    def note(*error: Any) -> None:
        nonlocal has_failed
        has_failed = True
        report(*error)

    def note_status(status: Any = None, /) -> NoReturn:  # Python tells no exit handler what the status is.
        nonlocal has_failed
        has_failed = status not in (None, 0)
        leave(status)

    def die() -> None:
        if _joined is None and os.getpid() == pid and has_failed:
            _flush()
            os.kill(pid, signal.SIGKILL)

    if (_launched_count() or 1) > 1:
        sys.excepthook, sys.exit = note, note_status
        atexit.register(die)


def _abort() -> None:
    from mpi4py import MPI

    _flush()
    MPI.COMM_WORLD.Abort(1)


def _leave() -> None:
    """Tells each rank that still tries to communicate that this one has finished, until all have."""
    from mpi4py import MPI

    from fjax.backends import job

    while not MPI.Is_finalized():
        if job.words[job.IS_WAITING]:
            print(f"Rank {job.rank} of {job.count} was interrupted while it sent a message.", file=sys.stderr)
            _abort()
        with suppress(DistributedError, KeyboardInterrupt):
            return job.agree(job.EXITED)


def _take(new: Seat) -> None:
    """What was compiled so far knows the old number of threads and of ranks."""
    if new != seat:
        from fjax.backends.cpu import executable, runtime

        vars(seat).update(vars(new))
        runtime.thread_count.cache_clear()
        executable.forget_programs()
        snapshots.change(lambda: defaults.forget("home"))
        clear_caches()


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    local_device_ids: int | Sequence[int] | None = None,
    *hints: Any,
    **named_hints: Any,
) -> None:
    """Joins the job that `mpiexec` or `srun` has started. Without a launcher, or without MPI, the job is this process.

    Call it first: it shares out the host's cores and GPUs, unless `local_device_ids` names the GPUs. From then on, an
    uncaught exception ends every rank. MPI makes the connections, so addresses and timeouts are only hints, and
    `num_processes` and `process_id` are only checked. Calling it again does no harm.
    """
    global _is_started, _joined
    if _joined is None and (expected := _launched_count()) != 1:
        try:
            require("mpi", "a job of several processes", "mpi4py")
            from mpi4py import MPI  # noqa: F401  # It raises RuntimeError if it finds no MPI library.
        except (ImportError, RuntimeError) as error:
            warnings.warn(f"each process runs on its own, since MPI is missing: {error}", RuntimeWarning, stacklevel=2)
        else:
            _joined = _join(expected)
    new = Seat(**vars(_joined or Seat()))
    if num_processes not in (None, new.count) or process_id not in (None, new.rank):
        raise ArgumentError(
            f"this is process {new.rank} of {new.count}, which does not fit {process_id=} and {num_processes=}.",
            "Leave both out, and start the job with `mpiexec -n 8 python train.py`.",
        )
    chosen = [local_device_ids] if isinstance(local_device_ids, int) else local_device_ids
    new.chosen_gpus = seat.chosen_gpus if chosen is None else tuple(chosen)
    _take(new)
    _is_started = True


def is_initialized() -> bool:
    """Whether `initialize` has been called since the last `shutdown`."""
    return _is_started


def shutdown() -> None:
    """Waits for all ranks, and leaves the job. There is no need to call it before exiting."""
    global _is_started
    if seat.count > 1:
        from fjax.backends import job

        job.agree("shuts down")
    _take(Seat())
    _is_started = False
