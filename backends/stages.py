"""A program at each stage of the compiler, for people to read."""

from fjax.backends.cpu import toolchain
from fjax.backends.cpu.compilation import Compilation
from fjax.backends.cpu.target import default_target
from fjax.backends.cuda import compilation as cuda
from fjax.compiler.errors import ArgumentError
from fjax.compiler.ir import Program
from fjax.compiler.passes import optimize
from fjax.compiler.primitive import Flags
from fjax.compiler.schedule.loops import Plan
from fjax.compiler.schedule.printer import print_plan

STAGES = ("ir", "optimized", "loops", "llvm", "asm", "cuda")


def plan_for(program: Program, donated: Flags, platform: str) -> Plan:
    if platform == "cpu":
        return Compilation(optimize(program), donated, default_target()).plan
    return cuda.Compilation(program, donated).plan


def as_text(program: Program, donated: Flags, platform: str, stage: str) -> str:
    """`platform` decides the stages that both back ends have."""
    if stage not in STAGES:
        raise ArgumentError(f"the compiler has no stage called {stage!r}.", f"Choose from {', '.join(STAGES)}.")
    if stage in ("ir", "optimized"):
        return repr(program if stage == "ir" else optimize(program, for_gpu=platform != "cpu"))
    if stage == "loops":
        return print_plan(plan_for(program, donated, platform))
    if stage == "cuda":
        return cuda.Compilation(program, donated).source
    compilation = Compilation(optimize(program), donated, default_target())
    text = compilation.generated.module.text()
    return text if stage == "llvm" else toolchain.assembly(text, compilation.target)
