"""The `init` and `update` protocol, and what all its implementations share."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

import fjax.numpy as jnp
import fjax.tree as tree
from fjax._api.arguments import signature_of
from fjax._base.operands import DTypeLike
from fjax._kit.conventions import path_text, widened
from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError, DTypeError, ShapeError, StructureError
from fjax.compiler.primitives.elementwise import convert

__all__ = ["GradientTransformation", "apply_updates", "chain"]

Scalar = float | Array  # An array may be traced, as when `vmap` sweeps over rates.
Update = Callable[..., tuple[Any, Any]]


class Transformation(Protocol):
    """Ours or Optax's."""

    @property
    def init(self) -> Callable[[Any], Any]: ...

    @property
    def update(self) -> Update: ...


class GradientTransformation(NamedTuple):
    """A pair of pure functions: `init(params)` gives a state, and `update(gradients, state, params)` gives the updates
    and the next state."""

    init: Callable[[Any], Any]
    update: Update


def chain(*args: Transformation) -> GradientTransformation:
    """Applies transformations in turn, as in `chain(clip_by_global_norm(1.0), adam(1e-3))`. The state is a tuple of
    theirs. Further keyword arguments of `update` reach those that take any."""
    steps = [update_of(each, "chain") for each in args]

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if not isinstance(state, tuple | list) or len(state) != len(steps):
            raise _foreign(state, f"an optimiser of {len(steps)} parts")
        following = []
        for step, own in zip(steps, state):
            updates, own = step(updates, own, params, **extra)
            following.append(own)
        return updates, tuple(following)

    return GradientTransformation(lambda params: tuple(each.init(params) for each in args), update)


def check_state(state: Any, kind: type) -> None:
    if not isinstance(state, kind):
        raise _foreign(state, f"an optimiser that keeps a {kind.__name__}")


def _foreign(state: Any, optimizer: str) -> StructureError:
    return StructureError(
        f"{optimizer} cannot continue from the state {state!r:.60}.",
        "Call `update(gradients, state, params)` with a state from this optimiser's own `init`. "
        "To restore one from a checkpoint, pass such a state in `like`.",
    )


def update_of(transformation: Transformation, where: str) -> Update:
    """Its `update`, which ignores further keyword arguments unless it was written to take them."""
    if not all(callable(getattr(transformation, name, None)) for name in ("init", "update")):
        raise ArgumentError(
            f"{where} needs something with `init` and `update`, and got {transformation!r:.60}.",
            "Pass an optimiser such as `adam(1e-3)`, called with its arguments, and not in a list.",
        )
    signature = signature_of(transformation.update)
    if signature and any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        return transformation.update
    return lambda updates, state, params=None, **_: transformation.update(updates, state, params)


def apply_updates(params: Any, updates: Any) -> Any:
    """The parameters plus their updates, each with the type that it had. An update of None leaves its parameter be."""

    def moved(path: Any, parameter: Any, update: Any) -> Any:
        if parameter is None or update is None:
            return parameter
        old = jnp.asarray(parameter)
        check_fits(path, update, old, "parameter")
        return _as_type_of(old, old + update)

    return tree.map_with_path(moved, params, updates, is_leaf=is_none)


def check_fits(path: Any, update: Any, held: Any, role: str) -> None:
    """Broadcasting would quietly change a shape, or give many elements one gradient."""
    if jnp.shape(update) != jnp.shape(held):
        raise ShapeError(
            f"the update for `{path_text(path)}` has the shape {jnp.shape(update)}, and its {role} {jnp.shape(held)}.",
            "Use the gradients of the parameters that the optimiser was initialised with.",
        )


def _as_type_of(old: Array, new: Any) -> Array:
    """A weak type is kept too, or a jitted step would be compiled again for its own results."""
    return convert(jnp.asarray(new), old.dtype, old.weak_type)


def choose(condition: Array, new: Any, old: Any) -> Any:
    """One of two pytrees, with the types of the old one. Nothing of the other gets through, not even a NaN."""
    return tree.map(lambda x, y: y if x is y else _as_type_of(jnp.asarray(y), jnp.where(condition, x, y)), new, old)


def is_none(value: Any) -> bool:
    return value is None


def squared_magnitude(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def no_change(update: Any) -> Array:
    """Negative zeros, since adding positive ones would turn a parameter of -0.0 into 0.0."""
    return -jnp.zeros_like(update)


def moments_for(params: Any, value: Scalar = 0.0, dtype: DTypeLike = None, *, real: bool = False) -> Any:
    """A new array for each parameter, of `dtype` or else of at least float32."""

    def moment(path: Any, parameter: Any) -> Array:
        own = jnp.result_type(parameter)
        if not dtypes.is_inexact(own):
            raise DTypeError(
                f"the parameter `{path_text(path)}` has the dtype {own}, and so cannot be trained.",
                "Make it a float, or leave it out with `partition` or `train_only`.",
            )
        wide = dtypes.FLOAT32 if own.itemsize < 4 else np.finfo(own).dtype if real else own
        return jnp.full_like(parameter, value, wide if dtype is None else dtype)

    return tree.map_with_path(moment, params)


def advanced(moments: Any, gradients: Any, rule: Callable[[Array, Array], Array]) -> Any:
    """`rule(moment, gradient)` for each pair, computed in at least float32."""

    def advance(path: Any, moment: Any, gradient: Any) -> Array:
        check_fits(path, gradient, moment, "state")
        return rule(widened(moment), widened(gradient))

    return tree.map_with_path(advance, moments, gradients)


def stored(new: Any, old: Any) -> Any:
    """The new leaves of a state, in the dtypes of the old."""
    return tree.map(lambda x, held: convert(jnp.asarray(x), held.dtype), new, old)


def first_count() -> Array:
    return jnp.zeros((), jnp.int32)


def incremented(count: Array) -> Array:
    """It saturates at the largest int32, instead of wrapping round to the start of a schedule."""
    return jnp.minimum(count, 2**31 - 2) + 1


def check_range(where: str, low: float, high: float = math.inf, advice: str = "", **settings: Any) -> None:
    """Arrays may be traced, so only their shapes are checked."""
    for name, value in settings.items():
        is_scalar_array = isinstance(value, Array | np.ndarray) and not value.shape
        if not is_scalar_array and not (isinstance(value, Real) and low <= float(value) <= high):
            bounds = f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}" * (low > -math.inf)
            raise ArgumentError(f"`{name}` of {where} must be a number{bounds}, and is {value!r:.60}.", advice)
