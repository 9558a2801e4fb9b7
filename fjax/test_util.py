"""Checks derivatives, such as custom ones, against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fjax
import fjax.numpy as jnp
from fjax._namespaces import explain_missing_names
from fjax._operands import check_choice

__all__ = ["check_grads"]


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(np.asarray(x, complex).ravel() for x in fjax.tree.leaves(tree))])


def _direction(tree: Any, rng: np.random.Generator) -> Any:
    def draw(x: fjax.Array) -> fjax.Array:
        real, imaginary = rng.standard_normal((2, *np.shape(x)))
        return jnp.asarray(real + 1j * imaginary if jnp.iscomplexobj(x) else real, x.dtype)

    return fjax.tree.map(draw, tree)


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Raises AssertionError unless each derivative of `f` up to `order`, in each mode, matches a central difference.

    It tries one random direction, with a step of `eps`. The defaults suit the precision of the arguments.
    """
    for mode in modes:
        check_choice("a mode", mode, ("fwd", "rev"))
    if order < 1:
        return
    rng, point = np.random.default_rng(0), fjax.tree.map(jnp.asarray, tuple(args))
    rounding = max(float(jnp.finfo(x.dtype).eps) for x in fjax.tree.leaves(point))
    step = rounding ** (1 / 3) / 4 if eps is None else eps  # Balances the errors of rounding and of truncation.
    tolerance = max(1e-5, 80 * rounding ** (2 / 3))  # 2e-3 for float32.
    tangent = _direction(point, rng)
    moved = lambda distance: _flat(f(*fjax.tree.map(lambda x, t: x + distance * t, point, tangent)))
    difference = (moved(step) - moved(-step)) / (2 * step)

    def compare(got: Any, wanted: Any, what: str) -> None:
        relative, absolute = (tolerance if limit is None else limit for limit in (rtol, atol))
        np.testing.assert_allclose(got, wanted, relative, absolute, err_msg=f"{what} differs from a finite difference")

    if "fwd" in modes:
        push = lambda *point: fjax.jvp(f, point, tangent)[1]
        compare(_flat(push(*point)), difference, "the forward-mode derivative")
        check_grads(push, point, order - 1, modes, atol, rtol, eps)
    if "rev" in modes:
        cotangent = _direction(fjax.tree.map(jnp.asarray, f(*point)), rng)
        pull = lambda *point: fjax.vjp(f, *point)[1](cotangent)
        along = (_flat(pull(*point)) @ _flat(tangent)).real
        compare(along, (_flat(cotangent) @ difference).real, "the reverse-mode derivative")
        check_grads(pull, point, order - 1, modes, atol, rtol, eps)


explain_missing_names(__name__)
