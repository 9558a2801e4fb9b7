"""The scheduler's choices for a GPU."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from fjax.compiler import dtypes
from fjax.compiler.expr import Buffer, Operand, Span, whole
from fjax.compiler.index import At
from fjax.compiler.ir import Atom, Equation, Program
from fjax.compiler.passes.streaming import streamed_values
from fjax.compiler.primitives.elementwise import Convert
from fjax.compiler.primitives.loops import While
from fjax.compiler.primitives.views import Pad
from fjax.compiler.schedule.aliasing import Aliases
from fjax.compiler.schedule.blocks import Block
from fjax.compiler.schedule.gpu import libraries, pooling, registers, spreading, staging, tensor_tiles, tiling
from fjax.compiler.schedule.gpu.grouping import Grouper
from fjax.compiler.schedule.gpu.looping.carries import alternating_loop, without_idle_counter
from fjax.compiler.schedule.gpu.looping.persistent import persistent_loop
from fjax.compiler.schedule.gpu.pairs import recompute_terms
from fjax.compiler.schedule.gpu.running import fuse_running_totals
from fjax.compiler.schedule.gpu.spreading import BLOCK_INSTRUCTIONS, THREADS, WARP, instructions, power_above, spread
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.schedule.graph import Graph
from fjax.compiler.schedule.loops import Kernel, Step, make_kernel
from fjax.compiler.schedule.machine import Machine
from fjax.compiler.schedule.rows import by_rows, joined_rows, stored_order
from fjax.compiler.schedule.stage import Stage, coalesce_axes
from fjax.compiler.schedule.strided import write_parts_in_place
from fjax.compiler.symbolic.dims import Dim, divide_exactly, estimate, product

_BLOCK_ITERATIONS = 4096  # One block does this many in about the time of a launch.
_ROW_ITERATIONS = 2048  # Short rows are joined up to this, so that each has a warp or less.
_TENSOR_GAIN = 8  # Of a product on tensor cores, at the least.
_LONG_ROW = 16_384  # Longer rows are fused only if there are enough of them to fill the GPU.
_MOST_IDLE_BLOCKS = 64  # On each multiprocessor. Starting more that have next to no work costs more than fusion saves.


class GpuMachine(Machine):
    partial_multiple = 16  # So that every part starts at a whole pack.
    fewest_row_iterations = _BLOCK_ITERATIONS + 1  # Smaller stages are joined in `grouping.py`.
    most_buffers = 40
    bytes_per_instruction = 0.125  # By their published rates, 0.16 on an A100 and 0.1 on an H100.
    is_bound_by_memory = True

    def __init__(self, target: GpuTarget) -> None:
        self.target, self._processors = target, spreading.processors_to_fill(target)

    def reads_through(self, equation: Equation) -> bool:
        if isinstance(equation.primitive, Convert):  # As in `w.astype(float32)`, for which no copy is stored.
            return equation.inputs[0].type.dtype.itemsize == 2 and equation.outputs[0].type.dtype == dtypes.FLOAT32
        return isinstance(equation.primitive, Pad)

    def streamed_values(self, program: Program) -> set[Atom]:
        return streamed_values(program)

    def is_contraction(self, stage: Stage) -> bool:
        return tiling.matrices(stage) is not None

    def column(self, stage: Stage, at: At, natural: int | None) -> int | None:
        """Tiles store well along any axis. A convolution keeps its features last, where the next one reads packs."""
        return natural if len(coalesce_axes(stage).reduced) == 1 else len(at) - 1

    def partial_terms(self, stage: Stage) -> int | None:
        if (found := tiling.matrices(stage)) is None:
            return spreading.partial_terms(stage, self._processors)
        if libraries.library_product(stage, self.target):
            return None
        if given := tensor_tiles.operands(stage, self.target):
            return tensor_tiles.partial_terms(stage, given, self.target)
        return tiling.partial_terms(stage, found, self.target)

    def counts_parts(self, stage: Stage) -> bool:
        return tiling.matrices(stage) is not None and tensor_tiles.operands(stage, self.target) is not None

    def reduction_order(self, stage: Stage) -> list[Span]:
        found = tiling.matrices(stage)
        return tiling.fetch_orders(stage, found)[2] if found else super().reduction_order(stage)

    def is_serial(self, stage: Stage) -> bool:
        return bool(spreading.running_totals(stage))

    def most_rows(self, stage: Stage) -> Dim:
        if tiling.matrices(stage) or self.is_serial(stage) or staging.transposed_reads(coalesce_axes(stage)):
            return 1
        axes, dealt = stored_order(stage), spreading.teams(stage, THREADS, False, self._processors)
        if stage.reduced and (dealt.step > 1 or dealt.team == 1) and dealt.spans and dealt.spans[-1].axis in axes:
            axes = axes[: axes.index(dealt.spans[-1].axis)]  # Threads read side by side along that axis.
        return product(axis.extent for axis in axes)

    def task_rows(self, stages: Sequence[Stage], rows: Dim) -> Dim | None:
        work = max(stage.iterations for stage in stages) // estimate(rows)
        if rows == 1 or (work > _LONG_ROW and estimate(rows) < self._processors):
            return None
        blocks = joined_rows(
            rows, min(_ROW_ITERATIONS // work, max(estimate(rows) // self._processors, THREADS // work))
        )
        is_idle = work * estimate(rows) < estimate(blocks) * THREADS // 2  # A prime number of rows cannot be joined.
        return None if is_idle and estimate(blocks) > _MOST_IDLE_BLOCKS * self._processors else blocks

    def kernels(self, stages: Sequence[Stage], rows: Dim, private: Collection[Buffer]) -> list[Kernel]:
        if len(stages) > 1:
            kernel = registers.row_kernel(stages, rows, private, self._processors)
            return [kernel or _row_kernel(stages, self.task_rows(stages, rows) or rows, private)]
        parts = [
            part for stage in staging.in_order(stages[0]) for part in staging.with_tail_apart(coalesce_axes(stage))
        ]
        return [kernel for part in parts for kernel in _kernels(part, self.target)]

    def lower_loop(self, block: Block, loop: While, operands: Sequence[Operand], count: int | None) -> list[Operand]:
        (lean, known), results = without_idle_counter(loop, count), None
        if self.target.allows(Path.LOOP_KERNELS):
            results = persistent_loop(block, lean, operands, count, self.target)
        outside = self.target
        self.target = replace(outside, is_in_loop=outside.allows(Path.COOPERATIVE_LOOPS))
        results = results or [*alternating_loop(block, loop, operands, count, outside)]
        self.target = outside
        return [known.get(number, value) for number, value in enumerate(results)]

    def before_fusion(self, graph: Graph, results: Collection[Buffer]) -> None:
        recompute_terms(graph, results, self.target.is_forced)
        write_parts_in_place(graph, results)
        pooling.unroll_windows(graph, self.target.is_forced)
        fuse_running_totals(graph, results, self.target)  # Last, since its steps may not be unrolled or reordered.

    def after_fusion(self, graph: Graph, aliases: Aliases, results: Collection[Buffer]) -> None:
        pooling.recompute_taps(graph, aliases, results, self.target.is_forced)

    def finish(self, steps: list[Step], home: Callable[[Buffer], Buffer]) -> list[Step]:
        return Grouper(self.target, home)(steps)


def _kernels(stage: Stage, target: GpuTarget) -> list[Kernel]:
    work = instructions(stage)
    if library := libraries.library_product(stage, target):
        before, call, after = library
        buffers = tuple(dict.fromkeys([call.left.buffer, call.right.buffer, call.into]))
        own = lambda stages: [kernel for each in stages for kernel in _kernels(coalesce_axes(each), target)]
        return [*own(before), Kernel((), (call,), buffers, (), work, stage.sources, stages=(stage,)), *own(after)]
    if given := tensor_tiles.operands(stage, target):
        blocks, tile = tensor_tiles.tensor_product(stage, given, target)
        return [make_kernel([stage], blocks, [tile], (), work / _TENSOR_GAIN, tile.warps.threads)]
    if found := tiling.matrices(stage):
        tasks, tiles = tiling.contraction(stage, found, target)
        return [make_kernel([stage], tasks, [tiles], [tiles.left.shared, tiles.right.shared], work, THREADS)]
    is_static = all(isinstance(span.axis.extent, int) for span in stage.spans + stage.reduced)
    is_small = is_static and stage.iterations <= _BLOCK_ITERATIONS and work <= BLOCK_INSTRUCTIONS
    if not is_small and (transposed := staging.transposed_reads(stage)):
        squares, stages = staging.through_tiles(stage, *transposed)
        return [_block_kernel(squares, stages, [store.buffer for store in stages[0].stores], THREADS, [stage])]
    scatter = None if is_small and not target.is_forced else spreading.packed_scatter(stage, target)
    phased = stage if is_small and not target.is_forced else pooling.by_phases(stage)
    tasks, statement = scatter or spread(phased, THREADS, is_small, spreading.processors_to_fill(target))
    return [make_kernel([stage], tasks, [statement], (), work, THREADS)]


def _block_kernel(
    tasks: Sequence[Span], stages: Sequence[Stage], scratch: Sequence[Buffer], threads: int, whole: Sequence[Stage]
) -> Kernel:
    """A kernel in which each block runs all stages in turn."""
    body = [spread(stage, threads, is_one_block=True)[1] for stage in stages]
    return make_kernel(stages, tasks, body, scratch, sum(map(instructions, stages)), threads, whole)


def _row_kernel(chain: Sequence[Stage], rows: Dim, private: Collection[Buffer]) -> Kernel:
    """What passes between the stages lies in shared memory, as far as it fits."""
    work = max(stage.iterations for stage in chain) // estimate(rows)
    threads = 2 * THREADS if work > _LONG_ROW else min(max(power_above(work // 2), WARP), THREADS)
    kept, room = [], spreading.scratch_room(chain, threads)
    fixed = [buffer for buffer in private if isinstance(divide_exactly(buffer.size, rows), int)]
    for buffer in sorted(fixed, key=lambda buffer: estimate(buffer.bytes)):
        room -= estimate(buffer.bytes) // estimate(rows) + spreading.WIDEST_ACCESS
        kept += [buffer] if room >= 0 else []
    row, stages, scratch = by_rows(chain, rows, kept)
    return _block_kernel([whole(row)], list(map(coalesce_axes, stages)), scratch, threads, chain)
