"""Takes a program through every stage to a GPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fjax.backends.backend import Compilation
from fjax.backends.cache import Recent
from fjax.backends.cuda import codegen
from fjax.backends.cuda.cudnn.selection import link_gradients, select_convolutions
from fjax.backends.cuda.executor import Loaded
from fjax.backends.cuda.launches import LaunchPlan, outline
from fjax.backends.cuda.runtime import Gpu
from fjax.compiler.config import settings
from fjax.compiler.ir import Program
from fjax.compiler.lazy import cached_property
from fjax.compiler.passes import Pass, standard_passes
from fjax.compiler.passes.gpu.inverse_roots import use_inverse_roots
from fjax.compiler.passes.gpu.moments import shift_moments
from fjax.compiler.passes.gpu.one_hot import compare_instead_of_scattering
from fjax.compiler.passes.gpu.sorted_keys import carry_sorted_keys
from fjax.compiler.passes.masking import carry_masks
from fjax.compiler.primitive import Flags
from fjax.compiler.primitives.fourier import Fourier
from fjax.compiler.primitives.indexing import Scatter
from fjax.compiler.schedule.gpu import machine
from fjax.compiler.schedule.gpu.attention import should_fuse
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.symbolic import dims
from fjax.compiler.symbolic.sizing import Sizes, symbols_of


class CudaCompilation(Compilation):
    """Only `load` needs CuPy and a GPU."""

    def __init__(self, program: Program, donated: Flags, target: GpuTarget | None = None) -> None:
        super().__init__(program, donated)
        self.target = target or GpuTarget()

    def passes(self) -> Sequence[Pass]:
        target = self.target
        attention = partial(should_fuse, target) if target.allows(Path.ATTENTION) else None
        own: list[Pass] = [compare_instead_of_scattering, *[carry_masks] * target.allows(Path.LOOP_KERNELS)]
        own += [carry_sorted_keys, use_inverse_roots]
        if target.has_fast_float64 or target.is_forced:
            own.append(partial(shift_moments, is_forced=target.is_forced))
        # cuFFT takes whole transforms. A scatter's branch is cheap only if the host need not wait for it.
        kept = (
            (Fourier, Scatter) if target.allows(Path.GRAPHS) and target.allows(Path.CONDITIONAL_NODES) else (Fourier,)
        )
        prune, *rest = standard_passes(kept, packs=False, narrow=True, attention=attention, own=own)
        return prune, partial(select_convolutions, target=target), *rest, partial(link_gradients, target=target)

    def machine(self) -> machine.GpuMachine:
        return machine.GpuMachine(self.target)

    def text(self, stage: str) -> str:
        return self.source if stage == "cuda" else super().text(stage)

    def launch_plan(self, sizes: Mapping[str, int] | None = None) -> LaunchPlan:
        """`sizes` are the values of the symbolic dimensions."""
        return codegen.generate(self.plan, sizes, self.target) if sizes else self._fixed_plan

    @cached_property
    def _fixed_plan(self) -> LaunchPlan:
        return codegen.generate(self.plan, {}, self.target)

    @property
    def paths(self) -> frozenset[Path]:
        """Those that it takes, or with symbolic sizes may take. cuDNN is asked as the passes run, for fixed sizes."""
        taken = GpuTarget.paths if symbols_of(self.program) else self._fixed_plan.paths
        return taken & self.target.paths

    @property
    def source(self) -> str:
        """The translation unit, and then as a comment, what the host does with it."""
        plan = self.launch_plan(dict.fromkeys(self.plan.symbols, dims.SIZE_HINT))
        has_graphs = plan.has_graphs and settings().cuda_graphs
        lines = [f"The launch plan, with an arena of {plan.arena_bytes} bytes:", *outline(plan.commands, has_graphs)]
        return plan.source + "\n" + "".join(f"// {line}\n" for line in lines)

    def load(self, gpu: Gpu, sizes: Mapping[str, int] | None = None, plan: LaunchPlan | None = None) -> Loaded:
        """`plan` takes the place of the launch plan."""
        lengths = [dims.evaluate(type.size * type.dtype.itemsize, sizes or {}) for type in self.program.output_types]
        return Loaded(plan or self.launch_plan(sizes), gpu, self.plan.constants, lengths, self.plan.reuses)

    def loader(self, gpus: Sequence[Gpu]) -> Callable[[Sizes], list[Loaded]]:
        """Loads the program for any sizes. One without symbols is loaded now, and the compiler's data is let go."""

        def load(sizes: Sizes) -> list[Loaded]:
            given: dict[str, Any] = dict(sizes)
            plan = self.launch_plan(given)
            return [self.load(gpu, given, plan) for gpu in gpus]

        if not symbols_of(self.program):
            only = load(())
            return lambda sizes: only
        recent = Recent[list[Loaded]](256)
        return lambda sizes: recent.get(sizes, lambda: load(sizes))
