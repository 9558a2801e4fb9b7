"""Sharded models and their checkpoints, in real jobs and on the devices of one process, against unsharded ones."""

import errno
import json
import os
import re
import shutil
import signal
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from launching import finish, launch, start, succeeds
from paths import EXAMPLES, ROOT
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import fjax
import fjax.numpy as jnp
from fjax import amp, layers, optim, random, train
from fjax.backends.cluster.global_arrays import within
from fjax.distributed import Gathered, ShardedEmbedding, gather, gathering, lookup, shard, unshard
from fjax.errors import ArgumentError, DTypeError
from fjax.sharding import Mesh, NamedSharding
from fjax.sharding import PartitionSpec as P
from fjax.train import (
    CheckpointError,
    CheckpointMismatchError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    checkpoint_steps,
    restore_checkpoint,
    restore_partial,
    save_checkpoint,
)
from fjax.train.checkpoints import boxes, safetensors
from fjax.train.checkpoints import format as _format
from fjax.train.checkpoints import parts as _parts

pytestmark = pytest.mark.no_gpu
SAMPLE = ROOT / "tests/kit/checkpoints/samples/version-1-sharded"
RUN = SAMPLE.with_name("version-1-run")


@pytest.fixture
def devices():
    yield lambda count: fjax.config.update("jax_num_cpu_devices", count)
    fjax.config.update("jax_num_cpu_devices", -1)


def shardings(tree):
    return fjax.tree.map(lambda x: x.sharding, tree)


def held(x):
    return x.addressable_shards[0].data.shape


def assert_close(found, expected, tolerance=0.0):
    assert fjax.tree.structure(found) == fjax.tree.structure(expected)
    for x, y in zip(fjax.tree.leaves(unshard(found)), fjax.tree.leaves(unshard(expected))):
        np.testing.assert_allclose(np.asarray(x), np.asarray(y), tolerance, tolerance, strict=True)


# Training


def model_of(wrap, embedding):
    hidden = wrap(layers.Residual(layers.LayerNorm(), layers.Dense(6), jnp.tanh))
    return layers.Sequential(table=embedding(11, 6), first=hidden, second=hidden, head=wrap(layers.Dense(3)))


PLAIN, SHARDED = model_of(lambda layer: layer, layers.Embedding), model_of(Gathered, ShardedEmbedding)
# Adam alone would hide a gradient of the wrong scale. The limit is low enough to clip the first steps only.
OPTIMIZER = optim.chain(
    optim.clip_by_global_norm(1.0), optim.adamw(0.05, eps=0.1, weight_decay=0.1, mask=optim.matching("*/kernel"))
)


def first_state(model, cut):
    params, _ = model.init(random.key(0), np.zeros(1, np.int32))
    return cut({"params": params, "moments": OPTIMIZER.init(params)})


def sharded_state():
    return first_state(SHARDED, lambda params: shard(params, min_size=7))  # Biases and scales stay whole.


def trained(state, steps, model=SHARDED):
    def step(state, tokens):
        loss = lambda params: jnp.mean((model.apply(params, {}, tokens)[0] - jnp.sin(tokens)[:, None]) ** 2)
        gradients = fjax.grad(loss)(state["params"])
        updates, moments = OPTIMIZER.update(gradients, state["moments"], state["params"])
        return {"params": optim.apply_updates(state["params"], updates), "moments": moments}

    compiled = fjax.jit(step)
    for number in steps:
        tokens = np.random.default_rng(number).integers(11, size=12, dtype=np.int32)
        state = compiled(state, tokens if model is PLAIN else shard(tokens))
    return state


@pytest.fixture(scope="module")
def unsharded():
    """The state after six steps, with none of the code under test."""
    return trained(first_state(PLAIN, lambda params: params), range(6), PLAIN)


def test_training_on_devices_equals_unsharded_training(devices, unsharded):
    devices(3)
    assert_close(trained(sharded_state(), range(6)), unsharded, 1e-5)


