"""Loops. A flag on a carry (nonzero, unknown, mapped or live) spreads through the body until it reaches a fixpoint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import TypeVar

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.array import Array, scalar
from fjax.compiler.dtypes import DType
from fjax.compiler.errors import DifferentiationError
from fjax.compiler.ir import ArrayType, Atom, Literal, Program, Var, memoized
from fjax.compiler.lists import chosen, cut, either, fixpoint, merge, others, present, spread
from fjax.compiler.primitive import Flags, Interpreter, Primitive, Recorder, Tangents, Unknown, primitive
from fjax.compiler.primitives import elementwise, reductions, views
from fjax.compiler.primitives.calls import Cond, Transformable, check_operands, nonzero
from fjax.compiler.primitives.indexing import Gather, Scatter
from fjax.compiler.symbolic.dims import Dim, at_most, maximum, static
from fjax.compiler.tracing import evaluate, trace_closed
from fjax.compiler.transforms.batch import batch_program, force_mapped, needs_serializing
from fjax.compiler.transforms.forward import jvp_program
from fjax.compiler.transforms.linear import (
    Split,
    has_backward_rule,
    known_operands,
    linear_flags,
    pull_back_inner,
    split_linear,
)
from fjax.compiler.transforms.prune import drop_dead_code, has_effects, prune

_Item = TypeVar("_Item")
_LONGEST_FLOAT32_SUM = 16_384  # Steps. This many equal terms lose about 1e-4 of their sum.


def _regroup(items: Sequence[_Item], flag_groups: Sequence[Sequence[bool]]) -> list[_Item]:
    """From all primals and then all flagged tangents, to each group's primals followed by its tangents."""
    groups = cut(items, *map(len, flag_groups), *map(sum, flag_groups))
    return [item for primals, tangents in zip(groups, groups[len(flag_groups) : -1]) for item in primals + tangents]


@primitive
class While(Primitive):
    """(*constants, *carry). Both sub-programs take all of them; `body` returns the next carry."""

    condition: Program = field(repr=False)
    body: Program = field(repr=False)
    carries_mask: bool = field(default=False, repr=False, kw_only=True)  # `passes/masking.py` establishes this.

    @property
    def constant_count(self) -> int:
        return len(self.body.inputs) - len(self.body.outputs)

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        check_operands(self.condition.input_types, types)
        check_operands(self.body.input_types, types)
        check_operands(self.body.input_types, [*types[: self.constant_count], *self.body.output_types])
        return self.body.output_types

    def trip_count(self, operands: Sequence[Atom]) -> int | None:
        """The number of steps, if the loop counts by ones from one constant to another, as an expanded scan does."""
        test = self.condition
        match test.equations:
            case [(elementwise.Lt(), (Var() as counter, Literal() as stop), result, _)] if result == test.outputs:
                position = test.inputs.index(counter)
            case _:
                return None
        start = operands[position]
        if position < self.constant_count or not isinstance(start, Literal) or dtypes.kind(stop.type.dtype) not in "iu":
            return None
        old, new = self.body.inputs[position], self.body.outputs[position - self.constant_count]
        for operation, inputs, outputs, _ in self.body.equations:
            if isinstance(operation, elementwise.Add) and outputs == (new,) and old in inputs:
                is_by_one = any(isinstance(atom, Literal) and atom.value == 1 for atom in inputs)
                return max(int(stop.value) - int(start.value), 0) if is_by_one else None
        return None

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        constants, carry = cut(operands, self.constant_count)
        while run(self.condition, constants + carry)[0]:
            carry = run(self.body, constants + carry)
        return carry

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        count = self.constant_count
        fixed = present(tangents[:count])
        moving = fixpoint(present(tangents[count:]), lambda flags: jvp_program(self.body, fixed + flags, flags)[1])
        body = jvp_program(self.body, fixed + moving, moving)[0]
        unread = [Var(var.type) for var in body.inputs[len(primals) :]]
        condition_inputs = _regroup([*self.condition.inputs, *unread], [fixed, moving])
        loop = While(
            Program(condition_inputs, self.condition.equations, self.condition.outputs),
            Program(_regroup(body.inputs, [fixed, moving]), body.equations, body.outputs),
        )
        given = views.instantiate(chosen(tangents, fixed + moving), chosen(primals, fixed + moving))
        results, result_tangents = cut(loop.bind(*_regroup([*primals, *given], [fixed, moving])), len(moving))
        return results, spread(result_tangents, moving)

    def separate(self, operands: Sequence[Array], unknown: Flags, record: Recorder) -> list[Array]:
        # The trip count is not known, so nothing can be saved: the second loop repeats the first.
        fixed, moving = unknown[: self.constant_count], unknown[self.constant_count :]
        moving = fixpoint(moving, lambda flags: split_linear(self.body, fixed + flags, flags).unknown)
        condition, body = split_linear(self.condition, fixed + moving), split_linear(self.body, fixed + moving, moving)
        if condition.unknown[0]:
            return record(self, operands)
        known = While(_without_residuals(condition), _without_residuals(body)).bind(*others(operands, fixed + moving))
        return merge(moving, chosen(record(self, operands), moving), known)

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        raise DifferentiationError(
            "reverse-mode differentiation cannot pass through a loop whose number of steps is not known while tracing.",
            "Use `lax.scan`, or `lax.fori_loop` with Python integers as bounds, or forward mode (`jvp`).",
        )

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        count = self.constant_count
        fixed = mapped[:count]
        moving = fixpoint(mapped[count:], lambda flags: batch_program(self.body, fixed + flags, size, flags)[1])
        (diverges,) = batch_program(self.condition, fixed + moving, size)[1]
        if diverges and needs_serializing(self):
            return vectorize_by_loop(self, operands, mapped, size)
        changes = (new is not old for new, old in zip(self.body.outputs, self.body.inputs[count:]))
        moving = either(moving, [diverges and each for each in changes])
        condition = batch_program(self.condition, fixed + moving, size)[0]
        body = batch_program(self.body, fixed + moving, size, moving)[0]
        loop = _until_all_stop(condition, body) if diverges else While(condition, body)
        return loop.bind(*force_mapped(operands, mapped, fixed + moving, size)), moving

    def prune(self, used: Flags, operand_count: int) -> tuple[Primitive, Flags, Flags]:
        count, tested = self.constant_count, prune(self.condition, (True,))[1]
        live = fixpoint(either(used, tested[count:]), lambda flags: prune(self.body, flags)[1][count:])
        needed = either(tested, prune(self.body, live)[1])[:count] + live
        condition, body = prune(self.condition, (True,), needed)[0], prune(self.body, live, needed)[0]
        return replace(self, condition=condition, body=body), needed, live


