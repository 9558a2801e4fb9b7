"""The loop IR that back ends print: kernels made of loops, and the steps that run them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fjax.compiler.dims import Dim
from fjax.compiler.errors import Source
from fjax.compiler.expr import Buffer, Load, Span
from fjax.compiler.index import Axis, Expr, Index
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitive import Routine


@dataclass(frozen=True)
class Store:
    """`buffer[offset] = value` where `guard` holds, or, with `combine`, that operation of the old value and the new."""

    buffer: Buffer
    offset: Index
    value: Expr
    combine: str | None = None
    guard: Expr | None = None

    @property
    def roots(self) -> list[Expr]:
        return [self.offset, self.value] + ([] if self.guard is None else [self.guard])

    def map(self, change: Callable[[Any], Any]) -> Store:
        return replace(
            self, offset=change(self.offset), value=change(self.value), guard=self.guard and change(self.guard)
        )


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
    """A block of a contraction that accumulates in registers: `into[row, column] (+)= sum(scalars * vectors)`.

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


@dataclass(frozen=True)
class Transposition:
    """`into = source` over two spans. `source` is contiguous along `rows`, and `into` along `columns`."""

    into: Load
    source: Load
    rows: Span
    columns: Span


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


Statement = Nest | Loop | Tile | Transposition | Invocation


@dataclass(frozen=True)
class Kernel:
    """A body that runs once for each position in `tasks`, in any order and on any thread."""

    tasks: tuple[Span, ...]
    body: tuple[Statement, ...]
    buffers: tuple[Buffer, ...]  # What it reads and writes, besides `scratch`.
    scratch: tuple[Buffer, ...]  # Private to a task.
    cycles: float  # An estimate for all tasks on one core.
    sources: tuple[Source, ...]
    status: Buffer | None = None  # An int32 among `buffers`. Unless the kernel leaves it 0, the program ends.


@dataclass(frozen=True)
class Repeat:
    """Runs `condition`, and then `body`, until the former leaves False in `predicate`."""

    condition: list[Step]
    predicate: Buffer
    body: list[Step]
    buffers: tuple[Buffer, ...]  # Those from outside that it uses.


@dataclass(frozen=True)
class Choose:
    """Runs the branch that the int32 in `index` names, after clamping."""

    index: Buffer
    branches: list[list[Step]]
    buffers: tuple[Buffer, ...]


Step = Kernel | Repeat | Choose


def blocks_of(step: Step) -> list[list[Step]]:
    if isinstance(step, Kernel):
        return []
    return [step.condition, step.body] if isinstance(step, Repeat) else step.branches


def all_steps(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in blocks_of(step):
            yield from all_steps(block)


class Place(NamedTuple):
    """Where a buffer lies: at one of the call's arguments, or if that is None, at an offset into the arena."""

    argument: int | None
    offset: Dim = 0


@dataclass(frozen=True)
class Plan:
    """A scheduled program. Its arguments are the program's inputs, then `constants`, then its outputs."""

    steps: list[Step]
    places: dict[Buffer, Place]
    constants: list[np.ndarray]
    reuses: tuple[int | None, ...]  # For each output, the donated input that it overwrites.
    arena_bytes: Dim
    symbols: tuple[str, ...]  # The symbolic sizes that a call must give, in order.
