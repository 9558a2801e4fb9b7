"""`shard_map`: cuts the arguments into blocks, traces the function on one device's, and joins the results."""

import functools
import math
import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from fjax._api.arguments import (
    Flattened,
    Function,
    Names,
    argument_names,
    check_callable,
    leaf_names,
    map_leaves,
    name_of,
    to_arrays,
)
from fjax._api.config.devices import placed, to_device
from fjax._api.meshes.constraints import without_axes
from fjax._api.shapes import typeof
from fjax._base.operands import check_choice
from fjax.backends.memory.propagation import declare, sharding_of
from fjax.compiler.array import Array
from fjax.compiler.config import changed, settings
from fjax.compiler.errors import ArgumentError
from fjax.compiler.lists import chosen, merge, others, present
from fjax.compiler.partition.shard_map import ShardMap
from fjax.compiler.primitive import Primitive
from fjax.compiler.primitives import views
from fjax.compiler.primitives.calls import Call
from fjax.compiler.primitives.collectives import unbound
from fjax.compiler.primitives.custom import CustomFunction
from fjax.compiler.primitives.variance import Vary, declare_variance, enter_outermost_map, variance_of
from fjax.compiler.symbolic.dims import Shape
from fjax.compiler.tracebacks import boundary
from fjax.compiler.tracing import (
    EAGER,
    ProgramTrace,
    ProgramTracer,
    Tracer,
    naming_axes,
    state,
    trace_closed,
    trace_program,
)
from fjax.compiler.transforms.batch import uses_axis
from fjax.compiler.transforms.prune import has_effects
from fjax.sharding._context import get_abstract_mesh
from fjax.sharding._mesh import AbstractMesh, AxisType, Mesh
from fjax.sharding._named import NamedSharding, PartitionSpec, Splits
from fjax.tree_util import tree_flatten, tree_map
from fjax.tree_util._mapping import repeat_prefix


class _Infer:
    def __repr__(self) -> str:
        return "Infer"


_INFER: Any = _Infer()


def _leading(splits: Splits, sizes: dict[Hashable, int]) -> tuple[Hashable, ...]:
    return tuple(name for name in sizes if name in sum(splits, ()))