def _without_residuals(split: Split) -> Program:
    known = split.known
    return drop_dead_code(Program(known.inputs, known.equations, known.outputs[: split.known_count]))


def _until_all_stop(condition: Program, body: Program) -> While:
    """A divergent loop, with a condition for each example. One that has stopped keeps its carry."""

    def step(*inputs: Array) -> list[Array]:
        (running,) = evaluate(condition, inputs)
        pairs = zip(evaluate(body, inputs), inputs[len(inputs) - len(body.outputs) :])
        masked = lambda new, old: elementwise.select(views.broadcast_mapped(running, new.shape[1:]), new, old)
        return [old if new is old else masked(new, old) for new, old in pairs]

    def any_running(*inputs: Array) -> list[Array]:
        return [reductions.reduce("max", evaluate(condition, inputs)[0], [0])]

    return While(trace_closed(any_running, body.input_types), trace_closed(step, body.input_types))


@primitive
class Scan(Primitive):
    """(*constants, *carry, *xs) gives (*carry, *ys). `body` sees one row of each x, and gives one of each y."""

    body: Program = field(repr=False)
    length: Dim
    constant_count: int
    carry_count: int
    reverse: bool = False

    def groups(self, operands: Sequence[_Item]) -> list[list[_Item]]:
        return cut(operands, self.constant_count, self.carry_count)

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        (constants, carry, xs), (next_carry, ys) = self.groups(types), cut(self.body.output_types, self.carry_count)
        assert all(x.shape[0] == self.length for x in xs) and all(map(ArrayType.matches, carry, next_carry))
        check_operands(self.body.input_types, [*constants, *carry, *(x.with_shape(x.shape[1:]) for x in xs)])
        views.check_shape("scan", (self.length,))
        return [*next_carry, *(ArrayType((self.length, *y.shape), y.dtype, y.weak) for y in ys)]

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        constants, carry, xs = self.groups(operands)
        ys = [np.zeros(static((self.length, *y.shape)), y.dtype) for y in self.body.output_types[len(carry) :]]
        for step in range(*static([self.length]))[:: -1 if self.reverse else 1]:
            carry, rows = cut(run(self.body, [*constants, *carry, *(x[step, ...] for x in xs)]), len(carry))
            for y, row in zip(ys, rows):
                y[step] = row
        return [*carry, *ys]

    def _settle(self, flags: Flags, transform: Callable[[Flags, Flags], Flags]) -> tuple[Flags, Flags]:
        """The operands' flags once the carry's are stable, and the results' flags to force."""
        constants, carry, xs = map(tuple, self.groups(flags))
        free = (False,) * (len(self.body.outputs) - len(carry))
        carry = fixpoint(carry, lambda now: transform(constants + now + xs, now + free)[: len(now)])
        return constants + carry + xs, carry + free

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        flags, forced = self._settle(present(tangents), lambda *both: jvp_program(self.body, *both)[1])
        body, found = jvp_program(self.body, flags, forced)
        groups, result_groups = self.groups(flags), cut(found, self.carry_count)
        body = Program(_regroup(body.inputs, groups), body.equations, _regroup(body.outputs, result_groups))
        counts = [len(group) + sum(group) for group in groups[:2]]
        given = views.instantiate(chosen(tangents, flags), chosen(primals, flags))
        results = Scan(body, self.length, counts[0], counts[1], self.reverse).bind(
            *_regroup([*primals, *given], groups)
        )
        carry, d_carry, ys, d_ys = cut(results, self.carry_count, sum(groups[1]), len(result_groups[1]))
        return carry + ys, spread(d_carry + d_ys, found)

    def separate(self, operands: Sequence[Array], unknown: Flags, record: Recorder) -> list[Array]:
        unknown, forced = self._settle(unknown, lambda *both: split_linear(self.body, *both).unknown)
        split = split_linear(self.body, unknown, forced)
        known, count = split.known, split.known_count
        (constants, carry, xs), flags = self.groups(operands), self.groups(unknown)
        known_constants, known_carry, known_xs = map(others, (constants, carry, xs), flags)
        constant_vars, _, x_vars = cut(known.inputs, len(known_constants), len(known_carry))

        # A residual is stacked only if it changes from step to step and is not already a row of an input.
        varying = dependents(known, len(constant_vars))
        saved: dict[Atom, Array] = dict(zip(x_vars, known_xs))
        residuals = known.outputs[count:]
        invariant = [atom for atom in residuals if atom not in varying]
        stacked = [atom for atom in residuals if atom in varying and atom not in saved]
        pure = [e for e in known.equations if not has_effects(e.primitive)]
        outside, needed = prune(Program(known.inputs, pure, invariant), (True,) * len(invariant))
        saved.update(zip(invariant, evaluate(outside, chosen(known_constants, needed[: len(constant_vars)]))))
        body = Program(known.inputs, known.equations, [*known.outputs[:count], *stacked])
        first = Scan(body, self.length, len(known_constants), len(known_carry), self.reverse)
        results, stacks = cut(first.bind(*known_constants, *known_carry, *known_xs), count)
        saved.update(zip(stacked, stacks))

        is_row = [atom in varying for atom in residuals]
        own, tangents = cut(split.linear.inputs, len(residuals))
        body = Program(
            [*others(own, is_row), *tangents, *chosen(own, is_row)], split.linear.equations, split.linear.outputs
        )
        second = Scan(body, self.length, len(invariant) + sum(flags[0]), sum(flags[1]), self.reverse)
        values = [saved[atom] for atom in residuals]
        rest = record(second, [*others(values, is_row), *chosen(operands, unknown), *chosen(values, is_row)])
        return merge(split.unknown, rest, results)

    def transposes_zeros(self) -> bool:
        return has_backward_rule(self.body)

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        constants, carry, xs = self.groups(operands)
        d_carry, d_ys = cut(cotangents, self.carry_count)
        linear_constants, linear_xs = linear_flags(constants), linear_flags(xs)
        is_long = isinstance(self.length, int) and self.length > _LONGEST_FLOAT32_SUM
        body = _transposed_body(self.body, linear_constants, self.carry_count, linear_xs, present(d_ys), is_long)
        known, summed = known_operands(constants), [*chosen(constants, linear_constants), *carry]
        starts = views.instantiate([*[None] * sum(linear_constants), *d_carry], summed)
        backward = Scan(body, self.length, len(known), len(starts), not self.reverse)
        starts = [_as_dtype(x, type.dtype) for x, type in zip(starts, body.output_types)]
        totals, d_xs = cut(backward.bind(*known, *starts, *known_operands(xs), *nonzero(d_ys)), len(starts))
        totals = [_as_dtype(total, x.type.dtype) for total, x in zip(totals, summed)]
        return spread([*totals, *d_xs], linear_constants + (True,) * len(carry) + linear_xs)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        flags, forced = self._settle(mapped, lambda now, forced: batch_program(self.body, now, size, forced)[1])
        body, found = batch_program(self.body, flags, size, forced)

        def steps_first(arrays: Sequence[Array], are_mapped: Flags, start: int) -> list[Array]:
            return [views.move_axis(x, 0, 1) if are_mapped[i] and i >= start else x for i, x in enumerate(arrays)]

        operands = steps_first(
            force_mapped(operands, mapped, flags, size), flags, self.constant_count + self.carry_count
        )
        return steps_first(replace(self, body=body).bind(*operands), found, self.carry_count), found

    def prune(self, used: Flags, operand_count: int) -> tuple[Primitive, Flags, Flags]:
        carry, ys = used[: self.carry_count], used[self.carry_count :]
        carry = fixpoint(carry, lambda live: self.groups(prune(self.body, live + ys)[1])[1])
        constants, _, xs = self.groups(prune(self.body, carry + ys)[1])
        body, needed = prune(self.body, carry + ys, (*constants, *carry, *xs))
        return Scan(body, self.length, sum(constants), sum(carry), self.reverse), needed, carry + ys

    def expand(self, *operands: Array) -> Sequence[Array]:
        """A counted loop that reads its rows in place, and writes its results in place."""
        constants, carry, xs = self.groups(operands)
        stacks = self.result_types([x.type for x in operands])[len(carry) :]
        if self.length == 0:
            return [*carry, *(views.Uninitialized(type)() for type in stacks)]
        room = maximum(self.length, 1)  # The body indexes a row, so there is one even if it never runs.
        xs = [views.pad(x, [(0, room - self.length, 0), *[(0, 0, 0)] * (x.ndim - 1)]) for x in xs]
        ys = [views.Uninitialized(type.with_shape((room, *type.shape[1:])))() for type in stacks]
        counter = dtypes.INT32 if at_most(self.length, 2**31 - 1) else dtypes.INT64
        number = lambda value: views.DimValue(value, counter)()  # Operators would narrow it while x64 is off.

        def step(*inputs: Array) -> list[Array]:
            constants_, xs_, (done,), carry_, ys_ = cut(inputs, len(constants), len(xs), 1, len(carry))
            row = elementwise.sub(number(self.length - 1), done) if self.reverse else done
            rows = [views.reshape(Gather((0,), (1,))(x, row), x.shape[1:]) for x in xs_]
            carry_, new_rows = cut(evaluate(self.body, [*constants_, *carry_, *rows]), len(carry))
            write = Scatter("set", (0,), (1,), unique=True, clamps=True)
            ys_ = [write(y, views.reshape(new, (1, *new.shape)), row) for y, new in zip(ys_, new_rows)]
            return [elementwise.add(done, number(1)), *carry_, *ys_]

        inputs = [*constants, *xs, scalar(0, counter), *carry, *ys]
        types = [x.type for x in inputs]
        condition = trace_closed(
            lambda *inputs: [elementwise.lt(inputs[len(constants) + len(xs)], number(self.length))], types
        )
        carry, ys = cut(While(condition, trace_closed(step, types)).bind(*inputs)[1:], len(carry))
        return [*carry, *(views.slice_along(y, 0, 0, self.length) for y in ys)]


