"""`train.run` in real MPI jobs. Functions that are not tests run on every rank."""

import os
import re
import signal
import sys
import time
from itertools import zip_longest
from pathlib import Path
from unittest import mock

import launching
import numpy as np
import pytest
import running
from paths import EXAMPLES
from running import X, Y, batches, bits, check_evaluated, check_trained, evaluate, noisy_step, run, shuffled

import fjax
import fjax.numpy as jnp
from fjax import distributed, errors, layers, optim, random, train
from fjax.backends.cluster import partitioned
from fjax.experimental.multihost_utils import assert_equal, process_allgather, sync_global_devices

EXAMPLE = EXAMPLES / "distributed.py"
slow = pytest.mark.slow


def on_rank(rank, step, action):
    """A hook. A worker does not see every step."""
    return lambda progress: action(progress) if progress.rank == rank and progress.step >= step else None


def joined(shares):
    steps = ([each for each in batches if each] for batches in zip_longest(*shares))
    return [tuple(map(np.concatenate, zip(*each))) for each in steps]


def synchronous(folder):
    rank, last = fjax.process_index(), fjax.process_count() - 1
    # Other ranks build another state, and cannot see rank 0's directory.
    init = lambda key: fjax.tree.map(lambda x: x + rank, running.init(key))
    data, own = batches([12, 12, 7, 1]), f"{folder}/{rank}"
    assert run(data, init=init, logdir=own, max_steps=1).step == 1
    progress = run(data, init=init, logdir=own, evaluate=evaluate, validation=batches([12, 1]))
    check_trained(progress, data)
    check_evaluated(progress, 13)
    assert_equal((progress.params, progress.state))
    assert os.path.exists(own) == (rank == 0)

    shares = [batches([6, 6]), batches([6, 4, 6, 2], 50), batches([6], 90)][: last + 1]
    validation = lambda index, count: batches([5] * 2 * (index == last))
    progress = run(lambda index, count: shares[index], evaluate=evaluate, validation=validation)
    check_trained(progress, joined(shares))
    check_evaluated(progress, 10)

    assert run(shuffled().map(lambda _: data[0]), hooks=[on_rank(last, 3, train.Progress.stop)]).step == 3
    with pytest.raises(errors.DistributedError, match=f"`max_steps` is 5 on rank 0, and 6 on rank {last}"):
        run(data, max_steps=5 + (rank == last))
    with pytest.raises(errors.DistributedError, match=r"`params/w` is float32\[3\] on rank 0"):
        run(data, init=lambda key: ({"w": jnp.zeros(3 + rank)}, {}))
    with pytest.raises(errors.DistributedError, match="different batches"):
        run(batches([12], rank))
    with pytest.raises(errors.DistributedError, match="different shapes or dtypes"):
        run(lambda index, count: [(X[:6, : 3 - index], Y[:6])])
    with mock.patch.object(partitioned, "runner", wraps=partitioned.runner) as compiled:
        check_trained(run(batches([23])), batches([23]))
    shapes = {var.type.shape for call in compiled.call_args_list for x in call.args[0].equations for var in x.outputs}
    assert shapes and not any(23 in shape for shape in shapes)  # No rank computes the whole batch.


def keys_and_statistics():
    norm, draws = layers.BatchNorm(axis_name="ranks"), []

    def init(key):
        params, state = norm.init(key, X)
        return params, {"norm": state, "key": key, "flag": False}

    def step(params, state, key, batch):
        y, statistics = norm.apply(params, state["norm"], batch[0], training=True)
        drawn = {"spread": random.uniform(key, batch[1].shape).std()}
        return jnp.mean((y[:, 0] - batch[1]) ** 2), {"norm": statistics, "key": key, "flag": True}, drawn

    data, note = batches([12, 12]), lambda now: draws.append(now.metrics["spread"])
    progress = run(data, init=init, step=step, hooks=[note])
    assert len(set(draws)) == 2
    assert draws[1] == pytest.approx(float(random.uniform(progress.state["key"], (12,)).std()), 1e-5)
    assert_equal((progress.params, random.key_data(progress.state["key"])))
    assert progress.state["flag"]
    params, state = norm.init(random.key(0), X)
    for x, _ in data:
        _, state = layers.BatchNorm().apply(params, state, x, training=True)
    fjax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5), progress.state["norm"], state)


