"""Determinants, whose first derivative is right for singular matrices too."""

from collections.abc import Sequence
from typing import NamedTuple

import fjax.numpy as jnp
from fjax._linear_systems import as_matrices, solve_factored
from fjax._operands import ArrayLike, check_choice
from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.primitive import Tangents
from fjax.compiler.primitives import views
from fjax.compiler.primitives.complex_parts import is_complex, real
from fjax.compiler.primitives.custom import CustomFunction
from fjax.compiler.primitives.elementwise import stop_gradient
from fjax.compiler.primitives.factorizations import Lu
from fjax.compiler.primitives.matrices import as_column, identity, keep, swap, upper_part

__all__ = ["det", "slogdet"]


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class _Factored(NamedTuple):
    packed: Array
    order: Array
    parity: Array
    diagonal: Array

    @classmethod
    def of(cls, a: Array) -> "_Factored":
        packed, pivots, order = Lu().bind(a)
        swaps = jnp.sum(pivots != views.iota(pivots.shape, pivots.ndim - 1), -1)
        return cls(packed, order, jnp.astype(1 - 2 * (swaps & 1), a.dtype), jnp.diagonal(packed, 0, -2, -1))

    def det(self) -> Array:
        return self.parity * jnp.prod(self.diagonal, -1)

    def slogdet(self) -> list[Array]:
        sign = self.parity * jnp.prod(jnp.sign(self.diagonal), -1)
        is_singular = jnp.any(self.diagonal == 0, -1)
        return [keep(~is_singular, sign), jnp.where(is_singular, -jnp.inf, jnp.sum(jnp.log(abs(self.diagonal)), -1))]

    def inverse(self) -> Array:
        return solve_factored(self.packed, self.order, identity(self.packed.shape, self.packed.dtype))

    def nudged(self) -> "_Factored":
        """Zero pivots become a rounding error. Determinant times inverse is then the adjugate (Stewart, 1998)."""
        scale = jnp.max(abs(stop_gradient(upper_part(self.packed))), (-2, -1), initial=0)[..., None]
        epsilon = float(dtypes.float_info(scale.dtype).eps)
        nudge = jnp.where(self.diagonal == 0, jnp.where(scale == 0, epsilon, scale) * epsilon, 0)
        packed = self.packed + as_column(nudge) * identity(self.packed.shape, self.packed.dtype)
        return self._replace(packed=packed, diagonal=self.diagonal + nudge)


def _trace_with(matrix: Array, tangent: Array | None) -> Array:
    assert tangent is not None
    return jnp.sum(swap(matrix) * tangent, (-2, -1))


def _det_rule(primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
    factored = _Factored.of(*primals)
    nudged = factored.nudged()
    return [factored.det()], [_trace_with(nudged.det()[..., None, None] * nudged.inverse(), *tangents)]


def _slogdet_rule(primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
    factored = _Factored.of(*primals)
    (sign, logarithm), change = factored.slogdet(), _trace_with(factored.inverse(), *tangents)
    return [sign, logarithm], [(change - real(change)) * sign if is_complex(sign) else None, real(change)]


_det = CustomFunction(lambda a: [_Factored.of(a).det()], _det_rule)
_slogdet = CustomFunction(lambda a: _Factored.of(a).slogdet(), _slogdet_rule)


def det(a: ArrayLike) -> Array:
    """The determinant."""
    a = as_matrices("det", a, square=True)
    if a.shape[-1] not in (2, 3):
        return _det(a)[0]
    # A polynomial fuses with its neighbours, and has every derivative everywhere.
    x = [jnp.unstack(row, axis=-1) for row in jnp.unstack(a, axis=-2)]
    minor = lambda i, j: x[-2][i] * x[-1][j] - x[-2][j] * x[-1][i]
    return minor(0, 1) if len(x) == 2 else x[0][0] * minor(1, 2) - x[0][1] * minor(0, 2) + x[0][2] * minor(0, 1)


def slogdet(a: ArrayLike, *, method: str | None = None) -> SlogdetResult:
    """The determinant's sign and the logarithm of its magnitude, which does not overflow. `method` is a hint."""
    check_choice("method", method, (None, "lu", "qr"))
    return SlogdetResult(*_slogdet(as_matrices("slogdet", a, square=True)))
