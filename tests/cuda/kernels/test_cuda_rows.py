"""Chains of stages whose rows stay in registers."""

import numpy as np
import pytest
from agreement import assert_close, leaves
from hardware import some_gpu

import fjax
import fjax.numpy as jnp
from fjax import nn

pytestmark = pytest.mark.no_gpu


def normalised(x, gain):
    return (x - x.mean(-1, keepdims=True)) * fjax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * gain


def running_softmax(x, gain):
    """The old maxima are overwritten, and every member of a team reads them."""

    def step(state, scale):
        highest = jnp.maximum(state[0], (scale * x).max(-1))
        return (highest, jnp.exp(scale * x - highest[..., None])), None

    return fjax.lax.scan(step, (x[..., 0], x), jnp.arange(3.0))[0]


CHAINS = {
    "softmax": lambda x, gain: nn.softmax(nn.gelu(normalised(x, gain))),
    "gradient": lambda x, gain: fjax.grad(lambda x: jnp.sin(normalised(x, gain)).sum())(x),
    "narrow": lambda x, gain: normalised(x.astype(np.float16).astype(np.float32), gain) > 100,
    "row results": lambda x, gain: (nn.logsumexp(x, -1), (x > gain).any(-1), x.argmax(-1)),
    "gathered": lambda x, gain: x - jnp.take_along_axis(x, x.argmin(-1, keepdims=True), -1),
    "masked": lambda x, gain: nn.softmax(jnp.where(jnp.arange(x.shape[-1]) % 3 < 2, x[::-1], -jnp.inf)),
    "out of step": lambda x, gain: (y := nn.softmax(x)) + jnp.sin(y)[..., ::-1],
    "in a loop": running_softmax,
}
SHAPES = [(67, 768), (3, 301, 10), (5, 4100), (600, 9), (9, 1001), (2, 16_384), (150, 32)]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [SHAPES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in SHAPES[1:])])
def test_rows_match_the_reference(shape):
    rng = np.random.default_rng(0)
    xs, gain = rng.standard_normal((len(CHAINS), *shape), np.float32), rng.standard_normal(shape[-1], np.float32)
    chains = lambda gain, *xs: [chain(x, gain) for chain, x in zip(CHAINS.values(), xs)]
    with some_gpu(reverse=shape[0] % 2 == 1, processors=1, paths=frozenset()) as machine:
        got, want = (leaves(fjax.jit(chains, backend=backend)(gain, *xs)) for backend in ("cuda", "reference"))
        assert "kept0" in "".join(machine.sources)
    assert_close(got, want, 2e-5, str(shape))


def test_a_row_is_read_once_and_no_value_is_computed_twice():
    types = fjax.ShapeDtypeStruct((999, 4096), np.float32), fjax.ShapeDtypeStruct((4096,), np.float32)
    (kernel,) = fjax.jit(CHAINS["softmax"]).lower(*types).as_text("cuda").split("__global__")[1:]
    assert [kernel.count(text) for text in ("(in0 + ", "logistic(", "expf(")] == [1, 1, 1]


@pytest.mark.gpu
def test_one_kernel_serves_any_number_of_rows():
    def chains(x):
        return nn.softmax(x), jnp.cumsum(x, 1).max(1), x.at[jnp.arange(x.shape[0]) // 2].add(x)

    with some_gpu(is_forced=True) as machine:
        compiled = fjax.jit(chains, backend="cuda", dynamic=["n, 256"])
        for rows in (0, 1, 37):
            x = np.random.default_rng(rows).standard_normal((rows, 256), np.float32)
            assert_close(leaves(compiled(x)), leaves(fjax.jit(chains, backend="reference")(x)), 1e-5, str(rows))
        assert all(text in "".join(machine.sources) for text in ("kept0", "running0"))
