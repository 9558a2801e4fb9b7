"""Calls MPI from compiled code, on the thread that called the program. `cluster/mpi.py` has the protocol."""

import ctypes
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from mpi4py import MPI

from fjax.backends.cluster import mpi
from fjax.backends.cpu.builder import BOOL, I32, I64, POINTER, Function, Value
from fjax.backends.cpu.routines import Site
from fjax.backends.cpu.routines.callback import call_python, view_at
from fjax.backends.cpu.runtime import system
from fjax.backends.cpu.runtime.objects import imported
from fjax.compiler import dtypes
from fjax.compiler.digest import short_hash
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

_STATUS_WORDS = 8  # Room for an `MPI_Status` in any implementation.


def _handle(function: Function, name: str, handle: Any) -> Value:
    """It is an int in MPICH and a pointer in Open MPI. Read from mpi4py's object, it leaves no address in the code."""
    function.module.keepalive.append(handle)
    return imported(function, f"mpi_{name}", MPI._addressof(handle)).load(I32 if MPI._sizeof(handle) == 4 else I64)


def _group_words(function: Function, groups: Groups) -> Value:
    return imported(function, f"mpi_groups_{short_hash(str(groups))}", mpi.handles[groups].ctypes.data)


def _communicator(function: Function, groups: Groups) -> Value:
    world = _handle(function, "world", mpi.world)
    return _group_words(function, groups).offset(1, I64).load(world.type) if groups else world


def _word(function: Function, position: int) -> Value:
    return imported(function, "fjax_job", mpi.words.ctypes.data).offset(position, I64)


def _call(function: Function, name: str, *arguments: Value | int) -> None:
    values = [function.constant(I32, x) if isinstance(x, int) else x for x in arguments]
    function.call(imported(function, name, mpi.address(name)), I32, *values)


def _start(function: Function, name: str, *arguments: Value | int, groups: Groups = ()) -> Value:
    """Starts a nonblocking operation within this rank's group, and gives its request."""
    request = function.allocate(I64)
    _call(function, name, *arguments, _communicator(function, groups), request)
    return request


def _wait(site: Site, request: Value, is_comparison: bool) -> Value:
    """Whether a signal handler raised. Only a comparison can be left unfinished, since it uses none of our buffers."""
    shared, key = site.function.module.routines, ("wait for MPI", is_comparison)
    if key not in shared:
        function = Function(site.function.module, [POINTER], BOOL)
        is_done, status = function.allocate(I32), function.allocate(I64, _STATUS_WORDS)
        start = system.nanoseconds(function, time.CLOCK_MONOTONIC)
        with function.forever() as done:
            _call(function, "MPI_Test", function.parameters[0], is_done, status)
            function.leave_if(is_done.load(I32).ne(0), done)
            waited = system.nanoseconds(function, time.CLOCK_MONOTONIC) - start
            with function.when(waited > mpi.SPIN_NANOSECONDS):
                function.call("sched_yield", I32)
            if is_comparison:
                with function.when(waited > mpi.YIELD_NANOSECONDS):
                    function.call("usleep", I32, function.constant(I32, mpi.SLEEP_MICROSECONDS))
                    with function.when(function.call("fjax_poll", I32).ne(0), rarely=True):
                        function.ret(True)
        function.ret(False)
        shared[key] = function.module.share("wait", function)
    return site.function.call(shared[key], BOOL, request)


def _judge(message: Message, description: str, _: int) -> None:
    mpi.check(description)
    mpi.communicator(message)


