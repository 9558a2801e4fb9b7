"""Builds a seeded program from the steps in `steps`."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

import fjax
from fjax.errors import DifferentiationError, InconclusiveDimensionOperation, ShapeError
from hunt import extremes, looping, nesting  # noqa: F401  Their steps join the table.
from hunt.steps import STEPS, cast, kind

SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 6, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65, 100, 129)
OPEN = 7  # In a program with a symbolic size, every axis of this size in an argument is that symbol.
NARROW = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", ml_dtypes.bfloat16, "complex64"]
WIDE = ["int64", "uint64", "float64", "complex128"]


class Step(NamedTuple):
    name: str
    function: object  # (library, *operands) -> array; or for an argument, None.
    operands: tuple = ()  # Positions among the values so far.
    value: object = None  # Of an argument.


@dataclass(frozen=True)
class Program:
    seed: int
    steps: tuple
    results: tuple
    x64: bool
    is_dynamic: bool

    @property
    def arguments(self):
        return [step.value for step in self.steps if step.function is None]

    def values(self, library, *arguments):
        values, given = [], iter(arguments)
        for _, function, operands, _ in self.steps:
            values.append(function(library, *(values[i] for i in operands)) if function else next(given))
        return values

    def __call__(self, library, *arguments):
        values = self.values(library, *arguments)
        return [values[i] for i in self.results]

    def pruned(self):
        live = set(self.results)
        for position in reversed(range(len(self.steps))):
            live.update(self.steps[position].operands if position in live else ())
        numbers = {old: new for new, old in enumerate(sorted(live))}
        steps = [self.steps[i]._replace(operands=tuple(map(numbers.get, self.steps[i].operands))) for i in numbers]
        return replace(self, steps=tuple(steps), results=tuple(map(numbers.get, self.results)))


def symbolic(array):
    (n,) = fjax.export.symbolic_shape("n")
    return fjax.ShapeDtypeStruct([n if size == OPEN else size for size in array.shape], array.dtype)


class Builder:
    def __init__(self, seed, x64, is_dynamic, makers=STEPS, depth=0):
        self.rng, self.is_dynamic, self.makers, self.depth = np.random.default_rng(seed), is_dynamic, makers, depth
        self.largest = self.pick([60, 600, 600, 6000, 40_000] * 4 + [300_000])
        self.dtypes = [np.dtype(x) for x in [*NARROW, *WIDE * x64, *["float32"] * 8, "int32"]]
        self.steps, self.types, self.open_types = [], [], []
        self.finals = set()  # Positions that no step may read.
        self.count = self.nested = 0  # The steps so far, with those inside them; and those inside the one being made.

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, share):
        return self.rng.random() < share

    def size(self, most=129):
        return self.pick([n for n in (*SIZES, *[OPEN] * 6 * self.is_dynamic) if n <= most])

    def shape(self):
        while True:
            shape = tuple(self.size() for _ in range(self.between(1, 4)))
            if self.largest / 30 <= math.prod(shape) <= self.largest:
                return shape

    def argument(self, shape, dtype, low=-8, high=8):
        dtype, draw = np.dtype(dtype), lambda: self.rng.integers(low, high + 1, shape)
        numbers = {"b": lambda: draw() > 0, "u": lambda: np.abs(draw()), "c": lambda: draw() + 1j * draw()}
        array = np.asarray(numbers.get(kind(dtype), draw)()).astype(dtype)
        self.add(Step("argument", None, value=array), array, symbolic(array))
        return len(self.steps) - 1

    def add(self, step, type, open_type):
        self.steps.append(step)
        self.types.append(type)
        self.open_types.append(open_type)

    def partner(self, x):
        """A value of x's dtype that broadcasts to its shape."""
        fits = lambda y: y.ndim <= x.ndim and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1]))
        fitting = [i for i, y in enumerate(self.types) if y.dtype == x.dtype and fits(y) and i not in self.finals]
        if fitting and self.chance(0.75):
            return self.pick(fitting)
        return self.argument(
            [self.pick([1, n, n]) for n in x.shape[self.between(0, x.ndim) * self.chance(0.3) :]], x.dtype
        )

    def inner(self, x, is_linear=False):
        """A random function of (library, array) that keeps the type of x, for a loop, a branch or a transform."""
        makers = [each for each in STEPS if not each.is_final and each.is_linear >= is_linear]
        inner = type(self)(self.between(0, 2**31), False, False, makers, self.depth + 1)
        inner.largest = 2 * max(x.size, 8)
        inner.argument(x.shape, x.dtype)
        for _ in range(self.between(1, 2 if is_linear else 4)):
            inner.grow()
        self.nested += inner.count
        program = Program(0, tuple(inner.steps), (len(inner.steps) - 1,), False, False)

        def function(m, y):
            (result,) = program(m, y, *map(m.numpy.asarray, program.arguments[1:]))
            if result.shape != x.shape:
                result = m.numpy.resize(result, x.shape) if result.size else y
            return cast(m, result, x.dtype)

        return function

    def grow(self):
        computed = [i for i, step in enumerate(self.steps) if step.function and i not in self.finals] or [0]
        source = computed[-min(self.rng.geometric(0.4), len(computed))]
        x, maker = self.types[source], self.pick(self.makers)
        if kind(x.dtype) not in maker.kinds or x.ndim < maker.rank or (maker.nests and self.depth > 1):
            return
        if x.size == 0 and not maker.takes_empty:
            return
        self.nested = 0
        function, *others = maker(self, x, self.between(0, max(x.ndim - 1, 0)))
        operands = (source, *others)
        infer = lambda types: fjax.eval_shape(lambda *values: function(fjax, *values), *(types[i] for i in operands))
        type = open_type = infer(self.types)
        if type.size > 4 * self.largest or type.ndim > 5 or (type.size == 0 and self.chance(0.8)):
            return
        if self.is_dynamic:
            try:
                open_type = infer(self.open_types)
            except (InconclusiveDimensionOperation, ShapeError, DifferentiationError):
                return
        self.count += 1 + self.nested
        self.finals.update([len(self.steps)] * maker.is_final)
        self.add(Step(maker.__name__, function, operands), type, open_type)


def sends_messages(seed):
    """Such a program starts MPI in its process."""
    return seed % 17 == 16


def generate(seed):
    """A program of 10 to 60 steps, nested ones included, with its own mix of x64 and a symbolic size."""
    x64, is_dynamic = seed % 3 == 0, seed % 4 == 1
    builder = Builder(seed, x64, is_dynamic, STEPS + [nesting.message] * 25 * sends_messages(seed))
    return build(builder, seed, x64)


def build(builder, seed, x64):
    with fjax.enable_x64(x64):
        builder.argument(builder.shape(), builder.pick(builder.dtypes))
        count = round(10 * 6 ** builder.rng.random() ** 2.5)  # More often short than long.
        while builder.count < count:
            builder.grow()
    steps = builder.steps
    read = {i for step in steps for i in step.operands}
    results = [i for i, step in enumerate(steps) if step.function and (i not in read or builder.chance(0.1))]
    return Program(seed, tuple(steps), tuple(results), x64, builder.is_dynamic).pruned()
