"""Counts the multiply-adds of a plan's products, and those of them that run on tensor cores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fjax.backends.cuda.blas import Gemm
from fjax.backends.cuda.cudnn.frontend import Execution
from fjax.backends.cuda.launches import Branch, Command, HostCall, HostLoop, Launch
from fjax.compiler.expr import Apply
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.schedule.loops import Invocation, Kernel, Repeat, SideBySide, Statement, Step, blocks_of
from fjax.compiler.schedule.stage import Stage
from fjax.compiler.symbolic.dims import evaluate, product


class MultiplyAdds(NamedTuple):
    all: int
    on_tensor_cores: int


def multiply_adds(commands: Sequence[Command]) -> MultiplyAdds:
    """Of one run. A loop of unknown length counts once, and of branches the largest."""
    parts = []
    for command in commands:
        if isinstance(command, HostLoop):
            times = 1 if command.count is None else command.count
            parts.append([times * count for count in multiply_adds([*command.condition, *command.body])])
        elif isinstance(command, Branch):
            parts.append([*max(map(multiply_adds, command.branches))])
        else:
            parts.append([command.multiply_adds, command.multiply_adds * command.has_tensor_cores])
    return MultiplyAdds(sum(part[0] for part in parts), sum(part[1] for part in parts))


def counted(commands: Sequence[Command], kernel: Kernel, sizes: Mapping[str, int], target: GpuTarget) -> list[Command]:
    """The commands of a kernel, among which those that do its products share their count. Masked tiles count too."""
    if isinstance(call := kernel.body[0], Invocation):
        count = evaluate(call.routine.multiply_adds(call.types), sizes)
    else:
        count = _in_statement(kernel, sizes)
    own = [x for x in commands if isinstance(x, Launch | HostCall)]
    # Where a library does the work, kernels only stand by.
    calls: list[Launch | HostCall] = [x for x in own if isinstance(x, HostCall)]
    doing = calls or [x for x in own if Path.TENSOR_CORES in x.paths] or own
    if not count:
        return list(commands)
    shares = {
        id(x): replace(x, multiply_adds=(count + n) // len(doing), has_tensor_cores=_has_tensor_cores(x, target))
        for n, x in enumerate(doing)
    }
    return [shares.get(id(command), command) for command in commands]


def _has_tensor_cores(command: Launch | HostCall, target: GpuTarget) -> bool:
    if isinstance(command, HostCall) and isinstance(gemm := command.run, Gemm):
        return gemm.operand_dtype.itemsize <= 2 or (gemm.allows_tf32 and target.architecture >= 80)
    if isinstance(command, HostCall) and isinstance(command.run, Execution):
        return command.run.case.allows_tensor_cores
    return Path.TENSOR_CORES in command.paths


def _in_statement(statement: Statement, sizes: Mapping[str, int]) -> int:
    """Inside a kernel too, a loop of unknown length counts once."""
    if isinstance(statement, Kernel) and statement.stages and not statement.arrivals:
        return sum(_in_stage(stage, sizes) for stage in statement.stages)
    inner: Sequence[Statement] = ()
    if isinstance(statement, Kernel):
        inner = statement.body
    elif isinstance(statement, SideBySide):
        inner = statement.kernels
    elif isinstance(statement, Step):
        inner = [step for block in blocks_of(statement) for step in block]
    times = statement.count if isinstance(statement, Repeat) and statement.count is not None else 1
    return times * sum(_in_statement(each, sizes) for each in inner)


def _in_stage(stage: Stage, sizes: Mapping[str, int]) -> int:
    count = sum(x.name == "add" and isinstance(x.body, Apply) and x.body.name == "mul" for x in stage.reductions)
    return count and count * max(evaluate(product(x.axis.extent for x in stage.spans + stage.reduced), sizes), 0)
