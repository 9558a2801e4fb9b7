"""examples/towers.py, on CPU devices and on emulated GPUs."""

import re
import runpy

import numpy as np
import pytest
from emulation import as_default, emulated_gpus
from example_runs import accuracy, assert_refused, run
from paths import EXAMPLES

import fjax
from fjax.data import mnist


@pytest.mark.slow
def test_both_heads_learn_on_cpu_devices():
    done = run("towers.py", "--epochs", 2)
    assert accuracy(done) >= 75 and float(re.search(r"rotation accuracy: (\S+)%", done.stdout)[1]) >= 85
    assert "towers: cpu:0 cpu:1 cpu:2 cpu:3\n" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--towers", "--epochs"])
def test_a_mistake_is_reported_in_one_line(option):
    assert_refused(run("towers.py", option, 0), f"{option} must be")


@pytest.mark.slow
def test_a_step_on_two_gpus_is_that_of_one_tower_on_the_whole_batch():
    towers = runpy.run_path(str(EXAMPLES / "towers.py"))
    batch = [x[:8] for x in towers["rotated"](mnist.load()[1])]
    params, statistics = towers["model"].init(fjax.random.key(0), batch[0])
    state = fjax.device_get((params, statistics, towers["optimizer"].init(params)))

    def step(count):
        """Adam's moments stand for the parameters, whose first step is only a sign."""
        over_towers = fjax.NamedSharding(fjax.sharding.Mesh(fjax.devices()[:count], "towers"), fjax.P("towers"))
        (_, *rest), loss = towers["train_step"](state, fjax.device_put(batch, over_towers))
        assert all(len(leaf.devices()) == count for leaf in fjax.tree.leaves(rest))
        return fjax.device_get((rest, loss))

    wanted = step(1)
    with emulated_gpus(2), as_default():
        fjax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), step(2), wanted)
