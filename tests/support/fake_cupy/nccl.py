"""cupy_backends/cuda/libs/nccl.pyx. Calls that NCCL would hang on, since they do not match, raise `Misuse`.

Within a process, a group must hold the calls of all ranks, and stays queued like any work. Between processes it rides
on MPI, and runs at once.
"""

import os as _os
import threading as _threading
from collections import Counter as _Counter
from collections import defaultdict as _defaultdict
from collections import namedtuple as _namedtuple

import numpy as _np

from fake_cupy import machine as _machine

NCCL_SUM, NCCL_MAX = 0, 2
NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64, NCCL_FLOAT32, NCCL_FLOAT64 = 1, 2, 3, 4, 5, 7, 8
_DTYPES = {1: "uint8", 2: "int32", 3: "uint32", 4: "int64", 5: "uint64", 7: "float32", 8: "float64"}
_INVALID_ARGUMENT, _INVALID_USAGE = 4, 5

# `team` is the communicator's id and count. `form` must be equal on the ranks that meet.
_Posted = _namedtuple("_Posted", "team rank kind form peer sent received")


class _Group(_threading.local):
    def __init__(self):
        self.depth, self.joining, self.posted = 0, [], []


_group = _Group()


def __getattr__(name):
    if name != "available":
        raise AttributeError(name)
    return "nccl" not in _machine.missing_libraries()


class NcclError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"NCCL_ERROR {status}")
        self.status = status


def get_version():
    return 22707


def get_unique_id():
    return _os.urandom(128)


def groupStart():
    _group.depth += 1


def groupEnd():
    if not _group.depth:
        raise NcclError(_INVALID_USAGE)
    _group.depth -= 1
    if not _group.depth:
        joining, posted, _group.joining, _group.posted = _group.joining, _group.posted, [], []
        if status := _machine.current().nccl_status:
            raise NcclError(status)
        if joining:
            _connect(joining)
        if posted:
            _launch(posted)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank, config=None):
        if not (type(commId) is bytes and len(commId) == 128 and 0 <= rank < ndev):
            raise NcclError(_INVALID_ARGUMENT)
        self._count, self._name, self._rank, self._device = ndev, commId, rank, _machine.current().device
        self._local = None  # This process's communicators that were made with it, from the group's end until an abort.
        groupStart()
        _group.joining.append(self)
        groupEnd()

    def abort(self):
        self._local, self._device.is_stuck = None, False

    def check_async_error(self):
        if self._local is None:
            raise NcclError(_INVALID_ARGUMENT)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._post("allReduce", count, datatype, stream, sendbuf, recvbuf, op=op)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        self._post("allGather", count, datatype, stream, sendbuf, recvbuf)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        self._post("reduceScatter", recvcount, datatype, stream, sendbuf, recvbuf, op=op)

    def send(self, sendbuf, count, datatype, peer, stream):
        self._post("send", count, datatype, stream, sendbuf, None, peer)

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._post("recv", count, datatype, stream, None, recvbuf, peer)

    def _post(self, kind, count, datatype, stream, sent, received, peer=0, op=None):
        machine, dtype = _machine.current(), _DTYPES[datatype]
        if self._local is None or not 0 <= peer < self._count:
            raise NcclError(_INVALID_ARGUMENT)
        if stream or machine.device is not self._device:
            raise _machine.Misuse(f"{kind} is not on the default stream of its communicator's device")
        machine.refuse_capture(kind)
        view = lambda address, count: None if address is None else machine.array(address, count, dtype, kind)
        length = lambda stacked: count * (self._count if kind == stacked else 1)
        buffers = view(sent, length("reduceScatter")), view(received, length("allGather"))
        groupStart()
        _group.posted.append(
            (self, _Posted((self._name, self._count), self._rank, kind, (count, dtype, op), peer, *buffers))
        )
        groupEnd()


