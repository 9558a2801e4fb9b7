"""Puts as many steps into each launch as their dependences allow.

A launch has parts that run side by side on blocks of their own (horizontal fusion), such as an optimiser's leaves.
Each part is a kernel, or a chain of steps that need one block. In a loop, the block that finishes last goes on to the
small steps that wait for the others: it adds up partial sums, counts, and tests the condition.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from fjax.compiler import dtypes, expr
from fjax.compiler.expr import Buffer, Span
from fjax.compiler.index import ZERO, Axis
from fjax.compiler.schedule.gpu import merging
from fjax.compiler.schedule.gpu.looping.cooperative import cooperative_loop
from fjax.compiler.schedule.gpu.merging import buffers_in, fit_one_launch, joined, kernels_in, scratch_bytes
from fjax.compiler.schedule.gpu.spreading import THREADS, packs, processors_to_fill, scratch_room, spread
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.schedule.gpu.uses import Home, Use, block_ends, can_host, filled, moved_bytes, use_of
from fjax.compiler.schedule.loops import (
    Choose,
    Contraction,
    Invocation,
    Kernel,
    Repeat,
    SideBySide,
    Step,
    TensorProduct,
    ThreadNest,
    all_steps,
    make_kernel,
)
from fjax.compiler.schedule.stage import Stage, Store
from fjax.compiler.symbolic.dims import at_most

_MOST_KERNELS = 64
_LIGHT_BYTES = 32 << 20  # A kernel that moves more takes several times as long as its launch.
_GROUP_BYTES = 128 << 20  # The parts' buffers are all alive at once.
_LIGHT_SCRATCH = 20 << 10  # Every block has room for the scratch of all parts.
_FURTHEST_MOVE = 8  # Launches. A result that is computed earlier takes its memory for longer.
_LONGEST_DETOUR = 4  # Steps at the end of a chain that a new one would wait for, and does not need.
_MOST_TICKETS = 64  # For each multiprocessor. Each block updates one word atomically, so beyond this they take turns.


def _steps(uses: Sequence[Use]) -> list[Step]:
    return [use.step for use in uses]


def _has_effects(step: Step) -> bool:
    return any(isinstance(call := x.body[0], Invocation) and call.routine.has_effects for x in kernels_in([step]))


def _is_light(use: Use, in_loop: bool = True) -> bool:
    """Outside loops a product does not count, so that equal ones still compile once."""
    step, kinds = use.step, (ThreadNest, Contraction) if in_loop else (ThreadNest,)
    is_plain = isinstance(step, Kernel) and all(isinstance(each, kinds) for each in step.body)
    return is_plain and can_host(step) and moved_bytes([step]) <= _LIGHT_BYTES


def _is_teamless(step: Step, threads: int) -> bool:
    """Whether a small step needs no shared memory, and suits a block of this size as well as its own."""
    suits = lambda x: x.team == 1 and (threads >= THREADS or packs(x.spans) <= threads)
    return all(isinstance(x, ThreadNest) and suits(x) for kernel in kernels_in([step]) for x in kernel.body)


@dataclass
class _Group:
    """One launch. It has any number of `chains` and `wide` kernels, or else one step that stays `apart`."""

    chains: list[list[Use]] = field(default_factory=list)
    wide: list[Use] = field(default_factory=list)
    last: list[Use] = field(default_factory=list)
    apart: Use | None = None

    @property
    def uses(self) -> list[Use]:
        return [*self.wide, *(use for chain in self.chains for use in chain), *self.last]

    @property
    def threads(self) -> int:
        return kernels_in([self.wide[0].step])[0].threads if self.wide else THREADS

    def has_room(self, use: Use, is_small: bool) -> bool:
        steps = _steps([*self.uses, use])
        kernels = kernels_in(steps)
        if self.apart or len(kernels) > _MOST_KERNELS or len(buffers_in(steps)) > merging.MOST_BUFFERS:
            return False
        if is_small and _is_teamless(use.step, self.threads):
            return True
        room = scratch_room((stage for kernel in kernels for stage in kernel.stages), THREADS)
        if scratch_bytes(steps) > (room if is_small and not scratch_bytes([use.step]) else self._scratch_limit(room)):
            return False
        if kernels[-1].threads != self.threads or any(isinstance(x.body[0], TensorProduct) for x in kernels):
            return False
        return is_small or (all(map(_is_light, self.wide)) and moved_bytes(_steps([*self.wide, use])) <= _GROUP_BYTES)

    def _scratch_limit(self, room: int) -> int:
        return min(room, _LIGHT_SCRATCH) if self.wide else room

    def extend_chain(self, use: Use) -> bool:
        """Runs a small step after the chains that it needs, if it needs nothing else here."""
        needed = [chain for chain in self.chains if use.needs(chain)]
        chain = [each for chain in needed for each in chain]
        if use.needs([*self.wide, *self.last]) or not any(use.needs(x[-_LONGEST_DETOUR:]) for x in needed):
            return False
        if not (fit_one_launch(_steps([*chain, use])) and self.has_room(use, True)):
            return False
        self.chains = [*(x for x in self.chains if not use.needs(x)), [*chain, use]]
        return True

    def step(self, ticket: Buffer | None, processors: int) -> Step:
        if self.apart:
            return self.apart.step
        parts = [*kernels_in(_steps(self.wide)), *(joined(_steps(chain)) for chain in self.chains)]
        if len(parts) == 1 and not self.last:
            return parts[0]
        ends = block_ends(parts)
        last, blocks = joined(_steps(self.last)) if self.last else None, ends[-1]
        if last:
            blocks = (blocks if at_most(1, blocks.low) else blocks + 1).capped(_MOST_TICKETS * processors)
        together = SideBySide(tuple(parts), ends, last, ticket if last else None, in_turns=bool(last))
        leaves = kernels_in(_steps(self.uses))
        return Kernel(
            (Span(Axis(blocks.high), blocks),),
            (together,),
            (*buffers_in(together.kernels), *filter(None, [together.ticket])),
            (),
            sum(kernel.cycles for kernel in leaves),
            merging.sources_in(leaves),
            threads=self.threads,
            stages=tuple(stage for kernel in leaves for stage in kernel.stages),
        )


def _place(use: Use, groups: list[_Group], needed: int, in_loop: bool) -> int:
    """Adds a step to the earliest launch that can take it. `needed` is the last one that it must wait for, or -1."""
    is_small = fit_one_launch([use.step])
    if is_small and needed >= 0 and groups[needed].extend_chain(use):
        return needed
    if is_small or _is_light(use, in_loop):
        for number in range(max(needed + 1, len(groups) - _FURTHEST_MOVE), len(groups)):
            if groups[number].has_room(use, is_small):
                groups[number].chains.append([use]) if is_small else groups[number].wide.append(use)
                return number
    if is_small and in_loop and needed >= 0:
        group = groups[needed]
        if group.has_room(use, True) and fit_one_launch(_steps([*group.last, use])):
            group.last.append(use)
            return needed
    if is_small:
        groups.append(_Group(chains=[[use]]))
    else:
        is_host = can_host(use.step) if in_loop else _is_light(use, in_loop)
        groups.append(_Group(wide=[use]) if is_host else _Group(apart=use))
    return len(groups) - 1


def _followed_by(steps: Sequence[Step], rest: Sequence[Step]) -> list[Step]:
    """After a branch the rest would be a launch of its own, so it goes into each arm."""
    if steps and isinstance(choice := steps[-1], Choose) and fit_one_launch(rest) and not fit_one_launch([choice]):
        arms = [_followed_by(branch, rest) for branch in choice.branches]
        return [*steps[:-1], replace(choice, branches=arms, buffers=(*choice.buffers, *buffers_in(rest)))]
    return [*steps, *rest]


def _clearing(counter: Buffer, loop: Repeat) -> Kernel:
    cleared = Stage((), (Store(counter, ZERO, expr.const(0, counter.dtype)),), merging.sources_in([loop])[:1])
    return make_kernel([cleared], (), [spread(cleared, THREADS, True)[1]], (), 1, THREADS)


class Grouper:
    def __init__(self, target: GpuTarget, home: Home) -> None:
        self._target, self._home = target, home

    def __call__(self, steps: Sequence[Step], ticket: Buffer | None = None) -> list[Step]:
        """`ticket` is the counter of finished blocks that the enclosing loop has. It is 0 between launches."""
        groups: list[_Group] = []
        touched: dict[Buffer, int] = {}  # The last launch that does so.
        written: dict[Buffer, int] = {}
        filling: dict[Buffer, tuple[Buffer, int]] = {}  # A value of which parts were stored last, and their wait.
        fence = -1
        for step in (each for whole in steps for each in self._opened(whole, ticket)):
            use = use_of(step, self._home)
            waits = {x: (touched if x in use.written else written).get(x, -1) for x in use.touched}
            before = {x: filling.pop(x) for x in use.touched if x in filling}
            for part in filled(step, self._home):
                value, wait = before.get(home := self._home(part), (None, 0))
                waits[home] = wait if value is part else waits[home]
                filling[home] = part, waits[home]
            number = _place(use, groups, max([fence, *waits.values()]), ticket is not None)
            touched |= {buffer: max(touched.get(buffer, -1), number) for buffer in use.touched}
            written |= {buffer: max(written.get(buffer, -1), number) for buffer in use.written}
            fence = number if _has_effects(step) else fence
        return [group.step(ticket, processors_to_fill(self._target)) for group in groups]

    def _opened(self, step: Step, ticket: Buffer | None) -> Iterator[Step]:
        """Steps that do the same, with the insides of a large loop or branch grouped."""
        if isinstance(step, Kernel) or fit_one_launch([step]):
            yield step
        elif isinstance(step, Choose):
            yield replace(step, branches=[self(branch, ticket) for branch in step.branches])
        elif step.count == 1:
            yield from (each for inner in step.body for each in self._opened(inner, ticket))
        elif stretches := merging.in_stretches(step):
            yield stretches
        else:
            yield from self._loop(step, ticket)

    def _loop(self, loop: Repeat, outer: Buffer | None) -> Iterator[Step]:
        """Loop rotation: the condition is tested once beforehand, and then at the end of each turn."""
        turn = loop.body
        if loop.count is None:
            yield from (each for step in loop.condition for each in self._opened(step, outer))
            turn = _followed_by(turn, loop.condition)
        if self._target.allows(Path.COOPERATIVE_LOOPS):
            arrivals = Buffer(dtypes.UINT32, 2)
            if kernel := cooperative_loop(replace(loop, condition=[], body=turn), arrivals, self._home, self._target):
                yield from (_clearing(arrivals, loop), kernel)
                return
        ticket = outer or (Buffer(dtypes.UINT32, 1) if self._target.allows(Path.LOOP_KERNELS) else None)
        loop = replace(loop, condition=[], body=self(turn, ticket))
        if ticket and not outer and any(ticket in step.buffers for step in all_steps(loop.body)):
            yield _clearing(ticket, loop)
            loop = replace(loop, buffers=(*loop.buffers, ticket))
        yield loop
