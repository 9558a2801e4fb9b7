"""Decides which values are materialised in memory. All others are inlined, and so recomputed by each reader."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from fjax.compiler.expr import is_unrolled
from fjax.compiler.ir import Atom, Equation, Program, Var, reader_counts
from fjax.compiler.primitive import Operation, Routine
from fjax.compiler.primitives.attention import OverScores
from fjax.compiler.primitives.contractions import Dot, Materialize
from fjax.compiler.primitives.elementwise import Convert, Elementwise
from fjax.compiler.primitives.indexing import Gather, Scatter
from fjax.compiler.primitives.views import Concatenate, Reshape, Slice, Uninitialized
from fjax.compiler.schedule.machine import Machine
from fjax.compiler.symbolic.dims import estimate, product

INTERIOR_SHARE = 0.75  # Of an array: with less, the rest is no mere border.
_REPEATED = 2.0  # A value that one reader would compute more often than this, as under a broadcast, is stored.
_FREE_SCALAR_COST = 8  # A scalar is computed outside every loop, so only its code size counts.
_DEEPEST = 40  # Element rules recurse through their operands.
_SELECTED_PARTS = 4  # A concatenation of up to this many parts may be a choice among them.
_SELECTED_ELEMENTS = 256  # Up to this size, one loop with that choice is quicker than one for each part.


class _Work(NamedTuple):
    """What computing one element of a value takes, back to the values that are stored."""

    cost: float = 0
    bytes: float = 0
    depth: int = 0
    sources: Mapping[Atom, float] = {}  # The bytes of each stored value, however many paths lead to it.


def is_view(equation: Equation) -> bool:
    operation = equation.primitive
    is_slice = isinstance(operation, Gather) and not equation.inputs[1].type.shape
    return is_slice or (isinstance(operation, Operation) and operation.cost == 0)


def is_stored_by_parts(equation: Equation) -> bool:
    """Whether a value, if it is stored at all, is a concatenation that is stored part by part."""
    if not isinstance(equation.primitive, Concatenate):
        return False
    return len(equation.inputs) > _SELECTED_PARTS or estimate(equation.outputs[0].type.size) > _SELECTED_ELEMENTS


def _steps(equation: Equation) -> int:
    assert isinstance(equation.primitive, Operation)
    return estimate(product(equation.primitive.reduced_shape([atom.type for atom in equation.inputs])))


def _needs_storage(equation: Equation) -> bool:
    operation = equation.primitive
    if not isinstance(operation, Operation) or isinstance(operation, Scatter | Materialize | Uninitialized):
        return True
    has_many_parts = isinstance(operation, Concatenate) and len(equation.inputs) > _SELECTED_PARTS
    return has_many_parts or not is_unrolled(operation.reduced_shape([a.type for a in equation.inputs]))


def stored_values(program: Program, machine: Machine) -> set[Atom]:
    definitions: dict[Atom, Equation] = {var: equation for equation in program.equations for var in equation.outputs}
    stored: set[Atom] = {*program.inputs}
    stored.update(atom for atom in program.outputs if atom in definitions and not is_view(definitions[atom]))
    changed = {equation.inputs[0] for equation in program.equations if isinstance(equation.primitive, Scatter)}
    is_read_through = lambda equation: equation.inputs and (is_view(equation) or machine.reads_through(equation))
    streamed = machine.streamed_values(program)
    read_through = set(streamed)
    for equation in program.equations:
        # A piece of an array that is about to change is read first, so that the change can be made in place.
        if isinstance(equation.primitive, Gather | Slice) and equation.inputs[0] in changed:
            whole = estimate(equation.inputs[0].type.size)
            stored.update(var for var in equation.outputs if 4 * estimate(var.type.size) <= whole)
        if _needs_storage(equation):
            stored.update(equation.outputs)
            if isinstance(equation.primitive, Dot):  # Tiles read their operands many times, through strides.
                for atom in equation.inputs:
                    while atom in definitions and is_read_through(definitions[atom]):
                        read_through.add(atom)
                        atom = definitions[atom].inputs[0]
                    stored.update({atom} - streamed)
            elif isinstance(equation.primitive, OverScores):
                for atom in equation.inputs[: equation.primitive.matrix_count(len(equation.inputs))]:
                    while atom in definitions and definitions[atom].inputs and is_view(definitions[atom]):
                        atom = definitions[atom].inputs[0]
                    stored.add(atom)
            elif isinstance(equation.primitive, Routine) and equation.primitive.reads_stored:
                for atom in equation.inputs:
                    while atom in definitions and isinstance(definitions[atom].primitive, Reshape):
                        atom = definitions[atom].inputs[0]
                    stored.update([atom] if atom in definitions and not is_view(definitions[atom]) else [])
    if machine.is_bound_by_memory:
        stored.update(_rounded_products(program, definitions))
    readings = _count_readings(program, stored)
    work: dict[Atom, _Work] = {}
    for equation in program.equations:
        if not _needs_storage(equation) and (var := equation.outputs[0]) not in stored:
            work[var] = _work(equation, work)
            is_wasteful = is_stored_by_parts(equation) and not _is_shift(equation, work)
            is_free = is_view(equation) or var in read_through
            is_shared = not is_free and _is_worth_storing(var, work[var], readings[var], machine)
            if is_wasteful or is_shared or work[var].depth > _DEEPEST:
                stored.add(var)
                del work[var]
    return stored


def _rounded_products(program: Program, definitions: dict[Atom, Equation]) -> Iterator[Var]:
    """Where a contraction is only ever read narrowed, that joins its epilogue, and the wide sums are never stored."""
    readers = reader_counts(program)
    for primitive, inputs, outputs, _ in program.equations:
        if isinstance(primitive, Convert) and (wide := inputs[0]) in definitions and readers[wide] == 1:
            is_product = isinstance(definitions[wide].primitive, Dot) and _needs_storage(definitions[wide])
            yield from outputs if is_product and primitive.dtype.itemsize < wide.type.dtype.itemsize else ()


def _is_shift(concatenation: Equation, work: dict[Atom, _Work]) -> bool:
    """Whether it is nearly all one view, as a roll is. To pick among other parts would be to compute them all."""
    largest = max(estimate(part.type.size) for part in concatenation.inputs)
    is_free = not any(work[part].cost for part in concatenation.inputs if part in work)
    return is_free and largest >= INTERIOR_SHARE * estimate(concatenation.outputs[0].type.size)


def _count_readings(program: Program, stored: set[Atom]) -> dict[Atom, dict[Hashable, float]]:
    """For each value, the distinct ways that it would be read, each with the number of elements read that way.

    Readers in one stage that reach a value through the same views share its code, and so count once.
    """
    readings: dict[Atom, dict[Hashable, float]] = defaultdict(dict)
    for number, atom in enumerate(program.outputs):
        readings[atom][number] = estimate(atom.type.size)
    for equation in reversed(program.equations):
        operation = equation.primitive
        if not isinstance(operation, Operation) or isinstance(operation, Scatter) or is_stored_by_parts(equation):
            for atom in equation.inputs:
                readings[atom][object()] = estimate(atom.type.size)
            continue
        (var,) = equation.outputs
        own = readings[var]
        # A value with several readings may end up stored, and if not, its operands are cheap too.
        if var in stored or (not is_view(equation) and (len(own) > 1 or _is_repeated(var, own))):
            own = {var: estimate(var.type.size)}
        for atom in equation.inputs:
            for way, count in own.items():
                readings[atom][way if isinstance(operation, Elementwise) else object()] = count * _steps(equation)
    return readings


def _is_repeated(var: Var, readings: dict[Hashable, float]) -> bool:
    return max(readings.values(), default=0) > _REPEATED * estimate(var.type.size)


def _work(equation: Equation, work: dict[Atom, _Work]) -> _Work:
    assert isinstance(equation.primitive, Operation)
    steps, size = _steps(equation), max(estimate(equation.outputs[0].type.size), 1)
    cost, bytes, depth = float(equation.primitive.cost), 0.0, 0
    sources: dict[Atom, float] = {}
    for atom in dict.fromkeys(equation.inputs):
        if isinstance(atom, Var):
            operand = work.get(atom) or _Work(bytes=(width := atom.type.dtype.itemsize), sources={atom: width})
            cost, depth = cost + operand.cost, max(depth, operand.depth)
            share = min(estimate(atom.type.size) / size, max(steps, 1))  # A broadcast stays in cache.
            bytes += operand.bytes * share
            sources |= {x: max(n * share, sources.get(x, 0)) for x, n in operand.sources.items()}
    return _Work(cost * steps, bytes, depth + 1, sources)


def _is_worth_storing(var: Var, work: _Work, readings: dict[Hashable, float], machine: Machine) -> bool:
    size = max(estimate(var.type.size), 1)
    if _is_repeated(var, readings):
        return work.cost > (_FREE_SCALAR_COST if size == 1 else 0)
    if len(readings) <= 1:
        return False
    passes = max(sum(readings.values()) / size, 1.25)  # Slices that share no element still repeat the code.
    moved = sum(work.sources.values()) if machine.is_bound_by_memory else work.bytes
    once = moved + work.cost * machine.bytes_per_instruction
    return passes * once > once + (1 + passes) * var.type.dtype.itemsize
