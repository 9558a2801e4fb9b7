"""Assigns maps, reductions and scatters to threads, so that their memory accesses are coalesced."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from fjax.compiler.dtypes import FLOAT32
from fjax.compiler.expr import Apply, Load, RunningTotal, Span, load
from fjax.compiler.index import Axis, Capped, Index, constant
from fjax.compiler.ir import memoized
from fjax.compiler.schedule.gpu.target import GpuTarget
from fjax.compiler.schedule.loops import ThreadNest, with_lanes
from fjax.compiler.schedule.splitting import LONGEST_CHAIN
from fjax.compiler.schedule.stage import Stage, Store, instruction_costs, spacing, volume
from fjax.compiler.symbolic.dims import Dim, divide_exactly, estimate, product

WARP = 32
THREADS = 256  # Of nearly every block.
BLOCK_INSTRUCTIONS = 200_000  # One block runs this many in about the time of a launch.
WIDEST_ACCESS = 16  # Bytes.
_SHARED_BYTES = 48 * 1024  # The most that a kernel may declare.
_SCRATCH_BYTES = 40 * 1024  # With more, occupancy falls.
_BUSY_THREADS = 1024  # On each multiprocessor, enough to hide the latency of memory.
_MOST_LANES = 8
_FEWEST_TURNS = 4  # A team grows only while each member keeps this many loads, since combining costs as much.
_MOST_TURNS = 64  # With more, a larger team evens out the blocks' work even on a busy GPU.
_USUAL_TOTALS = 3  # Each further one makes combining dearer, so teams stay smaller.
_SMALLER = 16  # An array that is so many times smaller than another, such as a norm's gains, stays in the cache.
_CACHED_TERMS = 1 << 20
_SECTOR = 8  # Elements of four bytes.
_SHORTEST_RUN = 8  # Of contiguous terms that a team reads together. The cache serves shorter ones, such as a window's.

Access = Load | Store


class Teams(NamedTuple):
    """A stage's thread mapping. A team shares one reduction. The last span, or the last reduced one, may have lanes."""

    spans: tuple[Span, ...]
    reduced: tuple[Span, ...]
    team: int
    step: int

    @property
    def turns(self) -> int:
        """The loads that a member makes for each operand of a reduction."""
        return -(-packs(self.reduced) // self.team)


def instructions(stage: Stage) -> int:
    costs = instruction_costs()
    return stage.iterations * (1 + sum(costs.get(x.name, 1) for x in stage.nodes if isinstance(x, Apply) and x.axes))


def running_totals(stage: Stage) -> list[RunningTotal]:
    return [node for node in stage.nodes if isinstance(node, RunningTotal)]


def packs(spans: Iterable[Span]) -> int:
    """Roughly how many times a thread or a team is needed, if each takes all lanes."""
    return estimate(positions(spans))


def positions(spans: Iterable[Span]) -> Dim:
    return product(span.axis.extent // span.lanes if span.lanes > 1 else span.axis.extent for span in spans)


def tiles(extent: Dim, width: int) -> Span | None:
    """The tasks that cover an extent, `width` at a time, if it takes several."""
    if isinstance(extent, int):
        count = -(-extent // width)
        return Span(Axis(count), constant(count)) if count > 1 else None
    return Span(Axis(extent), constant(extent + width - 1) // width)


def _is_multiple(index: Index, lanes: int) -> bool:
    def holds(term: object, scale: Dim) -> bool:
        if isinstance(term, Capped) and divide_exactly(term.high, lanes) is not None:
            return _is_multiple(term.value, lanes)
        return divide_exactly(scale, lanes) is not None

    return holds(None, index.constant) and all(holds(term, scale) for term, scale in index.terms)


def is_packed(access: Access, axis: Axis, lanes: int) -> bool:
    """Whether the lanes are a pack: one aligned vector access, wholly inside its buffer or wholly outside."""
    is_whole = not (isinstance(access, Load) and access.checked) or _is_multiple(constant(access.buffer.size), lanes)
    is_plain = isinstance(access, Load) or not (access.guard or access.combine)
    return is_whole and is_plain and access.offset.stride(axis) == 1 and _is_multiple(access.offset - axis.index, lanes)


def straddled(read: Access, axis: Axis, lanes: int) -> tuple[Load, Load, int] | None:
    """For a read that is shifted, as in a stencil: those of the two packs that hold its lanes, and where it starts."""
    if not isinstance(read, Load) or not isinstance(start := read.offset.constant, int) or not (shift := start % lanes):
        return None
    first, second = (load(read.buffer, read.offset + (step - shift), checked=True) for step in (0, lanes))
    return (first, second, shift) if is_packed(first, axis, lanes) and is_packed(second, axis, lanes) else None


def widest_lanes(
    span: Span, accesses: Iterable[Access], most: int, leading: Load | None = None, may_straddle: bool = False
) -> int:
    """The lanes with which all that is contiguous along a span moves in packs. If only some could, none does.

    A `leading` load gets the widest access that there is, even if a pack of wider elements then takes several.
    """
    axis = span.axis
    runs = [x for x in accesses if isinstance(x, Store) or x.offset.stride(axis) in (1, -1)]
    stored = max((estimate(x.buffer.size) for x in runs if isinstance(x, Store)), default=0)
    # Windows that overlap come from the cache, so they may be read singly for the sake of a far larger store.
    runs = [x for x in runs if isinstance(x, Store) or 2 * estimate(x.buffer.size) > stored or is_packed(x, axis, 2)]
    large = [x for x in runs if _SMALLER * estimate(x.buffer.size) >= max(estimate(y.buffer.size) for y in runs)]
    widths = [WIDEST_ACCESS // x.buffer.dtype.itemsize for x in ([leading] if leading and leading in runs else large)]
    lanes = min(most, *widths) if runs else 1
    while lanes > 1:
        divides = _is_multiple(span.count, lanes) and _is_multiple(constant(axis.extent), lanes)
        if divides and all(is_packed(x, axis, lanes) or (may_straddle and straddled(x, axis, lanes)) for x in runs):
            break
        lanes //= 2
    return lanes


def power_below(number: int) -> int:
    """The largest power of two that is at most the number, or 1."""
    return 1 << max(number, 1).bit_length() - 1


def power_above(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()


def processors_to_fill(target: GpuTarget) -> int:
    """The power of two that is nearest to its multiprocessors, since lanes, teams and most sizes are such powers."""
    return power_below(target.processors * 3 // 2)


def by_spacing(spans: Iterable[Span], *offsets: Index) -> list[Span]:
    """Outermost first, by the first offset that tells them apart. An axis that an offset ignores is far apart in it."""
    return sorted(spans, key=lambda span: tuple(-(spacing(x, span.axis) or float("inf")) for x in offsets))


def leading_load(loads: Iterable[Load], spans: Sequence[Span]) -> Load | None:
    """The load that reads the most memory."""
    touched = lambda x: min(volume(span for span in spans if span.axis in x.axes), estimate(x.buffer.size))
    return max(loads, key=lambda x: (touched(x) * x.dtype.itemsize, len(x.axes)), default=None)


def _packed(spans: Sequence[Span], accesses: Iterable[Access], most: int, leading: Load | None) -> tuple[Span, ...]:
    """A reduction's time is that of its `leading` load, so even bytes are read in whole packs."""
    most = min(power_below(most), WIDEST_ACCESS if leading else _MOST_LANES)
    return with_lanes(spans, widest_lanes(spans[-1], accesses, most, leading, may_straddle=True)) if spans else ()


@memoized
def teams(stage: Stage, threads: int, is_one_block: bool, processors: int = 1) -> Teams:
    """Threads take lanes and teams stay small, as far as that leaves work for the whole GPU, or for the one block."""
    wanted, stored = threads if is_one_block else processors * _BUSY_THREADS, stage.stores[0].offset
    most_lanes = stage.iterations * (1 if is_one_block else 4) // wanted
    inner = [x for x in stage.loads if any(span.axis in x.axes for span in stage.reduced)]
    leading = leading_load(inner, stage.spans + stage.reduced)
    offsets = [leading.offset, stored] if leading else [stored]
    spans, reduced = tuple(by_spacing(stage.spans, *offsets)), tuple(by_spacing(stage.reduced, *offsets))

    if running := running_totals(stage):  # One thread goes along each line, in order.
        reduced = tuple(by_spacing(stage.reduced, running[0].step))
        return Teams(spans, _packed(reduced, inner, _MOST_LANES, leading), 1, 1)

    nearest_first = by_spacing(stage.reduced + stage.spans, offsets[0])[::-1]
    is_along = not spans or (nearest_first[0] in reduced and volume(reduced[-1:]) >= _SHORTEST_RUN)
    if is_along:
        reduced = _packed(reduced, inner, min(most_lanes, volume(reduced) // _SHORTEST_RUN), leading)
        team, largest = min(power_below(packs(reduced[-1:]) // 2), WARP), threads
    else:
        shares_lanes = all(spans[-1].axis in reduction.axes for reduction in stage.reductions)
        if shares_lanes and not stage.ordered and spans[-1].axis not in stage.counting:
            spans = _packed(spans, [*stage.loads, *stage.stores], most_lanes, leading)
        # Threads that lie side by side read whole cache lines: along the spans, or if they are short, with their teams.
        run = packs(takewhile(lambda span: span not in reduced, nearest_first)) // spans[-1].lanes
        # Few terms, such as partial sums, wait for latency alone. Whole sectors serve them, and leave larger teams.
        line = _SECTOR if stage.iterations <= _CACHED_TERMS and not is_one_block else WARP
        largest = threads // min(
            line // min(spans[-1].lanes, _MOST_LANES), power_above(run if run > 1 else packs(spans))
        )
        team = largest if 1 < run < _SHORTEST_RUN and packs(reduced) >= 2 * largest else 1
    most_turns = min(_MOST_TURNS * max(len(stage.reductions) // _USUAL_TOTALS, 1), LONGEST_CHAIN)
    while team < largest and (turns := packs(reduced) // team) >= 2 * _FEWEST_TURNS:
        if packs(spans) * team >= wanted and turns <= most_turns:
            break
        team *= 2
    return Teams(spans, reduced, team, 1 if is_along or team == 1 else threads // team)


def partial_terms(stage: Stage, processors: int) -> int | None:
    """Splits a reduction that would leave most of the GPU idle, or whose threads' sums would lose accuracy."""
    dealt = teams(stage, THREADS, False, processors)
    to_fill = min(processors * _BUSY_THREADS // (packs(dealt.spans) * dealt.team), dealt.turns // (2 * _FEWEST_TURNS))
    if to_fill >= 4 and not dealt.spans:  # Once a total takes two kernels, each multiprocessor gets a part of it.
        to_fill = max(to_fill, min(2 * processors, dealt.turns))
    parts = max(to_fill if to_fill >= 4 else 1, -(-dealt.turns // LONGEST_CHAIN))  # A second kernel must be worth it.
    return volume(stage.reduced) // parts if parts > 1 else None


def scratch_room(stages: Iterable[Stage], threads: int) -> int:
    """The bytes of shared memory left for scratch, once each thread has room for a partial result of each dtype."""
    combined = {total.dtype for stage in stages for total in stage.reductions}
    return min(_SCRATCH_BYTES, _SHARED_BYTES - threads * sum(max(dtype.itemsize, 4) for dtype in combined))


def packed_scatter(stage: Stage, target: GpuTarget) -> tuple[tuple[Span, ...], ThreadNest] | None:
    """As `spread`, for a scatter whose windows have rows of whole packs. From sm_90 on, float32 is added in packs."""
    (store, *others), spans = stage.stores, by_spacing(stage.spans, stage.stores[0].offset)
    adds_packs = (store.combine, store.buffer.dtype) == ("add", FLOAT32) and target.architecture >= 90
    if not stage.ordered or others or stage.reduced or (store.combine and not adds_packs):
        return None
    if (axis := spans[-1].axis) in stage.ordered | stage.counting or (store.guard and axis in store.guard.axes):
        return None
    most = _MOST_LANES if target.is_forced else stage.iterations * 4 // (target.processors * _BUSY_THREADS)
    packed = _packed(spans, [*stage.loads, replace(store, combine=None, guard=None)], most, None)
    if packed[-1].lanes == 1:
        return None
    blocks = tiles(positions(packed), THREADS)
    return (blocks,) if blocks else (), ThreadNest(packed, stage.stores, 1, 1, blocks.axis if blocks else None, True)


def spread(stage: Stage, threads: int, is_one_block: bool, processors: int = 1) -> tuple[tuple[Span, ...], ThreadNest]:
    """The tasks, and the statement for each."""
    spans, reduced, team, step = teams(stage, threads, is_one_block, processors)
    blocks = None if is_one_block else tiles(positions(spans), threads // team)
    stores = stage.substitute({}, spans, reduced).stores
    statement = ThreadNest(spans, stores, team, step, blocks.axis if blocks else None, bool(stage.ordered))
    is_sparse = 2 * packs(spans) * team <= processors * _BUSY_THREADS and packs(reduced) >= 2 * _FEWEST_TURNS * team
    return (blocks,) if blocks else (), replace(statement, is_sparse=is_sparse and not is_one_block)
