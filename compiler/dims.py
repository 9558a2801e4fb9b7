"""Dimensions: integers, or canonical polynomials over symbols such as a batch size. Every symbol is at least 1."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from fjax.compiler.errors import ShapeError

SIZE_HINT = 128  # What cost models take a symbol to be: a typical batch size or sequence length.

Monomial = tuple[str, ...]  # Sorted symbols, repeated for powers.


@dataclass(frozen=True)
class Polynomial:
    """A dimension that is not a constant. Equal polynomials have equal terms."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Polynomial):
            return NotImplemented
        return _from_terms([*self.terms, *terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Polynomial):
            return NotImplemented
        return _from_terms((tuple(sorted(m + n)), a * b) for m, a in self.terms for n, b in terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        remainder = dict(self.terms).get((), 0) % other if isinstance(other, int) else 0
        quotient = divide_exactly(self - remainder, other)
        if quotient is None:
            raise ShapeError(f"the size {self} is not known to divide by {other}.", "Declare it as a multiple.")
        return quotient

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __ge__(self, other: Dim) -> bool:
        if at_most(other, self):
            return True
        if at_most(self + 1, other):
            return False
        raise ShapeError(f"cannot tell whether the size {self} is at least {other}.", "Use a fixed size here.")

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __repr__(self) -> str:
        products = ["*".join([str(c)] * (c != 1 or not m) + list(m)) for m, c in reversed(self.terms)]
        return "+".join(products).replace("+-", "-").replace("-1*", "-")


Dim: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Polynomial:
    return Polynomial((((name,), 1),))


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Polynomial) else (((), dim),)


def _from_terms(pairs: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in pairs:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = tuple(sorted((m, c) for m, c in total.items() if c))
    return Polynomial(kept) if any(m for m, _ in kept) else total.get((), 0)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def row_major_strides(shape: Iterable[Dim]) -> Shape:
    strides: list[Dim] = [1]
    for dim in reversed(list(shape)):
        strides.append(strides[-1] * dim)
    return tuple(reversed(strides[:-1]))


def divide_exactly(dim: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if there is provably no remainder."""
    if isinstance(dim, int) and isinstance(divisor, int):
        return dim // divisor if divisor and dim % divisor == 0 else None
    leading: Callable[[tuple[Monomial, int]], object] = lambda term: (len(term[0]), term[0])
    symbols, scale = max(terms(divisor), key=leading)  # type: ignore[arg-type]
    quotient: Dim = 0
    while dim != 0:
        monomial, coefficient = max(terms(dim), key=leading)  # type: ignore[arg-type]
        if not scale or coefficient % scale or any(monomial.count(s) < symbols.count(s) for s in symbols):
            return None
        rest = list(monomial)
        for name in symbols:
            rest.remove(name)
        step = _from_terms([(tuple(rest), coefficient // scale)])
        quotient, dim = quotient + step, dim - step * divisor
    return quotient


def at_most(low: Dim, high: Dim) -> bool:
    """Whether `low <= high` for every value of the symbols."""
    if isinstance(low, int) and isinstance(high, int):
        return low <= high
    # With each symbol written as 1 + (something not negative), no coefficient of the difference may be negative.
    shifted: Dim = 0
    for monomial, coefficient in terms(high - low):
        shifted = shifted + coefficient * product(symbol(name) + 1 for name in monomial)
    return all(coefficient >= 0 for _, coefficient in terms(shifted))


def upper_bound(a: Dim, b: Dim) -> Dim:
    """A dimension that is at least both: their maximum, where that can be told."""
    if at_most(a, b) or at_most(b, a):
        return b if at_most(a, b) else a
    first, second = dict(terms(a)), dict(terms(b))
    return _from_terms((m, max(first.get(m, 0), second.get(m, 0))) for m in first | second)


def symbols_in(dim: Dim) -> set[str]:
    return {name for monomial, _ in terms(dim) for name in monomial}


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    total = 0
    for monomial, coefficient in dim.terms:
        for name in monomial:
            coefficient *= sizes[name]
        total += coefficient
    return total


def estimate(dim: Dim) -> int:
    """A plausible value, for cost models only."""
    return dim if isinstance(dim, int) else evaluate(dim, dict.fromkeys(symbols_in(dim), SIZE_HINT))


def static(shape: Iterable[Dim]) -> tuple[int, ...]:
    """A shape whose sizes must be known, because an array is about to be made with it."""
    sizes = tuple(shape)
    if not all(isinstance(dim, int) for dim in sizes):
        raise ShapeError(f"the shape {sizes} is symbolic, and this needs its sizes.", "Use a fixed size here.")
    return sizes  # type: ignore[return-value]