def _agree(site: Site, failed: str) -> None:
    """As `mpi.agree`. Python is called only if there is something to report, or a communicator to make."""
    function, message, status = site.function, site.routine, site.status
    assert status is not None
    description = message.describe(site.types)
    is_waiting, offered, agreed = (_word(function, x) for x in (mpi.IS_WAITING, mpi.OFFERED, mpi.AGREED))
    words = mpi.offer(description, message.constants if isinstance(message, RankAgree) else 0)
    status.store(function.constant(I32, 1))
    with function.when(is_waiting.load(I64).eq(0)):
        is_waiting.store(function.constant(I64, 1))
        for position, word in enumerate(words):
            offered.offset(position, I64).store(function.constant(I64, word))
        handles = _handle(function, "int64", MPI.INT64_T), _handle(function, "max", MPI.MAX)
        request = _start(function, "MPI_Iallreduce", offered, agreed, len(words), *handles)
        function.leave_if(_wait(site, request, is_comparison=True), failed)
        is_waiting.store(function.constant(I64, 0))
    status.store(function.constant(I32, 0))
    differs = is_waiting.load(I64).ne(0)
    for position, word in enumerate(words):
        differs |= agreed.item(position, I64).ne(word)
    if message.groups:
        differs |= _group_words(function, message.groups).load(I64).eq(0)
    with function.when(differs, rarely=True):
        status.store(call_python(site, partial(_judge, message, description), agreed))
        function.leave_if(status.load(I32).ne(0), failed)


def _peer(function: Function, peers: Sequence[int]) -> Value:
    listed = ", ".join(f"i32 {MPI.PROC_NULL if peer < 0 else peer}" for peer in peers)
    name = f"peers_{len(function.module.globals)}"
    function.module.globals[name] = f"internal constant [{len(peers)} x i32] [{listed}]"
    return function.symbol(name).item(_word(function, mpi.RANK).load(I64), I32)


def _transfer(site: Site) -> list[Value]:
    function, message = site.function, site.routine
    (type,), (sent,), (received,) = site.types, site.operands, site.results
    (size,), byte = static([type.size * type.dtype.itemsize]), _handle(function, "byte", MPI.BYTE)
    start, row = partial(_start, function, groups=message.groups), size // message.members
    match message:
        case _ if size == 0:
            return []
        case RankReduce() | RankScatter():
            part, name = dtypes.to_real(type.dtype), message.operation
            handles = (
                _handle(function, part.name, mpi.REDUCED_TYPES[part.name]),
                _handle(function, name, mpi.OPERATIONS[name]),
            )
            if isinstance(message, RankScatter):
                return [start("MPI_Ireduce_scatter_block", sent, received, row // part.itemsize, *handles)]
            return [start("MPI_Iallreduce", sent, received, size // part.itemsize, *handles)]
        case RankGather():
            return [start("MPI_Iallgather", sent, size, byte, received, size, byte)]
        case RankExchange():
            return [start("MPI_Ialltoall", sent, row, byte, received, row, byte)]
    assert isinstance(message, RankSend)
    source, destination = (_peer(function, peers) for peers in zip(*map(message.peers, range(message.count))))
    with function.when(source.eq(MPI.PROC_NULL)):
        function.call("memset", POINTER, received, function.constant(I32, 0), function.constant(I64, size))
    return [
        _start(function, "MPI_Irecv", received, size, byte, source, 0),
        _start(function, "MPI_Isend", sent, size, byte, destination, 0),
    ]


def _in_pieces(message: Message, types: Sequence[ArrayType], table: int) -> None:
    mpi.transfer(message, *map(view_at, (ctypes.c_int64 * 2).from_address(table)[:], types))


def emit(site: Site) -> None:
    function, message = site.function, site.routine
    mpi.check_count(message)
    if isinstance(message, RankIndex):
        site.results[0].store(_word(function, mpi.RANK).load(I64).to(I32))
        return
    _agree(site, failed := function.label())
    types = [*site.types, *message.result_types(site.types)]
    if any(size > mpi.MOST_BYTES for size in static([type.size * type.dtype.itemsize for type in types])):
        table = function.allocate(POINTER, 2)
        for position, buffer in enumerate([*site.operands, *site.results]):
            table.offset(position, POINTER).store(buffer)
        assert site.status is not None
        site.status.store(call_python(site, partial(_in_pieces, message, types), table))
    elif types:
        for request in _transfer(site):
            _wait(site, request, is_comparison=False)
    function.jump(failed)
    function.place(failed)
