"""Complex functions and Fourier transforms against NumPy in higher precision, and how they are compiled."""

import numpy as np
import pytest
from agreement import TARGETS, assert_agree, assert_close, leaves, on_target, x64

import fjax
import fjax.numpy as jnp
from fjax.backends import reference
from fjax.compiler.passes import optimize
from fjax.compiler.tracing import trace_closed

DTYPES = [np.complex64, pytest.param(np.complex128, marks=pytest.mark.slow)]
NAMES = "abs sqrt exp exp2 expm1 log sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"
FUNCTIONS = {name: getattr(np, name) for name in NAMES.split()}
FUNCTIONS["log1p"] = lambda z: np.where(abs(z) < 1e-6, z - z * z / 2 + z**3 / 3, np.log(plane(1 + z.real, z.imag)))


def plane(real, imag):
    z = np.empty(np.broadcast(real, imag).shape, np.result_type(real, np.complex64))
    z.real, z.imag = real, imag
    return z


def both_ways(function, *arguments):
    return [np.asarray(run(*map(jnp.asarray, arguments))) for run in (function, fjax.jit(function))]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_keep_to_their_side_of_a_cut_and_overflow_only_with_their_result(name, dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, info.tiny**0.75, 1e-9, 0.3, 0.8, 1, 1.25, 3, 25, np.log(info.max) + 0.2, info.max / 2])
    parts = np.concatenate([sizes, -sizes]).astype(info.dtype)
    z = plane(parts[:, None], parts).ravel()
    z = z[abs(z.imag) < 4] if name == "exp2" else z  # The angle is a rounded product.
    with np.errstate(all="ignore"), x64():
        wanted = FUNCTIONS[name](z.astype(np.clongdouble))
        fits = np.maximum(abs(wanted.real), abs(wanted.imag)) < info.max
        for got in both_ways(getattr(jnp, name), z):
            is_close = abs(got - wanted) <= 8 * info.eps * abs(wanted) + 4 * info.tiny
            assert not z[fits & ~is_close].size
            assert not np.isfinite(got[~fits]).any()


def test_a_small_real_part_survives_beside_a_large_imaginary_one():
    z = np.complex64([1e-12 + 1e-5j, -1e-9 + 0.25j])
    wide = z.astype(np.complex128)
    rows = [(jnp.log1p, np.log1p(wide.real * (2 + wide.real) + wide.imag**2) / 2), (jnp.arctanh, np.arctanh(wide).real)]
    for function, wanted in [*rows, (jnp.expm1, np.expm1(wide).real)]:
        for got in both_ways(function, z):
            np.testing.assert_allclose(got.real, wanted, rtol=1e-6)


@pytest.mark.parametrize("name", ["abs", "sqrt", "exp", "log", "tanh", "arcsinh", "arccosh", "arctanh", "isinf"])
def test_infinities_give_the_limits_that_the_c_standard_lists(name):
    z = plane(np.float32([np.inf, -np.inf])[:, None], np.float32([0, -0.0, 1, -2])).ravel()
    for got in both_ways(getattr(jnp, name), z):
        for part in (np.real, np.imag):
            np.testing.assert_allclose(part(got), part(getattr(np, name)(z)), rtol=1e-6)


def test_division_scales_its_operands():
    z = np.complex64([3e30 + 4e30j, 3e-30 - 4e-30j, 1e-30 + 1e30j])
    for got in both_ways(jnp.divide, z, z * np.complex64(2j)):
        np.testing.assert_allclose(got, -0.5j, rtol=1e-6)


@pytest.mark.parametrize("name", ["sign", *FUNCTIONS])
def test_derivatives_match_differences_in_every_quadrant(name):
    z, step = np.array([1.5 + 2j, -1.5 + 0.5j, -0.25 - 1j, 0.5 - 0.25j]), 1e-6
    direction, function = np.full(4, 0.5 - 1j), getattr(np, name)
    wanted = (function(z + step * direction) - function(z - step * direction)) / (2 * step)
    np.testing.assert_allclose(fjax.jvp(getattr(jnp, name), (z,), (direction,))[1], wanted, rtol=1e-5)


