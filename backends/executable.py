"""What the front end asks of a back end."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from fjax.backends import reference
from fjax.backends.cache import Recent
from fjax.backends.devices import Place, defaults
from fjax.backends.placement import OnGpu, OnHost, duplicate, hold, on_gpu, uploaded_scalar
from fjax.compiler.array import Array, Concrete, Resident
from fjax.compiler.digest import digest
from fjax.compiler.ir import Program, memoized
from fjax.compiler.primitive import Flags, Routine
from fjax.compiler.sizing import Sizes, resize, resized
from fjax.compiler.tracing import concrete

if TYPE_CHECKING:  # Each back end is imported when it is first used.
    from fjax.backends.cpu.executable import Linked
    from fjax.backends.cpu.target import Target
    from fjax.backends.cuda.replay import Loaded
    from fjax.backends.cuda.runtime import Gpu
    from fjax.backends.recording import Recording

recordings: list[Recording] = []  # The profiler's, while it records. Calls then go through it.
_SAFE_FAMILIES = ("cumulative", "sorting", "searching", "pivots")  # Others call Python, or libraries that allocate.


class Executable:
    """A program that runs in one place, and leaves its results there.

    Unless it `is_pinned`, that place was chosen because of where the arguments were. `sizes` are those of the
    program's symbols: executables that differ only in them share one compilation.
    """

    def __init__(self, program: Program, donated: Flags, place: Place, is_pinned: bool, sizes: Sizes = ()) -> None:
        self.inputs, self.outputs, self.sizes = program.input_types, program.output_types, sizes
        if sizes:
            self.inputs, self.outputs = resized((self.inputs, self.outputs), dict(sizes))
        self.donated = [position for position, is_donated in enumerate(donated) if is_donated]
        self.program, self.flags, self.place, self.is_pinned = program, donated, place, is_pinned

    def try_call(self, *arguments: Any) -> list[Array] | None:
        """The results, or None, with nothing changed, unless the arguments are like those that it was compiled for.

        That is: concrete, of the very same types, and in places that lead to the same one.
        """
        place, committed = self.place, self.is_pinned
        for x, expected in zip(arguments, self.inputs):
            if type(x) is not Concrete or x.type is not expected or (data := x.data) is None:
                return None
            if isinstance(data, Resident) and data.place.committed:
                if data.place != place:
                    return None
                committed = True
        return self.call(arguments) if committed is place.committed else None

    def call(self, arguments: Sequence[Array]) -> list[Array]:
        """The results, for any arrays whose types match the program's, from anywhere. Donated ones are deleted."""
        raise NotImplementedError


class Interpreted(Executable):
    """Runs every primitive's NumPy rule."""

    def call(self, arguments: Sequence[Array]) -> list[Array]:
        program = resize(self.program, dict(self.sizes))
        values = reference.run(program, [concrete(x).known_value() for x in arguments])
        results: list[Array] = [hold(value, type, self.place) for value, type in zip(values, self.outputs)]
        for position in self.donated:
            concrete(arguments[position]).data = None
        return results


class _CpuExecutable(Executable):
    def __init__(self, program: Program, donated: Flags, place: Place, is_pinned: bool, sizes: Sizes) -> None:
        from fjax.backends.cpu.target import default_target

        super().__init__(program, donated, place, is_pinned, sizes)
        self.target = default_target()
        self.native = _compile_for_cpu(program, donated, self.target).load(sizes)
        if place == defaults.home:  # It takes bare ndarrays only, and gives them.
            self.try_call = self.native.try_call  # type: ignore[method-assign]

    def call(self, arguments: Sequence[Any]) -> list[Array]:
        bare = [x.data.array if type(x) is Concrete and type(x.data) is OnHost else _as_bare(x) for x in arguments]
        try:
            results: list[Any] = recordings[0].run(self, self.target, bare) if recordings else self.native.call(bare)
        finally:
            for position in self.donated:
                if concrete(bare[position]).data is None:
                    arguments[position].data = None
        place = self.place
        return results if place == defaults.home else [Concrete(OnHost(place, x), x.type) for x in results]


