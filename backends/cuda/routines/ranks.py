"""Collectives between GPUs, which NCCL queues on their streams. The host waits for other processes and long loops."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fjax.backends.cuda.arrays import uploaded_scalar
from fjax.backends.cuda.launches import Joint
from fjax.backends.cuda.nccl import Clique, Request, clique_of, first_rank
from fjax.backends.cuda.routines import Site
from fjax.backends.cuda.runtime import STREAM, Gpu
from fjax.compiler import dtypes
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitives.ranks import (
    Message,
    RankAgree,
    RankExchange,
    RankGather,
    RankIndex,
    RankReduce,
    RankScatter,
    RankSend,
)
from fjax.compiler.symbolic.dims import static


class _Index(Joint):
    waits = False

    def __init__(self, count: int) -> None:
        self.count = count

    def run(self, gpus: tuple[Gpu, ...], addresses: Mapping[Gpu, Sequence[int]]) -> None:
        for gpu, (result,) in addresses.items():
            rank = uploaded_scalar(gpu, np.int32(first_rank(gpus, self.count) + gpus.index(gpu)).tobytes())
            gpu.copy(result, rank.ptr, 4)


class _Send(Joint):
    def __init__(self, message: Message, types: Sequence[ArrayType]) -> None:
        self.message, self.types, self.description = message, types, message.describe(types)
        self.bytes = sum(static([type.size * type.dtype.itemsize for type in types]))

    def run(self, gpus: tuple[Gpu, ...], addresses: Mapping[Gpu, Sequence[int]]) -> None:
        message, first = self.message, first_rank(gpus, self.message.count)
        if isinstance(message, RankAgree):
            self._agree(gpus, message.constants)
        elif not self.bytes:
            self._agree(gpus)
        elif (clique := clique_of(gpus, message.count)) is None:
            self._through_host(gpus[0], *addresses[gpus[0]])
        else:
            clique.communicators(message.groups)
            self._agree(gpus)  # After connecting, which a process might do that the others do not.
            clique.queue(self._requests(clique, first, place, *addresses[gpu]) for place, gpu in enumerate(gpus))

    def _agree(self, gpus: Sequence[Gpu], constants: int = 0) -> None:
        if self.message.count > len(gpus):
            from fjax.backends.cluster import mpi

            mpi.agree(f"{self.description} on {len(gpus)} GPU{'s' * (len(gpus) > 1)}", constants)

    def _through_host(self, gpu: Gpu, sent: int, received: int) -> None:
        from fjax.backends.cluster import mpi

        (result,) = mpi.send(self.message, [gpu.read(sent, static(self.types[0].shape), self.types[0].dtype)])
        gpu.write(received, result)

    def _requests(self, clique: Clique, first: int, place: int, sent: int, received: int) -> Iterator[Request]:
        nccl, size, message = clique.nccl, self.bytes, self.message
        link, each = clique.communicators(message.groups)[place], size // message.members
        match message:
            case RankReduce() | RankScatter():
                part = dtypes.to_real(self.types[0].dtype)
                element = getattr(nccl, f"NCCL_{part.name.upper()}")
                operation = nccl.NCCL_SUM if message.operation == "add" else nccl.NCCL_MAX
                call, length = (link.allReduce, size) if isinstance(message, RankReduce) else (link.reduceScatter, each)
                yield call, sent, received, length // part.itemsize, element, operation, STREAM
            case RankGather():
                yield link.allGather, sent, received, size, nccl.NCCL_UINT8, STREAM
            case RankExchange():
                for peer in range(message.members):
                    yield link.send, sent + peer * each, each, nccl.NCCL_UINT8, peer, STREAM
                    yield link.recv, received + peer * each, each, nccl.NCCL_UINT8, peer, STREAM
            case RankSend():
                source, destination = message.peers(first + place)
                if destination >= 0:
                    yield link.send, sent, size, nccl.NCCL_UINT8, destination, STREAM
                if source >= 0:
                    yield link.recv, received, size, nccl.NCCL_UINT8, source, STREAM
                else:
                    yield clique.gpus[place].cuda.runtime.memsetAsync, received, 0, size, STREAM


def plan(site: Site) -> None:
    if isinstance(site.routine, RankIndex):
        site.call("this GPU's rank", _Index(site.routine.count), *site.results)
    else:
        site.call(site.routine.name, _Send(site.routine, site.types), *site.operands, *site.results, is_outgoing=True)
