"""Calling a frozen model: compiled with its weights folded and packed, or as part of what a transform traces."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from fjax._api.arguments import Arguments, Names, tangent_type, to_arrays
from fjax._api.config.options import enable_x64
from fjax._api.jit.fast_path import CallCache, Entry
from fjax._api.jit.transform import jit
from fjax.backends.backend import Executable, compile_program, note_cause
from fjax.backends.memory import placement
from fjax.backends.memory.devices import Device, Place
from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete
from fjax.compiler.config import settings
from fjax.compiler.errors import DTypeError, ShapeError
from fjax.compiler.ir import ArrayType, Program, all_equations, all_programs
from fjax.compiler.lazy import cached_property
from fjax.compiler.lists import chosen, present, spread
from fjax.compiler.primitive import Tangents
from fjax.compiler.primitives import views
from fjax.compiler.primitives.calls import Call, nonzero
from fjax.compiler.primitives.contractions import Convolve
from fjax.compiler.primitives.custom import CustomFunction, CustomJvp, OpaqueLinear
from fjax.compiler.symbolic import dims, guards, sizing
from fjax.compiler.symbolic.dims import Dim, Shape
from fjax.compiler.symbolic.ranges import check_ranges
from fjax.compiler.tracing import EAGER, concrete, state
from fjax.export._container import MAX_ELEMENTS
from fjax.export._model import Model
from fjax.tree_util import PyTreeDef, tree_flatten
from fjax.tree_util._structure import check_same_structure

WIDE = (dtypes.INT64, dtypes.UINT64, dtypes.FLOAT64, dtypes.COMPLEX128)


def has_wide_types(program: Program) -> bool:
    return any(
        atom.type.dtype in WIDE
        for each in all_programs(program)
        for atoms in (each.inputs, each.outputs, *(e.inputs + e.outputs for e in each.equations))
        for atom in atoms
    )


def has_custom_rules(program: Program) -> bool:
    return any(isinstance(e.primitive, CustomJvp) for e in all_equations(program))


class FrozenFunction(NamedTuple):
    """A model, and how Python calls it."""

    model: Model
    in_tree: PyTreeDef  # Of (args, kwargs), without the static ones.
    out_tree: PyTreeDef
    needs_x64: bool  # Whether it was traced with x64 on, and has 64-bit values.

    def precision(self) -> AbstractContextManager[None]:
        """The compiler's rules promote as users' code does, and would narrow 64-bit values while x64 is off."""
        return enable_x64() if self.needs_x64 and not settings().x64 else nullcontext()


class Caller(CallCache):
    """`vjp` stands in for the model's own derivative, if that has been lost."""

    def __init__(self, function: FrozenFunction, vjp: "Caller | None" = None) -> None:
        super().__init__(f"the exported function {function.model.name}")
        self.function, self.model, self.vjp = function, function.model, vjp
        self.frozen: dict[str, tuple[Program, list[np.ndarray]]] = {}
        self.placed: dict[Device, list[Array]] = {}

    def clear_cache(self) -> None:
        super().clear_cache()
        self.frozen, self.placed = {}, {}

    def names(self) -> list[str]:
        return [f"`{name}`" for name in self.model.input_names]

    def sizes(self, arrays: Sequence[Array]) -> tuple[tuple[str, Dim], ...]:
        found = sizing.solve(self.model.input_types, [x.type for x in arrays], self.names, self.where)
        guards.check(self.model.guards, found, self.where)
        known = {name: size for name, size in found.items() if isinstance(size, int)}
        if len(known) == len(found):
            for shape in self.symbolic_shapes:
                if abs(math.prod(dims.evaluate(dim, known) or 1 for dim in shape)) > MAX_ELEMENTS:
                    raise ShapeError(
                        f"with the sizes {found}, {self.where} has an array of shape {shape}, "
                        f"which is over the limit of {MAX_ELEMENTS:,} elements.",
                        "Pass smaller arrays.",
                    )
        check_ranges(self.model.program, sizes := tuple(sorted(found.items())), self.where)
        return sizes

    @cached_property
    def symbolic_shapes(self) -> list[Shape]:
        """Those in the model's own symbols. Paddings count too, since two huge ones may cancel in a shape."""
        unresized = all_programs(self.model.program, lambda step: not (isinstance(step, Call) and step.sizes))
        equations = [equation for each in unresized for equation in each.equations]
        shapes = {x.type.shape for equation in equations for x in equation.outputs}
        shapes |= {(n,) for step, *_ in equations if isinstance(step, Convolve) for pair in step.padding for n in pair}
        return [shape for shape in shapes if not all(isinstance(dim, int) for dim in shape)]

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], on_compiled: Callable[[], None] | None = None) -> Any:
        model, in_tree = self.model, self.function.in_tree
        leaves, structure = tree_flatten((args, kwargs))
        if structure != in_tree:
            advice = f"Pass arguments like those that it was exported with, without the static ones: {in_tree}."
            expected = in_tree.unflatten(model.input_types)
            check_same_structure(expected, (args, kwargs), f"(args, kwargs) of {self.where}", "this call", advice)
        is_split = lambda x: type(x) is Concrete and placement.place_of(x).is_global and not x.is_fully_replicated
        if state.trace is EAGER and any(map(is_split, leaves)):
            return self.partitioned(args, kwargs)
        return self.dispatch((args, kwargs), leaves, in_tree, self.names, on_compiled)

    @cached_property
    def partitioned(self) -> Callable[..., Any]:
        """The call for arrays that are split over ranks."""
        return jit(lambda args, kwargs: self.call(args, kwargs))

    def to_arrays(self, leaves: Sequence[Any], names: Names) -> list[Array]:
        return to_arrays(list(map(_at_width, leaves, self.model.input_types)), names, self.where)

    def bind(self, arguments: Arguments, structure: PyTreeDef, arrays: Sequence[Array]) -> Any:
        return self.function.out_tree.unflatten(self.apply(arrays))

    def entry(
        self, arguments: Arguments, structure: PyTreeDef, arrays: Sequence[Array], classes: tuple[type, ...]
    ) -> Entry:
        place = placement.common_place(arrays, self.where, self.names)
        key = (place, classes, settings().modes, *[x.type for x in arrays])
        return self.entries.get(key) or self.keep(
            key, *self.compile(self.sizes(arrays), place), structure, arrays, classes, self.function.out_tree
        )

    def compile(self, sizes: tuple[tuple[str, Any], ...], place: Place) -> tuple[Executable, list[Array]]:
        from fjax.backends.freezing import freeze  # Only now, since it imports the optimiser.

        device = place.device
        with self.function.precision():
            if device.platform not in self.frozen:
                self.frozen[device.platform] = freeze(
                    self.model.program, self.model.weights, device.backend.packing_core()
                )
            program, values = self.frozen[device.platform]
            if settings().log_compiles:
                note_cause(program, self.where, "it is the first call")
            executable = compile_program(program, (False,) * len(program.inputs), place, False, sizes)
        if device not in self.placed:
            held = map(Concrete, values, program.input_types)
            self.placed[device] = [placement.moved(x, Place(device, False)) for x in held]
        return executable, self.placed[device]

    @cached_property
    def weights(self) -> list[Array]:
        """One array for each, so that a function that calls the model twice closes over them once."""
        return list(map(Concrete, self.model.weights, self.model.program.input_types))

    def apply(self, arrays: Sequence[Array]) -> list[Array]:
        """The model in the current trace."""
        if self.function.needs_x64 and not settings().x64:
            raise DTypeError(
                f"{self.where} computes with 64-bit values, which a transform would narrow while x64 is off.",
                "Call it outside `jit`, `grad` and `vmap`, or put the whole call inside `with fjax.enable_x64():`.",
            )
        plain = lambda *inputs: Call(self.model.program, self.sizes(inputs)).bind(*self.weights, *inputs)
        return plain(*arrays) if self.vjp is None else _with_vjp(plain, self.vjp)(*arrays)


