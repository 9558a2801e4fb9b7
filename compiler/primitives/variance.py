"""Values that are the same on all devices along an axis of `shard_map`, and those that vary.

Which do is found from the whole program of one device, and `Vary` and `Follow` wait for that.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.config import settings
from fjax.compiler.ir import ArrayType, Atom, Equation, Program, Var, all_equations, memoized
from fjax.compiler.lists import cut
from fjax.compiler.primitive import Communication, Flags, Interpreter, Primitive, Tangents, Unknown, primitive
from fjax.compiler.primitives import elementwise, reductions, views
from fjax.compiler.primitives.calls import Cond, Inlined, Transformable
from fjax.compiler.primitives.collectives import AllGather, AllReduce, AxisIndex, Collective
from fjax.compiler.primitives.custom import keeping_checked_axes
from fjax.compiler.primitives.external import decomposed
from fjax.compiler.primitives.loops import Scan, While
from fjax.compiler.symbolic.dims import Dim
from fjax.compiler.tracing import EAGER, Environment, ProgramTracer, Trace, keeping_sources, state, trace_closed, using
from fjax.compiler.transforms.forward import Dual

_Backward = Callable[[Sequence[Array], Tangents], Tangents]
Variance = frozenset[Hashable]  # The named axes along which a value may differ.
_NONE = Variance()


@primitive
class Vary(Collective):
    """Its operand, which from here on counts as varying."""

    def across(self, x: Array) -> tuple[Array, bool]:
        return x, True


@primitive
class Follow(Collective):
    """Its first operand, which varies if the second does. If that does not, the rule `otherwise` applies.

    Transposition treats each device's copy of a value as a variable of its own. The copies of an invariant result are
    one, so they "share" its cotangent, and the cotangent of an invariant argument is the "sum" of those of its copies.
    """

    otherwise: str = "keep"

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return types[:1]

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        return self.bind(*primals), [None if tangents[0] is None else self(tangents[0], primals[1])]

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        assert cotangents[0] is not None
        assert isinstance(operands[1], Array)
        return [self(cotangents[0], operands[1]), None]

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        x, like = operands
        if state.batched_axis != self.axis_name:
            return [self(x, like)], mapped[:1]
        if mapped[1]:
            return [views.with_batch_axis(x, mapped[0], size)], (True,)
        if self.otherwise == "sum" and mapped[0]:
            return [reductions.reduce("add", x, [0])], (False,)
        return self.expand(x, like), mapped[:1]

    def expand(self, *operands: Array) -> Sequence[Array]:
        """If neither operand varies."""
        x = operands[0]
        return [x * self.size if self.otherwise == "sum" else x / self.size if self.otherwise == "share" else x]

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        factor = {"sum": self.size, "share": 1 / self.size, "keep": 1}[self.otherwise]
        return [np.asarray(operands[0] * factor, operands[0].dtype)]


class DeviceMap(Transformable):
    """Runs `block` at each position along named axes. `in_axes` has the names that each operand differs along."""

    block: Program
    axes: tuple[tuple[Hashable, Dim], ...]
    in_axes: tuple[tuple[Hashable, ...], ...]

    @property
    def names(self) -> Variance:
        return frozenset(name for name, _ in self.axes)


class _Flow(NamedTuple):
    """What varies in one equation."""

    results: tuple[Variance, ...]
    inner: tuple[Variance, ...] = ()  # The inputs of its sub-programs.
    predicate: Variance = _NONE  # Of a branch or a loop.


@memoized
def _communicates(program: Program) -> bool:
    return any(isinstance(x.primitive, Communication) for x in all_equations(program))


def _opened(equation: Equation) -> Primitive:
    """An external primitive that holds collectives, as a call."""
    holds = any(_communicates(program) for _, program in equation.primitive.programs())
    return decomposed(equation.primitive, equation.inputs) if holds else equation.primitive


def _of_loop(loop: Scan | While, operands: tuple[Variance, ...]) -> _Flow:
    first = loop.constant_count
    last = first + loop.carry_count if isinstance(loop, Scan) else len(operands)
    changes = [new is not old for new, old in zip(loop.body.outputs, loop.body.inputs[first:last])]
    while True:
        (predicate,) = variance_of_outputs(loop.condition, operands) if isinstance(loop, While) else [_NONE]
        results, carry = variance_of_outputs(loop.body, operands), operands[first:last]
        following = tuple(old | new | predicate if on else old for old, new, on in zip(carry, results, changes))
        if following == carry:
            return _Flow((*carry, *results[len(carry) :]), operands, predicate)
        operands = (*operands[:first], *following, *operands[last:])


def _flow(equation: Equation, operands: tuple[Variance, ...]) -> _Flow:
    match step := _opened(equation):
        case Follow(name, _, otherwise):
            x, like = operands
            return _Flow((x | {name} if name in like else x - {name} if otherwise == "sum" else x,))
        case AllReduce() | AllGather():
            return _Flow((operands[0] - {step.axis_name},))
        case DeviceMap():  # Inside it, a name that an enclosing map has too means its own axis.
            inner = tuple((x - step.names).union(names) for x, names in zip(operands, step.in_axes))
            hidden = step.names & _NONE.union(*operands)
            return _Flow(tuple(x - step.names | hidden for x in variance_of_outputs(step.block, inner)), inner)
        case Inlined():
            return _Flow(variance_of_outputs(step.program, operands), operands)
        case Cond(branches):
            choices = zip(*(variance_of_outputs(branch, operands[1:]) for branch in branches))
            return _Flow(tuple(operands[0].union(*each) for each in choices), operands[1:], operands[0])
        case Scan() | While():
            return _of_loop(step, operands)
    return _Flow((step.named_axes().union(*operands),) * len(equation.outputs))


@memoized
def _variance(program: Program, inputs: tuple[Variance, ...]) -> dict[Atom, Variance]:
    found = dict[Atom, Variance](zip(program.inputs, inputs, strict=True))
    for equation in program.equations:
        found.update(
            zip(equation.outputs, _flow(equation, tuple(found.get(x, _NONE) for x in equation.inputs)).results)
        )
    return found


def variance_of_outputs(program: Program, inputs: tuple[Variance, ...]) -> tuple[Variance, ...]:
    found = _variance(program, inputs)
    return tuple(found.get(atom, _NONE) for atom in program.outputs)


class _Progress:
    """What varies among a trace's variables, as far as so many of its equations show. None stands for unknown."""

    def __init__(self) -> None:
        self.known, self.count, self.is_outermost_map = dict[Atom, Variance | None](), 0, False