def vectorize_by_loop(
    primitive: Primitive, operands: Sequence[Array], mapped: Flags, size: Dim
) -> tuple[Sequence[Array], Flags]:
    """Vectorises by a loop over the examples."""
    shared, rows = others(operands, mapped), chosen(operands, mapped)
    step = lambda *inputs: primitive.bind(*merge(mapped, inputs[len(shared) :], inputs[: len(shared)]))
    body = trace_closed(step, [*(x.type for x in shared), *(x.type.with_shape(x.shape[1:]) for x in rows)])
    return Scan(body, size, len(shared), 0).bind(*shared, *rows), (True,) * len(body.outputs)


def dependents(program: Program, first: int) -> set[Atom]:
    """The variables that depend on the inputs from `first` on, or on an effect."""
    found: set[Atom] = set(program.inputs[first:])
    for equation in program.equations:
        if not found.isdisjoint(equation.inputs) or has_effects(equation.primitive):
            found.update(equation.outputs)
    return found


def _as_dtype(x: Array, dtype: DType) -> Array:
    return x if x.type.dtype == dtype else elementwise.convert(x, dtype, x.weak_type)


def _total_type(type: ArrayType, is_long: bool) -> ArrayType:
    """The type of a sum over the steps. One in bfloat16 would stall at 256 terms, and a long one in float32 drift."""
    wider = {dtypes.FLOAT32: dtypes.FLOAT64, dtypes.COMPLEX64: dtypes.COMPLEX128} if is_long else {}
    dtype = dtypes.FLOAT32 if type.dtype in dtypes.SHORT_FLOATS else type.dtype
    return ArrayType(type.shape, wider.get(dtype, dtype), type.weak)


