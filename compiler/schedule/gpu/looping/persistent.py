"""Persistent kernels: a loop whose rows are independent, such as a batch of simulations, is one kernel.

Each block takes a few rows through all turns, with their state in shared memory, and computes for itself what is
uniform. Weights are read through the cache, and stacked results go straight to their places.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fjax.compiler.expr import Buffer, Operand, Span, load, whole
from fjax.compiler.index import Axis, Expr, Index, constant
from fjax.compiler.ir import all_equations
from fjax.compiler.primitive import Routine
from fjax.compiler.primitives.loops import While
from fjax.compiler.schedule.blocks import Block
from fjax.compiler.schedule.gpu import merging, spreading
from fjax.compiler.schedule.gpu.looping.drafts import DraftLoop, mapped, moved, work
from fjax.compiler.schedule.gpu.looping.independence import Division, within_row
from fjax.compiler.schedule.gpu.spreading import THREADS, WARP, WIDEST_ACCESS, power_above, power_below
from fjax.compiler.schedule.gpu.target import GpuTarget
from fjax.compiler.schedule.loops import Choose, Kernel, Repeat, Step, ThreadNest, all_steps, make_kernel
from fjax.compiler.schedule.lower import Constant, Stored, allocate
from fjax.compiler.schedule.splitting import LONGEST_CHAIN
from fjax.compiler.schedule.stage import Stage, Store, row_major, volume
from fjax.compiler.symbolic.dims import Dim, at_most, divide_exactly, estimate, maximum, product
from fjax.compiler.transforms.prune import has_effects

_MOST_STAGES = 160  # Bounds the time to compile one kernel.
_FEWEST_ROWS = 64  # With fewer, and little work, one block runs the loop along with its neighbours.
_SMALL_STAGE = 4096
_MOST_OUTPUTS = 4096  # Of a block, in one stage.
_MASKED_ROWS = 64  # A block runs until its slowest row stops.
_SCRATCH_BYTES = 32 << 10
_LONGEST_SUM = 8 * LONGEST_CHAIN  # Terms. A longer one needs partial sums for its accuracy.
_MOST_UNROLLED = 4  # Rows for which a thread uses each weight that it loads.
_MOST_UNPOLLED = 4096  # Turns. A look at the host's flag takes about as long as a few dozen of the shortest.
# Costs are in cycles of one multiprocessor. They follow from its published rates, and are not measured.
_LAUNCH, _BARRIER = 3000, 150
_INSTRUCTIONS_PER_CYCLE = 128
_TENSOR_GAIN = 4
_CACHE_BYTES, _CACHED_BYTES_PER_CYCLE, _FAR_BYTES_PER_CYCLE = 128 << 10, 128, 24


class _Layout:
    """How many rows and threads a block has, and what it keeps in shared memory."""

    def __init__(self, loop: DraftLoop, division: Division, processors: int) -> None:
        self.loop, self.division, self.count = loop, division, estimate(division.row.extent)
        self.divided, self.processors = list(division.stages.values()), processors
        widest = max(max(volume(stage.spans) for stage in self.divided) // self.count, 1)
        most = min(_MASKED_ROWS if loop.votes else THREADS, _MOST_OUTPUTS // widest)
        self.rows = power_below(min(max(self.count // processors, WARP // widest), most))
        # What does not fit with rows enough for a warp stays in memory.
        while self.rows > max(WARP // widest, 1) and self._bytes(self._keepable()) > _SCRATCH_BYTES:
            self.rows //= 2
        kept = sorted(self._keepable(), key=lambda x: (x in division.strides, estimate(x.bytes)))
        while kept and kept[-1] in division.strides and self._bytes(kept) > _SCRATCH_BYTES:
            kept.pop()
        self.scratch = {buffer: Buffer(buffer.dtype, self._size(buffer) or 0) for buffer in kept}
        heaviest = max(self.divided, key=work)  # A thread that sums takes eight results, to use what it loads again.
        wanted = max(volume(heaviest.spans) // (8 if heaviest.reduced else 2), heaviest.iterations // 512)
        blocks = -(-self.count // self.rows)
        to_fill = min(THREADS * processors // blocks, heaviest.iterations // (8 * blocks))
        least = max(WARP, self.rows, power_below(to_fill))  # Few blocks have more threads, to hide latencies.
        self.threads = min(power_above(max(least, wanted * self.rows // self.count)), THREADS)
        self.block = Axis(maximum((division.row.extent + (self.rows - 1)) // self.rows, 1))  # For what is uniform.

    def _keepable(self) -> list[Buffer]:
        return [x for x in self.loop.written if x in self.loop.read and self._size(x) is not None]

    def _bytes(self, buffers: Sequence[Buffer]) -> int:
        return sum((self._size(x) or 0) * x.dtype.itemsize + WIDEST_ACCESS for x in buffers)

    def _pitch(self, buffer: Buffer) -> Dim:
        """The elements from one row to the next. A pack of padding spreads the rows over the banks."""
        stride, pack = self.division.strides[buffer], WIDEST_ACCESS // buffer.dtype.itemsize
        return stride + pack * (self.rows > 1 and divide_exactly(stride, 2 * pack) is not None)

    def _size(self, buffer: Buffer) -> int | None:
        """Of a block's share, in whole words for the sake of atomic updates."""
        size = buffer.size
        if (stride := self.division.strides.get(buffer)) is not None:
            size = (divide_exactly(size, stride * self.division.row.extent) or 0) * self.rows * self._pitch(buffer)
        return max(-(-size // 4) * 4, 4) if isinstance(size, int) else None

    @property
    def is_possible(self) -> bool:
        """Blocks may all write the same values to a uniform buffer, but only if none of them reads it."""
        apart = [x for x in self.loop.written if x in self.loop.read and x not in self.division.strides]
        is_kept = all(x in self.scratch for x in [*apart, *self.loop.deciding.values()] if x in self.loop.written)
        is_accurate = all(
            at_most(product(x.axis.extent for x in each.reduced), _LONGEST_SUM) for each in self._own_stages()
        )
        return is_kept and is_accurate and self._bytes(list(self.scratch)) <= _SCRATCH_BYTES

    def _own_stages(self) -> list[Stage]:
        return [stage for stage in self.loop.stages if stage.stores[0].buffer not in self.loop.votes]

    def is_quicker(self) -> bool:
        """Than a kernel for each stage, in which all multiprocessors share the work and the weights."""
        stages, share, processors = self._own_stages(), self.rows / self.count, self.processors
        if self.count < _FEWEST_ROWS and all(stage.iterations <= _SMALL_STAGE for stage in stages):
            return False
        own = sum(work(x) * (share if x in self.division.stages else 1) for x in stages)
        common = sum(
            min(volume(span for span in x.spans + x.reduced if span.axis in read.axes), estimate(read.buffer.size))
            * read.dtype.itemsize
            for x in self.divided
            for read in x.loads
            if self.division.row not in read.axes
        )
        reading = common / (_CACHED_BYTES_PER_CYCLE if common <= _CACHE_BYTES else _FAR_BYTES_PER_CYCLE)
        waves = -(-estimate(self.block.extent) // processors)
        together = waves * max(own / _INSTRUCTIONS_PER_CYCLE, reading) + len(stages) * _BARRIER
        spread = sum(work(x) / (_TENSOR_GAIN if x.reduced else 1) for x in stages) / _INSTRUCTIONS_PER_CYCLE
        traffic = sum(volume(x.spans) * 2 * store.buffer.dtype.itemsize for x in stages for store in x.stores)
        launches = sum(stage.iterations > 1 for stage in stages)
        return together <= launches * _LAUNCH + (spread + traffic / (_FAR_BYTES_PER_CYCLE / 2)) / processors

    def _in_scratch(self, buffer: Buffer, offset: Index, own: Index) -> tuple[Buffer, Index]:
        if buffer not in self.scratch or buffer not in self.division.strides:
            return self.scratch.get(buffer, buffer), offset
        parts = within_row(offset, self.division.row, self.division.strides[buffer])
        assert parts is not None
        return self.scratch[buffer], (parts[0] * self.rows + own) * self._pitch(buffer) + parts[1]

    def _unrolling(self, stage: Stage) -> int:
        """Register tiling, for a product with weights that all rows share."""
        row, inner = self.division.row, {span.axis for span in stage.reduced}
        if row not in stage.axes or stage.ordered or not any(x.axes & inner and row not in x.axes for x in stage.loads):
            return 1
        spare = volume(stage.spans) * self.rows // (self.count * 4 * self.threads)
        times = power_below(min(spare, self.rows, _MOST_UNROLLED))
        return next(n for n in (times, max(times // 2, 1), 1) if divide_exactly(row.extent, n) is not None)

    def kernel(self, whole_stage: Stage, stage: Stage) -> Kernel:
        """One block's part of a stage, which runs along `row` unless it is uniform."""
        row, own = self.division.row, Axis(self.rows)
        times = self._unrolling(stage)
        stage = moved(stage, lambda buffer, offset: self._in_scratch(buffer, offset, own.index))
        group, first = Axis(self.rows // times), self.block.index * self.rows
        is_even = row.extent == self.block.extent * self.rows
        left = constant(row.extent // times) - self.block.index * group.extent
        rows = Span(group, constant(group.extent) if is_even else left.capped(self.rows // times))
        spans, reduced = ([rows if x.axis is row else x for x in each] for each in (stage.spans, stage.reduced))
        places = [group.index * times + number for number in range(times)]
        copies = [stage.substitute({row: first + place, own: place}, spans, reduced) for place in places]
        stage = replace(copies[0], stores=tuple(store for copy in copies for store in copy.stores))
        outer, inner, team, step = spreading.teams(stage, self.threads, True)
        if step == 1:  # A smaller team, if that spares the block a second round of the work that follows the sum.
            accurate = power_above(-(-volume(inner) // LONGEST_CHAIN))
            team = min(team, max(power_below(self.threads // spreading.packs(outer)), accurate))
        nest = ThreadNest(outer, stage.substitute({}, outer, inner).stores, team, step, None, bool(stage.ordered))
        cycles = work(whole_stage) / self.processors
        return make_kernel([stage], (), [nest], (), cycles, self.threads, [whole_stage])

    def transfer(self, carry: Buffer, into: Buffer, source: Buffer | Expr) -> Kernel:
        """Copies a block's share of a carry from memory or to it, or gives it a constant."""
        row, stride = self.division.row, self.division.strides.get(carry)
        if stride is None:
            axes = [Axis(carry.size)]
        else:
            axes = [Axis(divide_exactly(carry.size, stride * row.extent) or 0), row, Axis(stride)]
        axes = [axis for axis in axes if axis.extent != 1]
        value = load(source, row_major(axes)) if isinstance(source, Buffer) else source
        stage = Stage(tuple(map(whole, axes)), (Store(into, row_major(axes), value),))
        return self.kernel(stage, stage)


def _with_scratch(step: Step, place: Callable[[Buffer], Buffer]) -> Step:
    """With its predicates and the numbers of its branches where the block keeps them."""
    inside = lambda steps: [_with_scratch(each, place) for each in steps]
    if isinstance(step, Repeat):
        return replace(step, condition=inside(step.condition), body=inside(step.body), predicate=place(step.predicate))
    if isinstance(step, Choose):
        return replace(step, branches=list(map(inside, step.branches)), index=place(step.index))
    return step


def persistent_loop(
    block: Block, loop: While, operands: Sequence[Operand], count: int | None, target: GpuTarget
) -> list[Operand] | None:
    """Adds the loop to the block as one kernel, if that is right and quicker."""
    equations = [*all_equations(loop.condition), *all_equations(loop.body)]
    if count == 0 or has_effects(loop) or any(isinstance(x.primitive, Routine) for x in equations):
        return None
    if not any(type.shape for type in loop.body.output_types):
        return None
    constants, initial = operands[: loop.constant_count], operands[loop.constant_count :]
    processors = spreading.processors_to_fill(target)
    staged = DraftLoop(loop, constants, count, block.shared, processors)
    divisions = staged.divisions() if len(staged.stages) <= _MOST_STAGES else ()
    layouts = (_Layout(staged, each, processors) for each in divisions)
    layout = next((x for x in layouts if x.is_possible and (target.is_forced or x.is_quicker())), None)
    if layout is None:
        return None

    given, starts, results = [*constants, *block.shared.constants.values()], list[Buffer](), list[Operand]()
    before, after, outside = list[Step](), list[Step](), dict[Buffer, Buffer]()
    for value, carry in zip(initial, staged.carry):
        if carry.buffer in layout.scratch:
            given.append(start := value if isinstance(value, Constant) else block.lowering.dense(value))
            results.append(end := allocate(carry.type))
            before.append(
                layout.transfer(carry.buffer, carry.buffer, start.buffer if isinstance(start, Stored) else start.value)
            )
            after.append(layout.transfer(carry.buffer, end.buffer, carry.buffer))
        elif isinstance(value, Constant) and carry.buffer not in staged.read | staged.written:
            results.append(value)
        else:
            results.append(changed := block.changeable(value, starts))
            outside[carry.buffer] = changed.buffer

    def placed(draft: Kernel) -> Kernel:
        (stage,) = draft.stages
        along = moved(layout.division.stages.get(stage, stage), lambda x, at: (outside.get(x, x), at))
        return layout.kernel(stage, along)

    turns = merging.turns_in_stretch(merging.kernels_in(staged.steps), 1)
    polls = None if merging.fit_one_stretch(staged.steps) else min(turns, _MOST_UNPOLLED)
    place = lambda buffer: layout.scratch.get(home := staged.home(buffer), outside.get(home, home))
    body = [*before, *(_with_scratch(each, place) for each in mapped(staged.steps, placed, polls)), *after]
    kernels, scratch = merging.kernels_in(body), tuple(layout.scratch.values())
    deciding = [place(x.index) for x in all_steps(staged.steps) if isinstance(x, Choose)]
    used = [*(x for kernel in kernels for x in kernel.buffers), *deciding, *outside.values()]
    kernel = Kernel(
        (whole(layout.block),),
        tuple(body),
        tuple(buffer for buffer in dict.fromkeys(used) if buffer not in scratch),
        scratch,
        sum(map(work, staged.stages)),
        merging.sources_in(staged.steps),
        threads=layout.threads,
    )
    block.append_loop(kernel, loop, given, starts)
    return results
