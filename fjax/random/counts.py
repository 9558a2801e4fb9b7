"""Samplers of counts. Small means add up waiting times, and large ones use Hörmann's transformed rejection."""

import math
from collections.abc import Callable
from typing import Any

import fjax.lax as lax
import fjax.numpy as fnp
from fjax._api.config.devices import placed
from fjax._base.operands import ArrayLike, DTypeLike, ShapeLike, known_number
from fjax.backends.memory.placement import place_of
from fjax.compiler import dtypes, promotion
from fjax.compiler.array import Array, Concrete
from fjax.compiler.dtypes import FLOAT32, FLOAT64, DType
from fjax.compiler.errors import DTypeError, ShapeError
from fjax.compiler.operators import where
from fjax.compiler.primitives import views
from fjax.compiler.primitives.elementwise import convert, stop_gradient
from fjax.lax._special.gamma import log_rising, stirling_remainder
from fjax.lax._special.tools import anywhere, floor, inf, log, log1p, nan, repeat_while, sqrt
from fjax.numpy.reductions import to_working_dtype
from fjax.random.continuous import float_dtype, sample_shape, uniform
from fjax.random.keys import split

__all__ = ["binomial", "geometric", "multinomial", "poisson"]

_LARGE_MEAN = 10  # The rejection methods hold from here on.


def _integer_dtype(name: str, dtype: DTypeLike) -> DType:
    found = dtypes.canonical(int if dtype is None else dtype)
    if dtypes.kind(found) not in "iu":
        raise DTypeError(f"{name} cannot give the dtype {found}.", "Pass an integer one.")
    return found


def _check_mean(name: str, mean: float | None, dtype: DType) -> None:
    if mean is not None and dtypes.limits(dtype)[1] < mean < inf:
        raise DTypeError(
            f"{name} cannot hold counts with the mean {mean:g} in {dtype}.",
            "Pass a wider `dtype`. One of 64 bits needs `jax_enable_x64`.",
        )


def _arrivals(key: ArrayLike, deadline: Array, wait: Callable[[Array], Array], dtype: DType, kept: int) -> Array:
    """How many waits end by the deadline. Of each split, the key numbered `kept` goes on to the next."""

    def step(state: Any) -> Any:
        key, count, time = state
        keys = split(key)
        drawn = convert(uniform(keys[1 - kept], deadline.shape, dtype), FLOAT64)
        return keys[kept], where(time <= deadline, count + 1, count), time + wait(drawn)

    zeros = views.broadcast_to(promotion.cast(0, FLOAT64), deadline.shape)
    start = (promotion.to_array(key), zeros - 1, zeros)
    return repeat_while(lambda state: anywhere(state[2] <= deadline), step, start)[1]


def _transformed_rejection(
    key: ArrayLike, dtype: DType, hat: tuple[Array, ...], log_chance: Callable[[Array], Array], most: Any
) -> Array:
    """Draws from 0 to `most` under an envelope with the constants (a, b, centre, height, squeeze)."""
    a, b, centre, height, sure = hat

    def step(state: Any) -> Any:
        key, count, wanted = state
        key, *keys = split(key, 3)
        u, v = (convert(uniform(each, centre.shape, dtype), FLOAT64) for each in keys)
        margin = 0.5 - abs(u - 0.5)
        k = floor((2 * a / margin + b) * (u - 0.5) + centre)
        under = (k >= 0) & (k <= most) & (log(v * height / (a / (margin * margin) + b)) <= log_chance(k))
        accepted = ((margin >= 0.07) & (v <= sure)) | under
        # As in JAX, a later success replaces an earlier one. Both have the same distribution.
        return key, where(accepted, k, count), wanted & ~accepted

    start = (promotion.to_array(key), centre, fnp.ones(centre.shape, bool))
    return repeat_while(lambda state: anywhere(state[2]), step, start)[1]


def _either(small: Array, if_small: Callable[[], Array], if_large: Callable[[], Array]) -> Array:
    """Skips the rejection method where it is known that no element needs it."""
    if isinstance(small, Concrete) and not place_of(small).is_global and small.known_value().all():
        return if_small()
    return where(small, if_small(), if_large())


def _parameter(value: ArrayLike, shape: Any) -> Array:
    return views.broadcast_to(convert(stop_gradient(promotion.to_array(value)), FLOAT64), shape)


