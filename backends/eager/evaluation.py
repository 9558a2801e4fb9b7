"""Runs one primitive at once, outside `jit`, where its operands are.

On the CPU that is by its NumPy rule while that is quicker than compiling. For a GPU it is compiled, unless it is small
and all of its operands are still on the host.
"""

import contextvars
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fjax.backends import reference
from fjax.backends.backend import Executable, compile_program
from fjax.backends.memory.devices import Place, defaults
from fjax.backends.memory.placement import (
    SMALL_SIZE,
    common_place,
    hold,
    is_bare,
    meshes,
    moved,
    place_of,
    put,
    spanning_meshes,
)
from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete, scalar
from fjax.compiler.ir import ArrayType, Program
from fjax.compiler.primitive import Flags, Operation, Primitive, Routine, is_emulated
from fjax.compiler.primitives.callbacks import Callback
from fjax.compiler.primitives.calls import Call, Cond
from fjax.compiler.primitives.checkpoint import Barrier, Checkpoint
from fjax.compiler.primitives.checks import Check
from fjax.compiler.primitives.custom import CustomJvp
from fjax.compiler.primitives.elementwise import Convert
from fjax.compiler.primitives.external import External
from fjax.compiler.primitives.indexing import Gather, Scatter
from fjax.compiler.primitives.linear_solve import ImplicitSolve
from fjax.compiler.primitives.transfer import Transfer
from fjax.compiler.primitives.views import Broadcast, Reshape, Slice
from fjax.compiler.symbolic.dims import estimate, product, static
from fjax.compiler.tracing import EAGER, concrete, evaluate, trace_closed, using

# In units of `Operation.cost`. NumPy needs about a millisecond for this much, and a compile takes ten or more.
_COMPILED_WORK = 4_000_000
_SLOW_NUMPY_COST = 200  # Of an element of a rule that NumPy does not vectorise, such as `ufunc.at`.
_LEAST_VIEWED_SHARE = 1 / 8  # A smaller slice is copied, or it would keep all of a large array alive.
_DOUBTFUL_BYTES = 1 << 30  # Of a broadcast, from which the system is asked whether it could be stored.

_Runner = Callable[[Sequence[Array]], list[Array]]

# Gives a context in which NumPy ignores overflow, for a fraction of what `np.errstate` costs. Each use has its own,
# since none can be entered twice, as another thread or a signal handler would.
_context = contextvars.Context()
_context.run(np.seterr, all="ignore")
quiet = _context.copy