def _with_vjp(plain: Callable[..., list[Array]], vjp: Caller) -> CustomFunction:
    def rule(primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        results, given = custom(*primals), present(tangents)
        types = [x.type for x in results]
        is_inexact = [dtypes.is_inexact(type.dtype) for type in types]

        def backward(saved: Sequence[Array], cotangents: Tangents) -> Tangents:
            pairs = zip(spread(cotangents, is_inexact), types)
            filled = [views.zeros(tangent_type(type)) if x is None else x for x, type in pairs]
            return chosen(vjp.apply([*saved, *filled]), given)

        linear = OpaqueLinear(backward, len(primals), tuple(chosen(types, is_inexact)))
        return results, spread(linear.bind(*primals, *nonzero(tangents)), is_inexact)

    custom = CustomFunction(plain, rule)
    return custom


def _at_width(leaf: Any, declared: ArrayType) -> Any:
    """Whatever x64 is now, a NumPy array keeps 64 bits if the model takes them, and a number has the model's width."""
    if isinstance(leaf, np.ndarray | np.generic):
        if leaf.dtype == declared.dtype and declared.dtype in WIDE and not hasattr(leaf, "mask"):  # That is refused.
            return Concrete(np.array(leaf, order="C"), ArrayType(leaf.shape, declared.dtype))
    elif type(leaf) in (int, float, complex) and dtypes.PYTHON_KINDS[type(leaf)] == dtypes.kind(declared.dtype):
        return Concrete(np.array(leaf, declared.dtype), ArrayType((), declared.dtype, declared.weak))
    return leaf


def frozen_value(x: Array) -> np.ndarray:
    """The elements, row-major on the host. While this view lives, donating the array does not overwrite them."""
    value = np.asarray(concrete(x).known_value(), order="C").view()
    value.flags.writeable = False
    return value
