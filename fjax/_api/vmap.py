"""`vmap`."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fjax._api.arguments import (
    Flattened,
    Function,
    Names,
    argument_names,
    check_callable,
    leaf_names,
    name_of,
    to_arrays,
)
from fjax._api.wrapping import wraps
from fjax._base.operands import reject
from fjax.backends.memory.placement import meshes
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError, ShapeError
from fjax.compiler.lists import chosen, merge, others, present, spread
from fjax.compiler.primitive import Flags
from fjax.compiler.primitives import views
from fjax.compiler.symbolic.dims import Dim
from fjax.compiler.tracebacks import boundary
from fjax.compiler.tracing import FlatFunction
from fjax.compiler.transforms import batch
from fjax.tree_util import tree_flatten, tree_leaves
from fjax.tree_util._mapping import repeat_prefix

# For containers whose own axes are not those of their leaves, such as sparse arrays. Each checks a tree, and gives the
# one to map. It is also passed a function that finds each leaf's axis, and whether the tree is the result.
preparations: list[Callable[[Any, Callable[[Any], list[Any]], bool], Any]] = []


def _prepared(tree: Any, axes: Callable[[Any], list[Any]], is_result: bool) -> Any:
    for prepare in preparations:
        tree = prepare(tree, axes, is_result)
    return tree


def _check_axes(axes: Any, option: str) -> None:
    for axis in tree_leaves(axes):
        if isinstance(axis, bool) or not hasattr(axis, "__index__"):
            raise ArgumentError(f"`{option}` of vmap holds {axis!r}.", "Use integers and None, or pytrees of them.")


def _to_front(arrays: Sequence[Array], axes: Sequence[int], names: Names, where: str) -> list[Array]:
    for position, (array, axis) in enumerate(zip(arrays, axes)):
        if not -array.ndim <= axis < array.ndim:
            raise ShapeError(
                f"{where} cannot map axis {axis} of {names()[position]}, which is {array.type}.",
                "Use None in `in_axes` for an argument that every example shares.",
            )
    return [views.move_axis(array, operator.index(axis) % array.ndim, 0) for array, axis in zip(arrays, axes)]


def _common_size(arrays: Sequence[Array], axis_size: Dim | None, names: Names, where: str) -> Dim:
    sizes = [array.shape[0] for array in arrays] + ([] if axis_size is None else [axis_size])
    if not sizes:
        raise ArgumentError(f"{where} has no argument to map.", "Give some argument an axis, or pass `axis_size`.")
    if len(set(sizes)) > 1:
        examples = dict(reversed(list(zip(sizes, [*names(), "`axis_size`"]))))
        listed = ", ".join(f"{examples[size]} has {size}" for size in dict.fromkeys(sizes))
        raise ShapeError(
            f"{where} needs mapped axes of one size, but {listed}.",
            "Check `in_axes`, and use None there for an argument that every example shares.",
        )
    return sizes[0]


def vmap(
    fun: Function,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable = None,
    axis_size: Dim | None = None,
    spmd_axis_name: Hashable = None,
    sum_match: bool = False,
) -> Function:
    """Applies a function to every slice along an axis of its arguments, as one batched computation.

    `in_axes` says which axis of each positional argument is mapped, and `out_axes` where it goes in each result. Each
    is an integer, None for no axis, or a tree of those that is a prefix of the values. Keyword arguments are mapped
    along their first axis. `axis_size` is needed only if nothing is mapped. Inside `fun`, collectives such as
    `lax.psum` reach the other slices through `axis_name`. Results that are on a mesh have their mapped axis split over
    its axes `spmd_axis_name`.
    """
    check_callable(fun, "vmap")
    reject("vmap", sum_match=sum_match or None)
    return map_axis(fun, in_axes, out_axes, axis_name, axis_size, spmd_axis_name)


def map_axis(
    fun: Function,
    in_axes: Any,
    out_axes: Any,
    axis_name: Hashable,
    axis_size: Dim | None,
    spmd_axis_name: Hashable = None,
    on_devices: Callable[..., tuple[list[Array], Flags]] | None = None,
) -> Function:
    """What `vmap` and `pmap` share. The latter maps `on_devices`, and None in its `out_axes` takes the first result."""
    where = f"{'pmap' if on_devices else 'vmap'} of {name_of(fun)}"
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    _check_axes(in_axes, "in_axes")
    _check_axes(out_axes, "out_axes")

    argument_axes = lambda args: repeat_prefix(in_axes, args, "`in_axes`", "the tuple of positional arguments")
    result_axes = lambda tree: repeat_prefix(out_axes, tree, "`out_axes`", "the result")

    @wraps(fun)
    @boundary
    def mapped_function(*args: Any, **kwargs: Any) -> Any:
        args = _prepared(args, argument_axes, False)
        kwargs = _prepared(kwargs, lambda tree: [0] * len(tree_leaves(tree)), False)
        leaves, structure = tree_flatten((args, kwargs))
        axes = argument_axes(args)
        axes += [0] * (len(leaves) - len(axes))
        mapped = present(axes)
        names = lambda: chosen(argument_names(fun, args, kwargs), mapped)
        arrays = to_arrays(chosen(leaves, mapped), names, where, "Use None for it in `in_axes`, or close over it.")
        arrays = _to_front(arrays, chosen(axes, mapped), names, where)
        size = _common_size(arrays, axis_size, names, where)
        checked = lambda *args, **kwargs: _prepared(fun(*args, **kwargs), result_axes, True)
        flat = Flattened(checked if preparations else fun, structure, where)
        function: FlatFunction = flat
        if meshes:
            from fjax._api.meshes import staging

            variances = staging.variances_of(merge(mapped, arrays, others(leaves, mapped)))
            function = staging.declaring(flat, spread(staging.row_shardings(arrays), mapped), variances)
        arguments = merge(mapped, arrays, others(leaves, mapped))
        results, are_mapped = (on_devices or batch.vmap)(function, arguments, mapped, size, where, names, axis_name)

        tree = flat.result_structure.unflatten(results)
        for position, axis in enumerate(result_axes(tree)):
            if axis is None and not are_mapped[position]:
                continue
            if axis is None and on_devices:
                results[position] = results[position][0]
                continue
            result = views.with_batch_axis(results[position], are_mapped[position], size)
            if axis is None or not -result.ndim <= axis < result.ndim:
                raise ShapeError(
                    f"{where} cannot use {axis} in `out_axes` for {leaf_names(tree, 'result')[position]}, "
                    f"which is {result.type} with its mapped axis first.",
                    "Name one of those axes. None is only for a result that depends on no mapped argument.",
                )
            if meshes and spmd_axis_name is not None:
                result = staging.split_first_axis(result, spmd_axis_name)
            elif meshes and not on_devices:
                result = staging.split_as_mapped(result, arrays)
            results[position] = views.move_axis(result, 0, operator.index(axis) % result.ndim)
        return flat.result_structure.unflatten(results)

    return mapped_function
