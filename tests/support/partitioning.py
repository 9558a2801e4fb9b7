"""Runs a program partitioned over a grid, on the simulator, and compares that with running it whole."""

import math
from typing import NamedTuple

import numpy as np
from simulator import messages_of, simulate

import fjax
from fjax.backends import reference
from fjax.backends.memory.devices import Place
from fjax.compiler.ir import Equation, Program, Var, verify
from fjax.compiler.partition import Grid, Manual, partition
from fjax.compiler.partition.preparing import prepare
from fjax.compiler.primitives.transfer import Transfer
from fjax.compiler.tracing import trace_closed


def grid_of(**sizes):
    return Grid(tuple(sizes), tuple(sizes.values()), tuple(range(math.prod(sizes.values()))))


def split(text):
    """ "xy,,z" has the first axis over x and y, the second whole, and the third over z. None is a scalar's."""
    return () if text is None else tuple(map(tuple, text.split(",")))


class _Sharding(NamedTuple):
    split: tuple
    mesh: None = None

    def _imposed_on(self, old, shape):
        return None  # No type holds it.


def _constraint(split):
    return Transfer(Place(None, True, _Sharding(split)))


def constrain(x, text):
    return _constraint(split(text))(x)


def traced(function, arguments):
    types = [fjax.numpy.asarray(x).type for x in arguments]
    return trace_closed(lambda *xs: list(map(fjax.numpy.asarray, fjax.tree.leaves(function(*xs)))), types)


def partitioned(program, grid, inputs, outputs=None):
    own, splits = partition(program, grid, inputs, outputs, lambda place, _: getattr(place.sharding, "split", None))
    verify(own, "partitioning")
    return own, splits


def check(program, arguments, grid, inputs, outputs=None, tolerance=1e-4):
    """Asserts that every rank gets its pieces of the right results. Gives the rank's program, and their splits."""
    own, splits = partitioned(program, grid, inputs, outputs)
    arguments = [fjax.numpy.asarray(x).known_value() for x in arguments]
    cut = lambda arrays, splits, rank: [x[(*grid.box(rank, x.shape, each), ...)] for x, each in zip(arrays, splits)]
    with np.errstate(all="ignore"):
        expected = reference.run(program, arguments)
        results = simulate(own, [cut(arguments, inputs, rank) for rank in range(grid.rank_count)])
    for rank, pieces in enumerate(results):
        for got, wanted, whole in zip(pieces, cut(expected, splits, rank), expected, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            if tolerance and got.dtype.kind in "fc":
                scale = np.abs(whole[np.isfinite(whole)]).max(initial=0)
                np.testing.assert_allclose(got, wanted, tolerance, tolerance * scale)
            else:
                assert np.all((got == wanted) | ((got != got) & (wanted != wanted))), (got, wanted)
    return own, splits


def sent(program):
    """Each message as text, such as "gather f32[2,3]"."""
    return [f"{message.name.removeprefix('rank_')} {type}".replace("~", "") for message, type in messages_of(program)]


def random_grid(rng):
    sizes = [(2,), (3,), (4,), (2, 2), (2, 2), (2, 3), (1, 2), (2, 2, 2), (6,)][rng.integers(9)]
    return Grid(tuple("xyz"[: len(sizes)]), sizes, tuple(rng.permutation(math.prod(sizes)).tolist()))


def random_split(rng, grid, shape, is_even=True):
    found = [()] * len(shape)
    for name in rng.permutation(grid.names).tolist():
        fitting = [axis for axis, n in enumerate(shape) if not is_even or n % grid.size([*found[axis], name]) == 0]
        if fitting and rng.random() < 0.8:
            found[rng.choice(fitting)] += (name,)
    return tuple(found)


def with_random_constraints(rng, grid, program, share):
    """The program, with that share of its values split at random, those in loops and branches included."""
    equations = []
    for primitive, inputs, outputs, source in program.equations:
        if not isinstance(primitive, Manual):
            primitive = primitive.map_programs(lambda inner: with_random_constraints(rng, grid, inner, share))
        made = [Var(var.type) if rng.random() < share else var for var in outputs]
        equations.append(Equation(primitive, inputs, tuple(made), source))
        for old, new in zip(made, outputs):
            if old is not new:
                asked = random_split(rng, grid, new.type.shape, is_even=rng.random() < 0.4)
                equations.append(Equation(_constraint(asked), (old,), (new,), source))
    return Program(program.inputs, equations, program.outputs)


def check_at_random(rng, program, arguments, tolerance=1e-4):
    grid, splits = random_grid(rng), lambda types: [random_split(rng, grid, type.shape) for type in types]
    program = with_random_constraints(rng, grid, prepare(program), rng.choice([0, 0.05, 0.3]))
    outputs = splits(program.output_types) if rng.random() < 0.5 else None
    return check(program, arguments, grid, splits(program.input_types), outputs, tolerance)
