"""Communication between the processes of a job, outside compiled code. Every process must make the same calls."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fjax._api.arguments import flatten_arrays
from fjax._api.config.devices import placed
from fjax._base.namespaces import explain_missing_names
from fjax.backends.cluster.topology import topology
from fjax.backends.memory.placement import whole_value
from fjax.compiler.array import Array, Concrete
from fjax.compiler.errors import ArgumentError
from fjax.compiler.lists import chosen, merge, others
from fjax.compiler.tracing import concrete
from fjax.tree_util import PyTreeDef
from fjax.tree_util._mapping import repeat_prefix

__all__ = [
    "assert_equal",
    "broadcast_one_to_all",
    "global_array_to_host_local_array",
    "host_local_array_to_global_array",
    "process_allgather",
    "reached_preemption_sync_point",
    "sync_global_devices",
]


def _flattened(tree: Any, where: str) -> tuple[list[np.ndarray], PyTreeDef, str]:
    arrays, structure = flatten_arrays(tree, "in_tree", where)
    types = ", ".join(str(x.type).lstrip("~") for x in arrays)
    return [np.array(x.known_value("array")) for x in arrays], structure, f"calls {where} on {types}"


def gather_objects(value: Any, purpose: str) -> list[Any]:
    if topology.count == 1:
        return [value]
    from fjax.backends.cluster import mpi

    return mpi.gather_objects(value, purpose)


def sync_global_devices(name: str) -> None:
    """Waits until every process has called it with this name."""
    gather_objects(None, f"waits at {name!r}")


def process_allgather(in_tree: Any, tiled: bool = False) -> Any:
    """Each leaf of all processes as one NumPy array: stacked along a new first axis, or if `tiled` concatenated.

    An array on a mesh of several processes needs `tiled`, and is given whole.
    """
    arrays, structure = flatten_arrays(in_tree, "in_tree", "process_allgather")
    are_global = [isinstance(x, Concrete) and not x.is_fully_addressable for x in arrays]
    if any(are_global) and not tiled:
        raise ArgumentError("process_allgather cannot stack an array that processes share.", "Pass `tiled=True`.")
    wholes = [np.array(whole_value(x, "array")) for x in chosen(arrays, are_global)]
    leaves, _, purpose = _flattened(others(arrays, are_global), "process_allgather")
    join = lambda parts: np.concatenate(parts) if tiled and parts[0].ndim else np.stack(parts)
    joined = list(map(join, zip(*gather_objects(leaves, purpose))))
    return structure.unflatten(merge(are_global, wholes, joined))


def broadcast_one_to_all(in_tree: Any, is_source: bool | None = None) -> Any:
    """The tree of process 0, or of the one that `is_source`, as NumPy arrays. The others pass trees of its shapes."""
    leaves, structure, purpose = _flattened(in_tree, "broadcast_one_to_all")
    if topology.count > 1:
        from fjax.backends.cluster import mpi

        claims = mpi.gather_objects(topology.rank == 0 if is_source is None else bool(is_source), purpose)
        if sum(claims) != 1:
            raise ArgumentError(f"{sum(claims)} processes are the source of a broadcast.", "Exactly one must be.")
        leaves = mpi.broadcast_object(leaves, purpose, claims.index(True))
    return structure.unflatten(leaves)


def assert_equal(in_tree: Any, fail_message: str = "") -> None:
    """Raises AssertionError, in every process, unless all of them have the same tree."""
    leaves, _, purpose = _flattened(in_tree, "assert_equal")
    first, *rest = gather_objects([leaf.tobytes() for leaf in leaves], purpose)
    if differing := [rank for rank, each in enumerate(rest, 1) if each != first]:
        raise AssertionError(f"{fail_message} Process {differing[0]} has other values than process 0.".lstrip())


def host_local_array_to_global_array(local_inputs: Any, global_mesh: Any, pspecs: Any) -> Any:
    """The arrays of which each process passes its part, split as a prefix tree of `PartitionSpec`s says."""
    from fjax._api.meshes.assembly import from_local

    where = "host_local_array_to_global_array"
    convert = lambda x, sharding: from_local(x, sharding, None, where) if x.is_fully_addressable else x
    return _map_on_mesh(convert, local_inputs, global_mesh, pspecs, where)


def global_array_to_host_local_array(global_inputs: Any, global_mesh: Any, pspecs: Any) -> Any:
    """This process's part of each array, when that is split as a prefix tree of `PartitionSpec`s says."""
    from fjax._api.meshes.assembly import to_local

    def convert(x: Array, sharding: Any) -> Array:
        if sharding.is_fully_addressable:
            return placed(x, sharding, where)
        return x if x.is_fully_addressable else to_local(concrete(placed(x, sharding, where)), sharding)

    return _map_on_mesh(convert, global_inputs, global_mesh, pspecs, where := "global_array_to_host_local_array")


def _map_on_mesh(convert: Callable[[Array, Any], Array], tree: Any, mesh: Any, specs: Any, where: str) -> Any:
    from fjax.sharding._named import NamedSharding, PartitionSpec

    arrays, structure = flatten_arrays(tree, "inputs", where)
    specs = [PartitionSpec() if each is None else each for each in repeat_prefix(specs, tree, "`pspecs`", "the arrays")]
    return structure.unflatten([convert(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs)])


def reached_preemption_sync_point(step_id: int) -> bool:
    """False, as in JAX without its coordination service, which is what announces that a job will be stopped."""
    return False


explain_missing_names(__name__)