def _connect(local):
    """One process's groups of ranks lie within it only if all processes' do."""
    world, joined = None, _Counter(each._name for each in local)
    seats = [(each._name, each._count, each._rank, each._device.number) for each in local]
    if any(joined[each._name] < each._count for each in local):
        from fjax.backends.cluster.topology import topology

        if topology.count == 1:
            raise _machine.Misuse("only some ranks join, and would wait for the others forever")
        from mpi4py import MPI

        world = MPI.COMM_WORLD.Dup()
        seats = [each for own in world.allgather(seats) for each in own]
    teams = sorted({each[:2] for each in seats})
    if sorted(each[:3] for each in seats) != [(name, count, rank) for name, count in teams for rank in range(count)]:
        raise _machine.Misuse("the ranks that join differ in their id or their count, or one is missing")
    if len({each[3] for each in seats}) < len(seats):  # Two are on one GPU.
        raise NcclError(_INVALID_USAGE)
    _machine.current().counts["communicators"] += len(local)
    for each in local:
        each._local, each._world = local, world


def _routes(calls):
    """For each call that receives, the positions of those whose data it gets."""
    return {at: met for team in {call.team for call in calls} for at, met in _team_routes(calls, team).items()}


def _team_routes(calls, team):
    (_, count), (collectives, sends, receipts) = team, (_defaultdict(list) for _ in range(3))
    for position, call in enumerate(calls):
        if call.team != team:
            continue
        if call.kind == "send":
            sends[call.rank, call.peer].append(position)
        elif call.kind == "recv":
            receipts[call.peer, call.rank].append(position)
        else:
            collectives[call.rank].append(position)
    forms = lambda positions: [calls[at].form for at in positions]
    kinds = lambda positions: [(calls[at].kind, calls[at].form) for at in positions]
    if any(kinds(collectives[rank]) != kinds(collectives[0]) for rank in range(count)):
        raise _machine.Misuse(f"the ranks' collectives differ: {[kinds(collectives[rank]) for rank in range(count)]}")
    routes = {at: met for met in zip(*(collectives[rank] for rank in range(count))) for at in met}
    for pair in {*sends, *receipts}:
        if forms(sends[pair]) != forms(receipts[pair]):
            raise _machine.Misuse(f"along {pair}, {forms(sends[pair])} is sent and {forms(receipts[pair])} received")
        routes.update((to, [source]) for source, to in zip(sends[pair], receipts[pair]))
    return routes


def _deliver(calls, routes):
    sent = [None if call.sent is None else call.sent.copy() for call in calls]
    for position, sources in routes.items():
        call, parts = calls[position], [sent[source] for source in sources]
        if call.received is not None and call.kind in ("allReduce", "reduceScatter"):
            if call.kind == "reduceScatter":
                parts = [part.reshape(len(parts), -1)[call.rank] for part in parts]
            with _np.errstate(all="ignore"):  # A NaN loses, which NCCL leaves open.
                call.received[:] = {NCCL_SUM: _np.add, NCCL_MAX: _np.fmax}[call.form[2]].reduce(parts)
        elif call.received is not None:
            call.received[:] = _np.concatenate(parts)


def _launch(posted):
    machine, (first, _), calls = _machine.current(), posted[0], [call for _, call in posted]
    assert all(each in first._local for each, _ in posted), "the double takes one set of communicators in a group"
    devices = list(dict.fromkeys(each._device for each, _ in posted))
    machine.counts["messages"] += 1
    if first._world is not None:
        for device in devices:
            machine.finish(device)
        everyone = first._world.allgather([call._replace(received=None) for call in calls])
        everyone[first._world.rank] = calls
        calls = [call for own in everyone for call in own]
        return _deliver(calls, _routes(calls))
    routes, arrived = _routes(calls), set()

    def arrive(device):
        """The first to come has the others catch up."""
        arrived.add(device)
        if len(arrived) == 1:
            for other in devices:
                machine.advance(other, lambda other=other: other in arrived or other.fault)
            if len(arrived) == len(devices):
                return _deliver(calls, routes)
            for each in arrived:
                each.is_stuck = first._local is not None

    with machine.lock:
        for device in devices:
            device.queues[0].append(lambda device=device: arrive(device))
