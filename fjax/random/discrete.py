"""Samplers of booleans and integers. For one key, each gives the values that JAX gives."""

from collections.abc import Callable
from typing import Any

from fjax import lax
from fjax import numpy as fnp
from fjax._operands import ArrayLike, DTypeLike, ShapeLike, check_choice, reject, to_axis
from fjax.compiler import dtypes, promotion
from fjax.compiler.array import Array
from fjax.compiler.dims import Shape, product
from fjax.compiler.dtypes import DType
from fjax.compiler.errors import ArgumentError, DTypeError
from fjax.compiler.primitive import without
from fjax.compiler.primitives.elementwise import convert, rem
from fjax.compiler.promotion import to_array
from fjax.random.continuous import gumbel, sample_shape, uniform
from fjax.random.keys import random_bits, split

__all__ = ["bernoulli", "categorical", "rademacher", "randint"]


def bernoulli(
    key: ArrayLike, p: ArrayLike = 0.5, shape: ShapeLike | None = None, mode: str = "low", *, out_sharding: Any = None
) -> Array:
    """Booleans that are true with probability p. The mode "high" draws twice the bits, for a tiny p."""
    reject("bernoulli", out_sharding=out_sharding)
    check_choice("the mode", mode, ("low", "high"))
    chance = to_array(p)
    if dtypes.kind(chance.dtype) != "f":
        raise DTypeError(f"{chance.type} is not a probability.", "Pass floats from 0.0 to 1.0.")
    shape = sample_shape("bernoulli", shape, chance.shape)
    if mode == "low":
        return uniform(key, shape, chance.dtype) < chance
    coarse, fine = uniform(key, (2, *shape), chance.dtype)
    return fine * float(dtypes.float_info(chance.dtype).eps) < chance - coarse


def rademacher(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """-1 or 1, with equal probability."""
    heads = bernoulli(key, 0.5, shape, out_sharding=out_sharding)
    return convert(fnp.where(heads, 1, -1), dtypes.canonical(int if dtype is None else dtype))


def _limited(bound: ArrayLike, least: int, greatest: int, dtype: DType) -> tuple[Array, Array | bool]:
    """A bound of `randint`, moved into a range of `dtype`, and whether it lay above that."""
    if isinstance(bound, int):
        return promotion.cast(min(max(bound, least), greatest), dtype), bound > greatest
    array = to_array(bound)
    array = array if dtypes.kind(array.dtype) in "iu" else convert(array, dtypes.default("i"))
    own_least, own_greatest = dtypes.limits(array.dtype)
    least, greatest = max(least, own_least), min(greatest, own_greatest)
    return convert(fnp.clip(array, least, greatest), dtype), array > greatest


def randint(
    key: ArrayLike,
    shape: ShapeLike,
    minval: ArrayLike,
    maxval: ArrayLike,
    dtype: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Integers spread evenly from `minval` up to `maxval`, which is left out. An empty range gives `minval`."""
    reject("randint", out_sharding=out_sharding)
    dtype = dtypes.canonical(int if dtype is None else dtype)
    if dtypes.kind(dtype) not in "iu":
        raise DTypeError(f"randint cannot give the dtype {dtype}.", "Pass an integer one, or use `uniform`.")
    wide, (least, greatest) = dtypes.INT32 if dtype.itemsize < 4 else dtype, dtypes.limits(dtype)
    low, _ = _limited(minval, least, greatest, wide)
    high, beyond = _limited(maxval, least, greatest + (wide != dtype), wide)
    shape, word = sample_shape("randint", shape, low.shape, high.shape), dtypes.unsigned(wide)
    # A span that wraps round to 0 is the dtype's whole range, and a remainder by 0 leaves the bits as they are.
    span = fnp.where(high <= low, 1, convert(high - low, word) + (beyond if wide == dtype else False))
    modulo: Callable[[ArrayLike], Array] = lambda value: rem(*promotion.promote(value, span))
    # Two words are one number of twice the width, which makes the bias of the remainder negligible.
    upper, lower = (random_bits(each, shape, word) for each in split(key))
    weight = modulo(modulo(2 ** (4 * word.itemsize)) ** 2)
    return convert(low + convert(modulo(modulo(upper) * weight + modulo(lower)), wide), dtype)


def _distinct(scores: Array, axis: int, shape: Shape) -> Array:
    """The places of the best scores along an axis, in order along the axes that `shape` has in front of the others."""
    count = product(shape[: len(shape) + 1 - scores.ndim])
    if count > scores.shape[axis]:
        raise ArgumentError(
            f"categorical cannot draw {count} of {scores.shape[axis]} categories without replacement.", "Draw fewer."
        )
    _, places = lax.top_k(fnp.moveaxis(scores, axis, -1), count)
    return fnp.reshape(fnp.moveaxis(places, -1, 0), shape)


def categorical(
    key: ArrayLike,
    logits: ArrayLike,
    axis: int = -1,
    shape: ShapeLike | None = None,
    replace: bool = True,
    mode: str | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Positions along an axis, drawn with the probabilities `softmax(logits)`. `mode` is that of `gumbel`."""
    reject("categorical", out_sharding=out_sharding)
    scores = to_array(logits)
    if dtypes.kind(scores.dtype) != "f":
        raise DTypeError(f"categorical cannot take {scores.type} as logits.", "Convert them with `.astype(float)`.")
    axis = to_axis(axis, scores.ndim)
    shape = sample_shape("categorical", shape, without(scores.shape, [axis]))
    if not replace:
        return _distinct(gumbel(key, scores.shape, scores.dtype, mode) + scores, axis, shape)
    place = len(shape) + 1 - scores.ndim + axis
    noise = gumbel(key, (*shape[:place], scores.shape[axis], *shape[place:]), scores.dtype, mode)
    return fnp.argmax(noise + scores, place)