def sharded(folder, steps):
    cut = lambda params: distributed.shard(params | {"idle": jnp.ones(6)})
    init = lambda key: (cut(running.init(key)[0]), running.init(key)[1])
    step = lambda params, *rest: running.step(distributed.gather(params), *rest)
    data = batches([12, 7, 12, 1])
    progress = run(data, init, step, logdir=folder, max_steps=steps, evaluate=evaluate, validation=batches([7]))
    check_trained(progress, data[:steps])
    check_evaluated(progress, 7)
    for idle in progress.params["idle"], fjax.tree.leaves(progress.optimizer_state)[0]:
        assert idle.addressable_shards[0].data.shape == (6 // fjax.device_count(),)
    if fjax.process_count() > 1:
        with pytest.raises(errors.UnsupportedError, match="asynchronously"):
            run(data, init, step, mode="async")


def own_arrays():
    """Hooks and the result have plain arrays, so what a rank computes from them and its own data stays its own."""
    rank, count, data = fjax.process_index(), fjax.process_count(), batches([12, 12])

    def check(progress):
        own = jnp.full(1, rank) + 0 * progress.params["w"].sum()
        assert process_allgather(own, tiled=True).tolist() == list(range(count))
        assert fjax.jit(lambda w, x: (x @ w).sum())(progress.params["w"], distributed.shard(0 * X[:12])) == 0

    check(progress := run(data, hooks=[check], after_training=check))
    check_trained(progress, data)
    reset = lambda progress: progress.params.update(w=0 * progress.params["w"])
    assert run(data, hooks=[reset]).metrics["loss"] == pytest.approx(np.mean(data[1][1] ** 2))

    split = distributed.shard(jnp.ones(6))
    with pytest.raises(errors.DistributedError, match=r"`params` is float32\[6\] on rank 0, and .* as P\('ranks',\)"):
        run(data, init=lambda key: (split if rank else jnp.ones(6), {}))
    with pytest.raises(errors.ArgumentError, match="`jit` or `shard_map` on it"):
        fjax.pmap(jnp.sum)(split)
    assert fjax.eval_shape(distributed.shard, np.ones(6)).sharding == split.sharding
    assert fjax.export.export(fjax.jit(jnp.sum))(split).call(split) == 6


def two_ranks(folder):
    own_arrays()
    synchronous(folder)
    keys_and_statistics()
    running.check_whole_batch()
    sharded(f"{folder}/sharded", 2)


def test_two_ranks_equal_one_process_on_the_joined_batches(tmp_path):
    launching.succeeds(2, two_ranks, str(tmp_path))
    sharded(tmp_path / "sharded", 4)
    distributed.shutdown()


def with_devices(folder):
    fjax.config.update("jax_num_cpu_devices", 2)
    own_arrays()
    synchronous(folder)
    keys_and_statistics()
    running.check_whole_batch()
    sharded(f"{folder}/sharded", 4)
    check_trained(run(batches([12, 7, 1]), mode="async", max_staleness=0), batches([12, 7, 1]))


@slow
def test_three_ranks_of_two_devices(tmp_path):
    launching.succeeds(3, with_devices, str(tmp_path))


def counting(data, **options):
    """Each example has a parameter that counts how often it was applied. The last counts the steps."""
    init = lambda key: (jnp.zeros(101), {})
    step = lambda params, state, key, rows: (-params[rows].sum() - params[-1], state, {"lent": params[-1]})
    return train.run(init, step, optim.sgd(1.0), data, mode="async", **options)


def asynchronous(folder):
    rank, rows = fjax.process_index(), np.arange(100).reshape(50, 2)
    # Without staleness, it is one process.
    data = batches([8, 8, 8, 8, 3])
    progress = run(data, mode="async", max_staleness=0, evaluate=evaluate, validation=data, evaluate_every=2)
    check_trained(progress, data)
    check_evaluated(progress, 35)

    # Worker 2 sits on its first loan until worker 1 has got as far ahead as the bound allows.
    ages, ahead = [], Path(folder, "ahead")

    def held_back(index, count):
        while index and not ahead.exists():
            time.sleep(0.01)
        yield from rows[:3] if index else rows[3:]

    def watch(progress):
        ages.append(progress.step - 1 - progress.metrics["lent"])
        assert ages[-1] == progress.metrics["staleness"]
        if progress.step == 5:
            ahead.touch()

    progress = counting(held_back, max_staleness=5, hooks=[on_rank(0, 0, watch)])
    np.testing.assert_array_equal(progress.params, [*[1] * 100, 50])
    assert (max(progress.staleness), sum(progress.staleness.values())) == (5, 50)
    assert rank or ages[:6] == [0, 0, 0, 0, 0, 5]

    # Every batch is applied once, across a worker's stop and a resumption.
    for name, data in ("shared", list(rows)), ("own", lambda index, count: list(rows[index::count])):
        stop = on_rank(2, 3, train.Progress.stop)
        progress = counting(data, logdir=f"{folder}/{name}", checkpoint_every=7, hooks=[stop])
        assert 3 <= progress.step < 50
        assert_equal((progress.step, progress.params))
        np.testing.assert_array_equal(counting(data, logdir=f"{folder}/{name}").params, [*[1] * 100, 50])
    assert counting(lambda index, count: list(rows[: 4 * index])).step == 4

    for failing in range(3):
        expected = ZeroDivisionError if rank == failing else errors.DistributedError
        with pytest.raises(expected, match="division by zero"):
            counting(list(rows), hooks=[on_rank(failing, 2, lambda _: 1 / 0)])
    with pytest.raises(errors.DistributedError, match="the others are at other steps"):
        counting(list(rows), hooks=[lambda progress: process_allgather(progress.step)])
    with pytest.raises(errors.DistributedError, match="different batches"):
        counting(list(rows[rank:]))
    sync_global_devices("all are still in step")


@pytest.mark.slow
def test_a_server_and_two_workers(tmp_path):
    launching.succeeds(3, asynchronous, str(tmp_path))


FAULTS = {
    "raise": lambda _: 1 / 0,
    "kill": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda _: sys.exit(0),
    "vanish": lambda _: os._exit(3),
    "terminate": lambda _: os.kill(os.getpid(), signal.SIGTERM),
}


def faulty(folder, mode, fault):
    run(shuffled(), step=noisy_step, mode=mode, logdir=folder, checkpoint_every=5, hooks=[on_rank(1, 7, FAULTS[fault])])


def relaunched(folder):
    steps = []
    resumed = run(shuffled(), step=noisy_step, logdir=folder, max_steps=25, hooks=[lambda now: steps.append(now.step)])
    assert steps[0] > 5
    assert bits(resumed) == bits(run(shuffled(), step=noisy_step, max_steps=25))


@pytest.mark.parametrize("fault", ["kill", *(pytest.param(each, marks=slow) for each in FAULTS if each != "kill")])
def test_a_relaunch_after_a_fault_ends_as_an_unbroken_run(tmp_path, fault):
    status, output = launching.launch(2, faulty, str(tmp_path), "sync", fault)
    assert status != 0, output
    assert ("ZeroDivisionError" in output) == (fault == "raise")
    assert train.latest_step(tmp_path) == (7 if fault == "terminate" else 5)
    launching.succeeds(2, relaunched, str(tmp_path))


@slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_workers_fault_ends_the_job(tmp_path, fault):
    status, output = launching.launch(3, faulty, str(tmp_path), "async", fault)
    assert status != 0, output
    assert ("ZeroDivisionError" in output) == (fault == "raise")
    assert (f"Terminated at step {train.latest_step(tmp_path)}," in output) == (fault == "terminate")


def endless(folder, mode):
    ready = lambda now: Path(folder, f"{os.getpid()}.ready").touch()
    run(shuffled(), mode=mode, max_staleness=0, logdir=folder, checkpoint_every=None, hooks=[ready])


@slow
@pytest.mark.parametrize(("mode", "target"), [("sync", "mpiexec"), ("sync", "ranks"), ("async", "mpiexec")])
def test_sigterm_saves_at_a_common_step_which_one_process_resumes(tmp_path, mode, target):
    job, deadline = launching.start(2, *launching.script(endless, str(tmp_path), mode)), time.monotonic() + 100
    while len(ready := list(tmp_path.glob("*.ready"))) < 2 and job.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    for pid in [job.pid] if target == "mpiexec" else [int(path.stem) for path in ready]:
        os.kill(pid, signal.SIGTERM)
    _, output = launching.finish(job)
    (step,) = train.checkpoint_steps(tmp_path)
    assert output.count(f"Terminated at step {step},") == 1, output
    check_trained(run(shuffled(), logdir=tmp_path, max_steps=step + 2), list(shuffled().take(step + 2)))
    distributed.shutdown()


def own_shards(folder, steps):
    data = lambda index, count: fjax.data.from_arrays((X, Y)).shard(index, count).batch(10 // count)
    check_trained(run(data, logdir=folder, max_steps=steps), batches([10] * steps))


@slow
def test_own_shards_resume_on_as_many_ranks_and_warn_on_others(tmp_path):
    launching.succeeds(2, own_shards, str(tmp_path), 2)
    launching.succeeds(2, own_shards, str(tmp_path), 4)
    with pytest.warns(RuntimeWarning, match="in 2 shares, and now in 1"):
        assert run(lambda index, count: batches([5] * 10), logdir=tmp_path).step == 6
    distributed.shutdown()


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("ranks", "mode"), [(0, "sync"), (2, "sync"), (3, "async")])
def test_the_example_learns(ranks, mode):
    job = launching.start(ranks, EXAMPLE, "--mode", mode, FJAX_MAX_STEPS="1000", FJAX_LOGDIR="")
    status, output = launching.finish(job)
    assert (status, output.count("test accuracy")) == (0, 1), output
    assert "trained for 1000 steps" in output
    assert float(re.fullmatch(r"test accuracy: (\d\d\.\d)%", output.splitlines()[-1])[1]) >= 83
