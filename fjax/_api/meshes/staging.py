"""What `jit` and `vmap` do about shardings, once there is a mesh."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from fjax._api.arguments import Function
from fjax._api.config.devices import placed
from fjax._api.meshes.constraints import constrained, in_type
from fjax.backends.backend import Executable
from fjax.backends.memory.propagation import (
    Labelling,
    Shardings,
    declare,
    device_grid,
    is_on,
    of_outputs,
    on_devices,
    sharding_of,
)
from fjax.compiler.array import Array
from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError
from fjax.compiler.ir import Program
from fjax.compiler.lists import chosen, merge, others
from fjax.compiler.partition import partition, whole
from fjax.compiler.primitives.variance import Variance, declare_variance, variance_of
from fjax.compiler.tracing import FlatFunction
from fjax.sharding._named import NamedSharding, PartitionSpec


def with_shardings(function: Function, static: Any, in_shardings: Any, out_shardings: Any) -> Function:
    """The function, with those of its positional arguments that are not `static`, and its results, constrained."""
    in_shardings = tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings

    @functools.wraps(function, updated=())
    def sharded(*args: Any, **kwargs: Any) -> Any:
        if in_shardings is not None:
            is_static = [static.has_position(position, len(args)) for position in range(len(args))]
            traced = constrained(tuple(others(args, is_static)), in_shardings, "jit", "`in_shardings`", "args")
            args = tuple(merge(is_static, chosen(args, is_static), traced))
        results = function(*args, **kwargs)
        if out_shardings is None:
            return results
        return constrained(results, out_shardings, "jit", "`out_shardings`", "result")

    return sharded


def shardings_of(leaves: Sequence[Any]) -> tuple[NamedSharding | None, ...]:
    """Of arrays and of their descriptions. None for a leaf that is on no mesh."""
    found = (sharding_of(x) if isinstance(x, Array) else getattr(x, "sharding", None) for x in leaves)
    return tuple(each if isinstance(each, NamedSharding) and not each.mesh.empty else None for each in found)


def in_types(leaves: Sequence[Any]) -> tuple[NamedSharding | None, ...]:
    """As much of their shardings as a trace may depend on."""

    def typed(x: Any, sharding: NamedSharding) -> NamedSharding | None:
        found = in_type(sharding, x.ndim)  # The current mesh may give the same axes other types.
        named = sum(sharding.spec._splits(), ())
        return None if {*sharding.mesh.explicit_axes, *found.mesh.explicit_axes}.isdisjoint(named) else found

    return tuple(each and typed(x, each) for x, each in zip(leaves, shardings_of(leaves)))


def _as_constraint(typed: NamedSharding) -> NamedSharding:
    """A type says nothing about automatic axes."""
    rest = PartitionSpec.UNCONSTRAINED if typed.mesh.auto_axes else None
    return typed.update(spec=[names or rest for names in typed.spec._splits()])


def gradient_shardings(primals: Sequence[Array]) -> Shardings:
    """Along explicit axes, a gradient has the type of its primal. None where there are no such axes."""
    shardings = shardings_of(primals)
    typed = [in_type(each, x.ndim) for x, each in zip(primals, shardings)]
    return [
        _as_constraint(each).update(mesh=(own or each).mesh) if each.mesh.explicit_axes else None
        for each, own in zip(typed, shardings)
    ]


def variances_of(leaves: Sequence[Any]) -> tuple[Variance | None, ...]:
    """The rest of their types, inside a `shard_map` that checks what varies."""
    return tuple(map(variance_of, leaves)) if settings().checked_axes else ()


def retyped(shardings: Shardings, variances: Sequence[Variance | None], values: Sequence[Any]) -> list[Any]:
    """The values, with the types from `in_types` and `variances_of`."""
    declare_variance(values, variances)
    is_due = lambda x, each: each and x is not None and in_types([x]) != (each,)
    return [
        placed(x, _as_constraint(each), "a custom derivative") if is_due(x, each) else x
        for x, each in zip(values, shardings)
    ]


def declaring(function: FlatFunction, shardings: Shardings, variances: Sequence[Variance | None]) -> FlatFunction:
    """The function, for tracing with arguments that have these shardings, and that vary so."""

    def declared(*inputs: Array) -> Sequence[Array]:
        declare(inputs, shardings)
        declare_variance(inputs, variances)
        return function(*inputs)

    return declared


def of_results(program: Program, shardings: Shardings) -> Shardings:
    """If any array of a program is on a mesh, or one has been set, then all its results are."""
    found = of_outputs(program, shardings)
    found = [real or each for real, each in zip(on_devices(found, shardings), found)]
    mesh = next((each.mesh for each in (*shardings, *found) if each), settings().mesh)
    if mesh is None:
        return found
    whole = NamedSharding(mesh, PartitionSpec())
    return [each or whole._with_splits(((),) * type.ndim) for each, type in zip(found, program.output_types)]


def labelling(executable: Executable, captured: Sequence[Array], shardings: Shardings) -> Executable:
    """The executable, for arguments with these shardings. Copies of the `captured` arrays come before them."""
    results = on_devices(of_results(executable.program, on_devices([*shardings_of(captured), *shardings])))
    results = [None if each and each._spans_ranks else each for each in results]  # It runs on one device.
    if not any(results) and not any(shardings):
        return executable
    return Labelling(executable, [*(None for _ in captured), *shardings], results)


def device_program(program: Program, shardings: Shardings) -> Program:
    """What each device of the program's mesh would run, if it were a rank."""
    results = of_results(program, shardings)
    if (mesh := next((each.mesh for each in (*results, *shardings) if each), None)) is None:
        return program
    split = lambda each, type: each._splits(type.ndim) if is_on(each, mesh) else whole(type.ndim)
    constraint = lambda at, type: at.sharding._wish(type.ndim) if is_on(at.sharding, mesh) else None
    inputs, outputs = map(split, shardings, program.input_types), map(split, results, program.output_types)
    return partition(program, device_grid(mesh), list(inputs), list(outputs), constraint)[0]


def row_shardings(arrays: Sequence[Array]) -> Shardings:
    """Those of the slices of arrays along their first axes."""
    return [each and each._with_splits(each._splits(x.ndim)[1:]) for x, each in zip(arrays, shardings_of(arrays))]


def split_first_axis(x: Array, axis_name: Hashable) -> Array:
    """The stacked results of a `vmap` with `spmd_axis_name`, split over those axes if they are on a mesh."""
    names, sharding = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,), sharding_of(x)
    if sharding is None or not set(names) <= set(sharding.mesh.axis_names):
        return x
    if not set(names).isdisjoint(sum(rest := sharding._splits(x.ndim)[1:], ())):
        raise ArgumentError(
            f"vmap has `spmd_axis_name={axis_name!r}`, and a result is already split as {sharding.spec}.",
            "Keep that axis of the mesh out of the function's own shardings.",
        )
    return placed(x, sharding._with_splits((names, *rest)), "vmap")


def split_as_mapped(x: Array, mapped: Sequence[Array]) -> Array:
    """A stacked result of `vmap`, whose first axis lies over the explicit axes that those of its arguments do."""
    for argument, sharding, typed in zip(mapped, shardings_of(mapped), in_types(mapped)):
        if sharding and typed and (names := typed._splits(argument.ndim)[0]):
            own = in_type(sharding_of(x), x.ndim)._splits(x.ndim)
            if not own[0] and set(names).isdisjoint(rest := sum(own, ())) and set(rest) <= set(typed.mesh.axis_names):
                return placed(x, _as_constraint(sharding._with_splits((names, *own[1:]))), "vmap")
    return x
