"""Says how arrays are to be split over a mesh."""

import functools
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from fjax._api.arguments import Function, flatten_arrays, leaf_names, map_leaves
from fjax._api.config.devices import placed, to_device
from fjax.backends.memory.devices import Place
from fjax.backends.memory.placement import place_of
from fjax.backends.memory.propagation import is_on, sharding_of
from fjax.compiler.array import Array
from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError, UnsupportedError
from fjax.compiler.symbolic.dims import Shape
from fjax.compiler.tracing import EAGER, state
from fjax.sharding._base import Sharding
from fjax.sharding._context import get_abstract_mesh, use_abstract_mesh
from fjax.sharding._layout import Format
from fjax.sharding._mesh import AbstractMesh, AxisType
from fjax.sharding._named import NamedSharding, PartitionSpec
from fjax.tree_util._mapping import repeat_prefix


def on_current_mesh(spec: PartitionSpec, where: str) -> NamedSharding:
    now = settings()
    if (mesh := now.abstract_mesh or now.entered_mesh) is None:
        raise ArgumentError(
            f"{where} was given {spec}, and there is no current mesh for it to refer to.",
            "Call it inside `with fjax.set_mesh(mesh):`, or pass `NamedSharding(mesh, spec)`.",
        )
    return NamedSharding(now.mesh if now.mesh and now.mesh.abstract_mesh == mesh else mesh, spec)


def described(target: Any) -> Sharding | Format:
    """What a `ShapeDtypeStruct` keeps of its `sharding`."""
    if not isinstance(target, Sharding | PartitionSpec | Format):
        raise ArgumentError(f"{target!r:.60} is not a sharding.", "Pass a `Sharding`, or None.")
    return on_current_mesh(target, "ShapeDtypeStruct") if isinstance(target, PartitionSpec) else target


def without_axes(sharding: NamedSharding, axes: Collection[Hashable]) -> NamedSharding:
    kept = lambda names: [name for name in names if name not in axes]
    wish = sharding._wish(len(sharding.spec))
    return sharding.update(spec=[PartitionSpec.UNCONSTRAINED if names is None else kept(names) for names in wish])


def in_type(sharding: Any, ndim: int) -> NamedSharding:
    """The part of a sharding that a type holds: its explicit axes, with an entry for each axis of the array."""
    mesh = get_abstract_mesh()
    if not isinstance(sharding, NamedSharding):
        return NamedSharding(mesh, PartitionSpec(*[None] * ndim))
    mesh = mesh if mesh.shape_tuple == sharding.mesh.shape_tuple else sharding.mesh.abstract_mesh
    explicit = [[name for name in names if name in mesh.explicit_axes] for names in sharding.spec._splits(ndim)[:ndim]]
    return NamedSharding(mesh, PartitionSpec(*explicit))


def _after_explicit_axes(target: NamedSharding, x: Array) -> NamedSharding:
    """A constraint along automatic axes alone leaves the array's type as it is."""
    typed, named = in_type(sharding_of(x), x.ndim), sum(target._splits(x.ndim), ())
    kept, mesh = typed._splits(x.ndim), typed.mesh
    if not (any(kept) and is_on(target, mesh) and mesh.auto_axes and set(named) <= set(mesh.auto_axes)):
        return target
    pairs = zip(kept, target._wish(x.ndim))
    return target.update(spec=[own or PartitionSpec.UNCONSTRAINED if new is None else own + new for own, new in pairs])


def place_for(x: Array, shape: Shape, target: Any, where: str) -> Place | None:
    """Where a sharding, a spec or a format puts an array of this shape that is made from `x`.

    An abstract mesh gets its devices from `x`, from the current mesh, or later from a jitted function's arguments.
    """
    if isinstance(target, Format) and (target := target._row_major_sharding(where)) is None:
        return None
    if isinstance(target, PartitionSpec):
        target = on_current_mesh(target, where)
    if isinstance(target, NamedSharding):
        if target.spec.unreduced or target.spec.reduced:
            raise UnsupportedError(f"{where} cannot leave a sum unreduced, as {target.spec} asks.", "Omit those axes.")
        if is_constraint := where == "with_sharding_constraint":
            target.check_compatible_aval(shape)
            target = _after_explicit_axes(target, x)
        if not is_constraint or state.trace is EAGER:  # In a program, the partitioner pads the last pieces.
            target.shard_shape(shape)
        if manual := get_abstract_mesh().manual_axes:  # The array is one device's part along those.
            if set(manual) >= set(target.mesh.axis_names):
                return None
            target = without_axes(target, manual)
        if isinstance(target.mesh, AbstractMesh):
            known = (settings().mesh, getattr(place_of(x).sharding, "mesh", None))
            if not (fitting := [mesh for mesh in known if mesh and mesh.shape_tuple == target.mesh.shape_tuple]):
                return None if target.mesh.empty else Place(place_of(x).device, False, target)
            target = target.update(mesh=fitting[0])
    device = to_device(target, where)
    is_plain = not isinstance(target, NamedSharding) and getattr(target, "memory_kind", "device") == "device"
    return Place(device, True, None if is_plain else target)


