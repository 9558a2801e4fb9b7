"""Cooperative kernels: a loop of short kernels whose blocks depend on each other, as in a solver, is one launch.

All its blocks are resident, take the kernels' tasks in turns, and meet at a grid barrier where one needs another's
results. Scalars such as a sum's total or the loop's condition are replicated: each block computes them for itself, in
shared memory, which takes no further barrier.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fjax.compiler.expr import Buffer, whole
from fjax.compiler.index import ZERO, Axis
from fjax.compiler.schedule.gpu import merging
from fjax.compiler.schedule.gpu.looping.drafts import work
from fjax.compiler.schedule.gpu.merging import buffers_in, fit_one_launch, joined, kernels_in
from fjax.compiler.schedule.gpu.spreading import BLOCK_INSTRUCTIONS, THREADS, WIDEST_ACCESS, scratch_room
from fjax.compiler.schedule.gpu.target import GpuTarget
from fjax.compiler.schedule.gpu.uses import Home, Use, block_count, block_ends, can_host, filled, moved_bytes, use_of
from fjax.compiler.schedule.loops import (
    Choose,
    GridBarrier,
    Kernel,
    Repeat,
    SideBySide,
    Step,
    TensorProduct,
    all_steps,
)
from fjax.compiler.schedule.stage import Stage
from fjax.compiler.symbolic.dims import at_most, estimate

_MOST_KERNELS = 64
_MOST_TASKS = 4  # Of one kernel, for each block. A larger one gains more from a full GPU than its launch costs.
_MOST_BYTES = 32 << 20
_MOST_PRODUCTS = 1 << 28
_LONGEST = 4  # Launch times, of one kernel.
_TASKS_FOR_TWO = 2  # For each multiprocessor. With more, it holds two blocks, although they make a barrier slower.
_SCRATCH_FOR_TWO = 16 << 10  # Two blocks with this much, and their partial results, fit on any GPU.
_PARTIAL_BYTES = 8 << 10  # For a block's partial results of every dtype.
_REPLICA_BYTES = 1 << 10
_MOST_UNPOLLED = 256  # Turns. A look at the host's flag takes about as long as one of the shortest.
_BARRIER = Kernel((), (GridBarrier(),), (), (), 0, ())


def stays_in_loop(product: Stage, target: GpuTarget) -> bool:
    """Whether a product is so short that it should suit a cooperative kernel, as a recurrent cell's is."""
    is_cached = sum(estimate(x.bytes) for x in {read.buffer for read in product.loads}) <= _MOST_BYTES // 2
    return target.is_in_loop and product.iterations <= _MOST_PRODUCTS and is_cached


def cooperative_loop(loop: Repeat, arrivals: Buffer, home: Home, target: GpuTarget) -> Kernel | None:
    """The loop as one kernel, if that is possible and quicker. The first of two words in `arrivals` must start as 0."""
    kernels, buffers, processors = kernels_in([loop]), buffers_in([loop]), target.processors
    if len(kernels) > _MOST_KERNELS or len(buffers) >= merging.MOST_BUFFERS or not any(x.tasks for x in kernels):
        return None
    if not all(
        can_host(x) and x.threads == THREADS and (target.is_forced or _is_short(x, processors)) for x in kernels
    ):
        return None
    phases, stages = _Phases(loop, home), tuple(stage for kernel in kernels for stage in kernel.stages)
    shared = merging.scratch_bytes([loop]) + sum(estimate(x.bytes) + WIDEST_ACCESS for x in phases.replicated)
    if not phases.is_decided_alike(loop) or shared > scratch_room(stages, THREADS):
        return None
    shared += max((x.shared_bytes for each in kernels for x in each.body if isinstance(x, TensorProduct)), default=0)
    if shared + _PARTIAL_BYTES > target.shared_bytes:
        return None
    tasks = max(estimate((block_count(kernel) or ZERO).high) for kernel in kernels)
    most = processors * (2 if tasks > _TASKS_FOR_TWO * processors and shared <= _SCRATCH_FOR_TWO else 1)
    if tasks > _MOST_TASKS * most and not target.is_forced:
        return None
    is_long = not merging.fit_one_stretch([loop], processors)
    polls = min(merging.turns_in_stretch(kernels, processors), _MOST_UNPOLLED) if is_long else None
    body = phases.control(loop, polls)
    widths = [estimate(x.body[0].ends[-1].high) for x in kernels_in([body]) if isinstance(x.body[0], SideBySide)]
    return Kernel(
        (whole(Axis(min(max(1, *widths), most))),),
        (body,),
        (*buffers, arrivals),
        (),
        sum(kernel.cycles for kernel in kernels),
        merging.sources_in([loop]),
        threads=THREADS,
        stages=stages,
        arrivals=arrivals,
        replicated=tuple(buffer for buffer in buffers if home(buffer) in phases.replicated),
    )


