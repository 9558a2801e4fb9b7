"""A loop as whole stages, with no schedule yet, and the ways in which it divides into independent rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from fjax.compiler import dtypes, expr
from fjax.compiler.expr import Apply, Buffer, Operand, load
from fjax.compiler.index import At, Expr, Index
from fjax.compiler.ir import ArrayType, Program
from fjax.compiler.primitives.loops import While
from fjax.compiler.schedule.blocks import Block, Shared
from fjax.compiler.schedule.gpu import merging, staging
from fjax.compiler.schedule.gpu.looping.independence import Division, divide
from fjax.compiler.schedule.loops import Choose, Kernel, Repeat, Step, ThreadNest, all_steps, make_kernel
from fjax.compiler.schedule.lower import allocate
from fjax.compiler.schedule.machine import Machine
from fjax.compiler.schedule.stage import Stage, coalesce_axes, instruction_costs, volume
from fjax.compiler.symbolic.dims import Dim, at_most, estimate, product

_MOST_SEEDS = 12


@dataclass(frozen=True)
class _Clamped:
    """Reads a neighbour in place of what lies outside a value, which in memory would be part of another row."""

    value: Operand

    @property
    def type(self) -> ArrayType:
        return self.value.type

    def __getitem__(self, at: At) -> Expr:
        def clamped(index: Index, extent: Dim) -> Index:
            dtype = dtypes.INT32 if at_most(extent, 2**30) else dtypes.INT64
            return index if index.within(extent) else expr.lookup(expr.position(index, dtype), extent - 1)

        return self.value[tuple(map(clamped, at, self.type.shape))]


class _StageMachine(Machine):
    """Leaves each stage whole, as a kernel with no body yet."""

    fewest_row_iterations = 1 << 62
    most_buffers = 64

    def __init__(self, processors: int) -> None:
        self._processors = processors

    def is_contraction(self, stage: Stage) -> bool:
        return False

    def column(self, stage: Stage, at: At, natural: int | None) -> None:
        return None

    def partial_terms(self, stage: Stage) -> None:
        return None

    def most_rows(self, stage: Stage) -> Dim:
        return 1

    def task_rows(self, stages: Sequence[Stage], rows: Dim) -> None:
        return None

    def confined(self, value: Operand) -> Operand:
        return _Clamped(value)

    def kernels(self, stages: Sequence[Stage], rows: Dim, private: Collection[Buffer]) -> list[Kernel]:
        return [_draft(each, self._processors) for each in staging.in_order(stages[0])]


def work(stage: Stage) -> int:
    """In instructions. What follows a sum counts once, and not for each term."""
    costs, inner = instruction_costs(), {span.axis for span in stage.reduced}
    times = lambda node: volume(stage.spans) if inner.isdisjoint(node.axes) else stage.iterations
    return stage.iterations + sum(costs.get(x.name, 1) * times(x) for x in stage.nodes if isinstance(x, Apply))


def _draft(stage: Stage, processors: int) -> Kernel:
    """Its cycles are one block's share of them, which is what says how long a kernel with no tasks takes."""
    return make_kernel([stage], (), [ThreadNest((), (), 1, 1, None, False)], (), work(stage) / processors)


def mapped(steps: Sequence[Step], change: Callable[[Kernel], Kernel], polls: int | None = None) -> list[Step]:
    def changed(step: Step) -> Step:
        if isinstance(step, Repeat):
            condition = mapped(step.condition, change, polls) if step.count is None else []
            return replace(step, condition=condition, body=mapped(step.body, change, polls), polls=polls)
        if isinstance(step, Choose):
            return replace(step, branches=[mapped(branch, change, polls) for branch in step.branches])
        return change(step)

    return list(map(changed, steps))


def moved(stage: Stage, move: Callable[[Buffer, Index], tuple[Buffer, Index]]) -> Stage:
    """The stage with each access at another place. Loads come children first, so those in an offset have moved."""
    loads: dict[Expr, Expr] = {}
    for read in stage.loads:
        buffer, offset = move(read.buffer, read.offset)
        loads[read] = load(buffer, expr.Substitution(loads)(offset), read.checked)
    stores = []
    for store in stage.stores:
        buffer, offset = move(store.buffer, store.offset)
        stores.append(replace(store, buffer=buffer, offset=offset))
    return replace(stage, stores=tuple(stores)).substitute(loads)


class DraftLoop:
    """A loop's stages, over buffers that are each their own home."""

    def __init__(
        self, loop: While, constants: Sequence[Operand], count: int | None, outer: Shared, processors: int
    ) -> None:
        shared = Shared(_StageMachine(processors), constants=outer.constants)
        self.carry = list(map(allocate, loop.body.output_types))
        step = Block(Program((), (), ()), (), (), shared).repeat(loop, constants, self.carry, count)
        self.home = home = shared.aliases.home
        at_home = lambda stage: coalesce_axes(moved(stage, lambda x, at: (home(x), at)))
        self.steps = mapped([step], lambda kernel: _draft(at_home(kernel.stages[0]), processors))
        self.stages = [kernel.stages[0] for kernel in merging.kernels_in(self.steps)]
        self.read = {x.buffer: None for stage in self.stages for x in stage.loads}
        self.written = {x.buffer: None for stage in self.stages for x in stage.stores}
        inner = list(all_steps(self.steps))
        self.votes = {home(x.predicate) for x in inner if isinstance(x, Repeat) and x.is_masked}
        deciding = [x.index if isinstance(x, Choose) else x.predicate for x in inner if not isinstance(x, Kernel)]
        self.deciding = {buffer: home(buffer) for buffer in deciding}
        combined = [x.buffer for stage in self.stages for x in stage.stores if x.combine]
        self.read |= dict.fromkeys([*self.deciding.values(), *combined])

    def divisions(self) -> Iterator[Division]:
        """By each run of neighbouring axes of a carry, those with the most rows first."""
        seeds: dict[Dim, list[tuple[Buffer, Dim]]] = {}
        for value in sorted(self.carry, key=lambda x: x.buffer not in self.read):
            shape = value.type.shape
            for start, end in itertools.combinations(range(len(shape) + 1), 2):
                if value.buffer in self.written and (rows := product(shape[start:end])) not in (0, 1):
                    seeds.setdefault(rows, []).append((value.buffer, product(shape[end:])))
        for rows in sorted(seeds, key=lambda rows: -estimate(rows))[:_MOST_SEEDS]:
            found: Division | None = None
            for buffer, stride in dict.fromkeys(seeds[rows]):  # Carries that never meet are each a seed.
                if found is None or buffer not in found.strides:
                    known = found.strides if found else {}
                    found = divide(self.stages, rows, known | {buffer: stride}, self.votes) or found
            yield from filter(None, [found])
