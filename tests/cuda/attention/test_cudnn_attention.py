"""Standard attention through cuDNN's double, which like the real one never reads what the mask hides."""

import numpy as np
import pytest
from fake_nvidia import cudnn as double
from hardware import some_gpu
from spellings import SPELLINGS, causal, compilation, distance, draw, mixed, plain, products, with_gradient

import fjax
import fjax.numpy as jnp
from fjax import lax, nn
from fjax.backends.cuda.launches import HostCall, all_commands
from fjax.compiler.ir import ArrayType
from fjax.compiler.schedule.gpu.target import Path

PATHS = frozenset([Path.ATTENTION, Path.TENSOR_CORES, Path.CUDNN_ATTENTION])
BOTH = ["sdpa", "sdpa_backward"]


def operands(dtype="bfloat16", queries=66, keys=66, heads=(2, 2), **options):
    return [np.array(x) for x in draw(dtype, queries, keys, heads, **options)]


def calls(function, arguments, **target):
    types = [ArrayType(x.shape, x.dtype) for x in arguments]
    plan = compilation(function, types, **{"is_forced": True, "paths": PATHS} | target)[0].launch_plan()
    return [x.name.removeprefix("cuDNN's ") for x in all_commands(plan.commands) if isinstance(x, HostCall)]


def assert_agrees(function, arguments, compiled=None):
    results = compiled or fjax.jit(function, backend="cuda"), fjax.jit(function, backend="reference")
    for got, want in zip(*([np.asarray(x, np.float32) for x in fjax.tree.leaves(f(*arguments))] for f in results)):
        size = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, atol=0.03 * size, equal_nan=True)


def gpu():
    return some_gpu(is_forced=True, paths=PATHS)


def with_rule(backward):
    """Attention whose softmax has another gradient."""
    softmax = fjax.custom_vjp(lambda x: nn.softmax(x))
    softmax.defvjp(lambda x: (nn.softmax(x),) * 2, lambda y, g: (backward(y, g),))
    return lambda q, k, v: mixed(softmax(products(q, k).astype("float32") * 0.25), q, v)


def centred(y, g):
    return y * (g - (y * g).sum(-1, keepdims=True))


def with_statistic(q, k, v):
    scores = products(q, k).astype("float32")
    weights = jnp.exp(scores - (peak := lax.stop_gradient(scores.max(-1, keepdims=True))))
    return mixed(weights / weights.sum(-1, keepdims=True), q, v) + peak.swapaxes(1, 2).astype(q.dtype)


def leaky(q, k, v):
    """Its gradient passes only through the scores of nearby keys."""
    scores = products(q, k).astype("float32")
    return mixed(nn.softmax(jnp.where(distance(q, k) < 9, scores, lax.stop_gradient(scores))), q, v)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        *((SPELLINGS[name], BOTH) for name in ("plain", "scaled_before", "keys_first", "mapped_over_heads")),
        *((SPELLINGS[name], []) for name in ("by_hand", "dropout", "soft_cap_and_alibi", "window_and_lengths")),
        (SPELLINGS["checkpointed"], ["sdpa", *BOTH]),
        (with_rule(centred), BOTH),
        (with_rule(lambda y, g: 2 * centred(y, g)), []),
        (with_rule(lambda y, g: y * g), []),
        (with_rule(lambda y, g: y * (g + (y * g).sum(-1, keepdims=True))), []),
        (with_statistic, []),
        (leaky, []),
    ],
)
def test_only_the_textbooks_gradient_goes_to_cudnn(function, expected):
    assert calls(with_gradient(function), operands()) == expected


