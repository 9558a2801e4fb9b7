"""The loop IR that back ends print: kernels made of loops, and the steps that run them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.dtypes import DType
from fjax.compiler.errors import Source
from fjax.compiler.expr import Buffer, Load, Reduction, Span, whole
from fjax.compiler.index import Axis, Expr, Index
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitive import Routine
from fjax.compiler.schedule.stage import Stage, Store
from fjax.compiler.symbolic.dims import Dim


@dataclass(frozen=True)
class Nest:
    """Loops, outermost first, around stores. In each iteration every value is read before any is stored.

    At most one span has several lanes: the innermost of these, or the innermost of the values' reductions.
    """

    spans: tuple[Span, ...]
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class Loop:
    spans: tuple[Span, ...]
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Tile:
    """A register tile (micro-kernel) of a contraction: `into[row, column] (+)= sum(scalars * vectors)`.

    `scalars` varies along `row`, `vectors` is contiguous along `column`, and both have strides along `reduced`.
    `column` has as many lanes as the tile is wide, all of which are written; those past its count are never read.
    """

    into: Load
    scalars: Load
    vectors: Load
    row: Axis
    column: Span
    reduced: tuple[Span, ...]
    accumulate: Expr
    is_streaming: bool  # `vectors` come from far away, and the next tiles read on along the same rows.


@dataclass(frozen=True)
class Transposition:
    """`into = source` over two spans. `source` is contiguous along `rows`, and `into` along `columns`."""

    into: Load
    source: Load
    rows: Span
    columns: Span


@dataclass(frozen=True)
class ThreadNest:
    """On a GPU, a `Nest` whose positions are dealt to neighbouring threads, innermost span first.

    A `team` of threads, which lie `step` apart, shares the reductions of one position. With a `block`, the statement
    covers only as many positions as one block takes at once, and that axis says which. If stores `collide`,
    they combine atomically.
    """

    spans: tuple[Span, ...]
    stores: tuple[Store, ...]
    team: int
    step: int
    block: Axis | None
    collides: bool
    is_sparse: bool = field(
        default=False, kw_only=True
    )  # Whether few threads must keep the memory busy with long sums.


@dataclass(frozen=True)
class RowNest(ThreadNest):
    """A team takes each position, which is a row, and its members share out the `column` and keep it in registers.

    Reductions run along that span, and may read each other's results. Stores are of the row, or of each element.
    """

    column: Span


class Panel(NamedTuple):
    """One operand of a `Contraction`. Its `spans` count as one axis, of which the task `tile` takes `width` positions.

    Neighbouring threads fetch `lanes` elements each, along the reduction if `is_along_depth`, or else along the spans.
    """

    value: Expr
    spans: tuple[Span, ...]
    tile: Index
    width: int
    per_thread: int  # Of the positions, those that one thread accumulates.
    lanes: int
    is_along_depth: bool
    shared: Buffer  # Double-buffered: `[2, depth, width + 4]`. The padding avoids bank conflicts.


@dataclass(frozen=True)
class Contraction:
    """On a GPU, a block's tile of `total`, a sum of `left * right`, and the stores that follow from it.

    The operands pass through shared memory, `depth` terms at a time. A thread stores `lanes` columns at once.
    """

    total: Reduction
    left: Panel
    right: Panel
    reduced: tuple[Span, ...]
    depth: int
    stores: tuple[Store, ...]
    lanes: int


class Feed(NamedTuple):
    """One operand of a `TensorProduct`: `value` where `inside` holds, and elsewhere zero, for which nothing is read.

    A tile's lines run along the depth or across it, in units of `lanes` elements. Threads lie side by side along
    `unit` and then `line`, and each takes a unit for every position in `across` and `deep`.
    They load `ahead` into registers a turn early, unless it `is_copied` to shared memory as it is.
    """

    value: Expr
    inside: Expr
    ahead: Load | None
    line: Axis
    unit: Axis
    across: Axis
    deep: Axis
    lane: Axis | None
    width: int
    lanes: int
    is_along_depth: bool
    is_copied: bool


class Warps(NamedTuple):
    """How many share a tile's rows, its columns and its terms."""

    down: int
    over: int
    slices: int

    @property
    def threads(self) -> int:
        return 32 * self.down * self.over * self.slices


