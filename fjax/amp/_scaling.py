"""Dynamic loss scaling, which keeps cotangents within float16's range."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import fjax.numpy as jnp
import fjax.tree as tree
from fjax._api.arguments import Function, check_callable
from fjax._api.autodiff.gradients import value_and_grad
from fjax._kit.conventions import to_count, widened
from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError
from fjax.optim._protocol import Transformation, apply_updates, check_range, choose, incremented, update_of
from fjax.tree_util import register_dataclass

_STATIC = {"static": True}
_WIDEST = 2.0**126  # A scale and its inverse are both normal float32 numbers.


def all_finite(values: Any) -> Array:
    """Whether a pytree holds no infinity and no NaN, as a boolean scalar."""
    arrays = [x for x in map(jnp.asarray, tree.leaves(values)) if dtypes.is_inexact(x.dtype)]
    return functools.reduce(operator.and_, [jnp.isfinite(x).all() for x in arrays], jnp.asarray(True))


@register_dataclass
@dataclass(frozen=True)
class LossScale:
    """The pytree from `loss_scale`: the present `scale`, its `finite_steps` so far, and all `skipped_steps`."""

    scale: Array
    finite_steps: Array
    skipped_steps: Array
    growth_interval: int = field(metadata=_STATIC)
    factor: float = field(metadata=_STATIC)
    min_scale: float = field(metadata=_STATIC)
    max_scale: float = field(metadata=_STATIC)

    def scaled(self, loss: Any) -> Array:
        """The loss times the scale, in float32 or wider."""
        return widened(loss) * self.scale

    def unscaled(self, gradients: Any) -> Any:
        """The gradients of a scaled loss, divided by the scale, in float32 or wider."""
        inverse = 1 / self.scale
        return tree.map(lambda gradient: widened(gradient) * inverse, gradients)

    def value_and_grad(self, function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
        """As `fjax.value_and_grad`, with the backward pass run at this scale. Neither result is left scaled."""
        check_callable(function, "value_and_grad")

        @functools.wraps(function, updated=())
        def scaled_function(*args: Any, **kwargs: Any) -> tuple[Array, Any]:
            result = function(*args, **kwargs)
            if has_aux != isinstance(result, tuple | list) or (has_aux and len(result) != 2):
                raise ArgumentError(
                    f"with has_aux={has_aux}, the function to scale cannot return {result!r:.80}.",
                    "Return the loss alone, or pass `has_aux=True` and return a pair of the loss and the rest.",
                )
            return self.scaled(result[0] if has_aux else result), result

        def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            (_, result), gradients = value_and_grad(scaled_function, argnums, has_aux=True)(*args, **kwargs)
            return result, self.unscaled(gradients)

        return differentiated

    def adjusted(self, is_finite: Array | bool) -> LossScale:
        """The scale for the next step, given whether this one's gradients were finite."""
        streak = jnp.where(is_finite, self.finite_steps + 1, 0)
        grows = streak >= self.growth_interval
        scale = jnp.where(is_finite, jnp.where(grows, self.scale * self.factor, self.scale), self.scale / self.factor)
        return replace(
            self,
            scale=jnp.clip(scale, self.min_scale, self.max_scale),
            finite_steps=jnp.where(grows, 0, streak),
            skipped_steps=jnp.where(is_finite, self.skipped_steps, incremented(self.skipped_steps)),
        )

    def step(
        self, optimizer: Transformation, gradients: Any, state: Any, params: Any, **extra: Any
    ) -> tuple[Any, Any, LossScale]:
        """The next parameters, optimiser state and scale. If an unscaled gradient is not finite, the first two stay."""
        updates, following = update_of(optimizer, "LossScale.step")(gradients, state, params, **extra)
        is_finite = all_finite(gradients)
        params, state = choose(is_finite, (apply_updates(params, updates), following), (params, state))
        return params, state, self.adjusted(is_finite)


def loss_scale(
    initial: float = 2.0**15,
    *,
    growth_interval: int = 2000,
    factor: float = 2.0,
    min_scale: float = 1.0,
    max_scale: float = 2.0**24,
) -> LossScale:
    """A loss scale for float16 training, to pass in and out of the step like the optimiser's state.

    `loss, gradients = scale.value_and_grad(f)(params, ...)` runs the backward pass on the loss times the scale, so that
    small cotangents do not underflow. `params, state, scale = scale.step(optimizer, gradients, state, params)` applies
    them. If any is not finite, it leaves the parameters and all of the state as they were, and divides the scale by
    `factor`. After `growth_interval` finite steps in a row it multiplies the scale by that, always within the bounds.
    The methods `scaled`, `unscaled` and `adjusted` are the parts, for a step of your own.
    """
    check_range("loss_scale", 1 / _WIDEST, _WIDEST, min_scale=min_scale, max_scale=max_scale)
    check_range("loss_scale", min_scale, max_scale, "Change it, or `min_scale` and `max_scale`.", initial=initial)
    check_range("loss_scale", 1, _WIDEST, factor=factor)
    growth_interval = to_count(growth_interval, "`growth_interval` of loss_scale", 1)
    counts = [jnp.zeros((), jnp.int32) for _ in range(2)]  # Two arrays, since a step may be given both to overwrite.
    bounds = float(min_scale), float(max_scale)
    return LossScale(jnp.array(initial, jnp.float32), counts[0], counts[1], growth_interval, float(factor), *bounds)
