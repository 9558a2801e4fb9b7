"""NCCL's communicators, for some GPUs of this process and their like in the other processes of a job.

One thread queues a message on all of a process's GPUs at once, and only after the processes have agreed on it. So an
error on the host never leaves a GPU waiting for the others. A kernel's fault can, which is what `Clique.watch` is for.
"""

from __future__ import annotations

import atexit
import itertools
import operator
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from fjax.backends.cluster.topology import topology
from fjax.backends.cuda.libraries import NOT_READY, GpuError, nccl
from fjax.backends.cuda.runtime import STREAM, Gpu
from fjax.compiler.errors import BackendError, DistributedError
from fjax.compiler.primitives.ranks import Groups

Request = tuple[Any, ...]  # A function and its arguments.
_SPIN_SECONDS, _SLEEP_SECONDS = 0.002, 0.0001  # Of a wait. Sleeping adds little to one that has lasted that long.
_DEBUG = "Run again with NCCL_DEBUG=WARN to see why. In a container, NCCL needs shared memory: try `--shm-size=1g`."

cliques: dict[tuple[tuple[Gpu, ...], int], Clique | None] = {}
_lock = threading.Lock()  # All GPUs must get their messages in one order.


class Clique:
    """This process's communicators among `count` ranks. All of their processes make it together."""

    def __init__(self, gpus: Sequence[Gpu], count: int) -> None:
        self.gpus, self.count, self.nccl, self.failure = gpus, count, nccl(), ""
        self._communicators: dict[Groups, list[Any]] = {}
        self.communicators(())
        for gpu in gpus:
            gpu.watchers.append(self.watch)

    def communicators(self, groups: Groups) -> list[Any]:
        """Each GPU's, within its group. All processes must first ask for them together."""
        if groups not in self._communicators:
            first = first_rank(self.gpus, self.count)
            own = range(first, first + len(self.gpus))
            group_of = {rank: group for group in groups or [tuple(range(self.count))] for rank in group}
            with self.gpus[0].current():
                names = {rank: self.nccl.get_unique_id() for rank in own if group_of[rank][0] == rank}
            if self.count > len(own):
                from fjax.backends.cluster import mpi

                for each in mpi.gather_objects(names, f"starts NCCL{f' within {groups}' if groups else ''}"):
                    names |= each
            made: list[Any] = []
            join = lambda rank, group: made.append(
                self.nccl.NcclCommunicator(len(group), names[group[0]], group.index(rank))
            )
            self.queue([(join, rank, group_of[rank])] for rank in own)
            self._communicators[groups] = made
        return self._communicators[groups]

    def queue(self, requests: Iterable[Iterable[Request]]) -> None:
        """Makes each GPU's requests, as one group."""
        self._check()
        choose, calls = self.gpus[0].cuda.runtime.setDevice, list[Request]()
        for gpu, own in zip(self.gpus, requests, strict=True):
            calls += [(choose, gpu.number), *own]
        calls = [(self.nccl.groupStart,), *calls, (choose, self.gpus[0].number), (self.nccl.groupEnd,)]
        with _lock, self.gpus[0].current():
            remaining = iter(calls)
            try:
                list(itertools.starmap(operator.call, remaining))  # No bytecode runs, so Ctrl-C cannot split a group.
            except RuntimeError as error:
                with suppress(RuntimeError):
                    for function, *arguments in list(remaining)[-2:]:
                        function(*arguments)
                self._abort(str(error))
                raise GpuError(f"NCCL failed on {', '.join(map(str, self.gpus))}: {error}.", _DEBUG) from None

    def watch(self, gpu: Gpu) -> None:
        """Waits for the current GPU, and raises if it waits for one that has failed."""
        start = time.monotonic()
        self._check()
        while gpu.cuda.runtime.streamQuery(STREAM) == NOT_READY:
            try:
                for other, *communicators in zip(self.gpus, *self._communicators.values()):
                    with other.current():
                        if other.cuda.runtime.streamQuery(STREAM) not in (0, NOT_READY):
                            other.cuda.runtime.streamSynchronize(STREAM)  # Which raises its fault.
                        for communicator in communicators:
                            communicator.check_async_error()
            except BackendError as error:
                self._abort(error.problem)
                raise
            time.sleep(_SLEEP_SECONDS if time.monotonic() - start > _SPIN_SECONDS else 0)

    def _abort(self, reason: str) -> None:
        self.failure = reason
        for communicator in itertools.chain(*self._communicators.values()):
            communicator.abort()

    def _check(self) -> None:
        if self.failure:
            raise GpuError(
                f"a message between GPUs was given up, so their results cannot be trusted: {self.failure}",
                "Start the process again.",
            )


def first_rank(gpus: Sequence[Gpu], count: int) -> int:
    """That of the first of these GPUs, which are all `count` ranks, or this process's share of them."""
    if count not in (len(gpus), len(gpus) * topology.count):
        raise DistributedError(
            f"a program for {count} ranks cannot run on {len(gpus) * topology.count} GPUs.", "Trace it again."
        )
    return 0 if count == len(gpus) else topology.rank * len(gpus)


def clique_of(gpus: tuple[Gpu, ...], count: int) -> Clique | None:
    """None if processes share a GPU, which NCCL refuses. Each then has only that one."""
    if (gpus, count) not in cliques:
        is_shared = count > len(gpus) and _is_any_shared(gpus)
        cliques.setdefault((gpus, count), None if is_shared else Clique(gpus, count))
    return cliques[gpus, count]


def _is_any_shared(gpus: Sequence[Gpu]) -> bool:
    from fjax.backends.cluster import mpi

    own = [f"{gpu.cuda.runtime.deviceGetPCIBusId(gpu.number)} of {socket.gethostname()}" for gpu in gpus]
    places = [place for each in mpi.gather_objects(own, f"connects {len(gpus)} of its GPUs") for place in each]
    shared = [place for place in places if places.count(place) > 1]
    if shared and len(gpus) > 1:
        raise DistributedError(
            f"several processes use the GPU {shared[0]}, and NCCL needs one for each rank.",
            "Give each process GPUs of its own in `local_device_ids`, or only one.",
        )
    return bool(shared)


@atexit.register
def _finish() -> None:
    """Destroying a communicator waits for its messages, so those that can never end are given up first."""
    for clique in filter(None, cliques.values()):
        for gpu in clique.gpus:
            with suppress(BackendError):
                gpu.synchronize()
