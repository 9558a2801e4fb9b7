"""Joins steps that each need one block into one kernel, loops and branches included.

A barrier costs a hundredth of a launch, and a loop that stays on the GPU never makes the host wait for its predicate.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fjax.compiler.dims import estimate
from fjax.compiler.expr import Buffer
from fjax.compiler.schedule.gpu.spreading import THREADS, scratch_room
from fjax.compiler.schedule.loops import Choose, Kernel, Repeat, Step, all_steps

_MOST_KERNELS = 16  # In a straight run. Equal kernels compile once only while they are apart.
_MOST_IN_LOOP = 64
_MOST_BUFFERS = 256
_TURNS_PER_LAUNCH = 1 << 16  # A loop of unknown length returns to the host this often, so that Ctrl-C can stop it.


def _kernels(steps: Sequence[Step]) -> list[Kernel]:
    return [step for step in all_steps(list(steps)) if isinstance(step, Kernel)]


def _buffers(steps: Sequence[Step]) -> tuple[Buffer, ...]:
    return tuple({buffer: None for step in all_steps(list(steps)) for buffer in step.buffers})


def _fit_one_block(steps: Sequence[Step], most: int) -> bool:
    kernels = _kernels(steps)
    if len(kernels) > most or not all(kernel.threads == THREADS and not kernel.tasks for kernel in kernels):
        return False
    shared = sum(estimate(buffer.bytes) for kernel in kernels for buffer in kernel.scratch)
    stages = (stage for kernel in kernels for stage in kernel.stages)
    return shared <= scratch_room(stages, THREADS) and len(_buffers(steps)) <= _MOST_BUFFERS


def _joined(steps: Sequence[Step]) -> Kernel:
    if len(steps) == 1 and isinstance(steps[0], Kernel):
        return steps[0]
    kernels = _kernels(steps)
    sources = tuple({source: None for kernel in kernels for source in kernel.sources})
    return Kernel((), tuple(steps), _buffers(steps), (), sum(x.cycles for x in kernels), sources, threads=THREADS)


def _on_host(step: Step) -> Step:
    """A step that does not join its neighbours."""
    if isinstance(step, Choose):
        return replace(step, branches=[list(merge_small(branch)) for branch in step.branches])
    if isinstance(step, Kernel):
        return step
    if _fit_one_block([step], _MOST_IN_LOOP):
        return replace(step, condition=[_joined([replace(step, limit=_TURNS_PER_LAUNCH)])], body=[])
    return replace(step, condition=list(merge_small(step.condition)), body=list(merge_small(step.body)))


def merge_small(steps: Sequence[Step]) -> Iterator[Step]:
    run: list[Step] = []
    for step in steps:
        is_small = _fit_one_block([step], _MOST_IN_LOOP) and not (isinstance(step, Repeat) and step.count is None)
        if run and not (is_small and _fit_one_block([*run, step], _MOST_KERNELS)):
            yield _joined(run)
            run = []
        if is_small:
            run.append(step)
        else:
            yield _on_host(step)
    if run:
        yield _joined(run)