@dataclass(frozen=True)
class TensorProduct:
    """As a `Contraction`, on tensor cores whose totals have the dtype `sums`. A kernel's share their memory.

    Each of the `turns` takes `depth` terms, in a pipeline of `stages`. The tile then leaves in `rounds`, and the stores
    run for each `row`, and each unit of `lanes` in `column`, that is `inside` the result.
    """

    total: Reduction
    sums: DType
    left: Feed
    right: Feed
    turn: Axis
    turns: Dim
    depth: int
    warps: Warps
    stages: int
    rounds: int
    shared_bytes: int
    row: Axis
    column: Axis
    lane: Axis | None
    lanes: int
    inside: Expr
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class MatrixProduct:
    """A library's `into[batch, row, column] = sum(left * right for depth)`, which is a kernel's whole body."""

    into: Buffer
    left: Load
    right: Load
    batch: Axis
    row: Axis
    column: Axis
    depth: Axis
    allows_tf32: bool
    workspace_bytes: int


class View(NamedTuple):
    """Where an array lies in the buffer of that `number`. If that is None, each element is its own offset."""

    number: int | None
    start: Dim
    strides: tuple[Dim, ...]
    shift: int | None = None  # The number of a buffer whose one int64 adds to the start.


@dataclass(frozen=True)
class Invocation:
    """One item of a routine. One that can fail always writes its `status`."""

    routine: Routine
    types: tuple[ArrayType, ...]  # Of the operands.
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    item: Axis
    workspace: Buffer
    status: Buffer | None
    views: tuple[View, ...] = ()  # Of the operands and then the results, unless each is a whole row-major buffer.


@dataclass(frozen=True)
class Kernel:
    """A body that runs once for each position in `tasks`, in any order and on any thread.

    On a GPU a task is a block of `threads`, which all finish one statement before any starts the next.
    """

    tasks: tuple[Span, ...]
    body: tuple[Statement, ...]
    buffers: tuple[Buffer, ...]  # What it reads and writes, besides `scratch`.
    scratch: tuple[Buffer, ...]  # Private to a task.
    cycles: float  # An estimate for all tasks on one core.
    sources: tuple[Source, ...]
    status: Buffer | None = None  # An int32 among `buffers`. Unless the kernel leaves it 0, the program ends.
    threads: int = 1
    stages: tuple[Stage, ...] = field(default=(), compare=False)  # What it computes, from which its work is counted.
    # A kernel that repeats another has that one's body. Its own buffers, so many elements on, stand in for that one's.
    original: Kernel | None = field(default=None, compare=False)
    shifts: tuple[Dim, ...] = ()
    # A GPU's kernel is cooperative if it has two uint32 for its `GridBarrier`s. Each block then works on its own
    # replica of some buffers, and the first block's are the results.
    arrivals: Buffer | None = None
    replicated: tuple[Buffer, ...] = ()

    def shifted_buffers(self) -> Iterator[tuple[Buffer, Dim]]:
        return zip(self.buffers, self.shifts or [0] * len(self.buffers))


@dataclass(frozen=True)
class Repeat:
    """Runs `condition`, and then `body`, until the former leaves False in `predicate`."""

    condition: list[Step]
    predicate: Buffer
    body: list[Step]
    buffers: tuple[Buffer, ...]  # Those from outside that it uses.
    count: int | None = None  # How often `body` runs, if that is known.
    limit: int | None = None  # It also stops after this many iterations, with `predicate` still True.
    is_masked: bool = False  # The condition is that any of some flags holds, and a turn changes only where they do.
    polls: int | None = None  # Inside a kernel, it looks after this many turns whether the call was interrupted.


