"""The pass that applies each sharded gradient as soon as it is reduced."""

import numpy as np
import pytest
from partitioning import grid_of, partitioned, split, traced
from simulator import simulate

import fjax
import fjax.numpy as jnp
from fjax.compiler.ir import verify
from fjax.compiler.passes.early_updates import update_early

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
