"""Implicit GEMM on tensor cores. `tiling.py` finds the two matrices, and this chooses a tile and a pipeline for them.

Costs are in cycles of one multiprocessor. They follow from NVIDIA's published rates, and are not measured.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fjax.compiler import dtypes
from fjax.compiler.expr import Apply, Load, Span, all_of, walk, whole
from fjax.compiler.index import ZERO, Axis, Index
from fjax.compiler.ir import memoized
from fjax.compiler.schedule.gpu import feeding, tiling
from fjax.compiler.schedule.gpu.feeding import Factor
from fjax.compiler.schedule.gpu.instructions import INSTRUCTIONS, Instruction, instruction_for
from fjax.compiler.schedule.gpu.looping.cooperative import stays_in_loop
from fjax.compiler.schedule.gpu.spreading import THREADS, WARP, positions, power_below, tiles, widest_lanes
from fjax.compiler.schedule.gpu.target import GpuTarget
from fjax.compiler.schedule.loops import TensorProduct, Warps
from fjax.compiler.schedule.stage import Stage, instruction_costs, volume
from fjax.compiler.symbolic.dims import at_most, estimate

_FEWEST_PRODUCTS = 1 << 19  # With fewer, only the launch counts, and a plain tile can share one with its neighbours.
_FRAGMENT = 16  # Rows or columns that a warp reads at once.
# Height, width and warps. Each also serves on its side.
_TILES = (
    (256, 128, Warps(4, 2, 1)), (128, 128, Warps(2, 2, 1)), (128, 128, Warps(2, 4, 1)), (256, 64, Warps(4, 1, 1)),
    (128, 64, Warps(2, 2, 1)), (128, 64, Warps(4, 2, 1)), (256, 32, Warps(4, 1, 1)), (64, 64, Warps(2, 2, 1)),
    (128, 32, Warps(4, 1, 1)), (64, 64, Warps(2, 2, 2)), (64, 32, Warps(2, 1, 2)), (128, 16, Warps(4, 1, 1)),
    (64, 16, Warps(2, 1, 4)), (32, 32, Warps(1, 1, 4)), (32, 16, Warps(1, 1, 8)), (16, 16, Warps(1, 1, 4)),
)  # fmt: skip
# A cooperative kernel's blocks have eight warps.
_TILES_IN_LOOP = (*(x for x in _TILES if x[2].threads == THREADS), (64, 32, Warps(2, 2, 2)), (32, 32, Warps(2, 1, 4)))
_MOST_STAGES = 4
_REGISTERS = 65_536  # Of a multiprocessor.
_THREAD_REGISTERS = 244  # Of the 255 that there are, so that none spills where the estimate is short.
_RESERVED_BYTES = 1024  # Of shared memory, which the system takes for each block.
_SPEEDS = {80: 1.0, 90: 2.5, 100: 2.5, 103: 2.5}  # Of `mma.sync`, against the A100's. Other GPUs have half of that.
_SHARED_BYTES_PER_CYCLE = 128
_CACHE_BYTES_PER_CYCLE = 40  # From the L2 cache.
_MEMORY_BYTES_PER_CYCLE = 16
_SCHEDULERS = 4
_LATENCY = 700  # Of memory.
_BARRIER = 40
_GROUP = 8  # Rows of tiles that go through the columns together, so that the L2 cache keeps what they read.


class Operands(NamedTuple):
    instruction: Instruction
    found: tiling.Matrices
    left: Factor
    right: Factor
    words: int  # The registers of an offset.


class _Shape(NamedTuple):
    height: int
    width: int
    warps: Warps
    steps: int  # Instructions along the depth that a warp makes for each fragment in a turn.

    @property
    def fragments(self) -> tuple[int, int]:
        """A warp's, of the rows and of the columns."""
        return self.height // self.warps.down // _FRAGMENT, self.width // self.warps.over // _FRAGMENT


@memoized
def operands(stage: Stage, target: GpuTarget) -> Operands | None:
    """If the stage is a product that suits the tensor cores, the quickest instruction that loses nothing it may not."""
    found = tiling.matrices(stage) or (tiling.any_matrices(stage) if target.is_forced else None)
    if found is None or not (target.is_forced or stage.iterations >= _FEWEST_PRODUCTS):
        return None
    (total,), cores = stage.reductions, [feeding.unwrapped(x)[1].dtype for x in (found.left, found.right)]
    # Integers wrap around, so a sum in 32 bits also gives any narrower one.
    sums = dtypes.INT32 if dtypes.kind(total.dtype) in "iu" and total.dtype.itemsize <= 4 else total.dtype
    fitting = (x for x in INSTRUCTIONS if INSTRUCTIONS[x].total == sums and all(dtypes.holds(x, y) for y in cores))
    if (dtype := next(fitting, None)) is None or not (instruction := instruction_for(target, dtype, total.allows_tf32)):
        return None
    left, right, reduced = tiling.fetch_orders(stage, found)
    rows = [span for span in left if span in found.rows]
    return Operands(
        instruction,
        found,
        feeding.factor(found.left, dtype, rows, reduced, left[-1] in reduced),
        feeding.factor(found.right, dtype, found.columns, reduced, right[-1] in reduced),
        1 if all(at_most(buffer.size, 2**30) for buffer in stage.buffers) else 2,
    )


