"""This process's part in an MPI job. Importing this module starts MPI.

No rank ever deadlocks on a mismatched collective. Before each one, all ranks compare a hash of what they are about to
do, in a tiny message that is the same for every purpose. A rank that exits says so in the same way. Ranks that differ
then tell each other what they were doing, and raise.
"""

import ctypes
import os
import pickle
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from fjax.compiler import dtypes
from fjax.compiler.digest import short_hash
from fjax.compiler.errors import DistributedError, user_source
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitives.ranks import (
    Groups,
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

# A waiting rank spins for about two latencies, then lets others have its core, and at last sleeps between looks.
SPIN_NANOSECONDS, YIELD_NANOSECONDS, SLEEP_MICROSECONDS = 20_000, 10_000_000, 200
MOST_BYTES = 2**31 - 1  # Of one call's operand or result: MPI counts in 32 bits.
PIECE_BYTES = 64 << 20  # Of what `transfer` copies and sends at a time.
EXITED = "has finished"
REDUCED_TYPES = {
    "float32": MPI.FLOAT, "float64": MPI.DOUBLE,
    "int32": MPI.INT32_T, "int64": MPI.INT64_T, "uint32": MPI.UINT32_T, "uint64": MPI.UINT64_T,
}  # fmt: skip
OPERATIONS = {"add": MPI.SUM, "max": MPI.MAX}

world = MPI.COMM_WORLD.Dup()  # So that the user's own messages cannot be taken for ours.
world.Set_errhandler(MPI.ERRORS_ARE_FATAL)
rank, count = world.Get_rank(), world.Get_size()

# Compiled code shares these words. They outlive a comparison that Ctrl-C cut short, which MPI may still complete.
RANK, IS_WAITING, OFFERED, AGREED = 0, 1, 2, 6
words = np.array([rank, *[0] * 9], np.int64)

_communicators: dict[Groups, Any] = {(): world}
# For compiled code: a word that is 0 until the communicator is made, and then a word with its handle.
handles = defaultdict[Groups, np.ndarray](lambda: np.zeros(2, np.int64))


def address(function: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(MPI.__file__), function), ctypes.c_void_p).value or 0


def wait(*requests: MPI.Request) -> None:
    """Unlike MPI's own, this wait leaves the core to others, and lets signal handlers run."""
    start = time.monotonic_ns()
    while not MPI.Request.Testall(requests):
        pause(start)


def pause(start: int) -> None:
    """One back-off step of a wait that began at that `time.monotonic_ns`."""
    if (waited := time.monotonic_ns() - start) > YIELD_NANOSECONDS:
        time.sleep(SLEEP_MICROSECONDS / 1e6)
    elif waited > SPIN_NANOSECONDS:
        os.sched_yield()


def offer(description: str, constants: int = 0) -> list[int]:
    """Words whose maximum over all ranks is the same again only if all ranks offered the same."""
    return [structure := short_hash(description), ~structure, constants, ~constants]


def _completed(*requests: MPI.Request) -> None:
    words[IS_WAITING] = True
    wait(*requests)
    words[IS_WAITING] = False


def _compare(description: str, constants: int) -> None:
    if not words[IS_WAITING]:
        words[OFFERED:AGREED] = offer(description, constants)
        _completed(world.Iallreduce(words[OFFERED:AGREED], words[AGREED:], MPI.MAX))


def agree(description: str, constants: int = 0) -> None:
    """Waits for all ranks, and raises unless each has the same description of what it does next."""
    _compare(description, constants)
    check(description)


def gather_integers(numbers: Sequence[int], purpose: str) -> list[list[int]]:
    """A row from each rank. If all are the same, the message in which the ranks agree is the only one."""
    own = list(map(int, numbers))
    _compare(purpose, short_hash(repr(own)))
    if _judge(purpose):
        return [own] * count
    row, table = np.array(own, np.int64), np.empty((count, len(own)), np.int64)
    wait(world.Iallgather(row, table))
    rows: list[list[int]] = table.tolist()
    return rows


