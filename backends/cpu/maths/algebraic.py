"""Powers, cube roots and remainders. Float32 works in float64 lanes, so results that it can hold come out exact."""

import math

from fjax.backends.cpu.builder import F32, F64, Value
from fjax.backends.cpu.maths import libm
from fjax.backends.cpu.maths.basic import absolute, copy_sign, floor, fma, round_even
from fjax.backends.cpu.maths.exponential import narrow_exp2
from fjax.backends.cpu.maths.logarithm import wide_log2
from fjax.backends.cpu.target import Target

# Up to here, a quotient of float32s rounded to float64 has the right integer part, whose product with the divisor
# is exact.
_EXACT_QUOTIENT_LIMIT = 2.0**27


def power(x: Value, y: Value, target: Target) -> Value:
    if x.type.bits == 64:
        return libm.each_lane("pow", x, y)
    size = absolute(x)
    result = narrow_exp2(wide_log2(size, target) * y.to(F64), target)
    # A base of size 1 or an exponent of 0 gives a result of size 1, even beside an infinity or a NaN.
    result = (size.eq(1) | y.eq(0)).select(1, result)
    half = y * 0.5
    is_whole = round_even(y, target).eq(y)
    is_odd = is_whole & round_even(half, target).ne(half)
    result = is_odd.select(copy_sign(result, x), result)
    return ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)


def cbrt(x: Value, target: Target) -> Value:
    if x.type.bits == 64:
        return libm.each_lane("cbrt", x)
    return copy_sign(narrow_exp2(wide_log2(absolute(x), target) * (1 / 3), target), x)


def remainder(x: Value, y: Value, target: Target) -> Value:
    """C's fmod: exact, with the sign of x."""
    if x.type.bits == 64:
        return libm.each_lane("fmod", x, y)
    size, step = absolute(x), absolute(y)
    dividend, divisor = size.to(F64), step.to(F64)
    quotient = dividend / divisor
    rest = copy_sign(fma(floor(quotient, target), -divisor, dividend, target).to(F32), x)
    # The first case covers an infinite divisor. A zero divisor has given NaN by itself, so it stays off the cold path.
    usual = (size < step).select(x, rest)
    return libm.where_rare((size > step * _EXACT_QUOTIENT_LIMIT) & (step > 0), usual, "fmod", x, y)
