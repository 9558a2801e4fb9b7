"""Scatter-adds on the CPU, which pay for a wider accumulator only in a call where many indices collide."""

from __future__ import annotations

from collections.abc import Sequence

from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete, scalar
from fjax.compiler.ir import ArrayType, Program, all_equations
from fjax.compiler.passes.simplify import simplify
from fjax.compiler.primitive import Operation, Primitive, without
from fjax.compiler.primitives import elementwise, reductions, views
from fjax.compiler.primitives.calls import Cond
from fjax.compiler.primitives.contractions import Materialize
from fjax.compiler.primitives.indexing import LONGEST_FLOAT32_SUM, Scatter
from fjax.compiler.symbolic.dims import Shape, at_most, estimate, product
from fjax.compiler.tracing import FlatFunction, ProgramTrace, evaluate, retrace, trace_closed

_LEAST_BUCKETS = 4096  # Their counts stay in the first cache.
_MEAN_BUCKET = LONGEST_FLOAT32_SUM // 16  # So that only a popular element fills one.
_NARROW_ROW = 2  # Up to this many elements for each index, counting costs as much as adding in float64.
_CHEAP_COST, _DEEPEST_RECIPE = 4, 8  # Bound the steps that a branch repeats: the cost of each, and their depth.
_MULTIPLIER = 0x9E3779B1  # Odd, so that neighbouring rows fall in different buckets.


def _is_crowded(scatter: Scatter, shape: Shape, indices: Sequence[Array]) -> Array:
    """1 if too many windows may start at one place, and otherwise 0. It counts hashes, so its cost ignores x's size."""
    buckets = max(_LEAST_BUCKETS, 1 << (estimate(indices[0].size) // _MEAN_BUCKET).bit_length())
    hashes: Array = scalar(0, dtypes.UINT32)
    for start in scatter.clamped(shape, indices) if scatter.clamps else indices:
        hashes = hashes * _MULTIPLIER + elementwise.convert(start, dtypes.UINT32)
    places = elementwise.convert(hashes & (buckets - 1), dtypes.INT32)
    dtype = dtypes.INT32 if at_most(places.size, 2**31 - 1) else dtypes.INT64
    ones = views.full((*places.shape, 1), 1, dtype)
    counts = Scatter("add", (0,), (1,), clamps=True)(views.full((buckets,), 0, dtype), ones, places)
    fullest = reductions.reduce("max", counts, [0])
    return elementwise.convert(elementwise.lt(scalar(LONGEST_FLOAT32_SUM, dtype), fullest), dtypes.INT32)


def _is_worth_counting(scatter: Scatter, x: Array, windows: int) -> bool:
    rows, width = estimate(scatter.rows(x.shape)), estimate(product(without(x.shape, scatter.axes)))
    is_dense = windows >= rows * (1 if width <= _NARROW_ROW else LONGEST_FLOAT32_SUM)
    return x.dtype == dtypes.FLOAT32 and set(scatter.sizes) == {1} and not is_dense


def _widened(scatter: Scatter, types: Sequence[ArrayType]) -> Program:
    return simplify(trace_closed(lambda *operands: [scatter.widened(*operands)], types), kept=(Scatter,))


def _is_narrow(primitive: Primitive, types: Sequence[ArrayType]) -> bool:
    return isinstance(primitive, Scatter) and primitive.accumulator(types[0].dtype, types[2].size) != types[0].dtype


def _is_cheap(primitive: Primitive, types: Sequence[ArrayType]) -> bool:
    if not isinstance(primitive, Operation) or isinstance(primitive, Scatter | Materialize | views.Uninitialized):
        return False
    return primitive.cost <= _CHEAP_COST and not primitive.reduced_shape(types)


class _Widening(ProgramTrace):
    def __init__(self) -> None:
        super().__init__("the optimiser")
        self._cheap: dict[int, tuple[Array, Primitive, Sequence[Array]]] = {}  # By the id of the result.

    def process(self, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
        types = [x.type for x in operands]
        if isinstance(primitive, Scatter) and _is_narrow(primitive, types):
            if _is_worth_counting(primitive, operands[0], estimate(types[2].size)):
                return self._branch(primitive, *operands)
            return evaluate(_widened(primitive, types), operands)
        results = self.record(primitive.map_programs(widen_crowded_sums), operands)
        if _is_cheap(primitive, types):
            self._cheap[id(results[0])] = results[0], primitive, operands
        return results

    def _recipe(self, values: Array, most: int) -> tuple[list[Array], list[tuple[Array, Primitive, Sequence[Array]]]]:
        """The last cheap steps that made the values, in order, and what those read."""
        leaves, steps, seen = list[Array](), [], set[int]()

        def visit(x: Array, depth: int) -> None:
            if id(x) not in seen and type(x) is not Concrete:
                seen.add(id(x))
                if depth and (step := self._cheap.get(id(x))):
                    for operand in step[2]:
                        visit(operand, depth - 1)
                    steps.append(step)
                else:
                    leaves.append(x)

        visit(values, most)
        return leaves, steps

    def _branch(self, scatter: Scatter, x: Array, values: Array, *indices: Array) -> list[Array]:
        """A branch's operands are stored. So each branch rematerialises the values, which fuse with its scatter."""
        leaves, steps = self._recipe(values, _DEEPEST_RECIPE)
        if any(id(leaf) in self._cheap for leaf in leaves):  # It is cut short somewhere, so best where least is stored.
            recipes = [self._recipe(values, depth) for depth in range(_DEEPEST_RECIPE, -1, -1)]
            leaves, steps = min(recipes, key=lambda each: sum(estimate(x.size) * x.dtype.itemsize for x in each[0]))
        operands = list({id(each): each for each in (x, *indices, *leaves)}.values())

        def branch(add: FlatFunction) -> Program:
            def run(*inputs: Array) -> Sequence[Array]:
                inside = dict(zip(map(id, operands), inputs))
                for result, primitive, reads in steps:
                    (inside[id(result)],) = primitive.bind(*(inside.get(id(each), each) for each in reads))
                return add(*(inside.get(id(each), each) for each in (x, values, *indices)))

            return trace_closed(run, [each.type for each in operands])

        wide = _widened(scatter, [each.type for each in (x, values, *indices)])
        test = trace_closed(lambda *starts: [_is_crowded(scatter, x.shape, starts)], [i.type for i in indices])
        (is_crowded,) = evaluate(simplify(test), indices)
        choice = Cond((branch(scatter.bind), branch(lambda *each: evaluate(wide, each))))
        return self.record(choice, [is_crowded, *operands])


def widen_crowded_sums(program: Program) -> Program:
    scatters = (e for e in all_equations(program) if isinstance(e.primitive, Scatter))
    is_needed = any(_is_narrow(e.primitive, [x.type for x in e.inputs]) for e in scatters)
    return retrace(program, _Widening()) if is_needed else program
