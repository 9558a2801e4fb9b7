"""Arrays with one slice on each GPU, as `pmap` takes and gives them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from fjax._api.jit.stages import Destination, Traced
from fjax.backends.backend import Executable
from fjax.backends.cluster.global_arrays import all_of, assemble
from fjax.backends.cluster.partitioned import PartitionedExecutable
from fjax.backends.memory.devices import Device, Place, defaults
from fjax.backends.memory.placement import platform_of, put
from fjax.compiler.array import Array, Concrete
from fjax.compiler.primitive import Flags
from fjax.compiler.primitives.transfer import Transfer
from fjax.compiler.tracing import concrete, evaluate, trace_closed
from fjax.sharding._mesh import Mesh
from fjax.sharding._named import NamedSharding, PartitionSpec

Axes = Sequence[int | None]  # Along which each array has one slice for each GPU. With None, each has all of it.


@lru_cache(maxsize=64)
def _sharding(gpus: tuple[Device, ...], axis: int | None) -> NamedSharding:
    spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "slices")
    return NamedSharding(Mesh(gpus, "slices"), spec)


def _usual(place: Place) -> Place:
    """Like the arguments of `pmap`, which may be anywhere on its platform, it is committed only if it has to be."""
    return place._replace(committed=defaults().place.device.backend.is_host)


def stack(parts: Sequence[Concrete], gpus: Sequence[Device]) -> Concrete:
    """Arrays of one type along a new first axis, each on its own GPU. One that is there already shares its memory."""
    row = parts[0].type.with_shape((1, *parts[0].shape))
    boxes = [(range(number, number + 1), *all_of(parts[0].type)) for number in range(len(parts))]
    rows = [put(x, Place(gpu, True), row) for x, gpu in zip(parts, gpus, strict=True)]
    place = _usual(_sharding(tuple(gpus), 0)._place())
    return assemble(row.with_shape((len(parts), *parts[0].shape)), place, list(zip(boxes, rows)))


class _OnSlices(PartitionedExecutable):
    """Takes its arguments from anywhere on the GPUs, or if it `is_pinned`, from anywhere at all."""

    def try_call(self, *arguments: Any) -> list[Array] | None:
        for x, expected in zip(arguments, self.inputs):
            if type(x) is not Concrete or x.type is not expected or x.data is None:
                return None
        return self.call(arguments) if self.is_pinned or platform_of(arguments) == "gpu" else None


def compile_for_slices(
    traced: Traced, donated: Flags, gpus: tuple[Device, ...], in_axes: Axes, out_axes: Axes, is_pinned: bool
) -> tuple[Executable, list[Array]]:
    """As `Destination.compile`."""
    if len(gpus) == 1:
        return Destination(device=gpus[0]).compile(traced, donated, Place(gpus[0], True))

    def placed(*inputs: Array) -> list[Array]:
        results = zip(evaluate(traced.program, inputs), out_axes)
        return [Transfer(_sharding(gpus, axis and axis % x.ndim)._place())(x) for x, axis in results]

    program = trace_closed(placed, traced.program.input_types)
    shardings = [_sharding(gpus, axis) for axis in (*(None for _ in traced.captured), *in_axes)]
    executable = _OnSlices(program, donated, _sharding(gpus, None).mesh, shardings, (), gpus[0].backend.compile)
    executable.is_pinned, executable.places = is_pinned, list(map(_usual, executable.places))
    return executable, [executable.resident(position, concrete(x)) for position, x in enumerate(traced.captured)]
