"""The CUDA back end. CuPy is imported only once a GPU is looked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from fjax.backends.backend import Backend, Compilation, Executable, compiling, register_backend
from fjax.backends.cache import Recent
from fjax.backends.cluster.topology import topology
from fjax.backends.cuda import runtime
from fjax.backends.cuda.arrays import OnGpu, duplicate, gpu_of, on_gpu, upload, uploaded_scalar
from fjax.backends.cuda.libraries import OutOfMemoryError
from fjax.backends.cuda.runtime import Gpu, Memory
from fjax.backends.memory.devices import Device, Place, listed_device
from fjax.backends.memory.placement import is_bare
from fjax.backends.profiling import ProfileSession, sessions
from fjax.compiler.array import Array, Concrete, Resident
from fjax.compiler.config import settings
from fjax.compiler.digest import digest
from fjax.compiler.ir import ArrayType, Program, all_equations, memoized
from fjax.compiler.primitive import Flags, Routine
from fjax.compiler.symbolic.sizing import Sizes
from fjax.compiler.tracing import concrete

if TYPE_CHECKING:
    from fjax.backends.cuda.executor import Loaded
    from fjax.compiler.schedule.gpu.target import GpuTarget, Path

_SAFE_FAMILIES = ("cumulative", "sorting", "searching", "pivots", "cudnn")  # Others call Python, or allocate.
_Inputs = TypeVar("_Inputs")
_Result = TypeVar("_Result")


class GpuProgram(NamedTuple):
    load: Callable[[Sizes], list[Loaded]]
    overwritten: list[int]  # Of the inputs.
    can_fail: bool  # Halfway.
    target: GpuTarget
    paths: frozenset[Path]  # Those that it takes.

    def claim(self, residents: Sequence[OnGpu], types: Sequence[ArrayType]) -> tuple[list[Memory], list[int]]:
        """The inputs on one GPU, and which of them the program overwrites without their having been copied."""
        if residents and residents[0].gpu.stopper.stops:
            for resident in residents:
                resident.check()
        memories, taken = [resident.memory for resident in residents], []
        has_repeats = self.overwritten and len(set(map(id, memories))) < len(memories)
        for position in self.overwritten:
            resident = residents[position]
            # A call that may fail halfway works on copies, so that the arguments outlive it.
            if self.can_fail or resident.is_shared or (has_repeats and residents.count(resident) > 1):
                memories[position] = duplicate(resident, types[position])
            else:
                taken.append(position)
        return memories, taken


_on_gpus = Recent[GpuProgram](256)


def compile_for_gpus(program: Program, donated: Flags, gpus: tuple[Gpu, ...]) -> GpuProgram:
    return _compile(program, donated, gpus, settings().cuda_disabled_paths)


@memoized
def _compile(program: Program, donated: Flags, gpus: tuple[Gpu, ...], disabled: str) -> GpuProgram:
    def make() -> GpuProgram:
        from fjax.backends.cuda.compilation import CudaCompilation
        from fjax.backends.cuda.verdicts import admit, target_for

        made = CudaCompilation(program, donated, target_for(gpus))
        while not admit(gpus, made.paths):  # The next target lacks those that failed.
            made = CudaCompilation(program, donated, target_for(gpus))
        overwritten = [position for position in made.plan.reuses if position is not None]
        return GpuProgram(made.loader(gpus), overwritten, _can_fail(made.optimized), made.target, made.paths)

    with compiling(program):
        return _on_gpus.get((digest(program) or program, donated, gpus, disabled), make)


def _can_fail(program: Program) -> bool:
    safe = (*_SAFE_FAMILIES, "ranks") if topology.count == 1 else _SAFE_FAMILIES  # Processes may disagree.
    return any(isinstance(x.primitive, Routine) and x.primitive.family not in safe for x in all_equations(program))


def consume(
    donated: Iterable[int],
    arguments: Sequence[Any],
    taken: Iterable[int],
    run: Callable[[_Inputs], _Result],
    inputs: _Inputs,
) -> _Result:
    """Runs a GPU's program, which overwrites the `taken` arguments, and deletes the donated ones."""
    try:
        results = run(inputs)
    except BaseException as error:  # It may leave them half overwritten. But arrays are allocated before anything runs.
        if not isinstance(error, OutOfMemoryError) or error.is_midway:
            for position in taken:
                arguments[position].data = None
        raise
    for position in donated:
        arguments[position].data = None
    return results