def test_float64_rounds_to_half_precision_alike_eagerly_and_compiled():
    with x64():
        for got in both_ways(lambda x: x.astype(np.float16), np.float64([1 + 2**-11 + 2**-40])):
            assert got == 1


def test_a_chain_of_complex_operations_is_one_kernel():
    z = np.ones((8, 64), np.complex64)
    text = fjax.jit(lambda z: jnp.exp(1j * z) * z.conj() / (z + 2)).lower(z).as_text("loops")
    assert text.count("kernel") == 1 and "arena: 0 bytes" in text


def test_a_real_factor_halves_a_complex_product():
    lowered = fjax.jit(jnp.matmul).lower(np.ones((8, 8), np.float32), np.ones((8, 8), np.complex64))
    assert lowered.as_text("optimized").count("= dot") == 2


@pytest.mark.parametrize("donated", [(), (0,)])
def test_complex_arguments_and_constants_pass_through(donated):
    z = np.arange(40, dtype=np.float32).view(np.complex64)
    function = lambda z: (z, z, z[::-1] * 1j, z + 1, z + 1, jnp.complex64(2j), jnp.full(3, 1j), z[:0], z[3])
    got = fjax.jit(function, donate_argnums=donated)(jnp.asarray(z))
    assert_close(leaves(got), leaves(function(jnp.asarray(z))), 0, "jit")


def test_complex_values_in_double_precision_go_through_loops_and_branches():
    def function(m, z):
        step = lambda c, x: (m.lax.cond(x[0].real > 0, lambda: c * x, lambda: c.conj() / x), c @ x)
        return m.lax.scan(step, z[0], z), z.prod(0), z.T

    with x64():
        assert_agree(function, plane(*np.random.default_rng(0).standard_normal((2, 5, 19))), tolerance=1e-13)


# Each radix, a prime too large for one, lines too few for a vector or too long for the cache, and other axes.
SHAPES = [((3, 1), 1), ((9, 2), 1), ((11, 30), 1), ((2, 154), 1), ((1, 1024), 1), ((37, 5), 0), ((2, 24, 9), 1)]
SHAPES += [
    pytest.param(shape, axis, marks=pytest.mark.slow)
    for shape, axis in [((1, 6), 1), ((8, 62), 1), ((3, 74), 1), ((17, 243), 1), ((1, 4099), 1), ((8192, 2), 0)]
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)
def test_transforms_are_accurate_to_rounding_at_every_kind_of_length(shape, axis, dtype):
    def transforms(fft, z):
        length = shape[axis]
        return fft.fft(z, axis=axis), fft.ifft(z, axis=axis), fft.rfft(z.real, axis=axis), fft.irfft(z, length, axis)

    z = plane(*np.random.default_rng(1).standard_normal((2, *shape))).astype(dtype)
    wanted = transforms(np.fft, z.astype(np.clongdouble))
    for target in TARGETS if dtype is np.complex64 else TARGETS[:1]:
        with x64(), on_target(target):
            for got, want in zip(leaves(fjax.jit(lambda z: transforms(jnp.fft, z))(z)), wanted):
                assert got.shape == want.shape and np.finfo(got.dtype).dtype == np.finfo(dtype).dtype
                assert np.linalg.norm(got - want) <= 4 * np.finfo(dtype).eps * np.linalg.norm(want)


def test_the_expanded_transform_means_the_same_on_the_reference_back_end():
    x = np.random.default_rng(2).standard_normal((2, 3, 128)).astype(np.float32)
    for argument in (x, x[..., :10]):
        program = optimize(trace_closed(lambda x: [jnp.fft.irfft2(jnp.fft.rfft2(x))], [jnp.asarray(argument).type]))
        assert_close(reference.run(program, [argument]), [argument], 1e-6, "expanded")


@pytest.mark.parametrize("transform", [lambda f: f, fjax.jit], ids=["eager", "jit"])
def test_an_extreme_whose_real_part_is_infinite_keeps_its_imaginary_part(transform):
    low = np.array([complex(-np.inf, -3), complex(-np.inf, -2)], np.complex64)
    np.testing.assert_array_equal(transform(jnp.max)(low), low[1])
    np.testing.assert_array_equal(transform(jnp.min)(-low), -low[1])
