"""The target interface: the cost-model questions that the scheduler puts to a kind of processor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from fjax.compiler.expr import Buffer, Load, Operand, Span
from fjax.compiler.index import At, Axis
from fjax.compiler.ir import Atom, Equation, Program
from fjax.compiler.schedule.loops import Kernel, Step
from fjax.compiler.schedule.stage import Stage, spacing
from fjax.compiler.symbolic.dims import Dim, estimate

if TYPE_CHECKING:
    from fjax.compiler.primitives.loops import While
    from fjax.compiler.schedule.aliasing import Aliases
    from fjax.compiler.schedule.blocks import Block
    from fjax.compiler.schedule.graph import Graph


class Machine(ABC):
    """`cpu/machine.py` and `gpu/machine.py` answer them."""

    partial_multiple = 1  # Of the length of each part, where a reduction's innermost axis is cut.
    most_buffers = 16  # Of a fused stage. A CPU's prefetchers follow only so many streams.
    bytes_per_instruction = 0.5  # Moving a vector through the shared cache takes as long as about eight instructions.
    is_bound_by_memory = False  # Whether a pass over memory costs more than any arithmetic that would spare it.
    fewest_row_iterations: int  # Stages that are all smaller than this are not joined by rows.

    def reads_through(self, equation: Equation) -> bool:
        """Whether a contraction computes this operation, which is no view, as it reads its operand."""
        return False

    def streamed_values(self, program: Program) -> set[Atom]:
        """Further values that the contractions which read them compute."""
        return set()

    @abstractmethod
    def is_contraction(self, stage: Stage) -> bool:
        """Whether the stage may run in tiles, which fixes its contiguous axis."""

    @abstractmethod
    def column(self, stage: Stage, at: At, natural: int | None) -> int | None:
        """Which index of `at` a contraction's result should be contiguous along. Its readers would like `natural`."""

    def rearranged_reads(self, stage: Stage) -> tuple[Stage, Axis | None, list[Load]]:
        """An equal stage, one of its axes, and its loads that should read a copy which is contiguous along that."""
        return stage, None, []

    @abstractmethod
    def partial_terms(self, stage: Stage) -> int | None:
        """How many terms each partial result of a reduction should take, or None to leave it whole."""

    def counts_parts(self, stage: Stage) -> bool:
        """Whether the number of partial results matters more than that they have equally many terms."""
        return False

    def reduction_order(self, stage: Stage) -> list[Span]:
        """The reduced spans, outermost first, in which order they are cut into parts."""
        leading = max(stage.loads, key=lambda read: (len(read.axes), estimate(read.buffer.size)), default=None)
        return sorted(stage.reduced, key=lambda span: -spacing(leading.offset, span.axis) if leading else 0)

    def is_serial(self, stage: Stage) -> bool:
        """Whether its reductions must take their terms in order, which would slow down others that joined them."""
        return False

    def stands_alone(self, stage: Stage) -> bool:
        """Whether the stage has a schedule that fusion would spoil."""
        return False

    @abstractmethod
    def most_rows(self, stage: Stage) -> Dim:
        """The finest division into rows that leaves the stage a good schedule."""

    @abstractmethod
    def task_rows(self, stages: Sequence[Stage], rows: Dim) -> Dim | None:
        """How many tasks the rows that stages share should make, or None if the stages are better apart."""

    @abstractmethod
    def kernels(self, stages: Sequence[Stage], rows: Dim, private: Collection[Buffer]) -> list[Kernel]:
        """Runs one stage, or several by their `rows`. `private` are the buffers that nothing else uses."""

    def confined(self, value: Operand) -> Operand:
        """A value as a pad or a concatenation reads it: also outside its shape, where what it gives is discarded."""
        return value

    def lower_loop(
        self, block: Block, loop: While, operands: Sequence[Operand], count: int | None
    ) -> Sequence[Operand] | None:
        """The results of a loop that it has added to the block in a way of its own."""
        return None

    def before_fusion(self, graph: Graph, results: Collection[Buffer]) -> None:  # noqa: B027
        """Changes to a block's stages, while no two of its values share memory."""

    def after_fusion(self, graph: Graph, aliases: Aliases, results: Collection[Buffer]) -> None:  # noqa: B027
        """Changes to a block's fused stages, before they are joined by rows."""

    def finish(self, steps: list[Step], home: Callable[[Buffer], Buffer]) -> list[Step]:
        """Last changes to a whole program, before its memory is planned. Buffers of one `home` share memory."""
        return steps
