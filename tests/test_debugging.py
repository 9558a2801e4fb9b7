"""`debug_nans`, the checked mode and tracebacks point at the user's own line."""

import subprocess
import sys
import traceback

import numpy as np
import pytest

import fjax
import fjax.numpy as jnp
from fjax import lax, nn

X = np.array([4.0, -1.0, 0.0], np.float32)
WAYS = {"eager": lambda f: f, "jit": fjax.jit, "reference": lambda f: fjax.jit(f, backend="reference")}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def message(error, function, *arguments):
    with pytest.raises(error) as caught:
        function(*map(jnp.asarray, arguments))
    return str(caught.value)


@ways
def test_a_nan_is_traced_to_its_operation_line_and_operands(way):
    def model(x):
        masked = jnp.where(x > 0, x, 1.0)
        hidden = jnp.log(x + masked - 1)
        return {"loss": (hidden * 2).sum()}

    with fjax.debug_nans():
        text = message(FloatingPointError, way(model), X)
        assert way(model)(jnp.abs(X) + 1)["loss"] > 0
    assert "made by log(f32[3] = -1.0) at [1]" in text and "hidden = jnp.log" in text
    assert np.isnan(way(model)(jnp.asarray(X))["loss"])


def test_a_nan_that_is_masked_is_not_blamed():
    def model(x):
        harmless = jnp.where(x > 0, jnp.log(x), 0)
        return {"fine": harmless, "bad": harmless + x / x}

    with fjax.debug_nans():
        text = message(FloatingPointError, fjax.jit(model), X)
        for _ in range(12):  # Inside these are values that are not finite.
            assert jnp.sinc(X)[2] == 1 and nn.softmax(jnp.asarray(X), where=X > 0)[0] == 1
    assert "`result['bad']`" in text and "div(f32[3] = 0.0, f32[3] = 0.0) at [2]" in text
    assert sys.getprofile() is None


@ways
@pytest.mark.parametrize("reverse", [False, True])
def test_the_step_of_a_scan_is_named(way, reverse):
    def step(total, x):
        return total + lax.cond(x < 5, jnp.sqrt, jnp.abs, x), total

    with fjax.debug_nans():
        scanned = way(lambda xs: lax.scan(step, 0.0, xs, reverse=reverse)[0])
        text = message(FloatingPointError, scanned, [1.0, -2.0, 3.0, 9.0, 1.0])
    assert "sqrt(f32[] = -2.0), in step 1 of the loop" in text and "lax.cond(x < 5" in text


@ways
def test_the_backward_pass_names_the_forward_line(way):
    def loss(x):
        length = jnp.sqrt((x * x).sum())
        return length * 3

    with fjax.debug_nans():
        text = message(FloatingPointError, way(fjax.grad(loss)), np.zeros(2))
    assert "the backward pass of loss:  length = jnp.sqrt" in text and "mul(" in text and "inf" in text


@ways
def test_infinities_are_watched_apart(way):
    function = way(lambda x: jnp.exp(x * 100) + 1)
    with fjax.debug_nans():
        assert function(jnp.asarray(X))[0] == np.inf
    with fjax.debug_infs():
        assert "(inf)" in (text := message(FloatingPointError, function, X)) and "exp(f32[3] = 400.0) at [0]" in text


def test_a_nan_in_an_argument_is_blamed_on_it_and_nothing_is_printed_twice_or_lost(capsys):
    def update(state, batch):
        fjax.debug.print("once")
        return state + batch["x"]

    state = jnp.zeros(2)
    with fjax.debug_nans(), pytest.raises(FloatingPointError, match=r"already in `batch\['x'\]`"):
        fjax.jit(update, donate_argnums=0)(state, {"x": jnp.asarray(np.array([1, np.nan]))})
    assert capsys.readouterr().out == "once\n" and state.tolist() == [0, 0]


INDEXED = {
    "getitem": lambda x, i: x[i],
    "array": lambda x, i: x[jnp.stack([0 * i, i])],
    "set": lambda x, i: x.at[i].set(1),
    "add": lambda x, i: x.at[i].add(1),
    "take": lambda x, i: jnp.take(x, i),
    "take_along_axis": lambda x, i: jnp.take_along_axis(x, i[None], 0),
    "dynamic_index": lambda x, i: lax.dynamic_index_in_dim(x, i),
    "gradient": lambda x, i: fjax.grad(lambda y: y[i] ** 2)(x),
    "scan": lambda x, i: lax.scan(lambda total, j: (total + x[j], None), 0.0, jnp.stack([0 * i, i]))[0],
    "vmap": lambda x, i: fjax.vmap(lambda j: x[j])(jnp.stack([0 * i, i])),
}


@ways
@pytest.mark.parametrize("name", INDEXED)
def test_the_checked_mode_names_an_index_that_is_out_of_bounds(name, way):
    function, x = way(INDEXED[name]), jnp.asarray(X)
    unchecked = [function(x, jnp.array(index)) for index in (-3, 2, 7)]
    with fjax.checked():
        for index, expected in zip((-3, 2), unchecked):
            np.testing.assert_array_equal(function(x, jnp.array(index)), expected)
        for index in (3, -4):
            text = message(IndexError, function, X, index)
            assert f"the index {index} is out of bounds for axis 0, of size 3" in text and f'"{name}": lambda' in text
    np.testing.assert_array_equal(function(x, jnp.array(7)), unchecked[2])


@ways
def test_what_is_asked_for_or_never_reached_is_not_an_error(way):
    def careful(x, indices):
        guarded = fjax.vmap(lambda i: lax.cond(i < 3, lambda: x[i], lambda: 0.0))(indices)
        return guarded + x.at[indices].get(mode="clip") + jnp.take(x, indices, mode="wrap"), x / 0

    with fjax.checked():
        assert way(careful)(jnp.asarray(X), jnp.array([0, 4]))[0].tolist() == [12, -1]
        assert "a window of 2 from 2" in message(IndexError, way(lambda x, i: lax.dynamic_slice(x, [i], [2])), X, 2)


@ways
@pytest.mark.parametrize("divide", [jnp.floor_divide, jnp.remainder, jnp.fmod, lax.div, lax.rem])
def test_the_checked_mode_names_a_division_by_zero(divide, way):
    function = way(lambda x, y: divide(x, y))
    with fjax.checked():
        text = message(ZeroDivisionError, function, [7, 8], [2, 0])
        assert function(jnp.array(0), jnp.array(3)) == 0
    assert "the integer 8 is divided by zero. It is at position [1]" in text and "divide(x, y)" in text


def frames(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def mismatched(x):
    return x @ x[:2]


def mistaken(x):
    raise KeyError("mine")


@pytest.mark.parametrize("function", [mismatched, mistaken])
@pytest.mark.parametrize(
    "transform",
    [lambda f: f, fjax.jit, fjax.grad, fjax.jacfwd, fjax.checkpoint, lambda f: fjax.jit(fjax.vmap(fjax.grad(f)))],
)
def test_tracebacks_leave_out_fjax_unless_asked(function, transform):
    x = jnp.ones((3, 3))
    assert frames(transform(function), x) == ["frames", function.__name__]
    fjax.config.update("jax_traceback_filtering", "off")
    try:
        assert len(frames(transform(mismatched), x)) > 3
    finally:
        fjax.config.update("jax_traceback_filtering", "auto")


def test_an_uncaught_mistake_prints_only_the_users_frames():
    done = subprocess.run([sys.executable, "-c", "import fjax.numpy as n; n.ones(2) @ n.ones(3)"], capture_output=True)
    assert done.stderr.count(b'File "') == 1 and b"ShapeError" in done.stderr
