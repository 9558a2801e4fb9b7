"""Shardings that name, for each axis of an array, the axes of a mesh that it is split over."""

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fjax.backends.memory.devices import Device, Place
from fjax.compiler.errors import ArgumentError
from fjax.compiler.symbolic.dims import Dim, Shape
from fjax.sharding._base import Sharding
from fjax.sharding._mesh import AbstractMesh, Mesh

__all__ = ["ManualAxisType", "NamedSharding", "PartitionSpec"]

Splits = tuple[tuple[Hashable, ...], ...]  # For each axis of an array, the axes of the mesh, major ones first.


class _Unconstrained:
    def __repr__(self) -> str:
        return "UNCONSTRAINED"

    def __reduce__(self) -> str:
        return "_UNCONSTRAINED"


_UNCONSTRAINED = _Unconstrained()


def _entry(names: Any) -> Any:
    if not isinstance(names, tuple | list):
        return names
    if any(isinstance(name, tuple | list) for name in names):
        raise ArgumentError(f"an entry of a PartitionSpec cannot be {names}.", "Use one flat tuple of names.")
    return tuple(names) if len(names) > 1 else names[0] if names else None


class PartitionSpec:
    """For each axis of an array, the name of the mesh's axis that it is split over, a tuple of names, or None.

    Axes beyond the last entry are not split. It is a leaf of a pytree.
    """

    __slots__ = ("partitions", "reduced", "unreduced")
    UNCONSTRAINED = _UNCONSTRAINED  # As an entry of a constraint, it leaves that axis to the compiler.

    def __init__(self, *partitions: Any, unreduced: Iterable[Hashable] = (), reduced: Iterable[Hashable] = ()) -> None:
        self.partitions = tuple(map(_entry, partitions))
        self.unreduced, self.reduced = frozenset(unreduced), frozenset(reduced)

    def update(self, **changes: Any) -> "PartitionSpec":
        """A copy with other `partitions`, `unreduced` or `reduced`."""
        fields = {name: getattr(self, name) for name in self.__slots__} | changes
        return PartitionSpec(*fields.pop("partitions"), **fields)

    def _splits(self, ndim: int = 0) -> Splits:
        names = lambda x: () if x is None or x is _UNCONSTRAINED else x if isinstance(x, tuple) else (x,)
        return (*map(names, self), *[()] * (ndim - len(self)))

    def index(self, value: Any) -> int:
        return self.partitions.index(_entry(value))

    def count(self, value: Any) -> int:
        return self.partitions.count(_entry(value))

    def __getitem__(self, index: Any) -> Any:
        return self.partitions[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.partitions)

    def __len__(self) -> int:
        return len(self.partitions)

    def __add__(self, other: Iterable[Any]) -> "PartitionSpec":
        return self.update(partitions=(*self, *other))

    def __radd__(self, other: Iterable[Any]) -> "PartitionSpec":
        return self.update(partitions=(*other, *self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PartitionSpec) and all(getattr(self, x) == getattr(other, x) for x in self.__slots__)

    def __hash__(self) -> int:
        return hash(self.partitions)

    def __repr__(self) -> str:
        sets = [f"{name}={set(names)}" for name in ("unreduced", "reduced") if (names := getattr(self, name))]
        return f"P({', '.join([*map(repr, self), *sets])})" if sets else f"P{self.partitions}"


P = PartitionSpec


class NamedSharding(Sharding):
    """Splits each axis of an array over the axes of `mesh` that `spec` names, and repeats it along the others."""

    def __init__(self, mesh: Mesh | AbstractMesh, spec: PartitionSpec, *, memory_kind: str | None = None) -> None:
        if not isinstance(mesh, Mesh | AbstractMesh) or not isinstance(spec, PartitionSpec):
            raise ArgumentError(
                f"NamedSharding needs a mesh and a PartitionSpec, and got {mesh!r:.60} and {spec!r:.60}.",
                'Write `NamedSharding(mesh, P("x", None))`.',
            )
        used = [*sum(spec._splits(), ()), *spec.unreduced, *spec.reduced]
        for name in used:
            if name not in mesh.axis_names:
                raise ArgumentError(f"the axis {name!r} of {spec} is not found in {mesh}.", "Name one of its axes.")
            if used.count(name) > 1:
                raise ArgumentError(f"{spec} has duplicate entries for {name!r}.", "Use each axis of the mesh once.")
        if isinstance(mesh, Mesh) and not mesh.empty:
            memory_kind = mesh._flat[0].memory(memory_kind or "device").kind
        self.mesh, self.spec, self.memory_kind = mesh, spec, memory_kind

    def update(self, **changes: Any) -> "NamedSharding":
        """A copy with another `mesh`, `spec` or `memory_kind`. The spec may be given as a tuple."""
        fields = vars(self) | changes
        spec = fields.pop("spec")
        return NamedSharding(spec=spec if isinstance(spec, PartitionSpec) else PartitionSpec(*spec), **fields)

    def with_memory_kind(self, kind: str) -> "NamedSharding":
        return self.update(memory_kind=kind)

    @property
    def _device_assignment(self) -> tuple[Device, ...]:
        return tuple(self.mesh.devices.flat)

    @property
    def _spans_ranks(self) -> bool:  # type: ignore[override]
        return self.mesh._spans_ranks

    def _place(self) -> Place:
        assert isinstance(self.mesh, Mesh)
        return Place(self.mesh._first_device(), True, self)

    @property
    def num_devices(self) -> int:
        return self.mesh.size

    @property
    def is_fully_replicated(self) -> bool:
        return math.prod(self._counts(len(self.spec))) == 1

    @property
    def replicated_axes(self) -> frozenset[Hashable]:
        """The axes of the mesh along which devices hold the same part."""
        return frozenset(self.mesh.axis_names).difference(*self.spec._splits(), self.spec.unreduced, self.spec.reduced)

    def _splits(self, ndim: int) -> Splits:
        if len(self.spec) > ndim and any(self.spec._splits()[ndim:]):
            raise ArgumentError(
                f"{self.spec} is only valid for arrays with at least {len(self.spec)} axes, and this one has {ndim}.",
                "Give at most one entry for each axis. `P()` suits any array.",
            )
        return self.spec._splits(ndim)[:ndim]

    def _with_splits(self, splits: Splits) -> "NamedSharding":
        """As JAX spells that of a result: in full if the mesh has explicit axes, and else without trailing Nones."""
        while splits and not splits[-1] and not self.mesh.explicit_axes:
            splits = splits[:-1]
        return NamedSharding(self.mesh, PartitionSpec(*splits))

    def _wish(self, ndim: int) -> tuple[tuple[Hashable, ...] | None, ...]:
        """Its splits, with None for each axis that it leaves to the compiler."""
        free = [axis for axis, entry in enumerate(self.spec) if entry is _UNCONSTRAINED]
        return tuple(None if axis in free else names for axis, names in enumerate(self._splits(ndim)))

    def _imposed_on(self, old: "NamedSharding | None", shape: Shape) -> "NamedSharding":
        """As a constraint on an array whose old sharding supplies the axes and devices that it leaves open.

        Only a value inside a program is split unevenly, so axes of the mesh that do not divide the array are left out.
        """
        if old is not None and old.mesh.shape_tuple != self.mesh.shape_tuple:
            old = None
        new, ndim = self.update(mesh=old.mesh) if old and isinstance(self.mesh, AbstractMesh) else self, len(shape)
        if None in (wish := self._wish(ndim)):
            used = set(sum(self._splits(ndim), ()))
            kept = [names if used.isdisjoint(names) else () for names in old._splits(ndim)] if old else [()] * ndim
            new = new._with_splits(tuple(other if names is None else names for names, other in zip(wish, kept)))

        def dividing(names: tuple[Hashable, ...], size: Dim) -> tuple[Hashable, ...]:
            divides = size % math.prod(map(self.mesh.shape.__getitem__, names)) == 0
            return names if divides else dividing(names[:-1], size)

        even = tuple(map(dividing, splits := new._splits(ndim), shape))
        return new if even == splits else new._with_splits(even)

    def _counts(self, ndim: int) -> tuple[int, ...]:
        sizes = self.mesh.shape
        return tuple(math.prod(sizes[name] for name in names) for names in self._splits(ndim))

    def _positions(self, ndim: int) -> list[tuple[int, ...]]:
        def along(names: tuple[Hashable, ...], at: dict[Hashable, int]) -> int:
            return sum(at[name] * math.prod(map(sizes.__getitem__, names[i + 1 :])) for i, name in enumerate(names))

        sizes, splits = self.mesh.shape, self._splits(ndim)
        points = (dict(zip(sizes, point)) for point in np.ndindex(self.mesh.axis_sizes))
        return [tuple(along(names, at) for names in splits) for at in points]

    def is_equivalent_to(self, other: Sharding, ndim: int) -> bool:
        if isinstance(other, NamedSharding) and AbstractMesh in (type(self.mesh), type(other.mesh)):
            return self._positions(ndim) == other._positions(ndim)
        return super().is_equivalent_to(other, ndim)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NamedSharding) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.mesh, self.spec))

    def __repr__(self) -> str:
        kind = f", memory_kind={self.memory_kind}" if self.memory_kind else ""
        return f"NamedSharding(mesh={self.mesh}, spec={self.spec}{kind})"


@dataclass(frozen=True, kw_only=True)
class ManualAxisType:
    """How a value inside `shard_map` differs between devices, as sets of the mesh's axes."""

    varying: frozenset[Hashable] = frozenset()
    unreduced: frozenset[Hashable] = frozenset()
    reduced: frozenset[Hashable] = frozenset()

    def __post_init__(self) -> None:
        vars(self).update({name: frozenset(axes) for name, axes in vars(self).items()})

    @property
    def empty(self) -> bool:
        return not (self.varying or self.unreduced or self.reduced)

    def update(self, **changes: Any) -> "ManualAxisType":
        return replace(self, **changes)
