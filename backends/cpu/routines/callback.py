"""Calls a Python function from compiled code, on the thread that called the program."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fjax.backends.cpu.builder import I32, I64, POINTER, Value, Variable
from fjax.backends.cpu.routines import Site
from fjax.backends.cpu.runtime import objects, system
from fjax.compiler.ir import ArrayType
from fjax.compiler.lists import cut
from fjax.compiler.primitives.callbacks import Callback
from fjax.compiler.symbolic.dims import Dim, static


def view_at(address: int, type: ArrayType) -> np.ndarray:
    shape, (size,) = static(type.shape), static([type.size * type.dtype.itemsize])
    if not size:
        return np.zeros(shape, type.dtype)
    return np.ndarray(shape, type.dtype, memoryview((ctypes.c_char * size).from_address(address)))


def _run(callback: Callback, types: Sequence[ArrayType], symbolic: Sequence[Dim], table: int) -> None:
    """At `table` are the addresses of the operands and of the results, and then the values of the `symbolic` sizes."""
    words = (ctypes.c_int64 * (len(types) + len(callback.types) + len(symbolic))).from_address(table)[:]
    addresses, values = cut(words, len(types) + len(callback.types))
    if sizes := dict(zip(symbolic, values)):
        fixed = lambda type: type.with_shape(sizes.get(dim, dim) for dim in type.shape)
        callback, types = replace(callback, types=tuple(map(fixed, callback.types))), list(map(fixed, types))
    # No view of the program's memory is in a frame while the user's code runs, where a traceback would keep it.
    results = callback.call([np.array(view_at(address, type)) for address, type in zip(addresses, types)])
    for address, type, result in zip(addresses[len(types) :], callback.types, results, strict=True):
        view_at(address, type)[...] = result


def emit(site: Site) -> None:
    function, buffers = site.function, [*site.operands, *site.results]
    symbolic = [dim for type in (*site.types, *site.routine.types) for dim in type.shape if not isinstance(dim, int)]
    table = function.allocate(POINTER, max(len(buffers) + len(symbolic), 1))
    for position, word in enumerate([*buffers, *map(site.dim, symbolic)]):
        table.offset(position, POINTER).store(word)
    assert site.status is not None
    site.status.store(call_python(site, partial(_run, site.routine, site.types, symbolic), table))


def call_python(site: Site, run: Callable[[int], object], pointer: Value) -> Value:
    """Calls `run` with an address, and gives an int32 that is 1 if it raised."""
    function = site.function
    name = f"callback_{len(function.module.keepalive)}"
    function.module.keepalive.append(run)

    mode = system.enter_float_mode(function, site.target, flush=False)
    gil = function.call("PyGILState_Ensure", I32)
    argument = function.call("PyLong_FromLongLong", POINTER, pointer.to(I64))
    failed = Variable(function.constant(I32, 1))
    with function.when(argument.ne(0)):
        result = function.call("PyObject_CallOneArg", POINTER, objects.imported(function, name, id(run)), argument)
        failed.set(result.eq(0).to(I32))  # The exception stays set on this thread, until the entry point returns.
        objects.release(result)
        objects.release(argument)
    function.call_void("PyGILState_Release", gil)
    system.set_float_mode(function, site.target, mode)
    return failed.get()