@pytest.mark.parametrize(
    ("expected", "shape", "dtype", "target"),
    [
        (BOTH, (8, 1024, 12, 64), "bfloat16", {}),
        ([], (8, 1024, 12, 64), "float32", {}),
        ([], (8, 1024, 12, 60), "bfloat16", {}),
        ([], (2, 256, 12, 64), "bfloat16", {}),
        ([], (8, 1024, 12, 64), "bfloat16", {"cudnn_workspace": lambda path, case: None}),
    ],
)
def test_the_rule(expected, shape, dtype, target):
    types = [ArrayType(shape, jnp.dtype(dtype))] * 4
    assert calls(with_gradient(causal), types, is_forced=False, **target) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        (plain, {"dtype": "float16", "queries": 5, "keys": 37, "widths": (16, 8), "batch": 1}, BOTH),
        (SPELLINGS["scaled_before"], {"keys": 40, "heads": (1, 1)}, BOTH),
        (causal, {"heads": (4, 2)}, ["sdpa"]),  # Our own gradient, from cuDNN's statistics.
        (causal, {"keys": 70}, []),  # No query sees the last keys, so no check would find a NaN there.
    ],
)
@pytest.mark.gpu
def test_other_shapes(function, options, expected):
    with gpu() as machine:
        assert_agrees(with_gradient(function), operands(**options))
        assert [name for name in machine.launched if name in BOTH] == expected


def test_heads_are_read_where_they_lie_and_our_kernels_do_nothing():
    both = lambda x, cotangent: with_gradient(causal)(*jnp.split(x, 3, 2), cotangent)
    q, k, v, cotangent = operands()
    with gpu() as machine:
        assert_agrees(both, [np.concatenate([q, k, v], 2), cotangent])
        assert [name for name in machine.launched if name in BOTH] == BOTH and not machine.counts["mmas"]


@pytest.mark.slow
@pytest.mark.gpu
def test_gradients_are_written_straight_into_their_concatenation():
    def both(x, cotangent):
        attend = lambda x: causal(*(part.reshape(cotangent.shape) for part in jnp.split(x, 3, -1)))
        result, pull_back = fjax.vjp(attend, x)
        return result, *pull_back(cotangent)

    q, k, v, cotangent = operands()
    arguments = [np.concatenate([x.reshape(*x.shape[:2], -1) for x in (q, k, v)], -1), cotangent]
    types = [ArrayType(x.shape, x.dtype) for x in arguments]
    plan = compilation(both, types, is_forced=True, paths=PATHS)[0].launch_plan()
    _, backward = (x for x in all_commands(plan.commands) if isinstance(x, HostCall))
    first, second, third = sorted(x.offset for x in backward.pointers[-4:-1])
    assert second - first == third - second == q[0, 0].nbytes
    for paths in (PATHS, PATHS - {Path.CUDNN_ATTENTION}):
        with some_gpu(is_forced=True, paths=paths):
            assert_agrees(both, arguments)


@pytest.mark.slow
def test_values_that_are_not_finite_spread_as_in_the_written_out_program():
    function = with_gradient(causal)
    with gpu() as machine:
        compiled = fjax.jit(function, backend="cuda")
        for operand, value in [(0, np.nan), (1, np.nan), (2, np.nan), (3, np.nan), (0, 3e4)]:
            arguments, before = operands(), machine.counts["mmas"]
            arguments[operand][1, 40, 1, 3] = value
            assert_agrees(function, arguments, compiled) if np.isnan(value) else fjax.block_until_ready(
                compiled(*arguments)
            )
            assert machine.counts["mmas"] > before


@pytest.mark.slow
def test_either_pass_may_lack_a_plan(monkeypatch):
    every = double._plans
    monkeypatch.setattr(double, "_plans", lambda case: every(case) if case.operation == "sdpa_backward" else [])
    with gpu() as machine:
        assert_agrees(with_gradient(causal), operands())
        assert [name for name in machine.launched if name in BOTH] == ["sdpa_backward"]


@pytest.mark.slow
@pytest.mark.gpu
def test_symbolic_sizes_take_our_own_kernels():
    with gpu() as machine:
        compiled = fjax.jit(with_gradient(causal), backend="cuda", dynamic=["b, n, 2, 8"] * 4)
        assert_agrees(with_gradient(causal), operands(), compiled)
        assert set(machine.launched).isdisjoint(BOTH)
