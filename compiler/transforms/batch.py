"""Batching (vmap). A mapped array always has its mapped axis first: moving it there is a view, which costs nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from fjax.compiler.array import Array
from fjax.compiler.ir import ArrayType, Atom, Program, memoized
from fjax.compiler.lists import chosen, either
from fjax.compiler.primitive import Flags, Operation, Primitive
from fjax.compiler.primitives import views
from fjax.compiler.symbolic.dims import Dim
from fjax.compiler.tracing import (
    Environment,
    FlatFunction,
    ProgramTrace,
    Tracer,
    keeping_sources,
    naming_axes,
    state,
    trace_closed,
    trace_program,
)
from fjax.compiler.transforms.prune import has_effects

if TYPE_CHECKING:
    from fjax.compiler.primitives.custom import CustomFunction


def uses_axis(primitive: Primitive, axis_name: Hashable) -> bool:
    """Whether it holds a collective over the axis, and so has to be batched even if no operand is mapped."""
    if axis_name is None or isinstance(primitive, Operation):
        return False
    return axis_name in primitive.named_axes() or any(_uses_axis(inner, axis_name) for _, inner in primitive.programs())


@memoized
def _uses_axis(program: Program, axis_name: Hashable) -> bool:
    return any(uses_axis(equation.primitive, axis_name) for equation in program.equations)


def _runs_on_each_device(primitive: Primitive) -> bool:
    """Whether it holds a callback with effects, which every device calls even if all pass the same."""
    if not state.over_devices or not has_effects(primitive):
        return False
    inner = (x.primitive for _, program in primitive.programs() for x in program.equations)
    return getattr(primitive, "family", None) == "callback" or any(map(_runs_on_each_device, inner))


def needs_serializing(control_flow: Primitive) -> bool:
    """Whether divergent control flow must run example by example. Masking would run an untaken path's effects."""
    return has_effects(control_flow) and not uses_axis(control_flow, state.batched_axis)


class _Mapping(ProgramTrace):
    """Records what depends on the mapped axis, and effects, which keep their order. Its parent computes the rest."""

    def __init__(self, name: str, axis_name: Hashable) -> None:
        super().__init__(name)
        self.axis_name = axis_name

    def process(self, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
        if any(map(self.owns, operands)) or uses_axis(primitive, self.axis_name) or has_effects(primitive):
            return self.record(primitive, operands)
        return self.parent.process(primitive, operands)

    def process_custom(self, custom: CustomFunction, operands: Sequence[Array]) -> list[Array]:
        # An outer differentiation would run the rule outside this trace, whose tracers the rule may close over.
        if any(isinstance(operand, Tracer) for operand in operands):
            return super().process_custom(custom, operands)
        return self.parent.process_custom(custom, operands)


def vmap(
    function: FlatFunction,
    arguments: Sequence[Array],
    mapped: Flags,
    size: Dim,
    name: str = "vmap",
    input_names: Callable[[], Sequence[str]] = tuple,
    axis_name: Hashable = None,
    over_devices: bool = False,
) -> tuple[list[Array], Flags]:
    """Applies a function along the leading axis of its mapped arguments. The others reach it as they are.

    An axis `over_devices` is `shard_map`'s or `pmap`'s. To the user that is no `vmap`, so it needs no batching rule.
    """

    def of_mapped(*tracers: Array) -> Sequence[Array]:
        remaining = iter(tracers)
        return function(*(next(remaining) if is_mapped else x for x, is_mapped in zip(arguments, mapped)))

    types = [x.type.with_shape(x.shape[1:]) for x in chosen(arguments, mapped)]
    with naming_axes(state.axes if axis_name is None else (*state.axes, (axis_name, size))):
        program, captured = trace_program(
            of_mapped, types, name, trace=_Mapping(name, axis_name), input_names=input_names
        )
    flags = (False,) * len(captured) + (True,) * len(types)
    outer = state.batched_axis, state.over_devices
    state.batched_axis, state.over_devices = axis_name, over_devices
    try:
        return evaluate_batched(program, [*captured, *chosen(arguments, mapped)], flags, size)
    finally:
        state.batched_axis, state.over_devices = outer


def current_vmap() -> Callable[[FlatFunction, Sequence[Array], Flags, Dim], tuple[list[Array], Flags]]:
    """`vmap` over the axis that is being batched now, for a rule that runs later."""
    return partial(vmap, axis_name=state.batched_axis, over_devices=state.over_devices)


def evaluate_batched(
    program: Program, arguments: Sequence[Array], mapped: Flags, size: Dim
) -> tuple[list[Array], Flags]:
    values = Environment(zip(program.inputs, arguments))
    batched: set[Atom] = set(chosen(program.inputs, mapped))
    with keeping_sources():
        for primitive, inputs, outputs, state.source in program.equations:
            operands, flags = [values[atom] for atom in inputs], tuple([atom in batched for atom in inputs])
            if True in flags or uses_axis(primitive, state.batched_axis) or _runs_on_each_device(primitive):
                results, result_flags = primitive.vectorize(operands, flags, size)
                batched.update(chosen(outputs, result_flags))
            else:
                results = primitive.bind(*operands)
            values.update(zip(outputs, results))
    return [values[atom] for atom in program.outputs], tuple(atom in batched for atom in program.outputs)


def batched_types(types: Sequence[ArrayType], mapped: Flags, size: Dim) -> list[ArrayType]:
    return [type.with_shape((size, *type.shape)) if is_mapped else type for type, is_mapped in zip(types, mapped)]


def force_mapped(arrays: Sequence[Array], mapped: Sequence[bool], wanted: Sequence[bool], size: Dim) -> list[Array]:
    return [views.with_batch_axis(x, has or not want, size) for x, has, want in zip(arrays, mapped, wanted)]


def batch_program(program: Program, mapped: Flags, size: Dim, forced: Flags | None = None) -> tuple[Program, Flags]:
    """The program over mapped inputs, and which of its results are mapped: at least the `forced` ones."""
    return _batch_program(program, mapped, size, forced, state.batched_axis, state.over_devices)


@memoized
def _batch_program(
    program: Program, mapped: Flags, size: Dim, forced: Flags | None, axis_name: Hashable, over_devices: bool
) -> tuple[Program, Flags]:
    flags: Flags = ()

    def batched(*inputs: Array) -> list[Array]:
        nonlocal flags
        results, found = evaluate_batched(program, inputs, mapped, size)
        flags = either(found, forced or found)
        return force_mapped(results, found, flags, size)

    return trace_closed(batched, batched_types(program.input_types, mapped, size)), flags
