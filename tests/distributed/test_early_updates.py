"""The pass that applies each sharded gradient as soon as it is reduced."""

import numpy as np
import pytest
from partitioning import grid_of, partitioned, sent, split, traced
from simulator import simulate

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax.compiler.ir import verify
from fjax.compiler.passes.early_updates import update_early
from fjax.compiler.primitives import ranks

pytestmark = pytest.mark.no_gpu


@pytest.mark.parametrize("is_clipped", [False, True])
def test_an_update_follows_its_gradient_unless_it_waits_for_the_others(is_clipped):
    def step(x, *weights):
        gradients = fjax.grad(lambda weights: jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[1]).sum())(weights)
        norm = sum((each * each).sum() for each in gradients) if is_clipped else 1
        return [jnp.maximum(0.9 * w, each / norm) for w, each in zip(weights, gradients)]

    arguments = np.random.default_rng(0).standard_normal((3, 8, 8), "f4")
    arguments = [np.tile(arguments[0], (8, 1)), *arguments[1:]]
    before, _ = partitioned(traced(step, arguments), grid_of(x=2), [split("x,")] * 3, [split("x,")] * 2)
    verify(after := update_early(before), "update_early")
    order = [name for each in after.equations if (name := each.primitive.name) in ("rank_scatter", "max")]
    assert order == (["rank_scatter"] * 2 + ["max"] * 2 if is_clipped else ["rank_scatter", "max"] * 2)
    pieces = [[np.split(x, 2)[rank] for x in arguments] for rank in range(2)]
    np.testing.assert_array_equal(simulate(after, pieces), simulate(before, pieces))


def _random_work(rng, values, count, may_loop=True):
    steps = [
        lambda x, y: x - y,
        lambda x, y: jnp.maximum(x, 1),
        lambda x, y: x.T,
        lambda x, y: jnp.broadcast_to(x[1], (2, 2)),
        lambda x, y: jnp.sin(x @ y),
        lambda x, y: ranks.reduce("max", x, 2, ()),
        lambda x, y: ranks.sum_scatter(jnp.stack([x, y]), 2, ()),
        lambda x, y: ranks.sum_scatter(jnp.broadcast_to(x, (2, 2, 2)), 2, ()),
        lambda x, y: lax.fori_loop(0, 2, lambda _, x: sum(_random_work(rng, [x, y], 6, False)[-2:]), x),
    ]
    for _ in range(count):
        x, y = (values[position] for position in rng.integers(len(values), size=2))
        values = [*values, steps[rng.integers(len(steps) - (not may_loop))](x, y)]
    return values


@pytest.mark.one_in(10)
@pytest.mark.parametrize("seed", range(100))
def test_random_programs_keep_their_results_and_the_order_of_their_messages(seed):
    rng = np.random.default_rng(seed)
    pieces = [list(each) for each in rng.standard_normal((2, 3, 2, 2), "f4")]
    before = traced(lambda *values: _random_work(rng, values, 25), pieces[0])
    verify(after := update_early(before), "update_early")
    assert sent(after) == sent(before)
    np.testing.assert_array_equal(simulate(after, pieces), simulate(before, pieces))
