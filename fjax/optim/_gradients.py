"""Clipping and weight decay. Each gradient keeps its dtype."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import fjax.numpy as jnp
import fjax.tree as tree
from fjax._kit.conventions import widened
from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError
from fjax.compiler.primitives.elementwise import add, convert
from fjax.optim._protocol import (
    GradientTransformation,
    Scalar,
    check_range,
    first_count,
    incremented,
    is_none,
)
from fjax.optim._schedules import Rate
from fjax.optim._selection import matching
from fjax.tree_util._mapping import repeat_prefix

__all__ = ["add_decayed_weights", "clip", "clip_by_global_norm", "global_norm"]


class DecayState(NamedTuple):
    count: Array  # type: ignore[assignment]


def _stateless(change: Callable[[Any], Any]) -> GradientTransformation:
    return GradientTransformation(lambda params: (), lambda updates, state, params=None, **_: (change(updates), state))


def global_norm(updates: Any) -> Array:
    """The Euclidean norm of all of a pytree's elements together, in at least float32."""
    found = [dtypes.FLOAT32]

    def squares(leaf: Any) -> Array:
        """In float64, where those of a float32 neither overflow nor underflow."""
        x = jnp.asarray(leaf)
        found.append(dtypes.to_real(x.dtype) if dtypes.is_inexact(x.dtype) else dtypes.FLOAT32)
        parts = [convert(part, dtypes.FLOAT64) for part in ([x.real, x.imag] if jnp.iscomplexobj(x) else [x])]
        return functools.reduce(add, [part * part for part in parts])

    total = sum(squares(leaf).sum() for leaf in tree.leaves(updates))
    return convert(jnp.sqrt(total), max(found, key=lambda dtype: dtype.itemsize))


def clip(max_delta: Scalar) -> GradientTransformation:
    """Limits each element to the range from `-max_delta` to `max_delta`."""
    check_range("clip", 0, max_delta=max_delta)
    limited = lambda x: jnp.clip(x, -max_delta, max_delta).astype(jnp.result_type(x))
    return _stateless(lambda updates: tree.map(limited, updates))


def clip_by_global_norm(max_norm: Scalar) -> GradientTransformation:
    """Shrinks all gradients by one factor where their `global_norm` is above `max_norm`, which keeps the direction."""
    check_range("clip_by_global_norm", 0, max_norm=max_norm)

    def shrunk(updates: Any) -> Any:
        norm = global_norm(updates)
        is_small = norm <= max_norm
        factor = jnp.where(is_small, 1, max_norm / jnp.where(is_small, 1, norm))  # No 0 / 0, even in a derivative.
        return tree.map(lambda x: (widened(x) * factor).astype(jnp.result_type(x)), updates)

    return _stateless(shrunk)


def _flags(mask: Any, params: Any) -> Any:
    """Whether each parameter decays."""
    if any(isinstance(leaf, str) for leaf in tree.leaves(mask)):
        mask = matching(mask)
    flags = True if mask is None else mask(params) if callable(mask) else mask
    if callable(mask) and isinstance(flags, bool) and isinstance(params, Mapping):  # As `"bias" not in params` does.
        raise ArgumentError(
            f"`mask` was called with all the parameters, and gave just {flags}.",
            "Return a pytree of booleans. For a function of one parameter's path, pass `matching(function)`.",
        )
    return tree.structure(params).unflatten(repeat_prefix(flags, params, "`mask`", "the parameters", is_none))


def add_decayed_weights(weight_decay: Rate = 0.0, mask: Any = None) -> GradientTransformation:
    """Adds each parameter, times a number or a schedule, to its gradient. Before an optimiser, that is an L2 penalty.

    `mask` says which parameters decay. It is a pytree of booleans that is a prefix of theirs, a function from them
    to one, or patterns of paths such as "*/kernel", as in `matching`.
    """
    if not callable(weight_decay):
        check_range("add_decayed_weights", -math.inf, weight_decay=weight_decay)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise ArgumentError("weight decay needs the parameters.", "Call `update(gradients, state, params)`.")
        strength = weight_decay(state.count) if callable(weight_decay) else weight_decay

        def decayed(gradient: Any, parameter: Any, decays: Any) -> Any:
            if gradient is None or decays is None or decays is False:
                return gradient
            total = widened(gradient) + strength * widened(parameter)
            return (total if decays is True else jnp.where(decays, total, gradient)).astype(jnp.result_type(gradient))

        following = DecayState(incremented(state.count)) if callable(weight_decay) else state
        return tree.map(decayed, updates, params, _flags(mask, params), is_leaf=is_none), following

    return GradientTransformation(lambda params: DecayState(first_count()) if callable(weight_decay) else (), update)
