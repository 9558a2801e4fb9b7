"""Standard attention and its gradient by cuDNN.

cuDNN skips masked tiles, so a NaN behind a mask would not spread as it does in the written-out program. But the causal
mask hides nothing from the last query, nor the first key from any. So a small kernel looks at those rows of the results
and at the statistics. Our own kernels follow, and return at once unless it has found something amiss.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import ml_dtypes

from fjax.backends.cuda.cudnn import frontend
from fjax.backends.cuda.cudnn.calls import LinkedGradient, host_call
from fjax.backends.cuda.launches import HostCall, Pointer
from fjax.backends.cuda.routines import Site
from fjax.backends.cuda.routines.attention.source import THREADS, Source, Tensor, tensors
from fjax.backends.cuda.routines.attention.standard import Standard, standard_attention, with_four_axes
from fjax.backends.cuda.unit import memory_type
from fjax.compiler.dtypes import FLOAT32, INT32
from fjax.compiler.primitives.attention import Attention
from fjax.compiler.schedule.gpu.target import Path

# These follow from published rates, and are not measured.
_FEWEST_PRODUCTS = 2**32  # Of the forward pass. With fewer, the kernels that check cost what cuDNN gains.
_FEWEST_QUERIES = 128  # With fewer, memory bounds it, and our kernels split the keys.
_LARGEST_STATISTIC = 1e4  # Up to here a float32 log-sum-exp gives weights to three digits, and masked scores none.
_MOST_BLOCKS = 512  # Of a kernel that checks. Every block of our own kernels reads a flag of each.


def offer(site: Site) -> None:
    """Has cuDNN do the work if it can and is quicker. Either way, the site is left ready for our own kernels."""
    routine = site.routine
    if isinstance(routine, LinkedGradient):
        count, whole = len(site.types) - routine.borrowed, len(site.types)
        first = replace(site, routine=routine.forward, types=site.types[count:-3], results=site.operands)
        first.views = site.views[count:whole]
        site.types, site.views = site.types[:count], [*site.views[:count], *site.views[whole:]]
        site.routine = replace(routine, borrowed=0)
        if standard := _wanted(first):
            _backward(site, standard, tensors(first)[1][:2])
    elif isinstance(routine, Attention):
        may_move_peak = routine.is_textbook or not routine.keeps_statistics
        if may_move_peak and (standard := _wanted(site)):
            _forward(site, standard)


def _wanted(site: Site) -> Standard | None:
    target = site.target
    if site.is_symbolic or not (found := standard_attention(site)):
        return None
    (*heads, queries, depth), (keys, width) = found.query.shape, found.value.shape[2:]
    products = math.prod(heads) * queries * keys * (depth + width) // (1 + found.is_causal)
    is_faster = products >= _FEWEST_PRODUCTS and queries >= _FEWEST_QUERIES
    is_checkable = products and (queries >= keys or not found.is_causal)
    return found if found.query.dtype.itemsize == 2 and is_checkable and (is_faster or target.is_forced) else None


def _described(x: Tensor) -> tuple[frontend.Tensor, Pointer] | None:
    extent = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.strides))
    is_forwards = all(stride > 0 for n, stride in zip(x.shape, x.strides) if n > 1)
    if not (x.pointer and is_forwards and extent < 2**31):
        return None
    strides = [1]
    for axis in (2, 1, 0):  # One of size 1 gets the stride that it would have if it were packed.
        strides.insert(0, x.strides[axis] if x.shape[axis] > 1 else strides[0] * x.shape[axis + 1])
    pointer = x.pointer._replace(offset=x.pointer.offset + x.start * x.dtype.itemsize, count=extent)
    return frontend.Tensor(x.shape, tuple(strides), x.dtype), pointer


def _statistics(site: Site, standard: Standard) -> Tensor:
    """Each query's log-sum-exp, which cuDNN keeps for the backward pass."""
    batch, heads, queries, _ = standard.query.shape
    pointer = site.temporary(FLOAT32, batch * heads * queries)
    return Tensor(pointer, FLOAT32, (batch, heads, queries, 1), 0, (heads * queries, queries, 1, 1))


def _is_matrix(x: Tensor, like: Tensor) -> bool:
    return (x.shape, x.dtype, x.strides[3]) == (like.shape, like.dtype, 1) and x.is_packed


def _call(site: Site, operation: str, given: Sequence[Tensor], count: int, **options: object) -> HostCall | None:
    """The last `count` tensors are results."""
    if len(described := list(filter(None, map(_described, given)))) < len(given):
        return None
    layouts, pointers = zip(*described)
    case = frontend.Case(operation, layouts[:-count], layouts[-count:], tuple(options.items()))
    room = site.target.cudnn_workspace(Path.CUDNN_ATTENTION, case)
    return None if room is None else host_call(site, Path.CUDNN_ATTENTION, case, pointers, room)


