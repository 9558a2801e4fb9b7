"""Vectorisation. A mapped array always has its mapped axis first: moving it there is a view, which costs nothing."""

from collections.abc import Callable, Sequence

from fjax.compiler.array import Array
from fjax.compiler.dims import Dim
from fjax.compiler.ir import ArrayType, Atom, Program, memoized
from fjax.compiler.lists import chosen, either
from fjax.compiler.primitive import Flags
from fjax.compiler.primitives import views
from fjax.compiler.tracing import Environment, FlatFunction, keeping_sources, stage, stage_closed, state


def vmap(
    function: FlatFunction,
    arguments: Sequence[Array],
    mapped: Flags,
    size: Dim,
    name: str = "vmap",
    input_names: Callable[[], Sequence[str]] = tuple,
) -> tuple[list[Array], Flags]:
    """Applies a function along the leading axis of its mapped arguments. The others reach it as they are."""

    def of_mapped(*tracers: Array) -> Sequence[Array]:
        remaining = iter(tracers)
        return function(*(next(remaining) if is_mapped else x for x, is_mapped in zip(arguments, mapped)))

    types = [x.type.with_shape(x.shape[1:]) for x in chosen(arguments, mapped)]
    program, captured = stage(of_mapped, types, name, selective=True, input_names=input_names)
    flags = (False,) * len(captured) + (True,) * len(types)
    return evaluate_batched(program, [*captured, *chosen(arguments, mapped)], flags, size)


def evaluate_batched(
    program: Program, arguments: Sequence[Array], mapped: Flags, size: Dim
) -> tuple[list[Array], Flags]:
    values = Environment(zip(program.inputs, arguments))
    batched: set[Atom] = set(chosen(program.inputs, mapped))
    with keeping_sources():
        for primitive, inputs, outputs, state.source in program.equations:
            operands, flags = [values[atom] for atom in inputs], tuple([atom in batched for atom in inputs])
            if True in flags:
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


@memoized
def batch_program(program: Program, mapped: Flags, size: Dim, forced: Flags | None = None) -> tuple[Program, Flags]:
    """The program over mapped inputs, and which of its results are mapped: at least the `forced` ones."""
    flags: Flags = ()

    def batched(*inputs: Array) -> list[Array]:
        nonlocal flags
        results, found = evaluate_batched(program, inputs, mapped, size)
        flags = either(found, forced or found)
        return force_mapped(results, found, flags, size)

    return stage_closed(batched, batched_types(program.input_types, mapped, size)), flags
