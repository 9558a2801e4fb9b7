"""Every primitive on the reference back end, the compiled one and JAX, with its gradient and its batching rule."""

import random
from functools import partial

import pytest
from agreement import (
    assert_agree,
    assert_gradient_matches_differences,
    assert_vmap_matches_loop,
    gradient,
    on_target,
    x64,
)
from primitive_cases import CASES, DIFFERENTIABLE, DTYPES, TYPED, build, build_in_dtype

import fjax
from fjax.backends.cpu.target import runnable_targets
from fjax.compiler.partition.shard_map import ShardMap
from fjax.compiler.primitive import PRIMITIVES
from fjax.compiler.primitives.external import External
from fjax.compiler.primitives.variance import Follow, Vary

# Around one register of 8 or 16 lanes, around tiles of 6 and 14 rows, and around panels of 32 and 64 columns.
SIZES = (1, 2, 7, 8, 9, 13, 15, 16, 17, 31, 33, 63, 64, 65, 130)


def sweep(names, options, quick=1):
    """Each name with `quick` of the options, drawn by a seed, and with the others in the slow run."""
    for name in names:
        sample = random.Random(name).sample(options, quick)
        for option in options:
            yield pytest.param(name, option, marks=() if option in sample else pytest.mark.slow)


@pytest.mark.parametrize(("name", "size"), list(sweep(CASES, SIZES)))
def test_all_back_ends_and_jax_give_the_same_values(name, size):
    function, draw, _ = build(name, size)
    assert_agree(function, *draw())


@pytest.mark.parametrize(("name", "size"), list(sweep(DIFFERENTIABLE, (1, 9, 16, 33, 65))))
def test_gradients_match_jax_and_finite_differences(name, size):
    function, draw, rng = build(name, size)
    arguments = draw()
    if name != "dilated_sum_pool":  # JAX has no reverse mode for it.
        assert_agree(gradient(function, arguments), *arguments, tolerance=1e-4)
    assert_gradient_matches_differences(function, arguments, rng)


@pytest.mark.parametrize(("name", "size"), list(sweep(CASES, (1, 7, 17, 64))))
def test_vmap_matches_a_loop_whichever_arguments_are_mapped(name, size):
    function, draw, _ = build(name, size)
    examples = [draw() for _ in range(3)]
    count = len(examples[0])
    for mapped in {(True,) * count, *(tuple(i == only for i in range(count)) for only in range(count))}:
        assert_vmap_matches_loop(function, examples, mapped)


@pytest.mark.parametrize(("name", "dtype"), list(sweep(TYPED, DTYPES, quick=2)))
def test_other_dtypes(name, dtype):
    function, arguments = build_in_dtype(name, 17, dtype)
    with x64():
        assert_agree(function, *arguments, tolerance=0)


@pytest.mark.no_gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_narrow_vectors_without_masks(name):
    function, draw, _ = build(name, 13)
    assert_agree(function, *draw(), with_jax=False, targets=runnable_targets()[-1:])


@pytest.mark.no_gpu
@pytest.mark.parametrize(("name", "size"), list(sweep(CASES, (17, 64))))
def test_compiles_for_neon(name, size):
    function, draw, _ = build(name, size)
    with on_target("neon"):
        assembly = fjax.jit(partial(function, fjax)).lower(*draw()).as_text("asm")
    assert "fjax_main" in assembly and "%r" not in assembly


def test_every_primitive_has_a_case():
    texts = []
    for name in CASES:
        function, draw, _ = build(name, 17)
        arguments = draw()
        for each in [function, gradient(function, arguments)] if name in DIFFERENTIABLE else [function]:
            lowered = fjax.jit(partial(each, fjax)).lower(*arguments)
            texts += [lowered.as_text("ir"), lowered.as_text("optimized")]
    text = "\n".join(texts)
    own = [p for p in PRIMITIVES if not issubclass(p, External)]  # The others are tested with their layers.
    missing = [p.name for p in own if f"= {p.name}(" not in text and f"= {p.name}[" not in text]
    # Only symbolic sizes keep the first (test_symbolic_sizes.py). vmap and grad use up the others while tracing
    # (test_named_axes.py, test_custom_vjp.py).
    collectives = {"axis_index", "all_reduce", "all_gather", "sum_scatter", "all_to_all", "permute"}
    collectives |= {Vary.name, Follow.name, ShardMap.name}  # Those of shard_map (test_meshes.py).
    messages = {p.name for p in PRIMITIVES if p.name.startswith("rank_")}  # They need a job (test_distributed.py).
    fused = {"attention", "attention_gradient"}  # Only a GPU's optimiser makes them (test_attention_fusion.py).
    assert set(missing) == {"dim_value", "opaque_linear", "check", *collectives, *messages, *fused}