def check_shapes():
    count = fjax.device_count()
    shapes = [(), (7,), (0, 3), (7, 5), (12,), (12, 6), (7, 12), (1, 7, 12, 6)]
    whole = [np.arange(1, 1 + np.prod(shape), dtype="f4").reshape(shape) for shape in shapes]
    for parts in shard([np.asfortranarray(x).reshape(x.shape) for x in whole]), shard(list(map(jnp.asarray, whole))):
        assert list(map(held, parts[4:])) == [
            (12 // count,),
            (12 // count, 6),
            (7, 12 // count),
            (1, 7, 12 // count, 6),
        ]
        assert_close(parts, whole)
    assert list(map(held, gather(parts[4:]))) == shapes[4:]
    assert shardings(shard(fjax.eval_shape(lambda: whole))[4:]) == shardings(parts[4:])

    facts = fjax.jit(lambda parts: (optim.global_norm(parts), amp.all_finite(parts)))
    assert_close(facts(parts), (np.sqrt(sum(np.sum(x**2) for x in whole), dtype="f4"), True), 1e-6)
    assert not facts([*parts[:-1], shard(np.where(whole[-1] == whole[-1].max(), np.float32("nan"), whole[-1]))])[1]


def check_lookup(rows):
    table = np.random.default_rng(0).standard_normal((rows, 6), "f4")
    ids = np.resize(np.array([*range(rows), 0, 0, -1, rows, rows + 1, 2**31 - 1, -(2**31)], np.int32), (12, 2))
    weights, is_row = np.arange(144, dtype="f4").reshape(12, 2, 6), (ids >= 0) & (ids < rows)

    @fjax.jit
    def both(table, ids, weights):
        found, pull_back = fjax.vjp(lambda table: lookup(table, ids), table)
        return found, pull_back(weights)[0]

    np.add.at(gradient := np.zeros_like(table), ids[is_row], weights[is_row])
    expected = np.where(is_row[..., None], table[ids % rows], np.float32("nan"))
    assert_close(both(*shard((table, ids, weights))), (expected, gradient))


def test_an_array_is_split_along_the_first_axis_that_divides(devices):
    devices(4)
    check_shapes()
    with pytest.warns(RuntimeWarning, match=r"leaves `w` whole, since 4 divides no axis of \(1025, 1025\)"):
        shard({"w": fjax.ShapeDtypeStruct((1025, 1025), "f4")})
    with fjax.set_mesh(Mesh(np.reshape(fjax.devices(), (2, 2)), ("data", "model"))):
        assert shard(np.ones((3, 2)), "model").sharding.spec == P(None, "model")


@pytest.mark.parametrize("rows", [5, 12])
def test_a_lookup_and_its_gradient_are_those_of_the_whole_table(devices, rows):
    devices(3)
    check_lookup(rows)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64", "uint64"])
def test_integers_of_any_width_do_not_wrap_round_to_rows(devices, dtype):
    devices(2)
    ids = np.array([3, np.iinfo(dtype).max, 2**32 + 1 if "64" in dtype else 1], dtype)
    with fjax.enable_x64():
        found = fjax.jit(lookup)(shard(np.arange(300.0)[:, None]), ids)
    np.testing.assert_array_equal(found[:, 0], np.where(ids.astype(float) < 300, ids, np.nan))


def test_a_gathered_layer_keeps_its_paths_state_keys_and_options(devices):
    devices(2)
    inner = layers.Sequential(layers.Dense(4), layers.BatchNorm(), layers.Dropout(0.5))
    x, key = np.random.default_rng(0).standard_normal((4, 5), "f4"), random.key(1)
    for plain, wrapped in [
        (inner, Gathered(inner)),
        (layers.Sequential(a=inner), layers.Sequential(a=Gathered(inner))),
    ]:
        params, state = plain.init(key, x)
        assert_close(wrapped.init(key, x), (params, state))
        found = wrapped.apply(shard(params), state, x, training=True, key=key)
        assert_close(found, plain.apply(params, state, x, training=True, key=key), 1e-5)
    assert Gathered(layers.Embedding(2, 2)).accepts("attend") and not Gathered(inner).accepts("attend")


def test_mistakes_are_named(devices):
    devices(2)
    for error, message, mistake in [
        (ArgumentError, "`min_size`", lambda: shard(np.ones(3), min_size=-1)),
        (ArgumentError, "a matrix", lambda: lookup(shard(np.ones(4)), 0)),
        (DTypeError, "needs integers", lambda: lookup(shard(np.ones((4, 3))), 0.5)),
        (DTypeError, "table of floats", lambda: lookup(shard(np.ones((3, 2), "i4")), 0)),
        (AttributeError, "no longer has 'axes_of'.*`jit` in place of `pmap`", lambda: fjax.distributed.axes_of),
        (ArgumentError, "use `gathering`", lambda: Gathered(jnp.tanh)),
    ]:
        with pytest.raises(error, match=message):
            mistake()


# Memory

WIDTH = 252
dense = gathering(lambda weights, x: jnp.tanh(x @ weights))


def in_series(matrices, x):
    return in_series(matrices[1:], dense(matrices[0], x)) if matrices else x


def check_memory():
    """Counted in whole matrices, of which the model has ten."""
    temporaries = lambda function, *given: function.lower(*given).compile().memory_analysis().temp_size_in_bytes
    matrix, optimizer, key = 4 * WIDTH**2, optim.adam(0.1), random.key(0)
    initialise = fjax.jit(lambda key: shard([random.normal(each, (WIDTH, WIDTH)) for each in random.split(key, 10)]))
    assert temporaries(initialise, key) < matrix / 4
    state = (params := initialise(key)), optimizer.init(params)
    for model in (in_series, lambda matrices, x: sum(dense(each, x) for each in matrices)):

        def step(state, x, model=model):
            loss, gradients = fjax.value_and_grad(lambda params: jnp.sum(model(params, x) ** 2))(state[0])
            updates, moments = optimizer.update(gradients, state[1])
            return (optim.apply_updates(state[0], updates), moments), loss

        assert temporaries(fjax.jit(step, donate_argnums=0), state, shard(np.ones((12, WIDTH), "f4"))) < 4 * matrix

    rows = fjax.value_and_grad(lambda table, ids: jnp.sum(lookup(table, ids) ** 2))
    answers = 24 * 12 * 4  # The bytes of the rows that all ranks ask for. The table has 6 MB.
    for shape in (120_000, 12), (120_001, 12):  # Split by rows, and by features.
        table, ids = shard((fjax.ShapeDtypeStruct(shape, "f4"), np.ones(24, "i4")))
        assert temporaries(fjax.jit(rows, out_shardings=(None, table.sharding)), table, ids) < 4 * answers


def example(ranks):
    """Its losses, and the megabytes that a rank holds and that it reached."""
    options = ["--steps", "2", "--width", "512", "--depth", "4", "--rows", "40001"]
    status, output = finish(start(ranks, EXAMPLES / "sharded.py", *options))
    assert status == 0, output
    return [list(map(float, re.findall(pattern, output))) for pattern in (r"loss (\S+)", r"(\d+) MB")]


@pytest.mark.slow
def test_the_example_needs_less_memory_on_more_ranks():
    (losses, (held, peak)), (shared_losses, (shared, shared_peak)) = example(0), example(4)
    assert shared_losses == pytest.approx(losses, abs=2e-4) and len(losses) == 2
    assert shared == pytest.approx(held / 4, abs=1)
    assert shared_peak < peak - held / 2


# Checkpoints


def sample_tree():
    return {
        "table": np.arange(35, dtype="f4").reshape(7, 5),
        "others": [
            np.arange(3).astype(ml_dtypes.bfloat16),
            np.array(1j, "c8"),
            np.arange(5) > 2,
            np.zeros((0, 2), "i4"),
        ],
        "step": 12,
    }


def assert_is_sample(tree):
    facts = lambda x: (np.shape(x), np.asarray(x).dtype, np.asarray(x).tobytes())
    assert fjax.tree.map(facts, tree) == fjax.tree.map(facts, sample_tree())


@pytest.mark.parametrize("count", [1, 3, 5])
def test_the_committed_sample_of_two_ranks_opens(devices, count):
    """The sample stands for what users have saved. Never write it again."""
    devices(count)
    assert_is_sample(unshard(restore_checkpoint(SAMPLE, shard(fjax.eval_shape(sample_tree)) | {"step": 0})))
    assert_is_sample(restore_checkpoint(SAMPLE, sample_tree()))


def test_the_library_reads_whole_arrays_and_the_documented_checksums():
    (path,) = SAMPLE.iterdir()
    tensors = load_file(path)
    np.testing.assert_array_equal(tensors["table"], sample_tree()["table"])
    with safe_open(path, "np") as file:
        records = json.loads(file.metadata()["fjax.checkpoint.leaves"])
    checksum, raw = lambda content: f"{zlib.crc32(content):08x}", tensors["table"].tobytes()
    assert records["table"]["blocks"] == [[80, checksum(raw[:80])], [60, checksum(raw[80:])]]
    assert all(record["crc32"] == checksum(tensors[name].tobytes()) for name, record in records.items())


def check_options(folder):
    whole, foreign = np.arange(42, dtype="f4").reshape(7, 6), Path(folder, "other.safetensors")
    split = save_checkpoint(folder, shard({"w": whole}))
    if fjax.process_index() == 0:
        save_file({"w": whole}, foreign)
        save_checkpoint(folder, {"w": whole})
    for path in (foreign, split.with_name("step-00000001.safetensors"), split):
        found = restore_checkpoint(path, like := shard({"w": whole * 0}))
        assert_close(found, {"w": whole})
        assert shardings(found) == shardings(like)
        like = shard({"v": np.zeros((6, 7), "f2"), "kept": np.ones(6, "f4")})
        found, _ = restore_partial(path, like, rename={"w": "v"}, convert=lambda _, x: x.T, cast=True)
        assert_close(found, {"v": whole.T.astype("f2"), "kept": np.ones(6, "f4")})
        with pytest.raises(CheckpointMismatchError, match=r"w is float32 \(7, 6\) in the file, float32 \(6, 7\)"):
            restore_checkpoint(path, shard({"w": whole.T}))


def test_other_checkpoints_and_every_option_fill_a_sharded_tree(devices, tmp_path):
    devices(3)
    check_options(tmp_path)


@pytest.mark.parametrize("shape", [(5,), (4, 6), (3, 4, 5), (2, 1, 3, 4)])
def test_slabs_lie_end_to_end_and_any_runs_fill_any_box(shape):
    rng, whole = np.random.default_rng(0), np.arange(np.prod(shape)).reshape(shape)
    everything, flat = tuple(map(range, shape)), whole.reshape(-1)
    halves = [(range(0, 1), *everything[1:]), (range(1, shape[0]), *everything[1:])]
    for most in range(1, whole.size + 2):
        slabs = [whole[within(slab, everything)] for slab in boxes.slabs(shape, most, halves)]
        assert np.concatenate(slabs, axis=None).tolist() == flat.tolist() and max(x.size for x in slabs) <= most
        box = tuple(range(*sorted(rng.choice(size + 1, 2, replace=False))) for size in shape)
        found, span = np.full(boxes.shape_of(box), -1), boxes.span(box, shape)
        for first in span[::most]:
            boxes.fill(found, box, shape, first, flat[first : first + most])
        np.testing.assert_array_equal(found, whole[within(box, everything)])


def check_layouts(folder):
    """Saves in each layout, with blocks of a few elements and of all, and restores in the next."""
    mesh = Mesh(np.reshape(fjax.devices()[::-1], (2, -1)).T, ("x", "y"))
    specs = [P("x"), P(None, "y"), P("y", None, "x"), P(None, None, ("y", "x")), P(), P(("x", "y"))]
    numbers = np.arange(6 * 2 * 12).reshape(6, 2, 12)
    whole = [jnp.asarray(numbers, dtype) for dtype in ("bfloat16", "complex64", "int8")]
    whole += [jnp.asarray(numbers % 3 > 0), jnp.full(numbers.shape, 1.5), jnp.zeros((6, 2, 0))]
    keys = random.split(random.key(0), numbers.shape)
    trees = [fjax.device_put([*whole, keys], NamedSharding(mesh, spec)) for spec in specs]
    for step, (tree, like) in enumerate(zip(trees, [*trees[1:], trees[0]])):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_parts, "BLOCK_BYTES", [200, 40, 1 << 20][step % 3])
            path = save_checkpoint(folder, [tree, trees[0][0]], step)
        for found, _ in restore_checkpoint(path, [like, like[0]]), restore_checkpoint(path, [[*whole, keys], whole[0]]):
            assert [x.weak_type for x in found[:-1]] == [x.weak_type for x in whole]
            assert fjax.tree.all(fjax.tree.map(np.array_equal, unshard(found[:-1]), whole))
            assert_close(random.key_data(found[-1]), random.key_data(keys))


def test_inspect_describes_it_and_finds_a_part_that_is_missing(tmp_path, capsys):
    from fjax._command.inspect import main

    assert main([str(SAMPLE)]) == 0
    assert "sharded when saved: 5 of 6 leaves, in 7 blocks" in capsys.readouterr().out
    (path,) = SAMPLE.iterdir()
    (tmp_path / path.name).write_bytes(path.read_bytes().replace(sample_tree()["table"][4:].tobytes(), bytes(60)))
    assert main([str(tmp_path)]) == 1
    assert "'table' do not match their checksum, in its bytes 80 to 139" in capsys.readouterr().err


def check_faults(directory):
    """On two ranks. Each fault is on one of them, and both must raise, and find the earlier checkpoint."""
    table = np.arange(1, 31, dtype="f4").reshape(6, 5)
    whole = {"table": table, "columns": -table.T, "step": 12}
    rank, tree = fjax.process_index(), shard(whole)
    path, write = save_checkpoint(directory, tree, 12), _format.write_elements

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    def lost(file, value):
        return write(file, value) if value.size != 15 else [write(file, value * 0), zlib.crc32(value)][1]

    def undoing(at):
        """As when the page with the header is written back from a stale copy, which has zeros for the others' work."""

        def write_header(writer, blocks):
            header(writer, blocks)
            writer._file.seek(Path(writer._file.name).read_bytes().index(at.tobytes()))
            writer._file.write(bytes(at.nbytes))

        return write_header

    header = _format.FileWriter.write_header
    for faulty, module, name, fault, error, message in [
        (0, _format.FileWriter, "write_header", undoing(table[4]), CheckpointError, "lost what rank 1 wrote"),
        (0, _format.FileWriter, "write_header", undoing(np.int64(12)), CheckpointError, "lost what rank 0 wrote"),
        (1, _format, "write_elements", full, OSError, "No space left.*step 13 failed"),
        (0, _format.FileWriter, "reserve", full, OSError, "No space left"),
        (0, os, "replace", full, OSError, "No space left"),
        (1, _format, "write_elements", lost, CheckpointError, "lost what rank 1 wrote"),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(error, match=message):
            if rank == faulty:
                patch.setattr(module, name, fault)
            save_checkpoint(directory, tree, keep=1)
    for message, arguments in [
        ("rank 1 does not see", (Path(directory, *["elsewhere"] * rank), tree)),
        ("different steps, 20 and 21", (directory, tree, 20 + rank)),
        ("different trees", (directory, tree | {"table": shard(np.ones(4 + 2 * rank))})),
        ("step is of type str", (directory, tree | {"step": ["text", 1][rank]})),
    ]:
        with pytest.raises(CheckpointError, match=message):
            save_checkpoint(*arguments, keep=1)
    with pytest.raises(CheckpointNotFoundError, match="elsewhere does not exist"):
        restore_checkpoint(Path(directory, *["elsewhere"] * rank), tree)
    assert os.listdir(directory) == [path.name]
    assert_close(restore_checkpoint(directory, tree), whole)

    path = save_checkpoint(directory, tree)
    with pytest.raises(CheckpointError, match="read different checkpoints"):
        restore_checkpoint(directory, tree, 12 + rank)
    if rank == 0:  # Only rank 1 reads these rows.
        path.write_bytes(path.read_bytes().replace(table[5].tobytes(), bytes(20)))
    with pytest.raises(DamagedCheckpointError, match=r"(?s)'table'.*bytes 60 to 119.*step=12"):
        restore_checkpoint(directory, tree)


def on_two_ranks(directory):
    check_faults(f"{directory}/faults")
    check_options(f"{directory}/options")
    _parts.BLOCK_BYTES = 16
    state = trained(fjax.jit(sharded_state)(), range(3))
    save_checkpoint(f"{directory}/run", state, step=2)
    save_checkpoint(f"{directory}/run", state, keep=1)
    save_checkpoint(f"{directory}/large", shard(np.arange(3000, dtype="f4")))
    if fjax.process_index() == 1:
        _format.write_elements = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    print("checked", flush=True)
    save_checkpoint(f"{directory}/run", state, keep=1)


def on_three_ranks(directory):
    check_memory()
    fjax.config.update("jax_num_cpu_devices", 2)
    check_shapes()
    check_lookup(12)
    check_lookup(13)
    check_layouts(f"{directory}/layouts")
    state = restore_checkpoint(f"{directory}/run", shard(fjax.eval_shape(sharded_state), min_size=7))
    save_checkpoint(f"{directory}/run", trained(state, range(3, 6)), step=6)

    sizes, read = [], safetensors.read_pieces
    safetensors.read_pieces = lambda file, start, size, into: sizes.append(size) or read(file, start, size, into)
    found = restore_checkpoint(f"{directory}/large", shard(np.zeros(3000, "f4")))
    assert_close(unshard(found), np.arange(3000, dtype="f4"))
    assert 4000 <= sum(sizes) < 4000 + 2 * 16


def by_the_runner(directory, steps, model=SHARDED):
    """The ranks cannot share the batch of 7 equally."""
    cut = (lambda params: params) if model is PLAIN else (lambda params: shard(params, min_size=7))
    init = fjax.jit(lambda key: (cut(model.init(key, np.zeros(1, np.int32))[0]), {}))
    step = lambda params, state, key, x: (jnp.mean((model.apply(params, {}, x)[0] - jnp.sin(x)[:, None]) ** 2), {}, {})
    batches = [np.random.default_rng(n).integers(11, size=6 + (n % 3 == 1), dtype=np.int32) for n in range(6)]
    train.run(init, step, OPTIMIZER, batches, max_steps=steps, logdir=directory, summary_every=3, histograms=True)


@pytest.mark.slow
def test_the_runner_trains_it_and_resumes_on_more_ranks(tmp_path):
    succeeds(2, by_the_runner, str(tmp_path / "sharded"), 3)
    succeeds(3, by_the_runner, str(tmp_path / "sharded"), 6)
    by_the_runner(tmp_path / "plain", 6, PLAIN)
    assert_close(*(restore_checkpoint(tmp_path / name)["params"] for name in ("sharded", "plain")), 1e-5)


@pytest.mark.slow
def test_a_run_of_two_ranks_is_killed_while_saving_and_goes_on_with_three_or_one(tmp_path, unsharded):
    status, output = launch(2, on_two_ranks, str(tmp_path))
    assert status != 0 and output.count("checked") == 2 and "Traceback" not in output, output
    run = tmp_path / "run"
    assert checkpoint_steps(run) == [3] and len(os.listdir(run)) == 2
    plain = restore_checkpoint(run, unsharded)
    assert_close(trained(plain, range(3, 6), PLAIN), unsharded, 1e-5)
    alone = restore_checkpoint(run, shard(fjax.eval_shape(sharded_state), min_size=7))
    assert_close(trained(alone, range(3, 6)), unsharded, 1e-5)

    succeeds(3, on_three_ranks, str(tmp_path))
    assert checkpoint_steps(run) == [3, 6] and len(os.listdir(run)) == 2
    assert_close(restore_checkpoint(run, unsharded), unsharded, 1e-5)


def test_a_released_log_folder_of_two_ranks_resumes(devices, tmp_path):
    """The sample stands for what users have saved. Never write it again."""
    devices(2)
    model = layers.Sequential(ShardedEmbedding(7, 4), Gathered(layers.Dense(3)))
    init = lambda key: (shard(model.init(key, np.zeros(1, np.int32))[0], min_size=4), {"seen": jnp.float32(0)})

    def step(params, state, key, x):
        loss = jnp.mean((model.apply(params, {}, x)[0] - jnp.sin(x)[:, None]) ** 2)
        return loss, {"seen": state["seen"] + x.mean()}, {}

    batches, steps = [np.arange(n, n + 4, dtype=np.int32) ** 2 % 7 for n in range(6)], []
    options = {"logdir": shutil.copytree(RUN, tmp_path / "run"), "hooks": [lambda now: steps.append(now.step)]}
    resumed = train.run(init, step, optim.adam(0.1), batches, summary_every=1, **options)
    unbroken = train.run(init, step, optim.adam(0.1), batches)
    assert steps == [4, 5, 6]
    assert_close(*((each.params, each.state, each.optimizer_state) for each in (resumed, unbroken)), 1e-5)
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    curve = events.EventAccumulator(str(tmp_path / "run")).Reload().Scalars("train/loss")
    assert [each.step for each in curve] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("patterns", ["*2/kernel", lambda path: not path.endswith("bias") and "2" in path])
def test_some_of_a_sharded_model_is_trained_and_saved(patterns, tmp_path):
    optimizer = optim.train_only(optim.chain(optim.clip_by_global_norm(0.1), optim.sgd(1.0, 0.9)), patterns)
    model, x = layers.Sequential(Gathered(layers.Dense(3)), Gathered(layers.Dense(2))), np.ones((4, 5), "f4")
    step = lambda params, state, key, batch: (model.apply(params, state, batch)[0].mean(), state, {})

    def trained_from(cut, **options):
        init = lambda key: cut(model.init(key, x))
        return train.run(init, step, optimizer, [x] * 2, summary_every=None, **options).params

    params, whole = trained_from(shard, logdir=tmp_path), trained_from(lambda tree: tree)
    assert_close(unshard(params), whole, 1e-6)
    assert_close(restore_checkpoint(tmp_path)["params"], whole, 1e-6)
    chosen, rest = optim.partition(params, patterns)
    assert chosen["gathered2"]["bias"] is rest["gathered2"]["kernel"] is None
    assert_close(unshard(optim.combine(chosen, rest)), whole, 1e-6)


def test_the_optimisers_import_neither_jobs_nor_layers():
    code = "import sys, fjax.optim, fjax.amp; assert not {'fjax.distributed', 'fjax.layers'} & set(sys.modules)"
    status, output = finish(start(0, "-c", code))
    assert status == 0, output
