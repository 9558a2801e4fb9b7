"""The logarithm of the gamma function and its derivative.

Both move the argument up by the recurrence Γ(z + 1) = z Γ(z) until Stirling's series converges fast, and take
negative arguments through the reflection Γ(x) Γ(1 - x) = π / sin(πx). Terms cancel near the zeros, so float32 works
in float64 lanes.
"""

import math

from fjax.backends.cpu.builder import F32, F64, Value
from fjax.backends.cpu.maths import libm
from fjax.backends.cpu.maths.basic import absolute, fma, polynomial, round_even
from fjax.backends.cpu.maths.logarithm import log
from fjax.backends.cpu.maths.trigonometric import sine_and_cosine
from fjax.backends.cpu.target import Target
from fjax.compiler.primitives.gamma import BERNOULLI

_BERNOULLI = BERNOULLI[:7]
# How far to move the argument up. With the terms above, the series are then good to 1e-12 and 5e-17.
_STEPS = {32: 6, 64: 10}


def _reflect(x: Value, target: Target) -> tuple[Value, Value]:
    """The non-negative argument that stands for x, and πx reduced exactly to at most π/2 in size."""
    return (x < 0).select(1 - x, x), (x - round_even(x, target)) * math.pi


def lgamma(x: Value, target: Target) -> Value:
    if x.type.bits == 64:
        return libm.each_lane("lgamma_r", x)
    wide = x.to(F64)
    negative = wide < 0
    argument, angle = _reflect(wide, target)
    skipped = argument  # Six factors of float32 size cannot overflow float64.
    for step in range(1, _STEPS[32]):
        skipped = skipped * (argument + step)
    sine, _ = sine_and_cosine(angle, target)
    skipped = negative.select(skipped * math.pi / absolute(sine), skipped)

    moved = argument + _STEPS[32]
    inverse = 1 / moved
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    series = fma(inverse, polynomial(inverse * inverse, terms, target), math.log(2 * math.pi) / 2, target)
    total = fma(moved - 0.5, log(moved, target), series - moved, target) - log(skipped, target)

    result = negative.select(-total, total).to(F32)
    return absolute(x).eq(math.inf).select(math.inf, (x.eq(1) | x.eq(2)).select(0, result))


def digamma(x: Value, target: Target) -> Value:
    wide, steps = x.to(F64), _STEPS[x.type.bits]
    argument, angle = _reflect(wide, target)
    moved = argument + steps
    inverse = 1 / moved
    terms = [number / (2 * k) for k, number in enumerate(_BERNOULLI, 1)]
    series = inverse * fma(inverse, polynomial(inverse * inverse, terms, target), 0.5, target)
    total = log(moved, target) - series
    for step in reversed(range(steps)):  # In this order, each partial result is the digamma of a smaller argument.
        total = total - 1 / (argument + step)

    sine, cosine = sine_and_cosine(angle, target)
    total = (wide < 0).select(total - math.pi * cosine / sine, total)
    # The two sides of a pole disagree in sign, so it has no value.
    return ((wide <= 0) & angle.eq(0)).select(math.nan, total).to(x.type)