def constrained(tree: Any, shardings: Any, where: str, role: str = "`shardings`", root: str = "x") -> Any:
    """Each leaf with its sharding from a prefix tree, in which None leaves it as it is."""
    arrays, structure = flatten_arrays(tree, root, where)
    targets = repeat_prefix(shardings, tree, role, "the arrays")
    for target in targets:
        if not isinstance(target, Sharding | PartitionSpec | Format | None):
            raise ArgumentError(
                f"{role} of {where} holds {target!r:.60}.", "Use a `Sharding` or a `PartitionSpec`, or a tree of them."
            )
    place = lambda x, target: placed(x, target, where)
    return structure.unflatten(map_leaves(place, lambda: leaf_names(tree, root), arrays, targets))


def with_sharding_constraint(x: Any, shardings: Any) -> Any:
    """The same values, split as a sharding, a `PartitionSpec` over the current mesh, or a prefix tree of these says.

    Inside `jit`, the devices need not divide an axis.
    """
    return constrained(x, shardings, "with_sharding_constraint")


def reshard(xs: Any, out_shardings: Any) -> Any:
    """The same values with other shardings, which along explicit axes are part of their types."""
    return constrained(xs, out_shardings, "reshard", "`out_shardings`")


def _retyped(axes: Hashable | Sequence[Hashable], type: AxisType, where: str) -> AbstractMesh:
    mesh = get_abstract_mesh()
    names = mesh.axis_names if axes is None else axes if isinstance(axes, tuple | list) else (axes,)
    if unknown := [name for name in names if name not in mesh.axis_names]:
        raise ArgumentError(f"{where} names the axis {unknown[0]!r}, which {mesh} lacks.", "Use `fjax.set_mesh`.")
    return mesh.update_axis_types({name: type for name in names if name not in mesh.manual_axes})


def auto_axes(f: Function | None = None, /, *, axes: Any = None, out_sharding: Any = None) -> Any:
    """`f`, with some `axes` of the current mesh, or all, left to the compiler. Its results get `out_sharding`.

    That may also be passed to each call. Without `f`, this returns a decorator.
    """
    if f is None:
        return functools.partial(auto_axes, axes=axes, out_sharding=out_sharding)

    @functools.wraps(f)
    def automatic(*args: Any, out_sharding: Any = out_sharding, **kwargs: Any) -> Any:
        if out_sharding is None:
            raise ArgumentError("auto_axes needs `out_sharding`.", "Pass it to `auto_axes`, or to the call.")
        with use_abstract_mesh(_retyped(axes, AxisType.Auto, "auto_axes")):
            results = f(*args, **kwargs)
        return constrained(results, out_sharding, "auto_axes", "`out_sharding`", "result")

    return automatic


def explicit_axes(f: Function | None = None, /, *, axes: Any = None, in_sharding: Any = None) -> Any:
    """`f`, with some `axes` of the current mesh, or all, explicit. Its positional arguments get `in_sharding`.

    That may also be passed to each call. Without `f`, this returns a decorator.
    """
    if f is None:
        return functools.partial(explicit_axes, axes=axes, in_sharding=in_sharding)

    @functools.wraps(f)
    def explicit(*args: Any, in_sharding: Any = in_sharding, **kwargs: Any) -> Any:
        if in_sharding is None:
            raise ArgumentError("explicit_axes needs `in_sharding`.", "Pass it to `explicit_axes`, or to the call.")
        with use_abstract_mesh(_retyped(axes, AxisType.Explicit, "explicit_axes")):
            return f(*constrained(args, in_sharding, "explicit_axes", "`in_sharding`", "args"), **kwargs)

    return explicit
