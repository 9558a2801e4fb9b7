"""Runs one primitive at once, outside `jit`: by its NumPy rule while that is quicker than compiling, else compiled."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fjax.backends import reference
from fjax.backends.executable import compile_program
from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete
from fjax.compiler.dims import estimate, product
from fjax.compiler.ir import ArrayType, Program
from fjax.compiler.primitive import Operation, Primitive, Routine
from fjax.compiler.primitives.calls import Call, Cond
from fjax.compiler.primitives.checkpoint import Barrier, Checkpoint
from fjax.compiler.primitives.custom import CustomJvp
from fjax.compiler.primitives.indexing import Scatter
from fjax.compiler.primitives.linear_solve import ImplicitSolve
from fjax.compiler.tracing import EAGER, concrete, evaluate, stage_closed, using

# In units of `Operation.cost`. NumPy needs about a millisecond for this much, and a compile takes ten or more.
_COMPILED_WORK = 4_000_000
_SLOW_NUMPY_COST = 200  # Of an element of a rule that NumPy does not vectorise, such as `ufunc.at`.

_Runner = Callable[[Sequence[Array]], list[Array]]


class _Quiet(threading.local):
    """A context in which NumPy ignores overflow. Entering it costs 0.1 µs, against 2.5 for `np.errstate`."""

    def __init__(self) -> None:
        context = contextvars.Context()
        context.run(np.seterr, all="ignore")
        self.run = context.run


_quiet = _Quiet()


def evaluate_primitive(primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
    if isinstance(primitive, Operation):
        return _runner(primitive, *[operand.type for operand in operands])(operands)
    with using(EAGER):
        match primitive:
            case Routine() if primitive.numpy_cost and operands[-1].size * primitive.numpy_cost > _COMPILED_WORK:
                return _compiled(primitive, [operand.type for operand in operands])(operands)
            case Routine():
                types = primitive.result_types([operand.type for operand in operands])
                with np.errstate(all="ignore"):
                    results = primitive.interpret(reference.run, [concrete(x).known_value() for x in operands])
                return list(map(Concrete, results, types))
            case Call(program):
                return compile_program(program, (False,) * len(operands)).call(operands)
            case Barrier():
                return list(operands)
            case CustomJvp(program) | Checkpoint(program) | ImplicitSolve(program):
                return evaluate(program, operands)
            case Cond():
                return evaluate(primitive.branch_at(concrete(operands[0]).known_value()), operands[1:])
    return _compiled(primitive, [operand.type for operand in operands])(operands)


def _compiled(primitive: Primitive, types: Sequence[ArrayType]) -> _Runner:
    return compile_program(_staged(primitive, *types), (False,) * len(types)).call


@lru_cache(maxsize=64)
def _staged(primitive: Primitive, *types: ArrayType) -> Program:
    """Equal loops give one program, so a `scan` that is traced afresh on every call is optimised only once."""
    return stage_closed(primitive.bind, types)


def _is_heavy(operation: Operation, types: Sequence[ArrayType], result: ArrayType) -> bool:
    if any(type.dtype == dtypes.FLOAT0 for type in (*types, result)):
        return False
    if isinstance(operation, Scatter):
        return estimate(types[1].size) * _SLOW_NUMPY_COST > _COMPILED_WORK
    steps = estimate(product(operation.reduced_shape(types)))
    # Cheap elementwise work is bound by memory in NumPy too, and NumPy reads a broadcast without storing it.
    return (steps > 1 or operation.cost > 4) and estimate(result.size) * steps * operation.cost > _COMPILED_WORK


@lru_cache(maxsize=4096)
def _runner(operation: Operation, *types: ArrayType) -> _Runner:
    result = operation.infer(*types)
    if _is_heavy(operation, types, result):
        return _compiled(operation, types)
    rule: Any = operation.reference

    def run(operands: Sequence[Array]) -> list[Array]:
        values = [x.data if type(x) is Concrete and x.data is not None else concrete(x).known_value() for x in operands]
        return [Concrete(np.asarray(_quiet.run(rule, *values)), result)]

    return run