def _is_short(kernel: Kernel, processors: int) -> bool:
    if isinstance(kernel.body[0], TensorProduct):
        is_quick = kernel.stages[0].iterations <= _MOST_PRODUCTS
    else:
        is_quick = sum(map(work, kernel.stages)) <= _LONGEST * processors * BLOCK_INSTRUCTIONS
    return is_quick and moved_bytes([kernel]) <= _MOST_BYTES


def _is_control(step: Step) -> bool:
    """Whether it is a loop or a branch in which all blocks take part."""
    return not isinstance(step, Kernel) and not fit_one_launch([step])


def _leaves(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        if not _is_control(step):
            yield step
        elif isinstance(step, Repeat):
            yield from _leaves([*step.condition * (step.count is None), *step.body])
        elif isinstance(step, Choose):
            yield from _leaves([each for branch in step.branches for each in branch])


def _is_replicable(use: Use) -> bool:
    """A scatter is not, since the order of its updates could differ from block to block."""
    kernels = kernels_in([use.step])
    is_repeatable = not any(kernel.tasks or any(stage.ordered for stage in kernel.stages) for kernel in kernels)
    return is_repeatable and all(isinstance(x.bytes, int) and at_most(x.bytes, _REPLICA_BYTES) for x in use.written)


def _copied_operands(loop: Repeat) -> Iterator[Buffer]:
    """Those that tensor cores get by `cp.async`, which reads only global memory."""
    for tile in (x for kernel in kernels_in([loop]) for x in kernel.body if isinstance(x, TensorProduct)):
        yield from (side.ahead.buffer for side in (tile.left, tile.right) if side.ahead and side.is_copied)


class _Phases:
    """Orders a loop's steps so that they need few barriers."""

    def __init__(self, loop: Repeat, home: Home) -> None:
        self.home, uses = home, [use_of(step, home) for step in _leaves([loop])]
        written = {x for use in uses for x in use.written}
        self.common = {x for use in uses if not _is_replicable(use) for x in use.written}  # Those that lie in memory.
        self.common |= written.intersection(map(home, _copied_operands(loop)))
        while more := {x for use in uses if use.written & self.common for x in use.written} - self.common:
            self.common |= more
        self.replicated = written - self.common

    def is_decided_alike(self, loop: Repeat) -> bool:
        """Whether no block can change a predicate or an index that another has yet to read."""
        controls = [step for step in all_steps([loop]) if _is_control(step)]
        deciding = [x.index for x in controls if isinstance(x, Choose)]
        deciding += [x.predicate for x in controls if isinstance(x, Repeat) and x.count is None]
        return self.common.isdisjoint(map(self.home, deciding))

    def control(self, step: Step, polls: int | None) -> Step:
        if isinstance(step, Kernel) or not _is_control(step):
            return step
        if isinstance(step, Choose):
            return replace(step, branches=[self._block(branch, polls) for branch in step.branches])
        condition = self._block(step.condition, polls) if step.count is None else []
        return replace(step, condition=condition, body=self._block(step.body, polls), polls=polls)

    def _block(self, steps: Sequence[Step], polls: int | None) -> list[Step]:
        """A step's time is its phase, and then its slot: odd for work that blocks share, and even for the rest."""
        timed: list[tuple[tuple[int, int], Use]] = []
        for use in (use_of(step, self.home) for step in steps):
            phase, slot, parts = 0, 0, set(filled(use.step, self.home))
            for time, other in timed:
                apart = parts.intersection(filled(other.step, self.home))
                if clashes := use.clashes(other) - set(map(self.home, apart)):
                    # A loop or a branch that touches memory ends in a barrier of its own.
                    waits = bool(clashes & self.common) and not _is_control(other.step)
                    phase, slot = max((phase, slot), (time[0] + 1, 0) if waits else time)
            is_shared = bool(use.written & self.common) and not _is_control(use.step)
            timed.append(((phase, slot + (slot % 2 != is_shared)), use))
        result: list[Step] = []
        for _, within in itertools.groupby(sorted(timed, key=lambda x: x[0]), lambda x: x[0][0]):
            phase_uses = list(within)
            for slot, uses in itertools.groupby(phase_uses, lambda x: x[0][1]):
                own = [use.step for _, use in uses]
                if slot % 2:
                    result.append(_in_turns([joined([step]) for step in own]))
                else:
                    result += [self.control(x, polls) for x in own]
            result += [_BARRIER] * any(use.touched & self.common for _, use in phase_uses)
        return result


def _in_turns(parts: Sequence[Kernel]) -> Kernel:
    together = SideBySide(tuple(parts), block_ends(parts), None, None, in_turns=True)
    return Kernel((), (together,), buffers_in(parts), (), sum(x.cycles for x in parts), (), threads=THREADS)
