"""Where the arrays of a run are: its mesh, and the shardings of its model and of its batches."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

import fjax.tree as tree
from fjax._api.config.devices import local_devices
from fjax.backends.cluster.global_arrays import is_shared
from fjax.backends.cluster.topology import topology
from fjax.backends.memory.devices import Place
from fjax.backends.memory.placement import Remote, hold, place_of
from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError
from fjax.distributed._sharded import job_mesh
from fjax.sharding import Mesh, NamedSharding, PartitionSpec
from fjax.train.checkpoints.boxes import sharding_of


class Layout(NamedTuple):
    """On one device there is no mesh, and None stands for each sharding."""

    axis_name: Hashable
    model: Any = None  # A tree of shardings.
    whole: NamedSharding | None = None
    by_rows: NamedSharding | None = None
    by_local_rows: NamedSharding | None = None  # For a worker, which computes a batch alone.
    is_hidden: bool = False  # The mesh is the runner's own, so the user's code gets this process's plain arrays.


def _own_copy(x: Any) -> Any:
    """This process's piece of an array that is whole on every rank, no longer committed. It shares no memory with a
    second array, which would keep the next step from reusing it."""
    if not is_shared(x):
        return x
    piece = x.data.pieces[0]
    place = Place(place_of(piece).device, False)
    if isinstance(piece.data, Remote):
        piece.data.place = place
    else:
        piece.data = hold(piece.known_value(), piece.type, place).data
    return piece


def as_plain(model: Any) -> Any:
    """What is computed from a global array counts as the same on all ranks, which a rank's own data is not."""
    return tree.map(_own_copy, model)


def as_global(plain: Any, model: Any) -> Any:
    """The inverse of `as_plain(model)`, for the leaves that have not been replaced since."""
    originals = {id(x.data.pieces[0]): x for x in tree.leaves(model) if is_shared(x)}
    return tree.map(lambda x: originals.get(id(x), x), plain)


def layout_of(model: Any, axis_name: Hashable) -> Layout:
    """The mesh is the model's, the current one, or else one axis over all devices. A leaf that is on none is whole."""
    meshes = [sharding.mesh for sharding in map(sharding_of, tree.leaves(model)) if sharding]
    mesh = meshes[0] if meshes else job_mesh(axis_name)
    if len({device.process_index for device in mesh.devices.flat}) < topology.count:
        raise ArgumentError(f"{mesh} leaves out some ranks of the run.", "Make the mesh of all of `fjax.devices()`.")
    if (is_own := not meshes and not settings().mesh) and mesh.size == 1:
        return Layout(axis_name)
    whole = NamedSharding(mesh, PartitionSpec())
    by_rows = whole.update(spec=[axis_name] if axis_name in mesh.axis_names else mesh.axis_names[:1])
    own = Mesh(np.array(local_devices()), (axis_name,))
    by_local_rows = NamedSharding(own, PartitionSpec(axis_name)) if own.size > 1 and not settings().mesh else None
    shardings = tree.map(lambda x: sharding_of(x) or whole, model)
    return Layout(axis_name, shardings, whole, by_rows, by_local_rows, is_own and topology.count > 1)
