"""Attention's kernels against the written-out program on the reference back end."""

import re
from functools import partial
from importlib import resources

import numpy as np
import pytest
from agreement import assert_close, leaves
from emulation import run_sanitized
from hardware import is_real, some_gpu
from ptxas import ptxas_report
from spellings import (
    SPELLINGS,
    additive_mask,
    causal,
    compilation,
    draw,
    mixed,
    one_token,
    products,
    random_spelling,
    with_gradient,
)

import fjax
import fjax.numpy as jnp
from fjax import export, nn
from fjax.backends.cuda.unit import Unit
from fjax.compiler.ir import ArrayType
from fjax.compiler.schedule.gpu.target import Path

OURS = frozenset([Path.ATTENTION, Path.TENSOR_CORES])
TOLERANCES = {"float32": 2e-5, "tf32": 4e-3, "float16": 4e-3, "bfloat16": 3e-2}
slow = partial(pytest.param, marks=pytest.mark.slow)


def gpus(**target):
    """With one multiprocessor, nothing is split and warps take two slabs."""
    return some_gpu(**{"sanitize": True, "is_forced": True, "paths": OURS, "processors": 1} | target)


def assert_agrees(function, arguments, kind):
    with fjax.default_matmul_precision("tensorfloat32" if kind == "tf32" else "highest"):
        want = leaves(fjax.jit(function, backend="reference")(*arguments))
        got = leaves(fjax.jit(function, backend="cuda")(*arguments))
    assert_close(got, want, TOLERANCES[kind], kind)
    return got


def drawn(kind, **sizes):
    return draw("float32" if kind == "tf32" else kind, **sizes)


@pytest.mark.parametrize(
    ("kind", "sizes", "target"),
    [
        ("bfloat16", {"queries": 150, "keys": 140, "widths": (32, 24)}, {}),
        ("float32", {"queries": 70, "keys": 130, "widths": (5, 7)}, {"processors": 132}),
        slow("tf32", {"queries": 130, "keys": 70, "widths": (16, 12)}, {"reverse": True}),
        slow("float16", {"queries": 33, "keys": 200, "widths": (17, 16)}, {"processors": 132, "reverse": True}),
        slow("float16", {"queries": 128, "keys": 128, "widths": (16, 16)}, {"architecture": 75, "shared_bytes": 65536}),
        slow("bfloat16", {"queries": 40, "keys": 40, "widths": (256, 256)}, {"shared_bytes": 99 * 1024}),
    ],
)
@pytest.mark.gpu
def test_causal_attention_and_its_gradient(kind, sizes, target):
    with gpus(**target) as machine:
        assert_agrees(with_gradient(causal), drawn(kind, batch=1, heads=(2, 1), **sizes), kind)
    assert bool(machine.counts["mmas"]) == (kind != "float32" and "architecture" not in target)
    assert not machine.counts["bank_conflicts"]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(SPELLINGS.keys() - {"one_token", "causal", "plain", "checkpointed"}))
@pytest.mark.gpu
def test_every_spelling_and_its_gradient(name):
    with gpus():
        assert_agrees(with_gradient(SPELLINGS[name]), draw("float16", queries=66, keys=70, heads=(2, 1)), "float16")


@pytest.mark.gpu
def test_one_token_splits_its_keys_over_blocks():
    arguments = draw("bfloat16", queries=1, keys=530, widths=(16, 16))[:3]
    with gpus(processors=132, is_forced=False):
        assert "attention_join" in fjax.jit(one_token, backend="cuda").lower(*arguments).as_text("cuda")
        assert_agrees(one_token, arguments, "bfloat16")


@pytest.mark.slow
@pytest.mark.gpu
def test_a_loop_over_layers_reads_its_cache_in_place():
    def decode(q, keys, values):
        def layer(n, state):
            x, keys = state
            keys = keys.at[n, :, -1].set(x[:, 0, :2])
            return x + one_token(x, keys[n], values[n]), keys

        return fjax.lax.fori_loop(0, 3, layer, (q, keys))

    q, k, v, _ = draw("bfloat16", queries=1, keys=600, widths=(16, 16), batch=6)
    arguments = q[:2], *(x.reshape(3, 2, *x.shape[1:]) for x in (k, v))
    with gpus(is_forced=False):
        assert_agrees(decode, arguments, "bfloat16")
    plan = compilation(decode, arguments)[0].launch_plan()
    assert Path.ATTENTION in plan.paths and plan.arena_bytes < arguments[1][0].nbytes / 2


