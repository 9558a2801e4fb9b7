"""All-reduce bucketing: joins reductions between ranks, so that a tree of gradients travels in a few large messages."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from fjax.compiler.ir import Atom, Equation, EquationBuilder, Program
from fjax.compiler.primitive import sends_messages
from fjax.compiler.primitives import views
from fjax.compiler.primitives.ranks import RankReduce
from fjax.compiler.symbolic.dims import estimate
from fjax.compiler.transforms.prune import has_effects

_ALONE_BYTES = 4 << 20  # Copying this much into a bucket takes longer than starting a message on any network.
_BUCKET_BYTES = 32 << 20


class _Queue:
    """Equations in their new order. Those that need the result of an open bucket are held back until it is sent."""

    def __init__(self) -> None:
        self.equations = list[Equation]()
        self.buckets = defaultdict[Hashable, list[Equation]](list)
        self._filled = Counter[Hashable]()
        self._held = list[Equation]()
        self._needs = dict[
            Atom | None, set[Hashable]
        ]()  # The buckets that each value waits for. None: the last effect.

    def needs(self, values: Iterable[Atom | None]) -> set[Hashable]:
        return {key for value in values for key in self._needs.get(value, ())}

    def add(self, equation: Equation) -> None:
        order = [None] * has_effects(equation.primitive)
        if needs := self.needs([*equation.inputs, *order]):
            self._needs.update(dict.fromkeys([*equation.outputs, *order], needs))
        (self._held if needs else self.equations).append(equation)

    def add_reduction(self, equation: Equation, size: int) -> None:
        key = (equation.primitive, equation.inputs[0].type.dtype)
        self.buckets[key].append(equation)
        self._needs[equation.outputs[0]] = {key}
        self._filled[key] += size
        if self._filled[key] >= _BUCKET_BYTES:
            self.send([key])

    def send(self, keys: Iterable[Hashable]) -> None:
        if not (chosen := set(keys)):
            return
        for key in [key for key in self.buckets if key in chosen]:  # In an order that is the same in every process.
            self.equations += _joined(self.buckets.pop(key))
            del self._filled[key]
        self._needs = {each.outputs[0]: {key} for key, bucket in self.buckets.items() for each in bucket}
        held, self._held = self._held, []
        for equation in held:
            self.add(equation)


def join_messages(program: Program) -> Program:
    """A small reduction waits, with all that reads it, until a message needs the result of one in its bucket.

    Other effects keep their order, and send nothing early: a print that only one rank has must not change its buckets.
    """
    if not any(has_effects(x.primitive) and sends_messages(x.primitive) for x in program.equations):
        return program
    queue = _Queue()
    for equation in program.equations:
        equation = equation._replace(primitive=(primitive := equation.primitive.map_programs(join_messages)))
        if not sends_messages(primitive):
            queue.add(equation)
            continue
        queue.send(queue.buckets if any(primitive.programs()) else queue.needs(equation.inputs))
        size = sum(estimate(x.type.size) * x.type.dtype.itemsize for x in equation.inputs)
        if isinstance(primitive, RankReduce) and size < _ALONE_BYTES:
            queue.add_reduction(equation, size)
        else:
            queue.equations.append(equation)
    queue.send(queue.buckets)
    return Program(program.inputs, queue.equations, program.outputs)


def _joined(bucket: list[Equation]) -> list[Equation]:
    if len(bucket) == 1:
        return bucket
    steps = EquationBuilder(bucket[0])
    parts = [steps(views.Reshape((x.inputs[0].type.size,)), *x.inputs) for x in bucket]
    total, start = steps(bucket[0].primitive, steps(views.Concatenate(0), *parts)), 0
    for (result,) in (equation.outputs for equation in bucket):
        size = estimate(result.type.size)
        steps.bind(views.Reshape(result.type.shape), [steps(views.Slice((start,), (size,), (1,)), total)], (result,))
        start += size
    return steps.equations
