"""Runs one program on several GPUs, each with its own slice of the arguments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fjax.backends.backend import Executable
from fjax.backends.cluster.topology import topology
from fjax.backends.cuda.arrays import OnGpu, OnGpus, gpu_of, on_gpu, scatter
from fjax.backends.cuda.backend import compile_for_gpus, consume
from fjax.backends.memory.devices import Device, Place, defaults
from fjax.backends.memory.placement import is_borrowed, place_of, platform_of
from fjax.compiler.array import Array, Concrete
from fjax.compiler.ir import ArrayType, Program
from fjax.compiler.primitive import Flags, sends_messages
from fjax.compiler.tracing import concrete

Axes = Sequence[int | None]  # Along which each array has one slice for each GPU. With None, each has all of it.


def _whole(types: Sequence[ArrayType], axes: Axes, count: int) -> tuple[ArrayType, ...]:
    return tuple(
        type if axis is None else type.with_shape((*type.shape[:axis], count, *type.shape[axis:]))
        for type, axis in zip(types, axes, strict=True)
    )


def replicated(x: Concrete, devices: tuple[Device, ...]) -> Concrete:
    """An equal array that is whole on each GPU, and stays so whatever becomes of `x`."""
    spread = scatter(x, None, devices)
    for shard in spread.shards:
        shard.share()
    spread.place = Place(devices[0], False)
    return Concrete(spread, x.type)


def stack(parts: Sequence[Concrete], devices: Sequence[Device], is_committed: bool) -> Concrete:
    """Arrays of one type along a new first axis, each on its own GPU. One that is there already shares its memory."""
    shards = []
    for x, device in zip(parts, devices, strict=True):
        resident = on_gpu(x, device)
        is_shared = resident.is_shared or resident is x.data or type(x.data) is OnGpus
        memory = resident.share() if is_shared else resident.memory
        shards.append(OnGpu(Place(device, is_committed), resident.gpu, memory, is_shared))
    whole = parts[0].type.with_shape((len(parts), *parts[0].shape))
    return Concrete(OnGpus(shards[0].place, tuple(devices), shards, 0), whole)


def _shards(x: Concrete, axis: int | None, devices: tuple[Device, ...]) -> Sequence[OnGpu]:
    data = x.live_data()
    if type(data) is OnGpus and data.axis == axis and data.devices == devices:
        return data.shards
    spread = scatter(x, axis, devices)
    # The array keeps its copies, since it is likely to be passed again.
    if axis is None and x.type.shape and place_of(x).device in devices and not is_borrowed(x):
        x.data = spread
    return spread.shards


class ReplicatedExecutable(Executable):
    """The program is that of one slice. Of a result that is not `alike` and has no axis, the first GPU's is given."""

    def __init__(
        self,
        program: Program,
        donated: Flags,
        devices: Sequence[Device],
        is_pinned: bool,
        in_axes: Axes,
        out_axes: Axes,
        alike: Flags,
    ) -> None:
        super().__init__(program, donated, Place(devices[0], defaults().place.device.backend.is_host), is_pinned)
        self.devices, self.in_axes, self.out_axes, self.alike = tuple(devices), in_axes, out_axes, alike
        self.inputs = _whole(self.inputs, in_axes, len(devices))
        self.outputs = _whole(self.outputs, out_axes, len(devices))
        self.gpus = tuple(device.gpu for device in devices if device.gpu)
        if topology.count == 1 and any(sends_messages(equation.primitive) for equation in program.equations):
            from fjax.backends.cuda.nccl import clique_of

            clique_of(self.gpus, len(self.gpus))  # Now, so that a failure to connect costs no donated argument.
        self.compiled = compile_for_gpus(program, donated, self.gpus)
        self.loaded = self.compiled.load(())

    def try_call(self, *arguments: Any) -> list[Array] | None:
        for x, expected in zip(arguments, self.inputs):
            if type(x) is not Concrete or x.type is not expected or x.data is None:
                return None
        return self.call(arguments) if self.is_pinned or platform_of(arguments) == "gpu" else None

    def call(self, arguments: Sequence[Any]) -> list[Array]:
        from fjax.backends.cuda.executor import run_together

        devices, types = self.devices, self.program.input_types
        shards = [_shards(concrete(x), axis, devices) for x, axis in zip(arguments, self.in_axes)]
        inputs, taken, stops = [], set[int](), [gpu.stopper.stops for gpu in self.gpus]
        for number in range(len(devices)):
            memories, overwritten = self.compiled.claim([each[number] for each in shards], types)
            inputs.append(memories)
            taken.update(overwritten)
        outputs = consume(self.donated, arguments, taken, partial(run_together, self.loaded), inputs)
        places = [Place(device, self.place.committed) for device in devices]
        results: list[Array] = []
        for type, axis, is_alike, own in zip(self.outputs, self.out_axes, self.alike, zip(*outputs)):
            parts = list(map(OnGpu, places, self.gpus, own))
            is_spread = axis is not None or is_alike
            results.append(Concrete(OnGpus(self.place, devices, parts, axis) if is_spread else parts[0], type))
        for gpu, before in zip(self.gpus, stops):
            gpu.stopper.check_since(before)
        return results


class GpuRunner:
    """One rank's program on GPUs of this process. `is_shared` says that other processes have ranks too."""

    def __init__(self, program: Program, donated: Flags, places: Sequence[Place], is_shared: bool) -> None:
        self.places, self.gpus = places, tuple(map(gpu_of, places))
        self.inputs, self.outputs = program.input_types, program.output_types
        self.donated = [at for at in range(len(donated) * len(places)) if donated[at // len(places)]]  # Of all pieces.
        if not is_shared and any(sends_messages(equation.primitive) for equation in program.equations):
            from fjax.backends.cuda.nccl import clique_of

            clique_of(self.gpus, len(self.gpus))  # Now, so that a failure to connect costs no donated argument.
        self.compiled = compile_for_gpus(program, donated, self.gpus)
        self.loaded = self.compiled.load(())

    def __call__(self, inputs: Sequence[Sequence[Concrete]]) -> list[list[Concrete]]:
        from fjax.backends.cuda.executor import run_together

        memories, taken, stops = [], list[int](), [gpu.stopper.stops for gpu in self.gpus]
        for number, place in enumerate(self.places):
            own, overwritten = self.compiled.claim([on_gpu(x[number], place.device) for x in inputs], self.inputs)
            memories.append(own)
            taken += [position * len(self.gpus) + number for position in overwritten]
        pieces = [piece for each in inputs for piece in each]
        outputs = consume(self.donated, pieces, taken, partial(run_together, self.loaded), memories)
        results = [
            [Concrete(resident, type) for resident in map(OnGpu, self.places, self.gpus, own)]
            for type, own in zip(self.outputs, zip(*outputs))
        ]
        for gpu, before in zip(self.gpus, stops):
            gpu.stopper.check_since(before)
        return results