def poisson(
    key: ArrayLike, lam: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """Counts of independent events with the mean `lam`. A negative mean or NaN gives -1."""
    dtype = _integer_dtype("poisson", dtype)
    _check_mean("poisson", known_number(lam), dtype)
    mean = _parameter(lam, sample_shape("poisson", shape, promotion.to_array(lam).shape))
    small = ~(mean >= _LARGE_MEAN)

    def by_rejection() -> Array:
        rate = where(small, 1e5, mean)
        b = 0.931 + 2.53 * sqrt(rate)
        hat = (0.02483 * b - 0.059, b, rate + 0.43, 1.1239 + 1.1328 / (b - 3.4), 0.9277 - 3.6224 / (b - 2))
        # The terms of the plain formula cancel for a large rate, so this one is relative to the chance of `rate`.
        peak = -0.5 * log(2 * math.pi * rate) - stirling_remainder(rate)
        log_chance = lambda k: peak + (k - rate) * log(rate) - log_rising(rate + 1, k - rate)
        return where(rate == inf, inf, _transformed_rejection(key, FLOAT32, hat, log_chance, inf))

    by_waiting = lambda: _arrivals(key, where(small, mean, -1), lambda u: -log(u), FLOAT32, 0)
    result = convert(where(mean == 0, 0, _either(small, by_waiting, by_rejection)), dtype)
    return placed(result, out_sharding, "poisson")


def binomial(
    key: ArrayLike, n: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = None
) -> Array:
    """The number of successes in n trials with the chance p each, as floats. Impossible parameters give NaN."""
    dtype, (chances,) = float_dtype("binomial", dtype), promotion.promote(p, inexact=True)
    drawn = FLOAT64 if chances.dtype == FLOAT64 else FLOAT32
    shape = sample_shape("binomial", shape, promotion.to_array(n).shape, chances.shape)
    trials, chance = floor(_parameter(n, shape)), _parameter(chances, shape)
    valid, flipped = (trials >= 0) & (chance >= 0) & (chance <= 1), chance >= 0.5
    rare = where(valid, where(flipped, 1 - chance, chance), 0.01)
    ordinary = valid & (trials < inf)
    small = ~ordinary | (trials * rare <= _LARGE_MEAN)

    def by_rejection() -> Array:
        count, q = where(small, 1e4, trials), where(small, 0.5, rare)
        spread, mode = sqrt(count * q * (1 - q)), floor((count + 1) * q)
        b = 1.15 + 2.53 * spread
        hat = (0.0248 * b + 0.01 * q - 0.0873, b, count * q + 0.5, (2.83 + 5.1 / b) * spread, 0.92 - 4.2 / b)

        def log_chance(k: Array) -> Array:
            return (
                (k - mode) * log(q / (1 - q)) - log_rising(mode + 1, k - mode) - log_rising(count - mode + 1, mode - k)
            )

        return _transformed_rejection(key, drawn, hat, log_chance, count)

    def by_waiting() -> Array:
        return _arrivals(
            key, where(small & ordinary, trials, -1), lambda u: -floor(-abs(log(u) / log1p(-rare))), drawn, 1
        )

    successes = _either(small, by_waiting, by_rejection)
    successes = where(ordinary, where(flipped, trials - successes, successes), where(chance == 0, 0, trials))
    return convert(where(valid, successes, nan), dtype)


def multinomial(
    key: ArrayLike,
    n: ArrayLike,
    p: ArrayLike,
    *,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    unroll: int | bool = 1,
) -> Array:
    """How n trials fall among categories with the chances p, along its last axis. `shape` includes that axis."""
    trials, chances = promotion.promote_dtypes(*(to_working_dtype(promotion.to_array(x)) for x in (n, p)), inexact=True)
    if not chances.ndim:
        raise ShapeError("multinomial needs a vector of chances, and got a scalar.", "Pass one for each category.")
    shape = sample_shape("multinomial", shape, chances.shape, (*trials.shape, 1))
    chances = fnp.moveaxis(fnp.broadcast_to(chances, shape), -1, 0)
    left = lax.cumsum(chances, 0, reverse=True)
    shares = fnp.clip(chances / fnp.where(left == 0, 1, left), 0, 1)

    def step(remaining: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        count = binomial(row[0], remaining, row[1], dtype=remaining.dtype)
        return remaining - count, count

    start = convert(fnp.broadcast_to(trials, shape[:-1]), trials.dtype)
    _, counts = lax.scan(step, start, (split(key, shape[-1]), shares), unroll=unroll)
    return convert(fnp.moveaxis(counts, 0, -1), dtypes.canonical(dtype))


def geometric(
    key: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """The number of trials up to and including the first success, which has the chance p."""
    dtype, (chance,) = _integer_dtype("geometric", dtype), promotion.promote(p, inexact=True)
    if (known := known_number(p)) is not None and known > 0:
        _check_mean("geometric", 1 / known, dtype)
    chance = to_working_dtype(chance)
    u = uniform(key, sample_shape("geometric", shape, chance.shape), chance.dtype)
    return placed(convert(floor(log(where(u == 0, 1, u)) / log1p(-chance)) + 1, dtype), out_sharding, "geometric")