def _unchanged(body: Program, first: int, count: int) -> list[bool]:
    """For each carry, the first of which is the input at `first`, whether the body hands it on as it came."""
    return [source == first + i for i, source in enumerate(_forwarded(body)[:count])]


@memoized
def _forwarded(program: Program) -> tuple[int | None, ...]:
    """For each output, the position of the input that it is, though it may pass through calls, branches and scans."""
    positions: dict[Atom, int | None] = {var: i for i, var in enumerate(program.inputs)}
    for step, inputs, outputs, _ in program.equations:
        sources: Sequence[int | None] = ()
        if isinstance(step, Transformable):
            sources = _forwarded(step.program)
        elif isinstance(step, Cond):
            choices = zip(*map(_forwarded, step.branches))
            inputs, sources = inputs[1:], [each[0] if len(set(each)) == 1 else None for each in choices]
        elif isinstance(step, Scan):
            flags = _unchanged(step.body, step.constant_count, step.carry_count)
            sources = [i if flag else None for i, flag in enumerate(flags, step.constant_count)]
        positions.update((var, positions.get(inputs[i])) for var, i in zip(outputs, sources) if i is not None)
    return tuple(map(positions.get, program.outputs))


@memoized
def _transposed_body(
    body: Program, linear_constants: Flags, carry_count: int, linear_xs: Flags, given: Flags, is_long: bool
) -> Program:
    """The backward scan's body. Its carry is the running cotangents of the linear constants, and the carry's.

    That of a carry which each step hands on unchanged, as a model's parameters often are, is a sum like a constant's.
    """
    constants, carry, xs = cut([Unknown(type) for type in body.input_types], len(linear_constants), carry_count)
    is_unchanged = _unchanged(body, len(constants), carry_count)
    is_sum, summed = [*[True] * sum(linear_constants), *is_unchanged], [*chosen(constants, linear_constants), *carry]
    running = [Unknown(_total_type(x.type, is_long)) if flag else x for x, flag in zip(summed, is_sum)]
    groups = [others(constants, linear_constants), running, others(xs, linear_xs)]

    def step(*inputs: Array) -> list[Array]:
        known, totals, known_xs, d_ys = cut(inputs, *map(len, groups))
        linear = linear_constants + (True,) * carry_count + linear_xs
        arguments: list[Array | Unknown] = merge(linear, chosen([*constants, *carry, *xs], linear), known + known_xs)
        d_carry = [None if flag else x for x, flag in zip(totals[sum(linear_constants) :], is_unchanged)]
        found = pull_back_inner(body, arguments, [*d_carry, *spread(d_ys, given)])
        shares, of_xs = cut(chosen(found, linear), len(totals))
        following = [
            elementwise.add_tangents(total, None if share is None else _as_dtype(share, total.type.dtype))
            if flag
            else share
            for total, share, flag in zip(totals, shares, is_sum)
        ]
        return views.instantiate([*following, *of_xs], [*running, *chosen(xs, linear_xs)])

    types = [unknown.type for group in groups for unknown in group]
    return trace_closed(step, [*types, *chosen(body.output_types[carry_count:], given)])
