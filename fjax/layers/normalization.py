"""Batch and layer normalisation. Their statistics are taken in float32 or wider, whatever the input's dtype."""

from collections.abc import Hashable
from dataclasses import KW_ONLY
from numbers import Real

import fjax.lax as lax
import fjax.numpy as fnp
from fjax._base.operands import ArrayLike, DTypeLike, to_axes, to_axis
from fjax._kit.conventions import widened
from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.errors import DTypeError, ShapeError
from fjax.compiler.symbolic.dims import at_most, maximum, product
from fjax.lax.collectives import mean_count
from fjax.layers._checks import check_share, refuse, with_axes
from fjax.layers._weights import Initializer
from fjax.layers.base import Layer, Scope
from fjax.numpy.squares import standardized

__all__ = ["BatchNorm", "LayerNorm"]


def _widened(x: Array) -> Array:
    if dtypes.kind(x.dtype) == "c":
        raise DTypeError(f"it cannot standardise {x.type}.", "Stack its real and imaginary parts as channels.")
    return widened(x)


class _Normalization(Layer):
    _: KW_ONLY
    epsilon: float = 1e-5
    use_scale: bool = True
    use_bias: bool = True
    scale_init: Initializer = "ones"
    bias_init: Initializer = "zeros"
    param_dtype: DTypeLike = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.epsilon, Real) and self.epsilon >= 0):
            raise refuse(self, "epsilon", "Pass a small number that is not negative.")

    def _finish(self, scope: Scope, x: Array, y: Array, axes: tuple[int, ...]) -> Array:
        """Scales and shifts y, which is x standardised, by parameters that run along `axes`."""
        dtype = x.dtype
        shape, others = [x.shape[axis] for axis in axes], [axis for axis in range(x.ndim) if axis not in axes]
        for name, is_used, init, combine in (
            ("scale", self.use_scale, self.scale_init, fnp.multiply),
            ("bias", self.use_bias, self.bias_init, fnp.add),
        ):
            if is_used:
                weights = scope.param(name, shape, init, self.param_dtype)
                y, dtype = combine(y, fnp.expand_dims(weights, others)), fnp.promote_types(dtype, weights.dtype)
        return fnp.asarray(y, dtypes.to_inexact(dtype))


class BatchNorm(_Normalization):
    """Standardises each channel along `axis` over all other axes, and applies a learnt `scale` and `bias`.

    Training uses the batch's statistics, and moves the state's `mean` and (unbiased) `variance` towards them, keeping
    the share `momentum` of the old values. Evaluation uses the state. With `axis_name`, the batch also spans that axis
    of `vmap` or `pmap`.
    """

    _: KW_ONLY
    axis: int = -1
    momentum: float = 0.9
    axis_name: Hashable = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_share(self, "momentum")

    def forward(self, scope: Scope, x: ArrayLike) -> Array:
        x = with_axes(x, "channels")
        axis, wide = to_axis(self.axis, x.ndim), _widened(x)
        others = tuple(each for each in range(x.ndim) if each != axis)
        dtype = fnp.promote_types(self.param_dtype, dtypes.FLOAT32)
        old_mean = scope.state("mean", x.shape[axis], "zeros", dtype)
        old_variance = scope.state("variance", x.shape[axis], "ones", dtype)
        if scope.initializing or not scope.training:  # `init` may see one example, outside the named axis.
            centred = wide - fnp.expand_dims(old_mean, others)
            return self._finish(
                scope, x, centred * lax.rsqrt(fnp.expand_dims(old_variance, others) + self.epsilon), (axis,)
            )

        count = product([x.shape[each] for each in others])
        count = count if self.axis_name is None else mean_count(count, self.axis_name)
        if at_most(count, 1):
            raise ShapeError(
                f"training needs several values for each channel, and the input {x.type} has {count}.",
                "Use a larger batch, drop a short last one, or under `vmap` give the layer an `axis_name`.",
            )
        mean = self._average(wide, others)
        centred = wide - mean
        variance = self._average(centred * centred, others)
        kept, moved = self.momentum, 1 - self.momentum
        scope.update("mean", kept * old_mean + moved * mean.ravel())
        scope.update(
            "variance", kept * old_variance + moved * fnp.divide(count, maximum(count - 1, 1)) * variance.ravel()
        )
        y = standardized(centred, variance, float(self.epsilon), lambda terms: self._average(terms, others))
        return self._finish(scope, x, y, (axis,))

    def _average(self, x: Array, axes: tuple[int, ...]) -> Array:
        mean = fnp.mean(x, axes, keepdims=True)
        return mean if self.axis_name is None else lax.pmean(mean, self.axis_name)


class LayerNorm(_Normalization):
    """Standardises each example over `axis`, which may be several, and applies a learnt `scale` and `bias` along it."""

    _: KW_ONLY
    axis: int | tuple[int, ...] = -1

    def forward(self, scope: Scope, x: ArrayLike) -> Array:
        x = with_axes(x, "features")
        axes, wide = tuple(sorted(to_axes(self.axis, x.ndim))), _widened(x)
        average = lambda terms: fnp.mean(terms, axes, keepdims=True)
        centred = wide - average(wide)
        return self._finish(
            scope, x, standardized(centred, average(centred * centred), float(self.epsilon), average), axes
        )
