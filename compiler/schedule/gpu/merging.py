"""Joins steps that each need one block into one kernel, loops and branches included.

A barrier costs a hundredth of a launch, and a loop that stays on the GPU never makes the host wait for its predicate.
But a launch cannot be cancelled. So that Ctrl-C can end any loop, it is queued a bounded stretch at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from fjax.compiler.errors import Source
from fjax.compiler.expr import Buffer
from fjax.compiler.schedule.gpu.spreading import BLOCK_INSTRUCTIONS, THREADS, scratch_room
from fjax.compiler.schedule.loops import Choose, Kernel, MatrixProduct, Repeat, SideBySide, Step, all_steps
from fjax.compiler.symbolic.dims import estimate

MOST_BUFFERS = 256  # Their addresses take half of the 4 KiB of parameters that every driver allows.
_MOST_KERNELS = 16  # In a straight run. Equal kernels compile once only while they are apart.
_MOST_IN_LOOP = 64
_STRETCH = 1 << 15  # In launch times, of about 5 µs.
_LIBRARY_GAIN = 8  # Of a product on tensor cores, at the least.


def duration(steps: Sequence[Step], processors: int) -> float:
    """Roughly, in launch times. A kernel counts as at least one, joined or not."""
    return sum(_duration_of(step, processors) for step in steps)


def _duration_of(step: Step, processors: int) -> float:
    if isinstance(step, Choose):
        return max(duration(branch, processors) for branch in step.branches)
    if isinstance(step, Repeat):
        if step.count is not None:
            return max(step.count, 1) * duration(step.body, processors)
        return step.limit * duration([*step.condition, *step.body], processors) if step.limit else math.inf
    if isinstance(together := step.body[0], SideBySide):
        return duration(together.kernels, processors)
    if joined := [each for each in step.body if isinstance(each, Step)]:
        return duration(joined, processors)
    is_library = any(isinstance(each, MatrixProduct) for each in step.body)
    blocks = processors * _LIBRARY_GAIN if is_library else processors if step.tasks else 1
    return max(step.cycles / (blocks * BLOCK_INSTRUCTIONS), 1)


def fit_one_stretch(steps: Sequence[Step], processors: int = 1) -> bool:
    return duration(steps, processors) <= _STRETCH


def turns_in_stretch(turn: Sequence[Step], processors: int) -> int:
    """How often these steps may be queued before the host waits for them."""
    return max(int(_STRETCH / max(duration(turn, processors), 1)), 1)


def kernels_in(steps: Sequence[Step]) -> list[Kernel]:
    return [step for step in all_steps(list(steps)) if isinstance(step, Kernel)]


def buffers_in(steps: Sequence[Step]) -> tuple[Buffer, ...]:
    return tuple({buffer: None for step in all_steps(list(steps)) for buffer in step.buffers})


def sources_in(steps: Sequence[Step]) -> tuple[Source, ...]:
    return tuple({source: None for kernel in kernels_in(steps) for source in kernel.sources})


def scratch_bytes(steps: Sequence[Step]) -> int:
    return sum(estimate(buffer.bytes) for kernel in kernels_in(steps) for buffer in kernel.scratch)


def _fit_one_block(steps: Sequence[Step], most: int) -> bool:
    kernels = kernels_in(steps)
    if len(kernels) > most or not all(kernel.threads == THREADS and not kernel.tasks for kernel in kernels):
        return False
    stages = (stage for kernel in kernels for stage in kernel.stages)
    return scratch_bytes(steps) <= scratch_room(stages, THREADS) and len(buffers_in(steps)) <= MOST_BUFFERS


def fit_one_launch(steps: Sequence[Step]) -> bool:
    """Whether one block can run them in turn."""
    return _fit_one_block(steps, _MOST_IN_LOOP if len(steps) == 1 else _MOST_KERNELS) and fit_one_stretch(steps)


def joined(steps: Sequence[Step]) -> Kernel:
    if len(steps) == 1 and isinstance(steps[0], Kernel):
        return steps[0]
    cycles = sum(kernel.cycles for kernel in kernels_in(steps))
    return Kernel((), tuple(steps), buffers_in(steps), (), cycles, sources_in(steps), threads=THREADS)


def in_stretches(loop: Repeat) -> Repeat | None:
    """A long loop of one block, as a loop around a kernel that runs a stretch of it."""
    turn = [*loop.condition, *loop.body]
    if not (loop.condition and _fit_one_block([loop], _MOST_IN_LOOP) and fit_one_stretch(turn)):
        return None
    stretch = replace(loop, count=None, limit=turns_in_stretch(turn, 1))
    return replace(loop, condition=[joined([stretch])], body=[], count=None)