def _shapes(sizes: Sequence[tuple[int, int, Warps]]) -> Iterator[_Shape]:
    for height, width, (down, over, slices) in sizes:
        for steps in (2, 4):
            yield _Shape(height, width, Warps(down, over, slices), steps)
            if height != width:
                yield _Shape(width, height, Warps(over, down, slices), steps)


class _Pipeline(NamedTuple):
    """What a shape takes for these operands."""

    shape: _Shape
    depth: int
    stages: int
    rounds: int
    shared_bytes: int
    registers: int
    resident: int  # Blocks on a multiprocessor.
    turn: float  # Cycles, if nothing waits.
    alone: float  # Cycles of a turn, if no other block hides the latency of memory.


def _registers(given: Operands, shape: _Shape, depth: int) -> int:
    """Of a thread: totals, two steps' fragments, offsets, and units on their way. About what ptxas takes."""
    (rows, columns), threads = shape.fragments, shape.warps.threads
    total = 8 * (rows * columns + rows + columns) + 8 + 16 * given.words
    for each, side in ((given.left, shape.height), (given.right, shape.width)):
        run, units = each.run(side, depth, threads), each.units(side, depth, threads)
        across = max(side * run // threads, 1) if each.is_along_depth else side // each.lanes // run
        total += (across + units // across // 2 + units // 4) * (3 if each.has_windows else 1) * given.words
        if not each.is_copied:
            total += units * (-(-each.unit_bytes // 4) + given.words - 1) + 3 * each.lanes * (each.cost > 0)
    return total


def _limits(given: Operands, shape: _Shape, depth: int) -> tuple[float, float, float]:
    """The cycles that a turn takes of the warps' schedulers, of shared memory and the L1 cache, and of the L2 cache."""
    (rows, columns), size, threads = shape.fragments, given.instruction.operand.itemsize, shape.warps.threads
    issued = shape.steps * (2 * rows * columns + (rows + columns) * (7 if size == 4 else 1))
    fetched, passes = 0, 4.0 * shape.steps * (rows + columns)
    for each, side in ((given.left, shape.height), (given.right, shape.width)):
        run, units = each.run(side, depth, threads), each.units(side, depth, threads)
        issued += units * (4 + 5 * each.has_windows + 2 * (not each.is_copied) + each.lanes * each.cost)
        fetched += side * depth // each.lanes * each.unit_bytes * (1 if run * each.unit_bytes >= 64 else 2)
        passes += units * max(WARP * each.lanes * size / _SHARED_BYTES_PER_CYCLE, WARP / run / 2, 2)
    return issued * threads / WARP / _SCHEDULERS, passes * threads / WARP, fetched / _CACHE_BYTES_PER_CYCLE


def _pipeline(given: Operands, shape: _Shape, terms: int, target: GpuTarget) -> _Pipeline:
    """It has as many stages as leave room for the other blocks that could share its multiprocessor."""
    (height, width, warps, steps), instruction = shape, given.instruction
    size, threads, depth = instruction.operand.itemsize, warps.threads, instruction.depth * steps * warps.slices
    registers = _registers(given, shape, depth)
    copies = given.left.is_copied + given.right.is_copied
    stage_bytes, room = (height + width) * depth * size, target.shared_bytes + _RESERVED_BYTES
    blocks = -(-tiling.tile_count(given.found, height, width) // target.processors)
    wanted = min(_REGISTERS // (registers * threads), 3 if threads <= 4 * WARP else 2, blocks) or 1
    budget = room // wanted - _RESERVED_BYTES
    stages = max(min(budget // stage_bytes, (2, 3, _MOST_STAGES)[copies], -(-terms // depth) + 1), 2)
    rounds, patch_bytes = 1, height * width * warps.slices * instruction.total.itemsize
    while rounds < shape.fragments[0] and patch_bytes // rounds > max(stages * stage_bytes, budget):
        rounds *= 2
    shared_bytes = max(stages * stage_bytes, patch_bytes // rounds)
    resident = max(min(room // (shared_bytes + _RESERVED_BYTES), _REGISTERS // (registers * threads)), 1)
    arithmetic = height * width * depth / (instruction.rate * _SPEEDS.get(target.architecture, 0.5))
    limits = arithmetic, *_limits(given, shape, depth)
    turn = max(limits) + 0.15 * (sum(limits) - max(limits)) + _BARRIER  # They never overlap wholly.
    alone = max(turn, _LATENCY / (stages - 1)) if copies == 2 else max(turn, _LATENCY + turn - arithmetic)
    return _Pipeline(shape, depth, stages, rounds, shared_bytes, registers, resident, turn, alone)


def _afterwards(stage: Stage) -> list[Load]:
    return [x for x in stage.loads if x.axes.isdisjoint(span.axis for span in stage.reduced)]


@memoized
def _epilogue(stage: Stage) -> tuple[float, float]:
    """For each element of the result: its cycles, and how often a thread waits for memory."""
    reads = [x for x in _afterwards(stage) if x.axes.issuperset(stage.axes)]
    moved = sum(x.dtype.itemsize for x in reads) + sum(store.buffer.dtype.itemsize for store in stage.stores)
    costs, inner = instruction_costs(), set(walk(stage.reductions))
    work = sum(costs.get(x.name, 1) for x in stage.nodes if isinstance(x, Apply) and x not in inner)
    return moved / _MEMORY_BYTES_PER_CYCLE + work / (WARP * _SCHEDULERS), bool(reads) / 8


def _cycles(stage: Stage, found: tiling.Matrices, plan: _Pipeline, parts: int, target: GpuTarget) -> float:
    (height, width, warps, _), turns = plan.shape, -(-volume(stage.reduced) // (parts * plan.depth))
    blocks = tiling.tile_count(found, height, width) * parts
    each = -(-blocks // target.processors)
    cost, waits = _epilogue(stage) if parts == 1 else (4 / _MEMORY_BYTES_PER_CYCLE, 0)
    epilogue = height * width * (8 * warps.slices / _SHARED_BYTES_PER_CYCLE + cost)
    waiting = _LATENCY * (2 + waits * height * width / warps.threads)
    alone = waiting + turns * plan.alone + epilogue
    total = max(each * (turns * plan.turn + epilogue) + _LATENCY, -(-each // plan.resident) * alone)
    return tiling.with_second_kernel(stage, total, parts)


def _best(stage: Stage, given: Operands, choices: Sequence[int], target: GpuTarget) -> tuple[_Pipeline, int]:
    shapes = _shapes(_TILES_IN_LOOP if stays_in_loop(stage, target) else _TILES)
    plans = [_pipeline(given, shape, volume(stage.reduced), target) for shape in shapes]
    plans = [plan for plan in plans if plan.shared_bytes <= target.shared_bytes]
    most = max(_THREAD_REGISTERS, min(plan.registers for plan in plans))
    options = ((plan, parts) for plan in plans if plan.registers <= most for parts in choices)
    return min(options, key=lambda option: _cycles(stage, given.found, option[0], option[1], target))


def partial_terms(stage: Stage, given: Operands, target: GpuTarget) -> int | None:
    """Split-K. Besides powers of two, it tries the numbers of parts that would just fill the GPU with large tiles."""
    choices = tiling.part_counts(stage)
    counts = [tiling.tile_count(given.found, *sides) for sides in ((256, 128), (128, 256), (128, 128), (128, 64))]
    filling = {blocks * target.processors // count for count in counts for blocks in (1, 2, 3)}
    parts = _best(stage, given, [*choices, *sorted(n for n in filling if choices[0] < n < choices[-1])], target)[1]
    return min(-(-volume(stage.reduced) // parts), volume(stage.reduced) // 2) if parts > 1 else None


def _tasks(given: Operands, height: int, width: int) -> tuple[list[Span], Index, Index]:
    """The tasks, and which tile of the rows and of the columns each has."""
    down, over = tiles(positions(given.left.spans), height), tiles(positions(given.right.spans), width)
    row, column = (span.axis.index if span else ZERO for span in (down, over))
    tasks = [*given.found.batch, *filter(None, (down, over))]
    if down and over and isinstance(count := down.axis.extent, int) and estimate(over.axis.extent) > _GROUP:
        size = next(n for n in range(_GROUP, 0, -1) if count % n == 0)
        group, within = Axis(count // size), Axis(size)
        tasks, row = [*given.found.batch, whole(group), over, whole(within)], group.index * size + within.index
    return tasks or [whole(Axis(1))], row, column  # With no task, it would be taken for a step that others may join.


def tensor_product(stage: Stage, given: Operands, target: GpuTarget) -> tuple[list[Span], TensorProduct]:
    """The tasks, and the statement for each."""
    plan, left, right = _best(stage, given, [1], target)[0], given.left, given.right
    (height, width, warps, _), depth = plan.shape, plan.depth
    tasks, down, over = _tasks(given, height, width)
    turns = (positions(left.reduced) + depth - 1) // depth
    turn = Axis(turns + plan.stages)
    feeds = [
        feeding.feed(x, at, turn, n, depth, warps.threads) for x, at, n in ((left, down, height), (right, over, width))
    ]

    most = min(power_below(height // plan.rounds * width // warps.threads), 8)
    lanes = widest_lanes(right.spans[-1], [*_afterwards(stage), *stage.stores], most)
    row, column, lane = Axis(height), Axis(width // lanes), Axis(lanes) if lanes > 1 else None
    rows, is_row = feeding.placed(left.spans, down, row.index, None)
    columns, is_column = feeding.placed(right.spans, over, column.index, lane)
    done = stage.substitute(rows | columns)
    return tasks, TensorProduct(
        done.reductions[0], given.instruction.total, feeds[0], feeds[1], turn, turns, depth, warps, plan.stages,
        plan.rounds, plan.shared_bytes, row, column, lane, lanes, all_of([is_row, is_column]), done.stores,
    )  # fmt: skip
