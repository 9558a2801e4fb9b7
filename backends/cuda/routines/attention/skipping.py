"""Finds the cells of scores that can be skipped, whatever the mask is made of, with no result changed.

One small kernel measures the operands, cell by cell. Each block then runs the score function on those intervals. So a
mask may be an array, a comparison of positions or a large negative bias, and a NaN that it hides still spreads.
"""

import math
from collections.abc import Mapping, Sequence

from fjax.backends.cuda.routines import Site
from fjax.backends.cuda.routines.attention.functions import print_intervals
from fjax.backends.cuda.routines.attention.source import THREADS, Source, Tensor
from fjax.backends.cuda.unit import memory_type
from fjax.compiler import dtypes
from fjax.compiler.expr import Apply, Const, const, walk
from fjax.compiler.index import Expr
from fjax.compiler.lists import cut
from fjax.compiler.primitives.attention import Attention, OverScores
from fjax.compiler.schedule.gpu.attention import CELL, MOST_CELLS, WARPS
from fjax.compiler.symbolic.dims import row_major_strides, static

_FEWEST_QUERIES, _FEWEST_KEYS = 128, 256  # With fewer, measuring reads as much as skipping could save.
_NEGLIGIBLE = -5000  # A cell of scores below this is left for last, by when the rows' peaks nearly always rule it out.

Measures = Mapping[int, Tensor]  # By operand: an interval for each of its heads and cells, in two floats.


def _depending(roots: Sequence[Expr], inputs: Sequence[Expr]) -> dict[Expr, None]:
    found = dict.fromkeys(inputs)
    for node in walk(roots):
        if any(child in found for child in node.children):
            found[node] = None
    return found


def _is_sum(node: Expr) -> bool:
    return isinstance(node, Apply) and node.name in ("add", "sub")


def usual_values(roots: Sequence[Expr], products: Sequence[Expr], by_key: Sequence[Expr]) -> dict[Expr, Const]:
    """What masks are away from their edges. In a cell where that is proved, they are neither read nor computed."""
    scores, masks = _depending(roots, products), _depending(roots, by_key)
    conditions, biases = dict[Expr, Const](), dict[Expr, Const]()
    for node in scores:
        others = [child for child in node.children if child in masks and child not in scores]
        if isinstance(node, Apply) and node.name == "select" and node.children[0] in others:
            conditions.setdefault(node.children[0], const(node.children[1] in scores, dtypes.BOOL))
        elif _is_sum(node) and others:
            biases[others[0]] = const(0, node.dtype)
    return conditions or biases  # A bias beside a condition is seldom a mask.


