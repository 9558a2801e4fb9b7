"""Runs one program on several GPUs, each with its own pieces of the arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fjax.backends.backend import Executable
from fjax.backends.cuda.arrays import OnGpu, gpu_of, on_gpu
from fjax.backends.cuda.backend import compile_for_gpus, consume
from fjax.backends.memory.devices import Place
from fjax.backends.profiling import ProfileSession, sessions
from fjax.compiler.array import Concrete
from fjax.compiler.ir import Program, all_equations
from fjax.compiler.primitive import Flags
from fjax.compiler.primitives.ranks import Message


class GpuRunner(Executable):
    """One rank's program on GPUs of this process. `is_shared` says that other processes have ranks too."""

    def __init__(self, program: Program, donated: Flags, places: Sequence[Place], is_shared: bool) -> None:
        super().__init__(program, donated, places[0], is_pinned=True)
        self.places, self.gpus = places, tuple(map(gpu_of, places))
        self.donated = [at for at in range(len(donated) * len(places)) if donated[at // len(places)]]  # Of all pieces.
        messages = (x.primitive for x in all_equations(program) if isinstance(x.primitive, Message))
        if not is_shared and any(each.has_effects and each.count == len(places) for each in messages):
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
        run = partial(sessions[0].run, self, self.gpus) if sessions else partial(run_together, self.loaded)
        outputs = consume(self.donated, pieces, taken, run, memories)
        results = [
            [Concrete(resident, type) for resident in map(OnGpu, self.places, self.gpus, own)]
            for type, own in zip(self.outputs, zip(*outputs))
        ]
        for gpu, before in zip(self.gpus, stops):
            gpu.stopper.check_since(before)
        return results

    def profiled(self, session: ProfileSession) -> Callable[[Sequence[Any]], Any]:
        from fjax.backends.cuda.profiling import instrument

        return instrument(session, self, self.gpus, self.compiled.target)