def evaluate_primitive(primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
    if isinstance(primitive, Operation):
        return operation_runner(primitive, *[operand.type for operand in operands])(operands)
    with using(EAGER):
        match primitive:
            case Barrier():
                return [put(concrete(x), place_of(x)) for x in operands]
            case External():
                return primitive.compute([concrete(x) for x in operands])
            case Check():
                return primitive.report([concrete(x).known_value() for x in operands])  # type: ignore[return-value]
            case CustomJvp(program) | Checkpoint(program) | ImplicitSolve(program):
                return evaluate(program, operands)
        place = common_place(operands, primitive.name)
        if spanning_meshes and (mesh := _mesh_for(primitive, operands, place)):
            from fjax.backends.cluster.partitioned import is_per_process

            if is_per_process(primitive):
                return _evaluate_in(Place(place.device, False), primitive, operands)
            return _on_ranks(primitive, operands, mesh)
        results = _evaluate_in(place, primitive, operands)
    return _with_shardings(primitive, operands, results) if meshes and not place.is_global else results


def _with_shardings(primitive: Primitive, operands: Sequence[Array], results: list[Array]) -> list[Array]:
    from fjax.backends.memory.propagation import label_results

    return label_results(primitive, operands, results)


def _mesh_for(primitive: Primitive, operands: Sequence[Array], place: Place) -> Any:
    """The mesh of several ranks that it runs on, if any. Each process calls back for arrays that it holds whole."""
    from fjax.backends.cluster.partitioned import mesh_of, spanning

    split = (spanning(place_of(x).sharding) for x in operands)
    if isinstance(primitive, Callback) and all(each.is_fully_replicated for each in split if each):
        return None
    return mesh_of(primitive) or (place.sharding.mesh if place.is_global else None)


def _on_ranks(primitive: Primitive, operands: Sequence[Array], mesh: Any) -> list[Array]:
    from fjax.backends.memory.propagation import sharding_of

    types, shardings = tuple(x.type for x in operands), tuple(map(sharding_of, operands))
    return _partitioned(primitive, types, mesh, shardings)(operands)


@lru_cache(maxsize=1024)
def _partitioned(primitive: Primitive, types: tuple[ArrayType, ...], mesh: Any, shardings: tuple[Any, ...]) -> _Runner:
    from fjax.backends.cluster.partitioned import PartitionedExecutable

    def compile(program: Program, donated: Flags, place: Place) -> Executable:
        """As on one device, NumPy computes what is not heavy."""
        if not isinstance(primitive, Operation | Routine):
            return compile_program(program, donated, place)
        if isinstance(primitive, Operation):
            is_heavy = _is_heavy(primitive, types, primitive.infer(*types))
        else:
            is_heavy = bool(types) and estimate(types[-1].size) * primitive.numpy_cost > _COMPILED_WORK
        if is_heavy:
            return place.device.backend.compile_operation(program, place)
        return reference.HostExecutable(program, donated, place, False)

    program = _program_of(primitive, *types)
    return PartitionedExecutable(program, (False,) * len(types), mesh, shardings, (), compile).call


def _evaluate_in(place: Place, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
    with using(EAGER):
        match primitive:
            case Call(program, sizes):
                return compile_program(program, (False,) * len(operands), place, sizes=sizes).call(operands)
            case Cond():
                results = evaluate(primitive.branch_at(concrete(operands[0]).known_value()), operands[1:])
                # A branch may return an operand, or one array twice, and each result must outlive the others' donation.
                uses = Counter(map(id, (*operands, *results)))
                return [
                    (put if uses[id(x)] > 1 else moved)(concrete(x), place if place.committed else place_of(x))
                    for x in results
                ]
            case Routine() if _is_for_numpy(primitive, operands, place):
                types = primitive.result_types([operand.type for operand in operands])
                with np.errstate(all="ignore"):
                    values = reference.apply(primitive, [concrete(x).known_value() for x in operands])
                return [hold(value, type, place) for value, type in zip(values, types)]
    return _compiled(primitive, [operand.type for operand in operands], place)(operands)


def forget_operations() -> None:
    operation_runner.cache_clear()
    _program_of.cache_clear()
    _partitioned.cache_clear()


def _is_for_numpy(routine: Routine, operands: Sequence[Array], place: Place) -> bool:
    if isinstance(routine, Callback):
        return True
    if not place.device.backend.is_host:
        return place == defaults().home and all(is_bare(x) and x.size <= SMALL_SIZE for x in operands)
    return not routine.numpy_cost or operands[-1].size * routine.numpy_cost <= _COMPILED_WORK


def _compiled(primitive: Primitive, types: Sequence[ArrayType], place: Place) -> _Runner:
    program = _program_of(primitive, *types)
    if isinstance(primitive, Operation | Routine):
        return place.device.backend.compile_operation(program, place).call
    return compile_program(program, (False,) * len(types), place).call


@lru_cache(maxsize=64)
def _program_of(primitive: Primitive, *types: ArrayType) -> Program:
    """Equal loops give one program, so a `scan` that is traced afresh on every call is optimised only once."""
    return trace_closed(primitive.bind, types)


def _is_heavy(operation: Operation, types: Sequence[ArrayType], result: ArrayType) -> bool:
    if any(type.dtype == dtypes.FLOAT0 for type in (*types, result)):
        return False
    if isinstance(operation, Scatter):
        return estimate(types[1].size) * _SLOW_NUMPY_COST > _COMPILED_WORK
    steps = estimate(product(operation.reduced_shape(types)))
    # Cheap elementwise work is bound by memory in NumPy too, and NumPy reads a broadcast without storing it.
    return (steps > 1 or operation.cost > 4) and estimate(result.size) * steps * operation.cost > _COMPILED_WORK


def numpy_rule(operation: Operation, types: Sequence[ArrayType], result: ArrayType) -> Callable[..., np.ndarray] | None:
    """What computes the operation on the host, unless that is left to compiled code or to a transfer."""
    if isinstance(operation, Transfer) or _is_heavy(operation, types, result):
        return None
    if is_emulated(operation, types):
        return lambda *values: reference.apply(operation, values)[0]
    rule, size = operation.reference, estimate(result.size)
    is_part = isinstance(operation, Slice) or (isinstance(operation, Gather) and not types[1].shape)
    if is_part and estimate(types[0].size) > max(size / _LEAST_VIEWED_SHARE, SMALL_SIZE):
        return lambda *values: rule(*values).copy()
    if isinstance(operation, Broadcast) and size * result.dtype.itemsize > _DOUBTFUL_BYTES:

        def if_it_fits(value: np.ndarray) -> np.ndarray:
            """The view takes no memory until it is used. An absurd one must fail at the line that makes it."""
            np.empty(static(result.shape), result.dtype)
            return rule(value)

        return if_it_fits
    return rule


@lru_cache(maxsize=4096)
def operation_runner(operation: Operation, *types: ArrayType) -> _Runner:
    result = operation.infer(*types)
    if estimate(product(filter(None, result.shape))) * result.dtype.itemsize >= 2**62:
        raise MemoryError(f"an array of type {result} is too large for any machine.")
    if isinstance(operation, Transfer):
        if operation.place.sharding is not None:
            from fjax.backends.memory.propagation import transferred

            return lambda operands: [transferred(concrete(operands[0]), operation.place)]
        return lambda operands: [moved(concrete(operands[0]), operation.place)]
    runners: dict[Place, _Runner] = {}

    def run_in_place(operands: Sequence[Array]) -> list[Array]:
        place = common_place(operands, operation.name)
        if place.is_global:
            return _on_ranks(operation, operands, place.sharding.mesh)
        if place not in runners:
            runners[place] = _placed_runner(operation, types, result, place)
        results = runners[place](operands)
        return results if place.sharding is None else _with_shardings(operation, operands, results)

    if (rule := numpy_rule(operation, types, result)) is None:
        return run_in_place
    ndarray, asarray = np.ndarray, np.asarray
    is_small = all(estimate(type.size) <= SMALL_SIZE for type in (*types, result))

    def run(operands: Sequence[Any]) -> list[Array]:
        values = []
        for x in operands:
            if type(x) is not Concrete or type(x.data) is not ndarray:
                return run_in_place(operands)
            values.append(x.data)
        if defaults().is_host or (is_small and defaults().is_home):
            return [Concrete(asarray(quiet().run(rule, *values)), result)]
        return run_in_place(operands)

    return run


def _placed_runner(operation: Operation, types: Sequence[ArrayType], result: ArrayType, place: Place) -> _Runner:
    if place.device.backend.is_host or any(type.dtype == dtypes.FLOAT0 for type in (*types, result)):
        if (rule := numpy_rule(operation, types, result)) is None:
            return _compiled(operation, types, place)
        values = lambda operands: [concrete(x).known_value() for x in operands]
        return lambda operands: [hold(np.asarray(quiet().run(rule, *values(operands))), result, place)]
    if result.size == 0:
        return lambda operands: [hold(np.zeros(static(result.shape), result.dtype), result, place)]
    if isinstance(operation, Reshape) or (isinstance(operation, Convert) and types[0].dtype == result.dtype):
        return lambda operands: [put(concrete(operands[0]), place, result)]
    if isinstance(operation, Slice) and set(operation.steps) == {1} and result.shape != types[0].shape:
        # With its starts as operands, one kernel serves a loop that takes each batch of a data set in turn.
        axes = tuple(axis for axis, size in enumerate(result.shape) if size != types[0].shape[axis])
        index = dtypes.INT32 if max(static(types[0].shape)) < 2**31 else dtypes.INT64
        starts = [scalar(operation.starts[axis], index) for axis in axes]
        gather = Gather(axes, tuple(result.shape[axis] for axis in axes))
        gathered = _compiled(gather, [*types, *(start.type for start in starts)], place)
        return lambda operands: gathered([*operands, *starts])
    return _compiled(operation, types, place)