@dataclass(frozen=True)
class Choose:
    """Runs the branch that the int32 in `index` names, after clamping."""

    index: Buffer
    branches: list[list[Step]]
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class SideBySide:
    """On a GPU, independent kernels in one launch. Each has the blocks up to its end, from the one before.

    The block that finishes last then runs `last`. The uint32 `ticket` counts blocks for that, from 0 and back to it.
    """

    parts: tuple[Kernel, ...]
    ends: tuple[Index, ...]
    last: Kernel | None
    ticket: Buffer | None
    in_turns: bool = False  # Whether the launch may have fewer blocks than that, so that each takes several's place.

    @property
    def kernels(self) -> list[Kernel]:
        return [*self.parts, *filter(None, [self.last])]


@dataclass(frozen=True)
class GridBarrier:
    """In a cooperative kernel, every block waits here for all the others, and then sees what they wrote."""


Step = Kernel | Repeat | Choose
# On a GPU, small steps join as the statements of one kernel that has a single task.
Statement = (
    Nest
    | Loop
    | Tile
    | Transposition
    | ThreadNest
    | SideBySide
    | GridBarrier
    | Contraction
    | TensorProduct
    | MatrixProduct
    | Invocation
    | Step
)


def make_kernel(
    stages: Sequence[Stage],
    tasks: Sequence[Span],
    body: Sequence[Statement],
    scratch: Sequence[Buffer],
    cycles: float,
    threads: int = 1,
    whole: Sequence[Stage] = (),
) -> Kernel:
    """A kernel that does the work of stages. If they are those of one task, `whole` are those of all."""
    buffers = tuple({buffer: None for stage in stages for buffer in stage.buffers if buffer not in scratch})
    sources = tuple({source: None for stage in stages for source in stage.sources})
    return Kernel(
        tuple(tasks), tuple(body), buffers, tuple(scratch), cycles, sources, None, threads, (*(whole or stages),)
    )


def routine_kernel(
    routine: Routine,
    types: Sequence[ArrayType],
    operands: Sequence[Buffer],
    results: Sequence[Buffer],
    source: Source | None,
) -> Kernel:
    item, workspace = Axis(routine.items(types)), Buffer(dtypes.UINT8, routine.workspace_bytes(types))
    status = Buffer(dtypes.INT32, 1) if routine.can_fail else None
    body = (Invocation(routine, tuple(types), tuple(operands), tuple(results), item, workspace, status),)
    buffers = tuple(dict.fromkeys([*([status] if status else []), *operands, *results]))
    sources = (source,) if source else ()
    return Kernel((whole(item),), body, buffers, (workspace,), routine.cycles(types), sources, status)


def with_lanes(spans: Sequence[Span], lanes: int) -> tuple[Span, ...]:
    """The innermost span takes that many positions at once."""
    return (*spans[:-1], spans[-1]._replace(lanes=lanes))


def blocks_of(step: Step) -> list[list[Step]]:
    if isinstance(step, Kernel):
        return []
    return [step.condition, step.body] if isinstance(step, Repeat) else step.branches


def all_steps(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in blocks_of(step):
            yield from all_steps(block)


class Slot(NamedTuple):
    """Where a buffer lies: at one of the call's arguments, or if that is None, at an offset into the arena."""

    argument: int | None
    offset: Dim = 0


@dataclass(frozen=True)
class Plan:
    """A scheduled program. Its arguments are the program's inputs, then `constants`, then its outputs."""

    steps: list[Step]
    places: dict[Buffer, Slot]
    constants: list[np.ndarray]
    reuses: tuple[int | None, ...]  # For each output, the donated input that it overwrites.
    arena_bytes: Dim
    symbols: tuple[str, ...]  # The symbolic sizes that a call must give, in order.
