"""Runs the ranks of a job as threads of this process, with NumPy in place of MPI."""

import contextvars
import threading
from unittest import mock

import numpy as np

from fjax.backends import reference
from fjax.compiler.errors import DistributedError
from fjax.compiler.ir import ArrayType, all_equations
from fjax.compiler.primitives import ranks

_own = threading.local()


class _Job:
    """As in a real job, all ranks meet at each message, and raise unless it is the same one."""

    def __init__(self, count):
        self.count, self.offers, self.met = count, [None] * count, None
        self.barrier = threading.Barrier(count, action=lambda: setattr(self, "met", list(self.offers)))

    def meet(self, rank, description, value=None):
        """Each rank's value."""
        self.offers[rank] = description, value
        self.barrier.wait()
        descriptions, values = zip(*self.met)
        if len(set(descriptions)) > 1:
            lines = [f"  rank {number} {each}" for number, each in enumerate(descriptions)]
            raise DistributedError("\n".join(["the ranks disagree about what to do next:", *lines]), "")
        return values


def _send(message, operands):
    job, rank = _own.job, _own.rank
    assert message.count == job.count, f"a program for {message.count} ranks runs on {job.count}"
    if isinstance(message, ranks.RankIndex):
        return [np.array(rank, np.int32)]
    everyone = job.meet(rank, message.describe([ArrayType(x.shape, x.dtype) for x in operands]), *operands)
    if isinstance(message, ranks.RankAgree):
        return []
    (x,), group = operands, message.group_of(rank)
    if isinstance(message, ranks.RankSend):
        source, _ = message.peers(rank)
        return [np.zeros_like(x) if source < 0 else everyone[source]]
    if isinstance(message, ranks.RankReduce | ranks.RankScatter):
        assert x.dtype.kind in "iufc" and x.dtype.itemsize >= 4, f"MPI cannot compute with {x.dtype}"
    rows = np.stack([everyone[member] for member in group])
    if isinstance(message, ranks.RankScatter | ranks.RankExchange):
        rows = rows[:, group.index(rank)]
    if isinstance(message, ranks.RankGather | ranks.RankExchange):
        return [rows]
    combine = np.fmax if message.operation == "max" else np.add  # MPI may lose a NaN.
    return [np.asarray(combine.reduce(rows, dtype=x.dtype))]


def on_ranks(count, function):
    """The results of `function(rank)` on so many ranks. Only the reference back end's messages reach the others."""
    job, results, errors = _Job(count), [None] * count, []

    def run(rank):
        _own.job, _own.rank = job, rank
        try:
            results[rank] = function(rank)
            job.meet(rank, "has finished")
        except BaseException as error:
            errors.append(error)
            job.barrier.abort()

    threads = [threading.Thread(target=contextvars.copy_context().run, args=(run, rank)) for rank in range(count)]
    with mock.patch.object(ranks.Message, "transport", _send, create=True):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
    return results


def simulate(program, arguments):
    """Each rank's results, from each rank's arguments."""
    return on_ranks(len(arguments), lambda rank: reference.run(program, [np.asarray(x) for x in arguments[rank]]))


def messages_of(program):
    """Each message that carries an array, with that array's type. Those of a loop's body count once."""
    equations = all_equations(program)
    return [(x.primitive, x.inputs[0].type) for x in equations if isinstance(x.primitive, ranks.Message) and x.inputs]
