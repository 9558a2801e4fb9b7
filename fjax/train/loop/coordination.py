"""Host-side collectives, for use between steps. One process alone never imports MPI."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import fjax.numpy as fnp
from fjax._api.arguments import flatten_arrays
from fjax.backends.cluster.topology import topology
from fjax.backends.memory import placement
from fjax.backends.memory.devices import defaults
from fjax.compiler.array import Array
from fjax.compiler.errors import DistributedError
from fjax.compiler.ir import ArrayType
from fjax.compiler.symbolic.dims import static
from fjax.experimental.multihost_utils import gather_objects
from fjax.sharding import NamedSharding
from fjax.train.checkpoints.boxes import is_split
from fjax.train.checkpoints.leaves import elements, laid_out


def broadcast(value: Any, purpose: str, source: int = 0) -> Any:
    if topology.count == 1:
        return value
    from fjax.backends.cluster import mpi

    return mpi.broadcast_object(value, purpose, source)


def gather_integers(numbers: Sequence[int], purpose: str) -> list[list[int]]:
    """A row from each rank. It takes a tiny message or two and no pickle, so each step can afford it."""
    if topology.count == 1:
        return [list(numbers)]
    from fjax.backends.cluster import mpi

    return mpi.gather_integers(numbers, purpose)


def check_same(facts: Mapping[str, Any], purpose: str, advice: str) -> None:
    first, *others = gather_objects(dict(facts), purpose)
    for rank, other in enumerate(others, 1):
        lines = [
            f"\n  {name} is {first.get(name, 'absent')} on rank 0, and {other.get(name, 'absent')} on rank {rank}"
            for name in {**first, **other}
            if first.get(name) != other.get(name)
        ]
        if lines:
            raise DistributedError("the ranks disagree about their run:" + "".join(lines[:8]), advice)


def bytes_of(array: Array) -> np.ndarray:
    return np.ascontiguousarray(elements(array)).reshape(-1).view(np.uint8)


def array_of(content: np.ndarray, type: ArrayType, sharding: NamedSharding | None = None) -> Array:
    """It has memory of its own, which can be donated to a step."""
    value = np.empty(static(type.shape), type.dtype)
    value.reshape(-1).view(np.uint8)[:] = content
    return placement.hold(value, type, defaults().place) if sharding is None else laid_out(value, type, sharding)


def broadcast_state(tree: Any, shardings: Sequence[NamedSharding | None] | None = None) -> Any:
    """A copy of rank 0's arrays, with these shardings. Of what is split over processes, each rank copies its own."""
    arrays, structure = flatten_arrays(tree, "state", "train.run")
    types = broadcast([x.type for x in arrays], "shares the state")
    for position, (x, type) in enumerate(zip(arrays, types)):
        if is_split(x):
            arrays[position] = fnp.copy(x)
            continue
        content = np.empty(type.size * type.dtype.itemsize, np.uint8) if topology.rank else bytes_of(x)
        if topology.count > 1:
            from fjax.backends.cluster import mpi

            mpi.agree("shares an array of the state")
            mpi.wait(mpi.world.Ibcast(content, 0))
        arrays[position] = array_of(content, type, shardings[position] if shardings else None)
    return structure.unflatten(arrays)