class GpuExecutable(Executable):
    def __init__(self, program: Program, donated: Flags, place: Place, is_pinned: bool, sizes: Sizes) -> None:
        super().__init__(program, donated, place, is_pinned, sizes)
        self.gpu = gpu_of(place)
        self.compiled = compile_for_gpus(program, donated, (self.gpu,))
        (self.loaded,) = self.compiled.load(sizes)

    def call(self, arguments: Sequence[Any]) -> list[Array]:
        place, gpu, device = self.place, self.gpu, self.place.device
        residents = [
            data if type(x) is Concrete and type(data := x.data) is OnGpu and data.gpu is gpu
            else on_gpu(concrete(x), device)
            for x in arguments
        ]  # fmt: skip
        stops = gpu.stopper.stops
        memories, taken = self.compiled.claim(residents, self.inputs)
        run = partial(sessions[0].run, self, gpu) if sessions else self.loaded.run
        results = consume(self.donated, arguments, taken, run, memories)
        arrays: list[Array] = [Concrete(OnGpu(place, gpu, x), type) for x, type in zip(results, self.outputs)]
        gpu.stopper.check_since(stops)
        return arrays

    def profiled(self, session: ProfileSession) -> Callable[[Sequence[Memory]], list[Memory]]:
        from fjax.backends.cuda.profiling import instrument

        run = instrument(session, self, [self.gpu], self.compiled.target)
        return lambda inputs: run([inputs])[0]


class CudaBackend(Backend):
    name, platform, stages, is_host = "cuda", "gpu", ("cuda",), False
    _has_listed = False  # Until then nothing can have run on a GPU, and none is looked for.

    def lower(self, program: Program, donated: Flags) -> Compilation:
        from fjax.backends.cuda.compilation import CudaCompilation
        from fjax.compiler.schedule.gpu.target import GpuTarget, paths_named

        paths = GpuTarget.paths - paths_named(settings().cuda_disabled_paths)
        return CudaCompilation(program, donated, GpuTarget(paths=paths))

    def compile(
        self, program: Program, donated: Flags, place: Place, is_pinned: bool = False, sizes: Sizes = ()
    ) -> Executable:
        return GpuExecutable(program, donated, place, is_pinned, sizes)

    def prepare(self, program: Program, donated: Flags, place: Place) -> None:
        compile_for_gpus(program, donated, (gpu_of(place),))

    def clear_caches(self) -> None:
        _on_gpus.clear()
        uploaded_scalar.cache_clear()
        for gpu in runtime.found_gpus():
            gpu.spares.release()

    def devices(self) -> list[Device]:
        own, self._has_listed = topology.own_gpus(runtime.gpus()), True
        return [listed_device(self.name, gpu.number, gpu) for gpu in own]

    def synchronize(self) -> None:
        for gpu in runtime.gpus() if self._has_listed and runtime.has_gpu() else ():
            gpu.synchronize()

    def upload(self, value: np.ndarray, type: ArrayType, place: Place) -> Resident:
        return upload(value, place)

    def share(self, x: Concrete, type: ArrayType, place: Place) -> Resident | None:
        if not x.type.shape and is_bare(x):
            return None
        return OnGpu(place, gpu_of(place), on_gpu(x, place.device).share(), is_shared=True)

    def duplicate(self, x: Concrete, place: Place) -> Resident | None:
        return OnGpu(place, data.gpu, duplicate(data, x.type)) if type(data := x.data) is OnGpu else None

    def settle(self, x: Concrete, device: Device) -> None:
        x.data = on_gpu(x, device)


register_backend(CudaBackend())
