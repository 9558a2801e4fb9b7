"""Random loops whose blocks depend on each other. Each emulated block runs far ahead, so a missing barrier shows."""

import random

import numpy as np
import pytest
from hardware import some_gpu
from sampling import sampled

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax.compiler.schedule.gpu.target import GpuTarget, Path

pytestmark = pytest.mark.no_gpu

# Each changes some of two large arrays, a short one and a scalar.
STEPS = [
    lambda a, b, v, s: (jnp.roll(a, 1, 0) + b, b, v, s),
    lambda a, b, v, s: (b, a[::-1] + s, v, s),
    lambda a, b, v, s: (a, b, v, s + a.sum()),
    lambda a, b, v, s: (a, b, v + b.max(0) + b.sum(0), s),
    lambda a, b, v, s: (a + v, b, v[::-1], s),
    lambda a, b, v, s: (a, b, v + s, v.sum()),
    lambda a, b, v, s: (a.at[s].set(v), b, v, s + 1),
    lambda a, b, v, s: (a, b, v + a[s], s + b[7, 3]),
    lambda a, b, v, s: (a, b, v.at[a[:, 0]].add(1), s),
    lambda a, b, v, s: (a, b.at[a[:, 1]].add(a), v, s),
    lambda a, b, v, s: (a, b - a.sum(1, keepdims=True), v, s),
    lambda a, b, v, s: (jnp.concatenate([b[40:] + 1, a[:40] * 2]), b, v, s),
    lambda a, b, v, s: (a, b, lax.fori_loop(0, s % 3, lambda i, u: jnp.roll(u, 1) + i, v), s),
]


def drawn(rng, depth):
    """A function of the state, which may hold loops and branches."""

    def part():
        if not depth or rng.random() < 0.7:
            return rng.choice(STEPS)
        inner, other = drawn(rng, depth - 1), drawn(rng, 0)
        return rng.choice([
            lambda *x: lax.fori_loop(0, 2, lambda _, y: inner(y), x),
            lambda *x: lax.fori_loop(0, x[3] % 3, lambda _, y: inner(y), x),
            lambda *x: lax.cond(x[0].sum() % 2 == 0, inner, other, x),
        ])  # fmt: skip

    def function(state):
        for each in parts:
            state = tuple(x % 11 for x in each(*state))
        return state

    parts = [part() for _ in range(rng.randint(1, 2 + depth))]
    return function


@pytest.mark.parametrize("seed", sampled(range(16), 2))
@pytest.mark.gpu
def test_a_random_loop_matches_the_reference(seed):
    turn = drawn(random.Random(seed), 1)

    def loop(turns, *state):
        goes_on = lambda carry: carry[0] < turns + carry[1][0].sum() % 2 * (seed % 2)
        return lax.while_loop(goes_on, lambda carry: (carry[0] + 1, STEPS[0](*turn(carry[1]))), (0, state))[1]

    state = [np.random.default_rng(seed).integers(0, 11, shape, np.int32) for shape in [(110, 40)] * 2 + [(40,), ()]]
    paths = GpuTarget.paths - {Path.LOOP_KERNELS}
    with some_gpu(is_forced=True, paths=paths, processors=3, reverse=seed % 4 > 1) as machine:
        compiled, reference = (fjax.jit(loop, backend=name) for name in ("cuda", "reference"))
        for turns in (0, 3):
            for got, want in zip(compiled(turns, *state), reference(turns, *state), strict=True):
                np.testing.assert_array_equal(got, want)
        assert "grid.barrier" in machine.sources[0]