_progress = WeakKeyDictionary[Trace, _Progress]()


def enter_outermost_map() -> None:
    """Nothing varies in the traces around the current one."""
    _progress.setdefault(state.trace, _Progress()).is_outermost_map = True


def _is_outside_maps(trace: Trace) -> bool:
    inner, has_left = state.trace, False
    while inner is not trace and inner is not EAGER:
        inner, has_left = inner.parent, has_left or (inner in _progress and _progress[inner].is_outermost_map)
    return has_left and inner is trace


def declare_variance(values: Sequence[object], variances: Sequence[Variance | None]) -> None:
    """Says what varies in values that stand for others, as the inputs of a function that is being traced do."""
    for x, variance in zip(values, variances):
        while isinstance(x, Dual):
            x = x.primal
        if isinstance(x, ProgramTracer) and variance_of(x) is None:
            _progress[x.owner].known[x.variable] = variance


def variance_of(x: object) -> Variance | None:
    """That of a value while its map is traced. None if it depends on an input that nothing has declared."""
    if isinstance(x, Dual):
        return variance_of(x.primal)
    if not isinstance(x, ProgramTracer) or _is_outside_maps(trace := x.owner):
        return _NONE
    progress = _progress.setdefault(trace, _Progress())
    if x.variable not in (known := progress.known):
        known |= {var: variance_of(value) for value, var in trace.captured.values() if var not in known}
        for equation in trace.equations[progress.count :]:
            found = (known.get(atom) for atom in equation.inputs if isinstance(atom, Var))
            if None not in found:
                operands = tuple(known.get(atom) or _NONE for atom in equation.inputs)
                known.update(zip(equation.outputs, _flow(equation, operands).results))
        progress.count = len(trace.equations)
    return known.get(x.variable)


def varying(x: Array, variance: Variance | None) -> Array:
    """The same value, which varies along at least these axes."""
    for name, size in settings().checked_axes:
        if variance and name in variance and (own := variance_of(x)) is not None and name not in own:
            x = Vary(name, size)(x)
    return x


class Site(NamedTuple):
    """An equation that is being rewritten, and what varies there."""

    program: Program
    equation: Equation
    operands: tuple[Variance, ...]
    predicate: Variance


_Rewrite = Callable[[Site, Primitive, Sequence[Array]], Sequence[Array]]


def rewritten(program: Program, inputs: tuple[Variance, ...], names: Variance, rule: _Rewrite) -> Program:
    """A program that communicates, with `rule` applied to each primitive once its own sub-programs are rewritten.

    The rule is about the axes with these `names`. A map inside that takes one of them for its own becomes a call.
    """
    if not _communicates(program):
        return program
    found = _variance(program, inputs)

    def run(*arguments: Array) -> list[Array]:
        values = Environment(zip(program.inputs, arguments))
        with keeping_sources():
            for equation in program.equations:
                step, state.source = _opened(equation), equation.source
                flow = _flow(equation, operands := tuple(found.get(atom, _NONE) for atom in equation.inputs))
                if isinstance(step, DeviceMap) and step.names & names:
                    step = step.around(rewritten(step.program, operands, names, rule))
                elif isinstance(step, Inlined | Cond | Scan | While):
                    step = step.map_programs(partial(rewritten, inputs=flow.inner, names=names, rule=rule))
                site = Site(program, equation, operands, flow.predicate)
                values.update(zip(equation.outputs, rule(site, step, [values[atom] for atom in equation.inputs])))
        return [values[atom] for atom in program.outputs]

    return trace_closed(run, program.input_types)


