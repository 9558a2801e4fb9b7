"""What a scheduled step reads, writes and occupies: all that decides which steps may share a launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from fjax.compiler.expr import Buffer
from fjax.compiler.index import ZERO, Index, constant
from fjax.compiler.schedule.gpu.merging import buffers_in, kernels_in
from fjax.compiler.schedule.loops import Contraction, Kernel, Step, TensorProduct, ThreadNest
from fjax.compiler.symbolic.dims import estimate

Home = Callable[[Buffer], Buffer]


class Use(NamedTuple):
    """A step, and the homes of the buffers that it touches."""

    step: Step
    touched: frozenset[Buffer]
    written: frozenset[Buffer]

    def clashes(self, other: Use) -> frozenset[Buffer]:
        return self.written & other.touched | self.touched & other.written

    def needs(self, earlier: Sequence[Use]) -> bool:
        return any(map(self.clashes, earlier))


def use_of(step: Step, home: Home) -> Use:
    """A buffer counts as written unless the kernel's stages show that it is only read."""
    written = set[Buffer]()
    for kernel in kernels_in([step]):
        read = {x.buffer for stage in kernel.stages for x in stage.loads}
        written |= set(kernel.buffers) - (read - {x.buffer for stage in kernel.stages for x in stage.stores})
    return Use(step, frozenset(map(home, buffers_in([step]))), frozenset(map(home, written)))


def block_count(kernel: Kernel) -> Index | None:
    """How many it has, if that is an index."""
    total = constant(1)
    for span in kernel.tasks:
        if total.terms and span.count.terms:
            return None
        total = total * span.count.constant if total.terms else span.count * total.constant
    return total


def block_ends(parts: Sequence[Kernel]) -> tuple[Index, ...]:
    return tuple(accumulate(block_count(part) or ZERO for part in parts))


def moved_bytes(steps: Sequence[Step]) -> int:
    """Roughly."""
    stages = [stage for kernel in kernels_in(steps) for stage in kernel.stages]
    return sum(min(estimate(x.bytes), each.iterations * x.dtype.itemsize) for each in stages for x in each.buffers)


def can_host(step: Step) -> bool:
    """Whether it is a kernel that others may share a launch with."""
    kinds = ThreadNest | Contraction | TensorProduct
    return isinstance(step, Kernel) and all(isinstance(x, kinds) for x in step.body) and block_count(step) is not None


def filled(step: Step, home: Home) -> list[Buffer]:
    """The values of which a kernel only stores a part, as of a concatenation. Such parts do not overlap."""
    if not isinstance(step, Kernel) or not can_host(step):
        return []
    read = {home(x.buffer) for stage in step.stages for x in stage.loads}
    is_plain = lambda stage: not stage.ordered and not any(x.combine or x.guard for x in stage.stores)
    parts = [x.buffer for stage in step.stages if is_plain(stage) for x in stage.stores if x.buffer.size != stage.size]
    return [buffer for buffer in parts if buffer in step.buffers and home(buffer) not in read]
