"""Frozen programs give the reference's results, and leave no work on weights alone to each call."""

from functools import partial

import numpy as np
import pytest
from agreement import TARGETS, assert_close, on_target, x64
from bounds import checking_bounds
from random_programs import generate
from test_random_programs import seeds

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax.backends import reference
from fjax.backends.devices import Place, devices_of
from fjax.backends.executable import compile_program
from fjax.backends.frozen import freeze
from fjax.backends.stages import plan_for
from fjax.compiler.array import Concrete
from fjax.compiler.dim_text import parse_dim
from fjax.compiler.ir import ArrayType
from fjax.compiler.schedule.loops import Kernel, all_steps
from fjax.compiler.sizing import resize
from fjax.compiler.tracing import stage_closed

rng = np.random.default_rng(0)


def normal(*shape):
    return (rng.standard_normal(shape) / np.sqrt(max(shape[:1], default=1))).astype(np.float32)


def traced(function, *arrays):
    types = [x if isinstance(x, ArrayType) else ArrayType(x.shape, x.dtype) for x in arrays]
    return stage_closed(lambda *inputs: fjax.tree.leaves(function(*inputs)), types)


def run(program, arrays, platform="cpu"):
    executable = compile_program(program, (False,) * len(arrays), Place(devices_of(platform)[0], True), True)
    return [np.asarray(x) for x in executable.call(list(map(Concrete, arrays, program.input_types)))]


def check(function, weights, inputs, platform="cpu", tolerance=2e-5):
    """The frozen program and its weights, once it has agreed with the reference."""
    program = traced(function, *weights, *inputs)
    frozen, kept = freeze(program, weights, platform)
    assert frozen.input_types[len(kept) :] == program.input_types[len(weights) :]
    assert frozen.output_types == program.output_types
    with checking_bounds():
        got = run(frozen, [*kept, *inputs], platform)
    assert_close(got, reference.run(program, [*weights, *inputs]), tolerance, platform)
    return frozen, kept


def check_random(seed, platform, dtype=np.float32):
    function, arguments = generate(seed, dtype)
    is_frozen = np.random.default_rng(seed).random(len(arguments)) < [0.15, *[0.75] * (len(arguments) - 1)]
    order = np.argsort(~is_frozen, kind="stable")
    reordered = lambda *values: function(fjax, *(values[i] for i in np.argsort(order)))
    given = [arguments[i] for i in order]
    check(reordered, given[: is_frozen.sum()], given[is_frozen.sum() :], platform, tolerance=2e-4)


@pytest.mark.parametrize("seed", seeds(7000, 16, 300))
def test_random_programs(seed):
    with on_target(TARGETS[seed % len(TARGETS)]), x64(seed % 5 == 0):
        check_random(seed, "cpu", np.float32 if seed % 5 else np.float64)


@pytest.mark.parametrize("seed", seeds(8001, 1, 30))
def test_random_programs_on_a_gpu(gpu, seed):
    check_random(seed, "gpu")
