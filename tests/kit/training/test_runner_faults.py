"""`train.run` when its model stops being finite, or its directory is taken. Other functions run on every rank."""

import subprocess
import sys

import launching
import numpy as np
import pytest
import running
from running import batches, run, step

import fjax
import fjax.numpy as jnp
from fjax import amp, distributed, errors, optim, train


@pytest.fixture(autouse=True)
def _alone():
    yield
    distributed.shutdown()


def poisoned(at, value=np.nan):
    """Twenty batches, of which that of the step `at` has a bad last example."""
    data = [(x.copy(), y) for x, y in batches([8] * 20)]
    data[at - 1][0][-1, 0] = value
    return data


def is_finite(directory):
    trees = [train.restore_checkpoint(directory, step=each) for each in train.checkpoint_steps(directory)]
    return all(np.isfinite(leaf).all() for leaf in fjax.tree.leaves(trees))


@pytest.mark.parametrize("at, value", [(7, np.nan), (8, np.inf), (20, np.nan)])
def test_a_bad_batch_ends_the_run_at_its_step_and_loses_no_checkpoint(tmp_path, at, value):
    seen, last = [], (at - 1) // 2 * 2
    with pytest.raises(FloatingPointError, match=f"after step {at},.*`params/w`.* is of step {last}"):
        run(poisoned(at, value), logdir=tmp_path, checkpoint_every=2, keep=1, hooks=[lambda now: seen.append(now.step)])
    assert train.checkpoint_steps(tmp_path) == [last] and is_finite(tmp_path) and seen[-1] == at - 1
    assert run(batches([8] * 20), logdir=tmp_path).step == 20


def test_a_finite_loss_hides_nothing():
    def only_state(params, state, key, batch):
        return params["w"].sum(), state | {"mean": batch[0].mean(0)}, {}

    with pytest.raises(FloatingPointError, match=r"after step 3,.* in `state/mean`\."):
        run(poisoned(3), step=only_state)
    with pytest.raises(FloatingPointError, match=r"after step 1,.*loss was 0"):
        run(batches([8] * 3), step=lambda params, state, *_: (jnp.sqrt(params["w"]).sum(), state, {}))


def test_what_a_hook_spoils_is_not_saved(tmp_path):
    def spoil(progress):
        progress.params = {"w": progress.params["w"] * np.nan}
        progress.stop()

    with pytest.raises(FloatingPointError, match="after step 3,"):
        run(batches([8] * 9), logdir=tmp_path, checkpoint_every=2, hooks=[train.every(3, spoil)])
    assert train.checkpoint_steps(tmp_path) == [2]


def test_steps_that_loss_scaling_skips_are_fine(tmp_path):
    def update(gradients, state, params):
        following, inner, scale = state[1].step(running.OPTIMIZER, gradients, state[0], params)
        return fjax.tree.map(jnp.subtract, following, params), (inner, scale)

    skipping = running.OPTIMIZER._replace(init=lambda p: (running.OPTIMIZER.init(p), amp.loss_scale()), update=update)
    stateless = lambda params, state, key, batch: (running.evaluate(params, state, batch)["loss"], state, {})
    progress = train.run(running.init, stateless, skipping, poisoned(4), logdir=tmp_path, checkpoint_every=4)
    assert (progress.step, progress.optimizer_state[1].skipped_steps) == (20, 1) and is_finite(tmp_path)


def test_infinities_that_init_gave_are_fine_until_they_spread(tmp_path):
    def init(key):
        return {"w": jnp.float32([0, 0, -np.inf])}, {"best": jnp.inf, "mask": jnp.float32([0, 0, -np.inf])}

    def masked(params, state, key, batch):
        loss = (params["w"][:2] * batch[0].mean(0)[:2]).sum()
        return loss, {"best": jnp.minimum(state["best"], loss), "mask": jnp.float32([0, -np.inf, -np.inf])}, {}

    for steps in (4, 8):
        train.run(init, masked, optim.sgd(0.1), poisoned(20), logdir=tmp_path, checkpoint_every=1, max_steps=steps)
    assert train.checkpoint_steps(tmp_path) == [6, 7, 8]
    for value in (np.inf, np.nan):
        with pytest.raises(FloatingPointError, match=r"after step 9,.*`params/w`"):
            train.run(init, masked, optim.sgd(0.1), poisoned(9, value), logdir=tmp_path)


def test_a_checkpoint_that_is_not_finite_is_not_resumed(tmp_path):
    run(batches([8]), logdir=tmp_path)
    tree = train.restore_checkpoint(tmp_path)
    train.save_checkpoint(tmp_path, tree | {"params": {"w": jnp.full(3, np.nan, "float32")}}, 2)
    with pytest.raises(FloatingPointError, match=r"(?s)checkpoint of step 2 has a NaN.*step-00000002"):
        run(batches([8] * 4), logdir=tmp_path)


def test_a_masked_batch_is_refused():
    (x, y), *_ = batches([8])
    with pytest.raises(errors.ArgumentError, match="masked"):
        run([(np.ma.masked_less(x, 0), y)])


def test_a_second_run_is_kept_out_of_a_directory_in_use(tmp_path):
    def intrude(progress):
        with pytest.raises(train.CheckpointError, match="another run is using"):
            run(batches([8]), logdir=tmp_path)
        code = "import fjax, sys; fjax.train.run(lambda k: (0.0, {}), print, fjax.optim.sgd(1), [], logdir=sys.argv[1])"
        other = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
        assert "another run is using" in other.stderr

    run(batches([8]), logdir=tmp_path, hooks=[intrude])
    assert run(batches([8] * 2), logdir=tmp_path).step == 2
    assert not list(tmp_path.glob(".*"))


def on_every_rank(folder):
    def sharded_step(params, state, key, batch):  # Only the last rank's part goes wrong.
        return params["w"][2] * batch[0].sum(), state, {}

    def spoil(progress):
        if progress.rank == 1 and progress.step == 6:
            progress.params = {"w": progress.params["w"] * np.nan}

    sharded = lambda key: (distributed.shard({"w": jnp.ones(3)}), {})
    for name, data, options, steps in [
        ("sync", poisoned(7), {"step": step}, "7"),
        ("sharded", poisoned(7), {"init": sharded, "step": sharded_step}, "7"),
        ("hook", poisoned(20), {"hooks": [spoil]}, "6"),
        ("async", poisoned(7), {"mode": "async"}, "[789]"),
    ]:
        with pytest.raises(FloatingPointError, match=f"after step {steps},"):
            run(data, logdir=f"{folder}/{name}", checkpoint_every=3, keep=1, summary_every=None, **options)
        assert train.checkpoint_steps(f"{folder}/{name}") == [3 if name == "hook" else 6]
        assert is_finite(f"{folder}/{name}")


@pytest.mark.slow
def test_every_rank_stops_in_each_mode(tmp_path):
    launching.succeeds(3, on_every_rank, str(tmp_path))