def _as_bare(x: Array) -> Array:
    return Concrete(x.known_value(), x.type) if type(x) is Concrete and type(x.data) is OnGpu else x


class _GpuExecutable(Executable):
    def __init__(self, program: Program, donated: Flags, place: Place, is_pinned: bool, sizes: Sizes) -> None:
        super().__init__(program, donated, place, is_pinned, sizes)
        assert place.device.gpu is not None
        self.gpu = place.device.gpu
        load, self.overwritten, self.can_fail = _compile_for_gpu(program, donated, self.gpu)
        self.loaded = load(sizes)

    def call(self, arguments: Sequence[Any]) -> list[Array]:
        place, gpu, device = self.place, self.gpu, self.place.device
        residents = [
            data if type(x) is Concrete and type(data := x.data) is OnGpu and data.gpu is gpu
            else on_gpu(concrete(x), device)
            for x in arguments
        ]  # fmt: skip
        memories = [resident.memory for resident in residents]
        taken = []
        if self.overwritten:
            has_repeats = len(set(map(id, memories))) < len(memories)
            for position in self.overwritten:
                resident = residents[position]
                # A call that may fail halfway works on copies, so that the arguments outlive it.
                if self.can_fail or resident.is_shared or (has_repeats and residents.count(resident) > 1):
                    memories[position] = duplicate(resident, self.inputs[position])
                else:
                    taken.append(position)
        try:
            results = recordings[0].run(self, gpu, memories) if recordings else self.loaded.run(memories)
        except MemoryError:  # Memory is taken before anything runs.
            raise
        except BaseException:  # A fault or an interrupt may leave them half overwritten.
            for position in taken:
                arguments[position].data = None
            raise
        for position in self.donated:
            arguments[position].data = None
        return [Concrete(OnGpu(place, gpu, memory), type) for memory, type in zip(results, self.outputs)]


def compile_program(
    program: Program, donated: Flags, place: Place, is_pinned: bool = False, sizes: Sizes = ()
) -> Executable:
    return (_CpuExecutable if place.device.gpu is None else _GpuExecutable)(program, donated, place, is_pinned, sizes)


def prepare(program: Program, donated: Flags, place: Place) -> None:
    """Compiles a program whose sizes are not known yet."""
    from fjax.backends.cpu.target import default_target

    if place.device.gpu is None:
        _compile_for_cpu(program, donated, default_target())
    else:
        _compile_for_gpu(program, donated, place.device.gpu)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Compiling makes many objects and little garbage, so collections would scan the whole heap for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@memoized
def _compile_for_cpu(program: Program, donated: Flags, target: Target) -> Linked:
    from fjax.backends.cpu.executable import load_program

    with _without_collections():
        return load_program(program, donated, target)


_ForGpu = tuple[Callable[[Sizes], "Loaded"], list[int], bool]
_on_gpus = Recent[_ForGpu](256)


@memoized
def _compile_for_gpu(program: Program, donated: Flags, gpu: Gpu) -> _ForGpu:
    """What loads the program for some sizes, the inputs that it overwrites, and whether it can fail halfway."""

    def make() -> _ForGpu:
        from fjax.backends.cuda.compilation import Compilation

        compilation = Compilation(program, donated)
        overwritten = [position for position in compilation.plan.reuses if position is not None]
        return compilation.loader(gpu), overwritten, _can_fail(compilation.optimized)

    with _without_collections():
        return _on_gpus.get((digest(program) or program, donated, gpu), make)


def forget_gpu_programs() -> None:
    """Lets go of their modules and constants, and of the scalars that were uploaded for them."""
    _on_gpus.clear()
    uploaded_scalar.cache_clear()


def _can_fail(program: Program) -> bool:
    return any(
        (isinstance(primitive, Routine) and primitive.family not in _SAFE_FAMILIES)
        or any(_can_fail(inner) for _, inner in primitive.programs())
        for primitive, *_ in program.equations
    )
