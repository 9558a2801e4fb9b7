"""Samplers of real numbers. Each transforms uniform values, and for one key gives the values that JAX gives."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fjax import numpy as fnp
from fjax._operands import ArrayLike, DTypeLike, ShapeLike, check_choice, known_number, reject, to_shape
from fjax.compiler import dtypes, promotion
from fjax.compiler.array import Array, scalar
from fjax.compiler.dims import Shape
from fjax.compiler.dtypes import DType
from fjax.compiler.errors import DTypeError, ShapeError
from fjax.compiler.primitives import elementwise, maths
from fjax.random.keys import random_bits, split

__all__ = ["cauchy", "exponential", "gumbel", "laplace", "logistic", "normal", "truncated_normal", "uniform"]

_SHIFT, _OR, _ERF_INV = elementwise.ShiftRightLogical(), elementwise.Or(), maths.ErfInv()


def float_dtype(name: str, dtype: DTypeLike) -> DType:
    found = dtypes.canonical(dtype)
    if dtypes.kind(found) != "f":
        raise DTypeError(f"{name} cannot give the dtype {found}.", "Pass a floating-point one.")
    return found


def sample_shape(name: str, shape: ShapeLike | None, *parameters: Shape) -> Shape:
    """The shape to draw, which the parameters' shapes must broadcast to. By default it is the least such."""
    sizes = promotion.broadcast_shapes(*parameters) if shape is None else to_shape(shape)
    if promotion.broadcast_shapes(sizes, *parameters) != sizes:
        raise ShapeError(
            f"{name} cannot draw the shape {sizes} from parameters of shapes {', '.join(map(str, parameters))}.",
            "The parameters must broadcast to the shape.",
        )
    return sizes


def float_parameters(
    name: str, shape: ShapeLike | None, dtype: DTypeLike, *parameters: ArrayLike
) -> tuple[Shape, DType, list[Array]]:
    """The shape and the dtype to draw, and the parameters in that dtype."""
    dtype = float_dtype(name, dtype)
    arrays = [promotion.cast(parameter, dtype) for parameter in parameters]
    return sample_shape(name, shape, *(array.shape for array in arrays)), dtype, arrays


@cache
def _float_format(dtype: DType) -> tuple[DType, DType, int, int]:
    """The dtype of the bits to draw, that of the float's bits, how many drawn bits are spare, and the bits of 1."""
    fraction, word = int(dtypes.float_info(dtype).nmant), dtypes.unsigned(dtype)
    drawn = dtypes.UINT8 if fraction < 8 else word
    return drawn, word, 8 * drawn.itemsize - fraction, int(np.ones((), dtype).view(word))


def unit_interval(draw: Callable[[DType], Array], dtype: DType) -> Array:
    """Random bits as the fraction of a float between 1 and 2, less 1."""
    drawn, word, spare, one = _float_format(dtype)
    bits = _SHIFT(elementwise.convert(draw(drawn), word), scalar(spare, word))
    return elementwise.sub(elementwise.Bitcast(dtype)(_OR(bits, scalar(one, word))), scalar(1, dtype))


def normal_from_unit(unit: Array) -> Array:
    """The normal quantile of a uniform value, which is first moved off 0."""
    low = float(dtypes.float_info(unit.dtype).epsneg) - 1
    return _ERF_INV(unit * 2 + low) * math.sqrt(2)


def _unit(key: ArrayLike, shape: Shape, dtype: DType) -> Array:
    return unit_interval(lambda drawn: random_bits(key, shape, drawn), dtype)


def uniform(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: DTypeLike = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
    *,
    out_sharding: Any = None,
) -> Array:
    """Values spread evenly from `minval` up to `maxval`."""
    reject("uniform", out_sharding=out_sharding)
    dtype = float_dtype("uniform", dtype)
    if known_number(minval) == 0 and known_number(maxval) == 1:
        return _unit(key, () if shape is None else to_shape(shape), dtype)
    shape, dtype, (low, high) = float_parameters("uniform", shape, dtype, minval, maxval)
    unit = _unit(key, shape, dtype)
    return fnp.maximum(low, unit * (high - low) + low)


def _open_interval(key: ArrayLike, shape: ShapeLike, dtype: DType, low: int) -> Array:
    """Uniform values between -1 or 0 and 1, without either end."""
    limits = dtypes.float_info(dtype)
    return uniform(key, shape, dtype, float(limits.epsneg) - 1 if low else float(limits.tiny), 1.0)


def normal(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Normal values with mean 0 and deviation 1. Complex ones share that variance between their two parts."""
    reject("normal", out_sharding=out_sharding)
    if dtype is not None and dtypes.kind(dtypes.canonical(dtype)) == "c":
        part = dtypes.float_info(dtypes.canonical(dtype)).dtype
        real, imaginary = (normal(each, shape, part) for each in split(key))
        return (real + 1j * imaginary) / math.sqrt(2)
    return normal_from_unit(_unit(key, to_shape(shape), float_dtype("normal", dtype)))


def truncated_normal(
    key: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Standard normal values, given that they lie strictly between `lower` and `upper`."""
    reject("truncated_normal", out_sharding=out_sharding)
    shape, dtype, (low, high) = float_parameters("truncated_normal", shape, dtype, lower, upper)
    shares = uniform(key, shape, dtype, maths.Erf()(low / math.sqrt(2)), maths.Erf()(high / math.sqrt(2)))
    least = fnp.nextafter(elementwise.stop_gradient(low), math.inf)
    greatest = fnp.nextafter(elementwise.stop_gradient(high), -math.inf)
    return fnp.clip(math.sqrt(2) * maths.ErfInv()(shares), least, greatest)  # Rounding could reach a bound.


def gumbel(
    key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, mode: str | None = None, *, out_sharding: Any = None
) -> Array:
    """Standard Gumbel values. The mode "high" draws twice the bits, to reach further into the upper tail."""
    reject("gumbel", out_sharding=out_sharding)
    check_choice("the mode", mode, (None, "low", "high"))
    dtype = float_dtype("gumbel", dtype)
    if mode != "high":
        return -fnp.log(-fnp.log(_open_interval(key, shape, dtype, 0)))
    coarse, fine = uniform(key, (2, *to_shape(shape)), dtype)
    limits = dtypes.float_info(dtype)
    share = fnp.where(coarse >= 0.5, coarse, coarse + float(limits.eps) * fine + float(limits.tiny))
    return -fnp.log(-fnp.log1p(-share))


def exponential(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Exponential values with mean 1."""
    reject("exponential", out_sharding=out_sharding)
    return -fnp.log1p(-uniform(key, shape, float_dtype("exponential", dtype)))


def laplace(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Values with the density `exp(-|x|) / 2`."""
    reject("laplace", out_sharding=out_sharding)
    share = _open_interval(key, shape, float_dtype("laplace", dtype), -1)
    return fnp.sign(share) * fnp.log1p(-abs(share))


def logistic(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Values whose distribution function is the sigmoid."""
    reject("logistic", out_sharding=out_sharding)
    share = _open_interval(key, shape, float_dtype("logistic", dtype), 0)
    return fnp.log(share) - fnp.log1p(-share)


def cauchy(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Values with the density `1 / (pi * (1 + x * x))`."""
    reject("cauchy", out_sharding=out_sharding)
    dtype = float_dtype("cauchy", dtype)
    return fnp.tan(math.pi * (uniform(key, shape, dtype, float(dtypes.float_info(dtype).eps), 1.0) - 0.5))
