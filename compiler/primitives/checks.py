"""The checked mode: errors for what is otherwise clamped, dropped or given an arbitrary answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete, committed_place
from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError, DivisionError, FjaxError, IndexingError, Source, user_source
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitive import Flags, Interpreter, Primitive, Tangents, primitive
from fjax.compiler.primitives import elementwise, reductions, views
from fjax.compiler.primitives.callbacks import EffectfulCallback
from fjax.compiler.primitives.calls import Cond
from fjax.compiler.promotion import to_array
from fjax.compiler.symbolic.dims import Dim
from fjax.compiler.tracing import EAGER, FlatFunction, state, trace_closed, using


@primitive
class Check(Primitive):
    """(is_wrong, *values), all of one shape: raises at the first wrong position, with the values there in `problem`."""

    has_effects = True

    error: type[FjaxError] = field(repr=False)
    problem: str = field(repr=False)
    advice: str = field(repr=False)
    source: Source | None = field(repr=False)

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return []

    def report(self, operands: Sequence[np.ndarray], _: Sequence[ArrayType] = ()) -> list[np.ndarray]:
        is_wrong, *values = operands
        if is_wrong.any():
            position = tuple(map(int, np.argwhere(is_wrong)[0]))
            where = f" It is at position {list(position)}." if position else ""
            error = self.error(self.problem.format(*(x[position] for x in values)) + where, self.advice)
            error.source, error.is_located = self.source, True  # type: ignore[attr-defined]
            raise error
        return []

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.report(operands)

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        return self.bind(*primals), []

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        return self.bind(*views.all_mapped(operands, mapped, size)), ()

    def expand(self, *operands: Array) -> Sequence[Array]:
        """Python is called only if something is wrong."""
        types, flags = [x.type for x in operands], elementwise.convert(operands[0], dtypes.INT32)
        branches: list[FlatFunction] = [lambda *_: [], EffectfulCallback(self.report, (), None).bind]
        is_any = reductions.reduce("add", flags, range(flags.ndim)) != 0
        choice = Cond(tuple(trace_closed(branch, types) for branch in branches))
        return choice.bind(elementwise.convert(is_any, dtypes.INT32), *operands)


def _check(error: type[FjaxError], problem: str, advice: str, is_wrong: Array, *values: Array) -> None:
    check = Check(error, problem, advice, state.source or user_source())
    check.bind(is_wrong, *(views.broadcast_to(x, is_wrong.shape) for x in values))


def check_index(given: Any, position: Array, extent: Dim, axis: int, window: Dim = 1) -> None:
    """`position` is what was `given`, with negative ones counted from the end."""
    if settings().checked:
        size, last = (views.DimValue(dim, dtypes.default("i"))() for dim in (extent, extent - window))
        what = "the index {} is" if window == 1 else f"a window of {window} from {{}} is"
        advice = 'To allow that, say what should happen, as in `x.at[i].get(mode="clip")`, or clip the index.'
        problem = f"{what} out of bounds for axis {axis}, of size {{}}."
        _check(IndexingError, problem, advice, (position < 0) | (position > last), to_array(given), size)


def check_divisor(x: Array, y: Array) -> None:
    if settings().checked and not dtypes.is_inexact(y.dtype):
        is_zero = views.broadcast_to(y == 0, x.shape or y.shape)
        _check(DivisionError, "the integer {} is divided by zero.", "Replace such divisors with `where`.", is_zero, x)


def check_values(x: Array, is_wrong: Callable[[Array], Array], problem: str, advice: str) -> None:
    """Raises if any element of `is_wrong(x)` is true: at once if x is known, and otherwise only in the checked mode."""
    if isinstance(x, Concrete):
        with using(EAGER):
            wrong = is_wrong(x)
            if committed_place(wrong):  # Other processes may hold parts of it.
                wrong = reductions.reduce("max", wrong, range(wrong.ndim)) if wrong.size else wrong
            if wrong.known_value("bool").any():
                raise ArgumentError(problem, advice)
    elif settings().checked:
        _check(ArgumentError, problem, advice, is_wrong(x))
