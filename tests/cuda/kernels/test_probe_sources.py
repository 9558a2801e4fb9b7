"""The programs that test a GPU's paths take them, and the real NVRTC compiles them."""

import pytest
from real_nvrtc import assert_compiles

from fjax._command.probes import PROBES
from fjax.backends.cuda import verdicts
from fjax.backends.cuda.compilation import CudaCompilation
from fjax.backends.cuda.launches import Launch
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.tracing import trace_closed

ON_SM_75 = (Path.CUBLAS, Path.CONDITIONAL_NODES, Path.LOOP_KERNELS, Path.COOPERATIVE_LOOPS)


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.parametrize("path", Path)
def test_a_probe_takes_its_path_and_compiles(path):
    probe, paths = PROBES[path], frozenset([path, *verdicts._BESIDE[path]])
    program = trace_closed(probe.function, probe.types)
    for target in [GpuTarget(120, 48, 99 << 10, paths, True), GpuTarget(75, 40, 64 << 10, paths, True)]:
        if target.architecture >= 80 or path in ON_SM_75:
            compilation = CudaCompilation(program, (False,) * len(probe.shapes), target)
            assert compilation.paths == set(filter(target.allows, paths))
            source, commands = (plan := compilation.launch_plan()).source, plan.commands
            widest = max((x.blocks for x in commands if isinstance(x, Launch) and x.is_cooperative), default=0)
            assert widest == 2 * target.processors * (path == Path.COOPERATIVE_LOOPS)
            assert path != Path.LOOP_KERNELS or ("\nloop_" in source and source.count("finishes_last(") > 1)
            assert_compiles(source, [target.architecture])