def _block_shape(x: Array, splits: Splits, sizes: dict[Hashable, int]) -> Shape:
    return tuple(size // math.prod(sizes[name] for name in names) for size, names in zip(x.shape, splits))


def _cut(x: Array, splits: Splits, sizes: dict[Hashable, int]) -> Array:
    """The blocks of an array, along one leading axis for each of the mesh's that it is split over, in their order."""
    shape, labels = [], list[Hashable]()
    for size, names in zip(_block_shape(x, splits, sizes), splits):
        shape += [*(sizes[name] for name in names), size]
        labels += [*names, None]
    order = map(labels.index, _leading(splits, sizes))
    return views.transpose(views.reshape(x, tuple(shape)), [*order, *(i for i, x in enumerate(labels) if x is None)])


def _joined(blocks: Array, splits: Splits, sizes: dict[Hashable, int]) -> Array:
    """The inverse of `_cut`."""
    leading = _leading(splits, sizes)
    groups = [[*map(leading.index, names), len(leading) + axis] for axis, names in enumerate(splits)]
    shape = tuple(math.prod(blocks.shape[axis] for axis in group) for group in groups)
    return views.reshape(views.transpose(blocks, [axis for group in groups for axis in group]), shape)


class _Eagerly(ProgramTrace):
    """Outside all transforms, what every device shares is computed at once, so that Python can branch on it."""

    def process(self, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
        waits = has_effects(primitive) or any(uses_axis(primitive, name) for name, _ in state.axes)
        if waits or any(isinstance(x, Tracer) for x in operands):
            return self.record(primitive, operands)
        return self.parent.process(primitive, operands)

    def process_custom(self, custom: CustomFunction, operands: Sequence[Array]) -> list[Array]:
        return list(custom.function(*operands))  # Nothing outside can ask for the rule.


class _Call:
    """One call of a mapped function. `sizes` are those of the axes that it makes manual."""

    out_specs: list[PartitionSpec]
    out_splits: list[Splits]
    rest: list[Splits]

    def __init__(self, mesh: Mesh | AbstractMesh, names: Collection[Hashable], check_vma: bool, where: str) -> None:
        outer = get_abstract_mesh()
        self.mesh, self.check_vma, self.where = mesh, check_vma, where
        free = {name: size for name, size in mesh.shape_tuple if name not in outer.manual_axes}
        if not free.keys() >= set(names):
            raise ArgumentError(f"{where} cannot map the axes {set(names)}.", f"Choose from {set(free)}.")
        self.sizes = {name: size for name, size in free.items() if name in names or not names}
        manual = dict.fromkeys([*outer.manual_axes, *self.sizes], AxisType.Manual)
        checked = [(name, size) for name, size in self.sizes.items() if check_vma and size > 1]
        self.inside = {
            "abstract_mesh": mesh.abstract_mesh.update_axis_types(manual),
            "checked_axes": (*settings().checked_axes, *checked),
        }

    def splits(self, role: str, x: Array, spec: Any) -> Splits:
        if not isinstance(spec, PartitionSpec):
            raise ArgumentError(f"`{role}` of {self.where} holds {spec!r:.60}.", "Use a `PartitionSpec`, such as P().")
        sharding = NamedSharding(self.mesh, spec)
        if role == "in_specs":
            sharding.shard_shape(x.shape)
        splits = sharding._splits(x.ndim)
        if stray := set(sum(splits, ())) - self.sizes.keys():
            raise ArgumentError(f"`{role}` of {self.where} names {stray}, which it does not map.", "See `axis_names`.")
        return splits

    def run(self, f: Function, args: tuple[Any, ...], in_specs: Any, out_specs: Any) -> Any:
        leaves, structure = tree_flatten((args, {}))
        specs = repeat_prefix(in_specs, args, "`in_specs`", "the tuple of positional arguments")
        given = present(specs)  # The others reach the function as they are.
        names = lambda: chosen(argument_names(f, args, {}), given)
        arrays = to_arrays(chosen(leaves, given), names, self.where)
        specs = [self.inferred(x) if spec is _INFER else spec for x, spec in zip(arrays, chosen(specs, given))]
        splits = map_leaves(functools.partial(self.splits, "in_specs"), names, arrays, specs)
        flat = Flattened(f, structure, self.where)
        tree = lambda: flat.result_structure.unflatten(range(flat.result_structure.num_leaves))
        result_names = lambda: leaf_names(tree(), "result")

        is_traced = [any(each) or state.trace is not EAGER for each in splits]
        traced, traced_splits = chosen(arrays, is_traced), chosen(splits, is_traced)

        def body(*blocks: ProgramTracer) -> Sequence[Array]:
            declare(blocks, [(sharding := sharding_of(x)) and without_axes(sharding, self.sizes) for x in traced])
            if not settings().checked_axes:
                enter_outermost_map()
            own = zip(map(variance_of, traced), traced_splits)
            declare_variance(blocks, [None if outer is None else outer.union(*each) for outer, each in own])
            with changed(**self.inside), naming_axes((*state.axes, *self.sizes.items())):
                results = flat(
                    *merge(given, merge(is_traced, blocks, others(arrays, is_traced)), others(leaves, given))
                )
            self.out_specs = repeat_prefix(out_specs, tree(), "`out_specs`", "the result")
            self.out_splits = map_leaves(
                functools.partial(self.splits, "out_specs"), result_names, results, self.out_specs
            )
            self.rest = [self.not_mapped(x) for x in results]
            return results

        types = [x.type.with_shape(_block_shape(x, each, self.sizes)) for x, each in zip(traced, traced_splits)]
        trace = _Eagerly(self.where) if state.trace is EAGER else None
        input_names = lambda: chosen(names(), is_traced)
        block, captured = trace_program(body, types, self.where, trace=trace, input_names=input_names)
        operands, splits = [*captured, *traced], [*(((),) * x.ndim for x in captured), *traced_splits]
        in_axes, out_axes = (tuple(_leading(each, self.sizes) for each in all) for all in (splits, self.out_splits))
        mesh = self.mesh if isinstance(self.mesh, Mesh) else None
        axes, enclosing = tuple(self.sizes.items()), get_abstract_mesh().manual_axes
        mapped = ShardMap(block, axes, in_axes, out_axes, self.check_vma, enclosing=enclosing, mesh=mesh)
        if self.check_vma:
            self.check_variance(mapped, result_names)
        return flat.result_structure.unflatten(self.apply(mapped, operands, splits))

    def check_variance(self, mapped: ShardMap, names: Names) -> None:
        for position, (found, named) in enumerate(zip(mapped.giving_all().out_axes, mapped.out_axes)):
            if stray := [name for name in found if name not in named and self.sizes[name] > 1]:
                raise ArgumentError(
                    f"{names()[position]} of {self.where} may vary along the axis {stray[0]!r}, "
                    f"which its entry {self.out_specs[position]} in `out_specs` does not name.",
                    "Name the axis there, reduce over it with `lax.psum`, or pass `check_vma=False`.",
                )

    def apply(self, mapped: ShardMap, operands: Sequence[Array], splits: Sequence[Splits]) -> list[Array]:
        joined = [tuple(map(operator.add, *pair)) for pair in zip(self.out_splits, self.rest)]
        shardings = list(map(NamedSharding(self.mesh, PartitionSpec())._with_splits, joined))
        if state.trace is EAGER:  # JAX then keeps the spelling of `out_specs`.
            shardings = [
                x if any(rest) else x.update(spec=y) for x, y, rest in zip(shardings, self.out_specs, self.rest)
            ]
        elif not self.sizes.keys() >= set(self.mesh.auto_axes):  # The compiler may yet split them along the others.
            free = PartitionSpec.UNCONSTRAINED
            shardings = [x.update(spec=[names or free for names in each]) for x, each in zip(shardings, joined)]

        def whole(*arrays: Array) -> list[Array]:
            stacks = mapped.bind(*(_cut(x, each, self.sizes) for x, each in zip(arrays, splits)))
            results = [_joined(x, each, self.sizes) for x, each in zip(stacks, self.out_splits)]
            return [placed(x, each, self.where) for x, each in zip(results, shardings)]

        # As one call, it is one compiled program outside `jit` too, and so is each of its derivatives.
        results = Call(trace_closed(whole, [x.type for x in operands]), title="shard_map").bind(*operands)
        return [placed(x, each, self.where) for x, each in zip(results, shardings)]

    def not_mapped(self, block: Array) -> Splits:
        """How a block is split further, over the other axes of the mesh."""
        sharding = sharding_of(block)
        if sharding is None or sharding.mesh.shape_tuple != self.mesh.shape_tuple:
            return ((),) * block.ndim
        return without_axes(sharding, self.sizes)._splits(block.ndim)

    def inferred(self, x: Array) -> PartitionSpec:
        if not self.sizes.keys() <= set(self.mesh.explicit_axes):
            raise ArgumentError(f"{self.where} needs `in_specs`, since not all its axes are explicit.", "Pass them.")
        splits = typeof(x).sharding._splits(x.ndim)
        return PartitionSpec(*([name for name in names if name in self.sizes] for names in splits))


def shard_map(
    f: Function | None = None,
    /,
    *,
    out_specs: Any,
    in_specs: Any = _INFER,
    mesh: Mesh | AbstractMesh | None = None,
    axis_names: Collection[Hashable] = frozenset(),
    check_vma: bool = True,
) -> Any:
    """Applies `f` to each device's block of the arguments, and joins the blocks that it returns.

    `in_specs` and `out_specs` are prefix trees of `PartitionSpec`s over `mesh`, by default the current one. Inside
    `f`, collectives such as `lax.psum` take the names of its axes, or of those in `axis_names`. With `check_vma`, a
    result must be the same along each axis that its spec omits, and inside `f` the gradient of a value that all devices
    share is summed over them. Without `f`, this returns a decorator.
    """
    if f is None:
        options = {"in_specs": in_specs, "mesh": mesh, "axis_names": axis_names, "check_vma": check_vma}
        return functools.partial(shard_map, out_specs=out_specs, **options)
    check_callable(f, "shard_map")
    where = f"shard_map of {name_of(f)}"
    in_specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs

    @functools.wraps(f, updated=())
    @boundary
    def mapped_function(*args: Any) -> Any:
        grid = get_abstract_mesh() if mesh is None else mesh
        if not isinstance(grid, Mesh | AbstractMesh) or grid.empty:
            raise ArgumentError(f"{where} has no mesh: it got {mesh!r:.60}.", "Pass `mesh`, or use `fjax.set_mesh`.")
        if isinstance(grid, Mesh):
            to_device(NamedSharding(grid, PartitionSpec()), where)
        return _Call(grid, axis_names, check_vma, where).run(f, args, in_specs, out_specs)

    return mapped_function


def smap(f: Function | None = None, /, *, in_axes: Any = _INFER, out_axes: Any, axis_name: Hashable) -> Any:
    """`shard_map` over one axis of the current mesh. `in_axes` and `out_axes` are integers and None, as for `vmap`."""

    def spec(axis: Any) -> Any:
        if axis is None or axis is _INFER:
            return axis or PartitionSpec()
        if not isinstance(axis, int) or axis < 0:
            raise ArgumentError(f"the axes of smap hold {axis!r}.", "Use None, or integers that count from 0.")
        return PartitionSpec(*[None] * axis, axis_name)

    in_specs, out_specs = tree_map(spec, (in_axes, out_axes), is_leaf=lambda axis: axis is None)
    return shard_map(f, in_specs=in_specs, out_specs=out_specs, axis_names={axis_name})


def pcast(x: Any, axis_name: Hashable, *, to: str) -> Any:
    """The same values, which from here on count as "varying" along some axes of `shard_map`."""
    check_choice("`to`", to, ["varying"])
    leaves, structure = tree_flatten(x)
    arrays, checked = to_arrays(leaves, lambda: leaf_names(x, "x"), "pcast"), dict(settings().checked_axes)
    for name in axis_name if isinstance(axis_name, tuple | list | set | frozenset) else [axis_name]:
        if name not in dict(state.axes):
            raise unbound(name)
        if name in checked:
            arrays = list(map(Vary(name, checked[name]), arrays))
    return structure.unflatten(arrays)
