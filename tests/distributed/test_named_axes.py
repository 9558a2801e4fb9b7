"""What JAX's `vmap` cannot be the oracle for: groups, partial permutations, and `pmap` on several devices."""

import numpy as np
import pytest

import fjax
import fjax.numpy as jnp
from fjax import lax

X = np.arange(8, dtype=np.float32).reshape(4, 2)
GROUPS = [[2, 0], [1, 3]]


@pytest.fixture(autouse=True)
def four_devices():
    fjax.config.update("jax_num_cpu_devices", 4)
    yield
    fjax.config.update("jax_num_cpu_devices", -1)


@pytest.mark.parametrize(
    ("collective", "wanted"),
    [
        (lambda x: lax.psum(x, "i", axis_index_groups=GROUPS), X + X[[2, 3, 0, 1]]),
        (lambda x: lax.pmean(x, "i", axis_index_groups=[[0, 1, 2], [3]]), X[[1, 1, 1, 3]]),
        (lambda x: lax.pmax(-x, "i", axis_index_groups=GROUPS), -X[[0, 1, 0, 1]]),
        (lambda x: lax.all_gather(x, "i", axis_index_groups=GROUPS), X[np.array(GROUPS * 2)]),
        (lambda x: lax.psum_scatter(x, "i", axis_index_groups=GROUPS), [6, 8, 4, 10]),
        (lambda x: lax.all_to_all(x, "i", 0, 0, axis_index_groups=GROUPS), [[5, 1], [2, 6], [4, 0], [3, 7]]),
        (lambda x: lax.ppermute(x, "i", [(1, 2), (3, 0)]), [X[3], [0, 0], X[1], [0, 0]]),
        (lambda x: lax.pbroadcast(x, "i", 2), X[[2] * 4]),
        (lambda x: lax.while_loop(lambda y: lax.psum(y, "i")[0] < 20, lambda y: y + 1, x), X + 2),
    ],
)
def test_collectives(collective, wanted):
    np.testing.assert_array_equal(fjax.vmap(collective, axis_name="i")(X), wanted)
    np.testing.assert_array_equal(fjax.pmap(collective, "i")(X), wanted)


def test_a_jitted_function_is_traced_once_for_each_size_of_an_axis():
    sizes = []
    mean = fjax.jit(lambda x: sizes.append(lax.axis_size("i")) or lax.pmean(x, "i"))
    for count in (2, 4, 2):
        np.testing.assert_array_equal(fjax.vmap(mean, axis_name="i", out_axes=None)(X[:count]), X[:count].mean(0))
    assert sizes == [2, 4]
    with pytest.raises(NameError, match="axis named 'i'"):
        mean(X[0])


def test_one_trace_is_batched_differently_for_two_axes_of_one_size():
    f = fjax.jit(lambda x: lax.psum(x, "i"))
    x = X.reshape(2, 2, 2)
    got = fjax.vmap(lambda y: (fjax.vmap(f, axis_name="j")(y), fjax.vmap(f, axis_name="i")(y)), axis_name="i")(x)
    np.testing.assert_array_equal(got, [np.broadcast_to(x.sum(axis, keepdims=True), x.shape) for axis in (0, 1)])


def test_pmap_takes_axes_static_arguments_and_keywords():
    f = lambda x, name, w, *, shift: (getattr(jnp, name)(x * w) + shift, x)
    mapped = fjax.pmap(f, in_axes=(1, 0, None), out_axes=(None, 1), static_broadcasted_argnums=1)
    first, same = mapped(X.T, "sum", 2.0, shift=np.arange(4.0))
    assert first == 2
    np.testing.assert_array_equal(same, X.T)


def test_gradients_pass_through_pmap():
    total = lambda x: fjax.pmap(lambda y: lax.psum(y * y, "i"), "i")(x).sum()
    np.testing.assert_array_equal(fjax.grad(total)(X), 8 * X)


@pytest.mark.parametrize("mapping", [fjax.vmap, fjax.pmap])
def test_a_slice_that_skips_a_branch_has_its_part_in_the_gradient_of_its_collective(mapping):
    f = lambda x: lax.cond(lax.axis_index("i") == 0, lambda: lax.psum(x, "i") * x, lambda: -x).sum()
    wanted = np.vstack([X.sum(0) + X[0], *[X[0] - 1] * 3])
    np.testing.assert_array_equal(mapping(fjax.grad(f), axis_name="i")(X), wanted)
    np.testing.assert_array_equal(fjax.grad(lambda x: mapping(f, axis_name="i")(x).sum())(X), wanted)


def test_values_are_stacked_for_the_devices():
    assert [device.id for device in fjax.devices()] == [0, 1, 2, 3]
    np.testing.assert_array_equal(fjax.device_put_sharded(list(X), fjax.devices()), X)
    assert fjax.device_put_replicated({"w": 1.5}, fjax.local_devices())["w"].tolist() == [1.5] * 4
