"""Calls from a program back to a Python function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field, replace

import numpy as np

from fjax.compiler.array import Array
from fjax.compiler.errors import DifferentiationError, UnsupportedError
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitive import Flags, Interpreter, Routine, Tangents, primitive
from fjax.compiler.primitives import views
from fjax.compiler.primitives.loops import vectorize_by_loop
from fjax.compiler.symbolic.dims import Dim, static
from fjax.compiler.tracing import EAGER, naming_axes, state, using

# From operands that it may keep, to results of the types that it is asked for.
HostFunction = Callable[[Sequence[np.ndarray], Sequence[ArrayType]], list[np.ndarray]]
VMAP_METHODS = ("sequential", "sequential_unrolled", "expand_dims", "broadcast_all", "legacy_vectorized")


@primitive
class Callback(Routine):
    """Runs a pure Python function on copies of the operands."""

    family = "callback"
    can_fail = True

    function: HostFunction = field(repr=False)
    types: tuple[ArrayType, ...] = field(repr=False)  # Of the results.
    vmap_method: str | None

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return self.types

    def call(self, copies: Sequence[np.ndarray]) -> list[np.ndarray]:
        with using(EAGER), naming_axes(()):
            return self.function(copies, self.types)

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.call([np.array(x) for x in operands])

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        if not self.types:
            return self.bind(*primals), []
        raise DifferentiationError(
            "a callback has no derivative.",
            "Give it one with `custom_jvp` or `custom_vjp`, or pass its arguments through `lax.stop_gradient`.",
        )

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        if state.over_devices and not (any(mapped) and self.vmap_method in ("sequential", "sequential_unrolled")):
            return vectorize_by_loop(self, operands, mapped, size)  # Each device calls it with its own block.
        batched = replace(self, types=tuple(type.with_shape((size, *type.shape)) for type in self.types))
        match self.vmap_method:
            case None:
                raise UnsupportedError(
                    "vmap was not told how to map this callback.",
                    f"Give pure_callback a `vmap_method` ({', '.join(VMAP_METHODS)}), or io_callback `ordered=False`.",
                )
            case "sequential" | "sequential_unrolled":
                batched = replace(batched, function=_for_each_example(self.function, mapped))
            case "expand_dims" | "broadcast_all":
                count = size if self.vmap_method == "broadcast_all" else 1
                operands = [views.with_batch_axis(x, is_mapped, count) for x, is_mapped in zip(operands, mapped)]
        return batched.bind(*operands), (True,) * len(self.types)


@primitive
class EffectfulCallback(Callback):
    """A callback that runs exactly once each time that the program reaches it, in the program's order."""

    has_effects = True


def _for_each_example(function: HostFunction, mapped: Flags) -> HostFunction:
    def looped(operands: Sequence[np.ndarray], types: Sequence[ArrayType]) -> list[np.ndarray]:
        # An outer vmap wraps this loop in its own, so the first axis of each type is this one's.
        results = [np.empty(static(type.shape), type.dtype) for type in types]
        row_types = [type.with_shape(type.shape[1:]) for type in types]
        for example in range(len(operands[mapped.index(True)])):
            rows = [x[example, ...] if is_mapped else x for x, is_mapped in zip(operands, mapped)]
            for result, row in zip(results, function(rows, row_types)):
                result[example] = row
        return results

    return looped