def measure(site: Site, operands: Sequence[Tensor], inputs: Sequence[Expr], roots: Sequence[Expr]) -> Measures | None:
    """None, if nothing is to be skipped, or if the kernels only stand by for a library."""
    routine: OverScores = site.routine
    shape, count = static(routine.shape), routine.matrix_count(len(operands))
    is_long = site.target.is_forced or (shape[-2] >= _FEWEST_QUERIES and shape[-1] >= _FEWEST_KEYS)
    if site.condition or not (is_long and 0 not in shape and any(extra.strides[-1] for extra in operands[count:])):
        return None
    chosen = set(range(count))
    # A mask that is added hides a product only if that is known to be small. One that selects hides any.
    if isinstance(routine, Attention) and not any(map(_is_sum, _depending(roots, inputs[: len(routine.products)]))):
        chosen = {how.matrix for how in routine.sums if how.matrix is not None}
    for number, extra in enumerate(operands[count:], count):
        is_bias = extra.dtype.itemsize > 1 and len(shape) > 2 and extra.shape == shape  # As dear to measure as to use.
        chosen.update([number] if extra.pointer and any(extra.strides[-2:]) and not is_bias else ())

    site.unit.include("attention/intervals")
    out, measures, first = Source(site), {}, 0
    out(f"const i64 warp = blockIdx.x * (i64){WARPS} + threadIdx.x / 32;")
    for number in sorted(chosen):
        x = operands[number]
        sizes = [size if stride else 1 for size, stride in zip(x.shape, x.strides)]
        cells = (*sizes[:-2], -(-sizes[-2] // CELL), 1 if number < count else -(-sizes[-1] // CELL))
        strides = tuple(2 * n if size > 1 else 0 for n, size in zip(static(row_major_strides(cells)), cells))
        pointer = site.temporary(dtypes.FLOAT32, 2 * math.prod(cells))
        measures[number] = Tensor(pointer, dtypes.FLOAT32, cells, 0, strides)
        start, size = (out.number(n, "i64") for n in (first, math.prod(cells)))
        with out.scope(f"if (const i64 cell = warp - {start}; 0 <= cell && cell < {size})"):
            down, across = (out.number(n, "u32") for n in cells[-2:])
            out(f"const int top = cell / {across} % {down} * CELL, left = cell % {across} * CELL;")
            out.name_heads(f"cell / {across} / {down}", cells[:-2])
            line_step, step = (out.number(n, "i64") for n in x.strides[-2:])
            if number < count:
                pack, most, width = 16 // x.dtype.itemsize if x.is_packed else 1, x.width, str(x.width)
            else:
                pack, most, width = 1, CELL if x.strides[-1] else 1, f"{out.number(sizes[-1])} - left"
            out(
                f"const {memory_type(x.dtype)}* const head = {out.at_head(x, len(cells) - 2)};",
                f"const int lines = min({out.number(sizes[-2])} - top, CELL);",
                f"Interval* const to = (Interval*){out.pointer(pointer, is_written=True)} + cell;",
                f"measure_cell<{pack}, {most}>(to, head, top, lines, {line_step}, left, {width}, {step});",
            )
        first += math.prod(cells)
    out.launch("attention_bounds", -(-first // WARPS))
    return measures


def print_live_cells(
    out: Source,
    measures: Measures,
    operands: Sequence[Tensor],
    inputs: Sequence[Expr],
    roots: Sequence[Expr],
    usual: Mapping[Expr, Const],
    multiplied: Sequence[int],
    over_keys: bool,
) -> None:
    """Sets the block's bits in `live` and `usual`, and for an `Attention`, each warp's bound on what is `hidden`."""
    routine: OverScores = out.site.routine
    heads, count = len(routine.shape) - 2, routine.matrix_count(len(operands))
    sides = [("top", "bottom"), ("left", "right")][:: 1 if over_keys else -1]  # The first and last query, and key.

    def measured(number: int, *ends: tuple[str, str]) -> str | None:
        if (x := measures.get(number)) is None:
            return None
        steps = [(end, out.number(stride, "i64")) for end, stride in zip(ends, x.strides[-2:]) if stride]
        start = out.at_head(x, heads)  # A block has two cells of rows at most.
        corners = (start + "".join(f" + (i64)({end[n]} / CELL) * {step}" for end, step in steps) for n in (0, 1))
        return f"hull({', '.join(f'*(const Interval*)({corner})' for corner in corners)})"

    def product(query: int, key: int) -> str | None:
        left, right = measured(query, sides[0]), measured(key, sides[1])
        return f"interval_dot({left}, {right}, {operands[query].width})" if left and right else None

    def extra(number: int) -> str | None:
        x = operands[number]
        if x.pointer:
            return measured(number, *sides) if any(x.strides[-2:]) else f"exactly(widen(*extra{number}))"
        steps = (f"{out.number(step, 'i64')}, {first}, {last}" for step, (first, last) in zip(x.strides[-2:], sides))
        return f"interval_of_positions(extra{number}, {', '.join(steps)})"

    is_softmax = isinstance(routine, Attention)
    out(f"u32 *const live = dynamic_shared<u32>(0), *const usual = live + {MOST_CELLS // 32};")
    if is_softmax:
        out(f"float* const hidden = dynamic_shared<float>({MOST_CELLS // 4});", "float bound = -infinity<float>();")
    with out.scope(f"for (int cell = threadIdx.x; cell / 32 * 32 * CELL < end - first; cell += {THREADS})", unroll="1"):
        out("const int left = first + cell * CELL, right = min(left + CELL, end) - 1;")
        out("bool is_live = false, is_usual = false;")
        with out.scope("if (left < end)"):
            texts = [*(product(*pair) for pair in routine.products), *map(extra, range(count, len(operands)))]
            results, masks = cut(print_intervals(out, [*roots, *usual], dict(zip(inputs, texts))), len(roots))
            tests = [f"{results[0]}.high < {_NEGLIGIBLE}"] if is_softmax else [f"is_only({x}, 0)" for x in results]
            tests += [f"is_finite({measured(number, ('left', 'right'))})" for number in multiplied]
            out(f"is_live = !({' && '.join(tests)});")
            out(*[f"if (!is_live) bound = fmaxf(bound, {results[0]}.high);"] * is_softmax)
            tests = [f"is_only({mask}, {int(x.value)})" for mask, x in zip(masks, usual.values())]
            out(f"is_usual = {' && '.join(tests) or 'false'};")
        out("set_bits(live, cell, is_live), set_bits(usual, cell, is_usual);")
    if is_softmax:
        out("for (int gap = 16; gap; gap /= 2) bound = fmaxf(bound, __shfl_xor_sync(FULL_WARP, bound, gap));")
        out("if (threadIdx.x % 32 == 0) hidden[threadIdx.x / 32] = bound;")
    out("__syncthreads();")
