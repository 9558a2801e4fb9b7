"""The error function, its complement and its inverse."""

import math

from fjax.backends.cpu.builder import Value
from fjax.backends.cpu.maths import libm
from fjax.backends.cpu.maths.basic import (
    absolute,
    at_most,
    bits_of,
    copy_sign,
    fma,
    from_bits,
    has_fma,
    polynomial,
    square_root,
)
from fjax.backends.cpu.maths.exponential import exp_of_sum, saturating
from fjax.backends.cpu.maths.logarithm import log
from fjax.backends.cpu.target import Target

# -log(erfc(a)) / a - 1 on 0 <= a <= 4, fitted for the relative error of erf: 3.9e-8.
_ERF = (0.12837921, 0.63661635, 0.10281569, -0.01932603, 0.00021262355, 0.0012461678, -0.00037881586, 4.0379728e-05)
# (log((1 + a) erfc(a)) + a²) / u in u = a / (a + 2), on 0 <= a <= 9.3, fitted for the relative error of erfc: 5.6e-9.
_ERFC = (
    -0.25675896, -0.8032107, 0.49440712, -0.05479816, 0.25447956, -0.26032627, 0.22712398, -0.50671226, 0.48299718,
    -0.14963864,
)  # fmt: skip

# erf_inv(x) / x is smooth in w = -log(1 - x²) near the middle, and close to a line in √w in the tails.
_TAIL_START = 5.0
# In w - 2, on 0 <= w <= 5, with relative errors of 4.7e-8 and 5.2e-17.
_MIDDLE = {
    32: (
        1.3772151, 0.24976806, -0.0019677267, -0.0016921427, 0.00021550152, 7.626785e-06, -4.7180447e-06,
        2.8279197e-07, 4.9428632e-08, -6.174064e-09,
    ),
    64: (
        1.3772152115148184, 0.24976806887075081, -0.0019681435417792693, -0.001692148369771155,
        0.00021593778926911968, 7.5815503772492575e-06, -4.874470680721066e-06, 3.1694287881716825e-07,
        6.906213343287962e-08, -1.2896036264612874e-08, -2.563227865075692e-10, 2.939114621219992e-10,
        -2.123492479760304e-11, -4.3274820489814555e-12, 8.447370943396637e-13, 1.625369431225762e-14,
        -1.942627508750939e-14, 1.4135988406253377e-15, 2.51642226572547e-16, -4.6598312303894365e-17,
        9.847292370302801e-19, 1.8474681171105145e-19,
    ),
}  # fmt: skip
# In √w less this centre, from w = 5 to that of the last float below 1, with relative errors of 6.4e-8 and 3.8e-17.
_TAIL_CENTRE = {32: 3.0, 64: 3.75}
_TAIL = {
    32: (
        2.8329768, 1.0016742, 0.009440653, -0.0076225805, 0.005731657, -0.0036740939, 0.0013618261, 0.000101909165,
        -0.0002068089,
    ),
    64: (
        3.5875041872852242, 1.0086776396099644, 0.002054444639947586, -0.0012866869044210183, 0.0005446400144250357,
        -0.0002655766373561139, 0.0001595358323470732, -9.572784725667026e-05, 4.729758465967631e-05,
        -1.6038071237531297e-05, 1.563633973987695e-06, 2.1458726578648015e-06, -1.6164229333056313e-06,
        5.604165162437166e-07, -4.017737572108288e-08, -6.624281339420289e-08, 3.8954884703503e-08,
        -9.674386715928225e-09, -3.952633657493826e-10, 1.2928991276271807e-09, -5.63331791214656e-10,
        1.4099535343141988e-10, -3.586776035873702e-12, -1.9717378481512322e-11, 1.0180946971295844e-11,
        -1.6936494373886435e-12, -4.1406342201833293e-13, 2.4481911073847365e-13, -4.2309491238926835e-14,
        2.204564535814319e-15, 8.287997767454337e-17,
    ),
}  # fmt: skip


def erf(x: Value, target: Target) -> Value:
    """1 - exp(-y) for a polynomial y in |x|: one formula, with no division, that never exceeds 1."""
    if x.type.bits == 64:
        return libm.each_lane("erf", x)
    size = at_most(absolute(x), 4.0, target)
    excess = polynomial(size, _ERF, target)
    # An unfused product would be flushed for the least normal numbers, unless it is scaled up.
    exponent = fma(size, excess, size, target) if has_fma(target) else (size * 8 * excess + size * 8) * 0.125
    return copy_sign(saturating(exponent, 1, target), x)


def erfc(x: Value, target: Target) -> Value:
    if x.type.bits == 64:
        return libm.each_lane("erfc", x)
    size = at_most(absolute(x), 10.5, target)
    mapped = size / (size + 2)
    # exp would magnify the rounding of a² a hundredfold, so square the leading 12 bits exactly and carry the rest.
    leading = from_bits(bits_of(size) & ~0xFFF)
    small = fma(mapped, polynomial(mapped, _ERFC, target), (leading - size) * (leading + size), target)
    result = exp_of_sum(-leading * leading, small, target) / (size + 1)
    return (x < 0).select(2 - result, result)


def erf_inv(x: Value, target: Target) -> Value:
    bits = x.type.bits
    depth = -log((1 - x) * (1 + x), target)
    middle = polynomial(depth - 2, _MIDDLE[bits], target)
    tail = polynomial(square_root(depth) - _TAIL_CENTRE[bits], _TAIL[bits], target)
    return x * depth.eq(math.inf).select(math.inf, (depth < _TAIL_START).select(middle, tail))
