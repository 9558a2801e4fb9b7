"""`train.run` in one process."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import running
from emulation import as_default, emulated_gpus
from running import X, Y, batches, bits, check_evaluated, check_trained, evaluate, noisy_step, run, shuffled, step
from simulated_meshes import simulated_ranks

import fjax
import fjax.numpy as jnp
from fjax import errors, lax, layers, train


@pytest.fixture(autouse=True)
def _without_defaults(monkeypatch):
    monkeypatch.delenv("FJAX_MAX_STEPS", raising=False)
    monkeypatch.delenv("FJAX_LOGDIR", raising=False)
    yield
    fjax.distributed.shutdown()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_it_trains_evaluates_and_calls_hooks(mode, capsys):
    seen, data = [], batches([8, 8, 0, 8, 8, 3])
    progress = run(
        iter(data),
        mode=mode,
        evaluate=evaluate,
        validation=batches([8, 3]),
        evaluate_every=2,
        hooks=[lambda now: seen.append((now.step, bool(now.evaluation))), train.print_progress(3)],
        after_training=lambda now: seen.append(now.evaluation),
    )
    check_trained(progress, [each for each in data if len(each[0])])
    check_evaluated(progress, 11)
    assert seen == [(1, False), (2, True), (3, False), (4, True), (5, False), progress.evaluation]
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == ["step 2", "step 3", "step 4"]


@pytest.mark.parametrize("memory", [nullcontext, simulated_ranks])
def test_a_step_sees_the_whole_batch_and_the_whole_model(memory):
    fjax.config.update("jax_num_cpu_devices", 4)
    try:
        with memory():
            running.check_whole_batch()
    finally:
        fjax.config.update("jax_num_cpu_devices", -1)


def test_a_collective_whose_result_went_by_the_devices_warns(recwarn):
    def loss(collective):
        step = lambda params, state, key, x: (params * collective(x), state, {})
        return train.run(lambda key: (1.0, {}), step, running.OPTIMIZER, [X[:4]]).metrics["loss"]

    norm = layers.BatchNorm(axis_name="ranks")
    normalized = lambda x: norm.apply(*norm.init(fjax.random.key(0), X), x, training=True)[0].mean()
    assert loss(lambda x: lax.psum(1, "ranks")) == fjax.device_count()
    fjax.config.update("jax_num_cpu_devices", 2)
    try:
        assert loss(lambda x: lax.pmean(x.mean(), "ranks") + normalized(x)) == pytest.approx(X[:4].mean(), abs=1e-6)
        assert not [each for each in recwarn if "slice" in str(each.message)]
        for collective in (lambda x: lax.psum(x.mean(), "ranks")), (lambda x: lax.axis_index("ranks")):
            with pytest.warns(RuntimeWarning, match=r"test_runner.py:\d+, the axis 'ranks' has one slice and not 2"):
                loss(collective)
    finally:
        fjax.config.update("jax_num_cpu_devices", -1)


@pytest.mark.slow
@pytest.mark.no_gpu
def test_two_gpus_train_a_sharded_model_and_resume(tmp_path):
    def init(key):
        params, state = running.init(key)
        return fjax.distributed.shard(params | {"idle": jnp.ones(4)}), state

    with emulated_gpus(2), as_default():
        for steps in (1, 2):
            progress = run(batches([8, 8]), init, logdir=tmp_path, max_steps=steps)
        check_trained(progress, batches([8, 8]))
        pieces = {shard.device: shard.data.shape for shard in progress.params["idle"].addressable_shards}
        assert pieces == dict.fromkeys(fjax.devices("gpu"), (2,))


def test_arrays_are_shuffled_and_repeated_until_the_last_step(monkeypatch):
    assert run((X, Y), batch_size=50).step == 4
    monkeypatch.setenv("FJAX_MAX_STEPS", "25")
    check_trained(run((X, Y), batch_size=10, seed=1), list(shuffled().take(25)))
    assert run((X, Y), batch_size=10, max_steps=0).step == 0


def test_the_arrays_that_init_returns_are_not_donated():
    params, state = {"w": jnp.ones(3)}, {"mean": jnp.zeros(3), "calls": 0}
    run(batches([8]), init=lambda key: (params, state))
    np.testing.assert_array_equal(params["w"], 1)


def test_a_run_resumes_with_the_same_bits(tmp_path, monkeypatch):
    whole = run(shuffled(), step=noisy_step, max_steps=30)
    monkeypatch.setenv("FJAX_LOGDIR", str(tmp_path))
    assert run(shuffled(), step=noisy_step, hooks=[train.every(13, train.Progress.stop)], checkpoint_every=4).step == 13
    assert train.checkpoint_steps(tmp_path) == [8, 12, 13]
    assert bits(run(shuffled(), step=noisy_step, max_steps=30)) == bits(whole)
    assert run(shuffled(), max_steps=20).step == 30
    with pytest.raises(errors.ArgumentError, match="another pipeline"):
        run((X, Y), batch_size=7, max_steps=40)
    train.save_checkpoint(tmp_path, {"w": 1}, 50)
    with pytest.raises(train.CheckpointMismatchError, match=r"not saved by `train\.run`"):
        run(shuffled())


def test_summaries_hold_metrics_evaluations_and_histograms(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = {"evaluate": evaluate, "validation": batches([8]), "summary_every": 2, "histograms": True}
    progress = run(batches([8] * 4), logdir=tmp_path, **options)
    read = events.EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    assert [each.step for each in read.Scalars("train/loss")] == [2, 4]
    assert read.Scalars("validation/loss")[-1].value == pytest.approx(progress.evaluation["loss"])
    assert [each.histogram_value.num for each in read.Histograms("params/w")] == [3, 3]


def test_without_tensorboard_it_warns_and_still_saves(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.warns(RuntimeWarning, match=r"fjax\[tensorboard\]"):
        run(batches([8]), logdir=tmp_path)
    assert train.latest_step(tmp_path) == 1


def test_a_plateau_stops_the_run():
    scores = lambda params, state, batch: {"score": -jnp.abs(state["calls"] - 4)}
    hook = train.stop_on_plateau("score", 2, maximize=True)
    assert run(shuffled(), evaluate=scores, validation=batches([8]), evaluate_every=2, hooks=[hook]).step == 8


def test_sigterm_saves_and_exits_and_the_handler_is_put_back(tmp_path):
    before, hook = signal.getsignal(signal.SIGTERM), train.every(3, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as caught:
        run(shuffled(), logdir=tmp_path, hooks=[hook], after_training=pytest.fail)
    assert (caught.value.code, train.checkpoint_steps(tmp_path)) == (143, [3])
    assert signal.getsignal(signal.SIGTERM) == before
    with ThreadPoolExecutor() as pool:
        assert pool.submit(run, shuffled(), logdir=tmp_path, max_steps=5).result().step == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"FJAX_MAX_STEPS": "1e3"}, "FJAX_MAX_STEPS must be an integer"),
        ({"FJAX_MAX_STEPS": "-1"}, "FJAX_MAX_STEPS must be an integer"),
        ({"FJAX_LOGDIR": f"{__file__}/run"}, "FJAX_LOGDIR is .* is a file"),
        ({"mode": "fast"}, "no mode called 'fast'"),
        ({"checkpoint_every": 0}, "`checkpoint_every` must be an integer of 1"),
        ({"hooks": [3]}, "needs a function"),
        ({"evaluate": evaluate}, "both `evaluate` and `validation`"),
        ({"evaluate": evaluate, "validation": iter([])}, "only once"),
        ({"evaluate": evaluate, "validation": []}, "no examples"),
        ({"evaluate": lambda *_: {"x": (1, -1)}, "validation": batches([8])}, "the weight -1"),
        ({"evaluate": lambda *_: {"x": (1, Y)}, "validation": batches([8])}, "a weight of shape"),
        ({"data": (X, Y)}, "no `batch_size`"),
        ({"data": [X, Y], "batch_size": 5}, "already in batches"),
        ({"data": 3}, "`data` cannot be 3"),
        ({"data": fjax.data.from_arrays((X, Y))}, "must give batches"),
        ({"init": lambda key: {"w": X[0]}}, "Return `params, state`"),
        ({"step": lambda *arguments: step(*arguments)[0]}, "Return `loss, state, metrics`"),
        ({"step": lambda *arguments: (step(*arguments)[0], {}, {})}, "must keep its structure"),
        ({"step": lambda params, state, key, batch: (batch[1], state, {})}, r"'loss' of shape \(8,\)"),
    ],
)
def test_mistakes_are_explained(options, message, monkeypatch):
    for name in filter(str.isupper, options):
        monkeypatch.setenv(name, options[name])
    with pytest.raises(errors.FjaxError, match=message):
        run(**{"data": batches([8])} | {name: value for name, value in options.items() if name.islower()})
