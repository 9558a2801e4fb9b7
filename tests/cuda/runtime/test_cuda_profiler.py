"""The profiler times a GPU's kernels by events, and compares them with the device's limits."""

import numpy as np
import pytest
from emulation import emulated_gpus
from fake_cupy import cuda as fake_cuda

import fjax
import fjax.numpy as jnp
from fjax import lax, profiler
from fjax.backends.cuda import profiling, runtime
from fjax.backends.cuda.peaks import peaks

X = np.random.default_rng(0).standard_normal((128, 128), np.float32)


def recorded(function, *arguments):
    compiled = fjax.jit(function, backend="cuda")
    with profiler.profile(quiet=True) as profile:
        compiled(*arguments)
    return profile


@pytest.fixture(autouse=True)
def microsecond_kernels(monkeypatch):
    real = fake_cuda.get_elapsed_time
    monkeypatch.setattr(fake_cuda, "get_elapsed_time", lambda *events: real(*events) * 0 + 1e-3)


@pytest.mark.parametrize(("most_unread", "waits"), [(4096, 1), (40, 2)])
def test_the_host_waits_once_for_many_kernels(most_unread, waits, monkeypatch):
    monkeypatch.setattr(profiling, "_MOST_UNREAD", most_unread)
    with emulated_gpus(paths=frozenset()) as machine:
        profile = recorded(lambda x: lax.fori_loop(0, 30, lambda _, y: jnp.roll(y, 1) * 2, x), X)
        assert machine.counts["waits"] == waits
    assert sum(kernel.runs for kernel in profile.kernels if kernel.flops == X.size) == 30
    assert all(kernel.seconds == pytest.approx(kernel.runs * 1e-6) for kernel in profile.kernels)


def test_a_kernel_that_a_branch_skips_is_not_listed_and_a_callback_is():
    def program(x):
        fjax.debug.callback(lambda total: None, x.sum())
        return lax.cond(x.sum() > 1e9, jnp.sort, jnp.cumsum, x[0].repeat(128))

    with emulated_gpus():
        kinds = [kernel.kind.split()[0] for kernel in recorded(program, X).kernels]
    assert "sort" not in kinds and any("cum" in kind for kind in kinds) and any("callback" in kind for kind in kinds)


@pytest.mark.parametrize(
    ("dtype", "precision", "limit"),
    [
        ("float32", None, "66908 GFLOP/s in float32"),
        ("float32", "tensorfloat32", "535265 GFLOP/s in TF32 on tensor cores"),
        ("bfloat16", None, "1070531 GFLOP/s in bfloat16 on tensor cores"),
    ],
)
def test_the_table_gives_shares_of_the_limits_and_advises_only_for_full_float32(dtype, precision, limit):
    x = jnp.asarray(X, dtype)
    with emulated_gpus(is_forced=True):
        profile = recorded(lambda x: jnp.matmul(x, x, precision=precision), x)
    (kernel,), table = profile.kernels, profile.table()
    flops, moved = kernel.flops * 1e-3 / int(limit.split()[0]), kernel.bytes * 1e-3 / 3352
    assert [cell for cell in table.splitlines()[1].split() if "%" in cell][1:] == [f"{flops:.0%}", f"{moved:.0%}"]
    assert limit in table and "3352 GB/s" in table
    assert ("tensorfloat32" in table) == (dtype == "float32" and precision is None)


def test_a_gpu_without_tensor_cores_for_tf32_gets_no_advice():
    with emulated_gpus() as machine:
        machine.device.architecture = 75
        assert "tensorfloat32" not in recorded(lambda x: x @ x, X).table()
        assert peaks(runtime.gpus()[0], np.dtype("float64"), True).flops == 2 * 2 * 132 * 1.98e9


def test_attention_counts_both_its_products():
    q = jnp.asarray(X.reshape(1, 128, 2, 64), "bfloat16")
    with emulated_gpus(is_forced=True):
        profile = recorded(lambda q: fjax.nn.dot_product_attention(q, q, q), q)
    assert 2 * 2 * 2 * 128 * 128 * 64 in [kernel.flops for kernel in profile.kernels]
    assert "in bfloat16 on tensor cores" in profile.table()


def test_nvrtc_compiles_the_delay():
    pytest.importorskip("cupy")
    assert runtime.compile_source(profiling._DELAY, 75)