def _judge(description: str) -> bool:
    """Raises unless the ranks have just offered the same description. Whether their constants were the same too."""
    if words[IS_WAITING]:
        raise DistributedError(
            f"rank {rank} cannot go on: an earlier message was interrupted, or another thread is sending one.",
            "Communicate from one thread, and start the job again after an interrupt.",
        )
    structure, inverse, constants, inverse_constants = words[AGREED:].tolist()
    if structure != ~inverse:
        source = None if description == EXITED else user_source()
        groups = defaultdict[str, list[int]](list)
        for number, each in enumerate(world.allgather(description + f", at {source}" * bool(source))):
            groups[each].append(number)
        lines = [
            f"  rank {', '.join(map(str, numbers[:8]))}{', ...' * (len(numbers) > 8)} {each}"
            for each, numbers in groups.items()
        ]
        raise DistributedError(
            "\n".join(["the ranks disagree about what to do next:", *lines]),
            "Every rank must make the same calls, with the same shapes, equally often.",
        )
    return bool(constants == ~inverse_constants)


def check(description: str) -> None:
    """Judges the comparison that has just been made."""
    if not _judge(description) and rank == 0:
        warnings.warn(
            f"the ranks disagree about a constant, where each {description}. "
            "Each computes with its own. If that is meant, pass the number as an argument, or use `lax.axis_index`.",
            RuntimeWarning,
            stacklevel=1,
        )


def gather_objects(value: Any, purpose: str) -> list[Any]:
    """Each rank's value. The ranks of a job trust each other, so it travels as a pickle."""
    content = pickle.dumps(value)  # First, so that a failure leaves no one waiting inside MPI.
    agree(purpose)
    return list(map(pickle.loads, world.allgather(content)))


def broadcast_object(value: Any, purpose: str, source: int = 0) -> Any:
    content = pickle.dumps(value) if rank == source else None
    agree(f"{purpose}, from rank {source}")
    received = world.bcast(content, source)
    return value if rank == source else pickle.loads(received)


def check_count(message: Message) -> None:
    if message.count != count:
        raise DistributedError(
            f"a program for {message.count} ranks cannot run in a job of {count}.", "Trace it again."
        )


def communicator(message: Message) -> Any:
    """That of this rank's group. All ranks make it together, so they must just have agreed on the message."""
    if (groups := message.groups) not in _communicators:
        group = message.group_of(rank)
        made = _communicators[groups] = world.Split(group[0], group.index(rank))
        handles[groups][0] = True
        ctypes.memmove(handles[groups][1:].ctypes.data, MPI._addressof(made), MPI._sizeof(made))
    return _communicators[groups]


def send(message: Message, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """What compiled code does for a message, for the reference back end."""
    check_count(message)
    if isinstance(message, RankIndex):
        return [np.array(rank, np.int32)]
    types = [ArrayType(x.shape, x.dtype) for x in operands]
    agree(message.describe(types), message.constants if isinstance(message, RankAgree) else 0)
    if isinstance(message, RankAgree):
        return []
    (type,) = message.result_types(types)
    transfer(message, np.ascontiguousarray(operands[0]), result := np.empty(static(type.shape), type.dtype))
    return [result]


def transfer(message: Message, operand: np.ndarray, result: np.ndarray) -> None:
    """Sends a message of any size, on which the ranks have agreed. Both arrays are in row-major order."""
    element = dtypes.to_real(operand.dtype) if isinstance(message, RankReduce | RankScatter) else np.dtype(np.uint8)
    rows = lambda x, is_stacked: x.reshape(-1).view(element).reshape(message.members if is_stacked else 1, -1)
    sent = rows(operand, isinstance(message, RankScatter | RankExchange))
    received = rows(result, isinstance(message, RankGather | RankExchange))
    group, width = communicator(message), max(PIECE_BYTES // (element.itemsize * max(len(sent), len(received))), 1)
    for start in range(0, sent.shape[1], width):
        # MPI gets copies, since after Ctrl-C it may outlive the caller's memory.
        piece, landed = sent[:, start : start + width].copy(), np.zeros_like(received[:, start : start + width])
        _completed(*_started(message, group, piece, landed))
        received[:, start : start + width] = landed


def _started(message: Message, group: Any, sent: np.ndarray, received: np.ndarray) -> list[MPI.Request]:
    match message:
        case RankReduce():
            return [group.Iallreduce(sent, received, OPERATIONS[message.operation])]
        case RankScatter():
            return [group.Ireduce_scatter_block(sent, received, MPI.SUM)]
        case RankGather():
            return [group.Iallgather(sent, received)]
        case RankExchange():
            return [group.Ialltoall(sent, received)]
    assert isinstance(message, RankSend)
    source, destination = (MPI.PROC_NULL if peer < 0 else peer for peer in message.peers(rank))
    return [world.Irecv(received, source), world.Isend(sent, destination)]


Message.transport = send
