"""Fully sharded data parallelism (FSDP, or ZeRO-3): a model is split over the devices that split its batch."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

import fjax.tree as tree
from fjax._api.arguments import check_callable
from fjax._api.autodiff.checkpoint import checkpoint
from fjax._api.config.devices import device_put, devices
from fjax._api.meshes.assembly import make_array_from_callback
from fjax._api.shapes import ShapeDtypeStruct, mesh_shardings
from fjax._kit.conventions import path_text, to_count
from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.config import settings
from fjax.compiler.symbolic.dims import static
from fjax.sharding import Mesh, NamedSharding, PartitionSpec

__all__ = ["gather", "gathering", "shard", "unshard"]

_LARGE = 1 << 20  # Elements. Leaving fewer whole costs too little memory to warn of.


def job_mesh(axis_name: Hashable) -> Mesh:
    """The current mesh, or else one axis over all devices of the job."""
    return settings().mesh or Mesh(np.array(devices()), (axis_name,))


def shard(nodes: Any, /, axis_name: Hashable = "ranks", *, min_size: int = 0) -> Any:
    """Splits each array of a pytree over all devices, along the first of its axes that their number divides.

    Every process must pass the same values. If there is a current mesh, `axis_name` is the axis of it to split over.
    Python numbers, random keys, arrays of fewer than `min_size` elements, and those with no such axis stay as they are.
    A `ShapeDtypeStruct` gets the sharding. Under `jit`, the arrays need never be whole:
    `jit(lambda key: shard(initialise(key)))(key)` has the values of `initialise(key)` on any number of processes.
    """
    least = max(to_count(min_size, "`min_size`"), 1)
    by_rows = NamedSharding(job_mesh(axis_name), PartitionSpec(axis_name))
    count = by_rows.mesh.shape[axis_name]

    def split(path: Any, x: Any) -> Any:
        if not isinstance(x, Array | np.ndarray | ShapeDtypeStruct) or x.dtype == dtypes.KEY or x.size < least:
            return x
        axis = next((axis for axis, size in enumerate(static(x.shape)) if size % count == 0), None)
        if axis is None:
            if x.size >= _LARGE:
                warnings.warn(
                    f"`shard` leaves `{path_text(path) or 'the array'}` whole, since {count} divides no axis of "
                    f"{x.shape}. Pad one to a multiple of {count}.",
                    RuntimeWarning,
                    stacklevel=4,
                )
            return x
        sharding = by_rows.update(spec=(*[None] * axis, axis_name))
        if isinstance(x, np.ndarray):  # Of a memory map, only this process's part is read.
            return make_array_from_callback(x.shape, sharding, x.__getitem__)
        return device_put(x, sharding) if isinstance(x, Array) else x.update(sharding=sharding)

    return tree.map_with_path(split, nodes)


def _sharding(x: Any) -> NamedSharding | None:
    return next(iter(mesh_shardings([x])), None) if isinstance(x, Array) else None


def gather(nodes: Any, /) -> Any:
    """A pytree with each array whole on every device of its mesh. Every process calls it.

    Under `jit`, how an argument is split over automatic axes is left to the compiler, which gathers it where it must.
    """
    whole = lambda x, sharding: x if sharding is None else device_put(x, sharding.update(spec=()))
    return tree.map(lambda x: whole(x, _sharding(x)), nodes)


def unshard(nodes: Any, /) -> Any:
    """A pytree with each array that is on a mesh as a whole NumPy array. Every process calls it, and gets all."""
    return tree.map(lambda x: np.array(gather(x)) if _sharding(x) and x.dtype != dtypes.KEY else gather(x), nodes)


def gathering(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun` under `checkpoint`: the backward pass gathers its sharded arguments again, so the whole arrays are not
    kept. Wrap each layer, and one is whole at a time."""
    check_callable(fun, "gathering")
    return checkpoint(fun)