def masked(fill, q, k, v, mask):
    scores = products(q, k).astype("float32")
    return mixed(nn.softmax(scores + jnp.where(mask, 0, -1e9) if fill is None else jnp.where(mask, scores, fill)), q, v)


@pytest.mark.parametrize("fill", [-1e30, slow(-np.inf), slow(None)])
@pytest.mark.gpu
def test_masked_cells_are_skipped_unless_that_would_change_a_result(fill):
    def step(q, k, v, cotangent, mask):
        return with_gradient(lambda *x: masked(fill, *x, mask))(q, k, v, cotangent)

    def multiplications(*arguments):
        before = machine.counts["mmas"]
        assert_agrees(step, arguments, "bfloat16")
        return machine.counts["mmas"] - before

    arguments = draw("bfloat16", queries=64, keys=256, heads=(1, 1), widths=(16, 16), batch=1)
    later = np.broadcast_to(np.arange(256) >= 128, (64, 256))
    with gpus() as machine:
        assert multiplications(*arguments, later) * 2 == multiplications(*arguments, later | True) or is_real()
        multiplications(*arguments, later & (np.arange(64) != 9)[:, None])  # A row that sees no key.
        for number, value in [(0, np.nan), (1, np.nan), (1, np.inf), (2, np.nan), (2, -np.inf), (3, np.nan)]:
            spoiled = list(arguments)
            spoiled[number] = spoiled[number].at[0, 3, 0, 1].set(value)
            multiplications(*spoiled, later)


@pytest.mark.slow
def test_masks_of_positions_are_skipped():
    arguments, counts = draw("bfloat16", queries=256, keys=256, heads=(1, 1), batch=1), {}
    window = lambda *x: nn.dot_product_attention(*x, is_causal=True, local_window_size=64)
    with gpus(is_forced=False, processors=4) as machine:
        for function in (nn.dot_product_attention, causal, additive_mask, window):
            assert_agrees(with_gradient(function), arguments, "bfloat16")
            counts[function] = machine.counts["mmas"] - sum(counts.values())
    whole = counts[nn.dot_product_attention]
    assert [counts[x] * 16 / whole for x in (causal, additive_mask, window)] == [10, 10, 7]


@pytest.mark.slow
@pytest.mark.gpu
def test_symbolic_lengths_share_their_kernels():
    batch, length = export.symbolic_shape("batch, length")
    declared = [fjax.ShapeDtypeStruct((batch, length, 2, 16), "bfloat16")] * 4
    with gpus():
        compiled = fjax.jit(with_gradient(causal), backend="cuda").lower(*declared).compile()
        for batch, length in [(1, 1), (2, 70), (1, 100)]:
            arguments = draw("bfloat16", length, length, (2, 2), (16, 16), batch)
            want = leaves(fjax.jit(with_gradient(causal), backend="reference")(*arguments))
            assert_close(leaves(compiled(*arguments)), want, TOLERANCES["bfloat16"], str(length))


def _ragged():
    with gpus(processors=132):
        function = lambda q, k, v: masked(-1e30, q, k, v, np.tri(67, 131, dtype=bool))
        assert_agrees(with_gradient(function), draw("bfloat16", 67, 131, (2, 1), (24, 9), 1), "bfloat16")


@pytest.mark.slow
def test_ragged_tiles_stay_inside_their_buffers():
    run_sanitized(_ragged)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.gpu
def test_random_spellings(seed):
    with gpus(processors=[1, 132][seed % 2]):
        assert_agrees(*random_spelling(seed), ["float32", "tf32"][seed // 2])


@pytest.mark.slow
def test_attention_can_share_a_unit_with_every_other_template(tmp_path):
    unit = Unit()
    for header in (folder := resources.files("fjax.backends.cuda") / "device").rglob("*.cuh"):
        unit.include(header.relative_to(folder).with_suffix("").as_posix())
    assert "warning" not in ptxas_report(unit.text(), 80, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "width", "architecture", "kibibytes"), [("by_hand", 96, 90, 227), ("bias_and_mask", 128, 120, 99)]
)
def test_nothing_spills(name, width, architecture, kibibytes, tmp_path):
    types = [ArrayType((8, 1000, 12, width), jnp.dtype("bfloat16"))] * 4
    target = {"architecture": architecture, "shared_bytes": 1024 * kibibytes}
    report = ptxas_report(
        compilation(with_gradient(SPELLINGS[name]), types, **target)[0].source, architecture, tmp_path
    )
    assert "warning" not in report
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