class _Kernel:
    """Runs through the queries, and through the elements of the rows that it checks."""

    def __init__(self, site: Site, standard: Standard, statistics: Tensor) -> None:
        self.out, self.standard, self.statistics = Source(site), standard, statistics
        self.blocks = min(-(-math.prod(statistics.shape) // THREADS), _MOST_BLOCKS)

    def _for_each(self, shape: Sequence[int], *lines: str) -> None:
        batch, heads, count = shape
        first, step = f"blockIdx.x * {THREADS} + threadIdx.x", self.blocks * THREADS
        with self.out.scope(f"for (u32 at = {first}; at < {batch * heads * count}; at += {step})"):
            self.out.name_heads(f"at / {count}", (batch, heads))
            self.out(f"const i64 i = at % {count};", *lines)

    def for_each_query(self, *lines: str) -> None:
        self._for_each(self.statistics.shape[:3], *lines)

    def of_query(self, x: Tensor, is_written: bool = False) -> str:
        return f"({self.out.at_head(x, 2, is_written)})[i * {x.strides[2]}]"

    def check(self, *rows: tuple[Tensor, int]) -> None:
        """Launches it, and sets the site's condition. Scores that overflow the program's dtype are amiss too."""
        most = min(_LARGEST_STATISTIC, float(ml_dtypes.finfo(self.standard.query.dtype).max) * self.standard.scale / 2)
        self.out("bool is_amiss = false;")
        self.for_each_query(f"is_amiss |= !(fabsf({self.of_query(self.statistics)}) < {most});")
        for x, row in rows:
            element = f"widen(({self.out.at_head(x, 2)})[{row * x.strides[2]} + i])"
            self._for_each((*x.shape[:2], x.width), f"is_amiss |= !(fabsf({element}) < infinity<float>());")
        site = self.out.site
        site.condition = site.temporary(INT32, self.blocks)  # Each block has a flag, so none needs clearing first.
        self.out(
            "is_amiss = __syncthreads_or(is_amiss);",
            f"if (threadIdx.x == 0) {self.out.pointer(site.condition, is_written=True)}[blockIdx.x] = is_amiss;",
        )
        self.out.launch("attention_check", self.blocks)


def _by_query(x: Tensor, standard: Standard) -> Tensor:
    found = with_four_axes(x._replace(shape=(*x.shape, 1), strides=(*x.strides, 0)), standard.batch_axes)
    assert found, "the statistics are row-major"
    return found


def _forward(site: Site, standard: Standard) -> None:
    scale, is_causal, query, key, value, result, _ = standard
    if result.dtype != query.dtype or not all(_is_matrix(x, x) for x in (query, key, value, result)):
        return
    statistics, options = _statistics(site, standard), {"attn_scale": scale, "use_causal_mask": is_causal}
    if not (call := _call(site, "sdpa", [query, key, value, result, statistics], 2, generate_stats=True, **options)):
        return
    site.commands.append(call)
    after = _Kernel(site, standard, statistics)
    if site.routine.keeps_statistics:  # The program may round the peak, so it is rounded here, and the total makes up.
        peak, total = (after.of_query(_by_query(x, standard), is_written=True) for x in tensors(site)[1][:2])
        after.for_each_query(
            f"const float exact = {after.of_query(statistics)}, peak = rounded<{memory_type(query.dtype)}>(exact);",
            f"{peak} = peak, {total} = expf(exact - peak);",
        )
    after.check((result, query.shape[2] - 1))


def _backward(site: Site, standard: Standard, kept: Sequence[Tensor]) -> None:
    """It takes all three gradients or none, and no grouped heads, whose gradients our program adds up itself."""
    scale, is_causal, query, key, value, result, batch_axes = standard
    routine, (operands, results) = site.routine, tensors(site)
    sums = {(how.over_keys, how.matrix): x for how, x in zip(routine.wanted, results)}
    scored = [pair for pair in routine.products if (True, pair[1]) in sums]
    if len(scored) != 1 or len(routine.products) != 2 or len(results) != 3 or key.shape[1] != query.shape[1]:
        return
    ((q, k),), ((cotangent, _),) = scored, set(routine.products) - set(scored)
    if sums.keys() != {(True, k), (False, q), (False, cotangent)}:
        return
    found = [
        with_four_axes(x, batch_axes)
        for x in (operands[cotangent], sums[True, k], sums[False, q], sums[False, cotangent])
    ]
    given = [query, key, value, result, *filter(None, found)]
    likes = [query, key, value, result._replace(dtype=query.dtype), result, query, key, value]
    if len(given) < len(likes) or not all(map(_is_matrix, given, likes)):
        return
    statistics, options = _statistics(site, standard), {"attn_scale": scale, "use_causal_mask": is_causal}
    everything = [*given[:5], statistics, *given[5:]]
    if not (call := _call(site, "sdpa_backward", everything, 3, use_deterministic_algorithm=True, **options)):
        return
    before, after = (_Kernel(site, standard, statistics) for _ in range(2))
    peak, total = (before.of_query(_by_query(x, standard)) for x in kept)
    before.for_each_query(f"{before.of_query(statistics, is_written=True)} = {peak} + logf({total});")
    before.out.launch("attention_statistics", before.blocks)
    site.commands.append(call)
    after.check((given[5], query.shape[2] - 1), (given[6], 0), (given[7], 0))
