"""Writes one rank's program: each equation on pieces, with messages where neighbours are split differently."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile

from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete
from fjax.compiler.errors import Source
from fjax.compiler.ir import Atom, Equation, Literal, Program, reader_counts
from fjax.compiler.partition.crossing import widened
from fjax.compiler.partition.factors import Choice, Rule
from fjax.compiler.partition.grid import Axes, Split, whole
from fjax.compiler.partition.loops import SPARE_BYTES, Loop, accumulators, bind_hoisted, bytes_of, carry_positions
from fjax.compiler.partition.manual import Manual
from fjax.compiler.partition.pieces import Piece, on_pieces
from fjax.compiler.partition.propagation import Propagation
from fjax.compiler.partition.resharding import as_partial, reshard
from fjax.compiler.primitive import replaced
from fjax.compiler.primitives import elementwise, ranks, views
from fjax.compiler.primitives.callbacks import EffectfulCallback
from fjax.compiler.primitives.calls import Cond
from fjax.compiler.primitives.checkpoint import Barrier
from fjax.compiler.primitives.loops import Scan, While
from fjax.compiler.primitives.reductions import Reduce
from fjax.compiler.primitives.transfer import Transfer
from fjax.compiler.symbolic.dims import estimate
from fjax.compiler.tracing import ProgramTrace, close, keeping_sources, state, trace_closed

# Of gathered values that wait for another reader. Without a bound, each rank would hold all of a model's weights
# until the backward pass. A small model is still gathered only once.
KEPT_BYTES = 16 << 20

Finish = Callable[["Writer"], Sequence[Array]]


@contextmanager
def _at(source: Source | None) -> Iterator[None]:
    with keeping_sources():
        state.source = source
        yield


def _exponent_of_two(atom: Atom) -> float:
    """NaN, unless it is a constant power of two."""
    if not isinstance(atom, Literal) or atom.type.shape or dtypes.kind(atom.type.dtype) != "f":
        return math.nan
    fraction, exponent = math.frexp(float(atom.value))
    return exponent - 1 if abs(fraction) == 0.5 else math.nan


def _summands(equation: Equation) -> Sequence[Atom]:
    """The operands that it is linear in, if applying it to each term of a sum neither adds rounding nor makes a NaN."""
    match equation.primitive, equation.inputs:
        case (views.Reshape() | views.Transpose() | views.Slice() | views.Flip(), operands):
            return operands
        case (elementwise.Add() | elementwise.Sub() | elementwise.Neg(), operands):
            return operands
        case (_, (x, *_)) if x.type.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16):  # Its terms are not yet rounded.
            return []
        case (Reduce("add"), operands):
            return operands
        case (elementwise.Mul(), (x, scale)) if _exponent_of_two(scale) <= 0:  # A term that grows might overflow.
            return [x]
        case (elementwise.Div(), (x, scale)) if _exponent_of_two(scale) >= 0:
            return [x]
    return []


class Writer:
    """Writes one program or sub-program. Ranks along the axes `manual` hold unrelated values."""

    def __init__(self, found: Propagation, program: Program, manual: Axes) -> None:
        self.found, self.grid, self.program, self.manual = found, found.grid, program, manual
        self.trace, self.readers = ProgramTrace("the partitioner"), reader_counts(program)
        self.pieces: dict[Atom, Piece] = {}
        # In a loop's body, the carries that may stay partial until it ends, by their next values; and what is added.
        self.accumulators: dict[Atom, Atom] = {}
        self.terms: dict[Atom, Piece] = {}
        self._versions = defaultdict[Atom, dict[Split, Array]](dict)
        self._gathered: dict[tuple[Atom, Split], int] = {}  # The bytes of such versions, in order of their last use.
        self._born: dict[Atom, int] = {}  # For a partial sum, how many equations had been written when it was made.
        self._inserted = defaultdict[int, list[Equation]](list)

    def write(self, splits: Sequence[Split], finish: Finish) -> Program:
        program = self.program
        inputs = [self.trace.new_input(type) for type in map(self.grid.piece_type, program.input_types, splits)]
        self.pieces.update(zip(program.inputs, map(Piece, inputs, splits)))
        with self.trace:
            for equation in program.equations:
                if not (equation.outputs and self._is_deferred(equation.outputs[0])):
                    with _at(equation.source):
                        self.pieces.update(zip(equation.outputs, self._apply(equation), strict=True))
                    self._born |= dict.fromkeys(equation.outputs, len(self.trace.equations))
            outputs = finish(self)
            written = [*self.trace.equations, None]
            self.trace.equations = [x for n, own in enumerate(written) for x in (*self._inserted.get(n, ()), own) if x]
            return close(self.trace.finish(inputs, outputs))

    def _is_deferred(self, atom: Atom) -> bool:
        """Whether each reader makes the piece that it needs, which is cheaper than sending it."""
        equation = self.found.definitions.get(atom)
        return atom in self.found.recipes or (equation is not None and isinstance(equation.primitive, views.Broadcast))

    def read(self, atom: Atom, split: Split) -> Array:
        """This rank's piece of a value, under a split."""
        versions = self._versions[atom]
        if (atom, split) in self._gathered:
            self._gathered[atom, split] = self._gathered.pop((atom, split))
        if split in versions:
            return versions[split]
        if isinstance(atom, Literal):
            piece = Piece(Concrete(atom.value, atom.type), whole(atom.type.ndim))
        elif self._is_deferred(atom):
            equation = self.found.definitions[atom]
            choice = self.found.choice(equation)
            assert choice is not None
            with _at(equation.source):
                (piece,) = self._compute(equation, choice[0], self.found.shares(choice[0], len(equation.inputs), split))
        else:
            piece = self._summed(atom, split)
            covers = lambda held: all(a == b[: len(a)] for a, b in zip(held, split))
            if not covers(piece.split) and (held := next(filter(covers, versions), None)) is not None:
                piece = Piece(versions[held], held)
        array = reshard(piece.array, self.grid, piece.split, split, shape=atom.type.shape)
        versions[split] = elementwise.convert(array, atom.type.dtype, atom.type.weak)
        if estimate(array.size) > estimate(piece.array.size):
            self._keep(atom, split)
        return versions[split]

    def _keep(self, atom: Atom, split: Split) -> None:
        """Makes room for a gathered value. A later reader of one that is forgotten gathers it again."""
        self._gathered[atom, split] = estimate(self._versions[atom][split].size) * atom.type.dtype.itemsize
        while len(self._gathered) > 2 and sum(self._gathered.values()) > KEPT_BYTES:
            oldest, held = next(iter(self._gathered))
            del self._gathered[oldest, held], self._versions[oldest][held]

    def result(self, atom: Atom, split: Split) -> Array:
        """`read`, with any message on the line that computed the value."""
        with _at(self.found.definitions[atom].source if atom in self.found.definitions else state.source):
            return self.read(atom, split)

    def _summed(self, atom: Atom, wanted: Split) -> Piece:
        """A partial sum is finished right where it was made, since its terms may be much larger than its pieces."""
        array, split, partial, _ = piece = self.pieces[atom]
        if not partial:
            return piece
        wanted, start = wanted if self.readers[atom] == 1 else self.found.split(atom), len(self.trace.equations)
        with _at(self.found.definitions[atom].source):
            array = reshard(array, self.grid, split, wanted, partial, atom.type.shape)
            self.pieces[atom] = Piece(elementwise.convert(array, atom.type.dtype, atom.type.weak), wanted)
        self._inserted[self._born[atom]] += self.trace.equations[start:]
        del self.trace.equations[start:]
        return self.pieces[atom]

    def _unfinished(self, atom: Atom) -> Piece | None:
        """Its piece, if that is a partial sum which nothing else reads."""
        piece = self.pieces.get(atom)
        return piece if piece and piece.partial and self.readers[atom] == 1 else None

    def _held(self, atom: Atom, inner: Atom) -> Split:
        """The split in which to hand a value to a sub-program, as its input `inner`: if possible, the one it has."""
        piece = self.pieces.get(atom)
        if piece is None or piece.partial:
            return self.found.split(inner)
        return piece.split[atom.type.ndim - inner.type.ndim :]

    def _is_whole(self, atom: Atom, axis: int, axes: Axes) -> bool:
        """Whether the ranks along these axes each have all of an array's axis, or can make it."""
        if (piece := self.pieces.get(atom)) is None:
            return isinstance(atom, Literal) or atom in self.found.recipes
        return not piece.split[axis] and set(axes).isdisjoint(sum(piece.split, piece.partial))

    def _compute(self, equation: Equation, rule: Rule, chosen: Choice) -> list[Piece]:
        chosen = rule.feasible(chosen, self.grid)
        splits = rule.splits(chosen, self.grid)[: len(equation.inputs)]
        for array, axis in (place for factor in rule.factors if factor.crosses for place in factor.places[:-1]):
            if self._is_whole(equation.inputs[array], axis, splits[array][axis]):
                splits[array] = replaced(splits[array], [axis], [()])  # Each rank has what it would be sent.
        operands = list(map(self.read, equation.inputs, splits))
        return on_pieces(equation.primitive, operands, rule, chosen, self.grid)

    def _keep_partial(self, equation: Equation, rule: Rule, chosen: Choice) -> Piece | None:
        """The result, if the equation can be applied to the terms of partial sums."""
        summands = _summands(equation)
        if (total := self.accumulators.get(equation.outputs[0])) is not None:
            term, old = self._unfinished(summands[summands[0] is total]), self.pieces[total]
            if term and term.array.dtype == old.array.dtype and len(term.split) == len(old.split):
                self.terms[total] = term
                if term.split == old.split:
                    return term._replace(array=elementwise.add(old.array, term.array))
        terms = list(filter(None, map(self._unfinished, summands)))
        if not terms or len(terms) != len(summands) or len({frozenset(term.partial) for term in terms}) > 1:
            return None
        partial, is_picked = terms[0].partial, any(term.is_picked for term in terms)
        is_arithmetic = isinstance(equation.primitive, elementwise.Add | elementwise.Sub | elementwise.Neg)
        if is_picked and is_arithmetic and dtypes.kind(terms[0].array.dtype) in "fc":
            return None  # `(x[0] - x[-1]) + x[1]` must round in that order, and a zero must keep its sign.
        chosen = rule.feasible(tuple(tuple(takewhile(lambda x: x not in partial, axes)) for axes in chosen), self.grid)
        if any(term.split != split for term, split in zip(terms, rule.splits(chosen, self.grid))):
            return None
        operands = [*(term.array for term in terms), *(self.read(x, ()) for x in equation.inputs[len(terms) :])]
        (piece,) = on_pieces(equation.primitive, list(map(widened, operands)), rule, chosen, self.grid)
        return piece._replace(partial=partial + piece.partial, is_picked=is_picked)

    def _apply(self, equation: Equation) -> Sequence[Piece]:
        primitive, inputs, outputs, _ = equation
        found = self.found
        if (choice := found.choice(equation)) is not None:
            kept = self._keep_partial(equation, *choice)
            return [kept] if kept else self._compute(equation, *choice)
        match primitive:
            case Manual():
                coarse = found.coarse
                splits = [coarse.coarsen(found.all_axes(var), var.type.shape) for var in found.wished[id(equation)]]
                pieces = [self.read(x, found.refine(split)) for x, split in zip(inputs, splits)]
                results, result_splits = primitive.on_pieces(coarse, pieces, splits, found.constraint)
                return list(map(Piece, results, map(found.refine, result_splits)))
            case Transfer():
                split, piece = found.split(outputs[0]), self._unfinished(inputs[0])
                return [piece if piece and piece.split == split else Piece(self.read(inputs[0], split), split)]
            case Barrier():
                splits = list(map(self._held, inputs, outputs))
                return list(map(Piece, primitive.bind(*map(self.read, inputs, splits)), splits))
            case Cond(branches):
                splits, ends = list(map(self._held, inputs[1:], branches[0].inputs)), list(map(found.split, outputs))
                cond = primitive.map_programs(lambda branch: self._inner(branch).write(splits, returning(ends)))
                return list(map(Piece, cond.bind(*map(self.read, inputs, [(), *splits])), ends))
            case While() | Scan():
                return self._loop(primitive, inputs)
        operands = [self.read(x, whole(x.type.ndim)) for x in inputs]
        results = (
            self._once(primitive, operands) if isinstance(primitive, EffectfulCallback) else primitive.bind(*operands)
        )
        return [Piece(x, whole(x.ndim)) for x in results]

    def _inner(self, program: Program) -> Writer:
        return Writer(self.found, program, self.manual)

    def _once(self, callback: EffectfulCallback, operands: Sequence[Array]) -> list[Array]:
        """The first rank calls Python, and the others get its results."""
        grid, types = self.found.coarse, [x.type for x in operands]
        axes = tuple(name for name in grid.names if name not in self.manual)
        branches = (
            trace_closed(callback.bind, types),
            trace_closed(lambda *_: list(map(views.zeros, callback.types)), types),
        )
        results = Cond(branches).bind(grid.own_position(axes), *operands)
        rows = [ranks.gather(x, grid.rank_count, grid.groups(axes)) for x in results]
        return [views.reshape(views.slice_along(each, 0, 0, 1), each.shape[1:]) for each in rows]

    def _body(self, loop: Loop, splits: Sequence[Split]) -> tuple[Program, list[Piece], dict[Atom, Piece]]:
        """A loop's body, for inputs with these splits; what it returns; and its `terms`."""
        writer, carry, ends = self._inner(loop.body), splits[carry_positions(loop)], list[Piece]()
        writer.accumulators = accumulators(loop)

        def finish(writer: Writer) -> list[Array]:
            for position, atom in enumerate(loop.body.outputs):
                is_row = position >= len(carry)  # Rows are summed together, unless that keeps them from being split.
                split, piece = self.found.split(atom) if is_row else carry[position], writer._unfinished(atom)
                waits = is_row or writer.accumulators.get(atom) in writer.terms
                ends.append(
                    piece if piece and waits and piece.split == split else Piece(writer.result(atom, split), split)
                )
            return [piece.array for piece in ends]

        return writer.write(splits, finish), ends, writer.terms

    def _loop(self, loop: Loop, inputs: Sequence[Atom]) -> list[Piece]:
        variables, carry = loop.body.inputs, carry_positions(loop)
        splits = list(map(self._held, inputs, variables))
        splits[carry] = map(self.found.split, variables[carry])
        body, ends, terms = self._body(loop, splits)
        unsplit = {
            var: terms[var] for var, split in zip(variables, splits) if var in terms and terms[var].split != split
        }
        if unsplit and sum(bytes_of(term.array.type) for term in unsplit.values()) <= SPARE_BYTES:
            splits = [unsplit[var].split if var in unsplit else split for var, split in zip(variables, splits)]
            body, ends, _ = self._body(loop, splits)
        local = replace(loop, body=body)
        if isinstance(local, While):
            local = replace(local, condition=self._inner(local.condition).write(splits, returning([()])))
        stacked = lambda x, split: whole(x.ndim - len(split)) + split
        operands = [self.read(x, stacked(x.type, split)) for x, split in zip(inputs, splits)]
        operands[carry] = [as_partial(x, self.grid, end.partial) for x, end in zip(operands[carry], ends)]
        results = bind_hoisted(local, operands)
        return [end._replace(array=x, split=stacked(x, end.split)) for x, end in zip(results, ends)]


def returning(splits: Sequence[Split]) -> Finish:
    return lambda writer: list(map(writer.result, writer.program.outputs, splits))