def settled(program: Program, inputs: tuple[Variance, ...], names: Variance) -> Program:
    """The program without `Vary` and `Follow` along these axes, and with no reduction of a value that all share."""

    def rule(site: Site, step: Primitive, operands: Sequence[Array]) -> Sequence[Array]:
        if not isinstance(step, Vary | Follow | AllReduce) or step.axis_name not in names:
            return step.bind(*operands)
        x, varies = operands[0], [step.axis_name in each for each in site.operands]
        match step:
            case AllReduce() if varies[0] or x.dtype == dtypes.BOOL:
                return step.bind(x)
            case AllReduce(operation="add"):
                return [x * step.size]
            case Follow(otherwise="sum") if varies == [True, False]:
                return AllReduce(step.axis_name, step.size).bind(x)
            case Follow() if not varies[1]:
                return step.expand(x)
        return [x]

    return rewritten(program, inputs, names, rule)


@memoized
def exchanged_axes(program: Program) -> dict[Hashable, Dim]:
    """The names and sizes of the enclosing axes along which it passes values."""
    found = dict[Hashable, Dim]()
    for step, *_ in program.equations:
        if isinstance(step, Collective) and not isinstance(step, AxisIndex | Vary | Follow):
            found[step.axis_name] = step.size
        own = step.names if isinstance(step, DeviceMap) else _NONE
        found |= {
            name: n for _, inner in step.programs() for name, n in exchanged_axes(inner).items() if name not in own
        }
    return found


def push_forward_together(
    cond: Cond, axes: dict[Hashable, Dim], primals: Sequence[Array], tangents: Tangents
) -> tuple[Sequence[Array], Tangents]:
    """The JVP of branches with collectives. A device adds to the results of one that it does not take, and so has a
    share of its cotangent. So all devices run each branch that any takes, and keep their own one's results."""
    (index, *operands), count = primals, len(cond.branches)
    is_own = elementwise.minimum(elementwise.maximum(index, index * 0), index * 0 + count - 1) == views.iota(
        (count,), 0
    )
    is_taken = elementwise.convert(is_own, dtypes.INT32)
    for name, size in axes.items():
        is_taken = AllReduce(name, size, "max")(is_taken)
    types = cond.branches[0].output_types
    skip = trace_closed(lambda *_: list(map(views.zeros, types)), cond.branches[0].input_types)
    results, slopes = list[Array](), list[Array | None]([None] * len(types))
    for number, branch in enumerate(cond.branches):
        values, changes = Cond((skip, branch)).push_forward_alone([is_taken[number], *operands], tangents)
        pick = partial(elementwise.select, is_own[number])
        results = list(map(pick, values, results)) or list(values)
        pairs = zip(changes, slopes, values)
        slopes = [old if new is old else pick(*views.instantiate([new, old], [x, x])) for new, old, x in pairs]
    return results, slopes


def following(x: Array, like: Array, otherwise: str = "keep") -> Array:
    """`Follow`, along each axis whose variance is checked here."""
    for name, size in settings().checked_axes:
        x = Follow(name, size, otherwise)(x, like)
    return x


def _with_cotangent_rule(x: Array, otherwise: str) -> Array:
    """The same value, whose tangent takes the rule `otherwise`, which is its own transpose."""
    if not (isinstance(x, Dual) and x.owner is state.trace):
        return x
    with using(x.owner.parent):
        return Dual(x.owner, x.primal, following(x.tangent, x.primal, otherwise))


def as_argument(x: Array) -> Array:
    """An argument of a function that is differentiated in reverse mode."""
    return _with_cotangent_rule(x, "sum")


def as_result(x: Array) -> Array:
    """A result of such a function."""
    return _with_cotangent_rule(x, "share")


def with_whole_cotangents(backward: _Backward, argument_count: int, result_count: int) -> _Backward:
    """A user's rule takes and gives the cotangent of an invariant value whole, and not as each device's share.

    The new rule has the arguments and the results of the function as further first residuals.
    """

    def each(cotangents: Tangents, values: Sequence[Array], otherwise: str) -> Tangents:
        return [None if x is None else following(x, like, otherwise) for x, like in zip(cotangents, values)]

    @keeping_checked_axes
    def rule(saved: Sequence[Array], cotangents: Tangents) -> Tangents:
        arguments, results, residuals = cut(saved, argument_count, result_count)
        return each(backward(residuals, each(cotangents, results, "sum")), arguments, "share")

    return rule
