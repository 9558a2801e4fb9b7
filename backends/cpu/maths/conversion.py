"""Conversions that LLVM would leave undefined, take a lane at a time, or hand to a runtime library."""

import math

from fjax.backends.cpu.builder import F16, F32, I32, U16, U32, Type, Value
from fjax.backends.cpu.maths.basic import FRACTION_BITS, absolute, at_most, clamp, copy_sign, from_bits
from fjax.backends.cpu.target import Target

_LEAST_NORMAL_FLOAT16, _GREATEST_FLOAT16 = 2.0**-14, 65504.0
_REBIAS = (127 - 15) << 23  # The difference between the two exponent biases, in float32's exponent field.
_EXTRA_BITS = 13  # The bits of fraction that float32 has beyond float16.
_EXPONENT_FIELD, _QUIET_BIT = 0x7F800000, 0x00400000


def _encoding(x: Value) -> Value:
    return x.bitcast(U32.of(x.type.lanes))


def saturate(x: Value, integer: Type, target: Target) -> Value:
    """A float rounded towards zero into an integer type's range, with NaN as 0."""
    type = integer.of(x.type.lanes)
    signed = type.kind == "i"
    if not target.is_x86 and type.bits == x.type.bits:  # Elsewhere, LLVM takes this intrinsic a lane at a time.
        return x.function.call(f"llvm.fpto{'s' if signed else 'u'}i.sat.{type.suffix}.{x.type.suffix}", type, x)
    beyond = 1 << (type.bits - signed)
    gap = max(beyond >> (FRACTION_BITS[x.type.bits] + 1), 1)  # To the greatest whole float below it.
    if signed:
        bounded = clamp(x.eq(x).select(x, 0), -beyond, beyond - gap, target)
    else:
        bounded = at_most((x > 0).select(x, 0), beyond - gap, target)
    whole = (bounded.to(I32) if type.bits < 32 else bounded).to(type)
    return whole if gap == 1 else (x >= beyond).select(beyond - 1, whole)


def _round_upper_half(x: Value) -> Value:
    """The encoding of x, with its upper half rounded to nearest even and its lower half meaningless."""
    bits = _encoding(x)
    rounded = bits + ((bits >> 16) & 1) + 0x7FFF
    # A carry or a cut could turn a NaN into something else. One that fits already keeps every bit.
    return (x.ne(x) & (bits & 0xFFFF).ne(0)).select(bits | _QUIET_BIT, rounded)


def round_to_bfloat16(x: Value) -> Value:
    return from_bits(_round_upper_half(x) & 0xFFFF0000)


def encode_bfloat16(x: Value) -> Value:
    return (_round_upper_half(x) >> 16).to(U16)


def decode_bfloat16(stored: Value) -> Value:
    return from_bits(stored.to(U32) << 16)


def _has_float16(target: Target) -> bool:
    return not target.is_x86 or target.has("f16c")


def round_to_float16(x: Value, target: Target) -> Value:
    if _has_float16(target):
        return x.to(F16).to(F32)
    # Adding a power of two 13 bits above x pushes the extra bits out, and the adder rounds to nearest even.
    leading_bit = from_bits(_encoding(x) & _EXPONENT_FIELD)
    offset = clamp(leading_bit, _LEAST_NORMAL_FLOAT16, 2.0**16, target) * 2.0**_EXTRA_BITS
    size = absolute(x) + offset - offset
    return copy_sign((size > _GREATEST_FLOAT16).select(math.inf, size), x)


def encode_float16(x: Value, target: Target) -> Value:
    if _has_float16(target):
        return x.to(F16).bitcast(U16.of(x.type.lanes))
    size = absolute(round_to_float16(x, target))
    normal = (_encoding(size) - _REBIAS) >> _EXTRA_BITS
    denormal = _encoding(size + 0.5)  # Float32's spacing at 1/2 is that of float16's denormals.
    unbounded = _encoding(size) >> _EXTRA_BITS
    code = (size < _LEAST_NORMAL_FLOAT16).select(denormal, (size < math.inf).select(normal, unbounded))
    return ((code & 0x7FFF) | ((_encoding(x) >> 16) & 0x8000)).to(U16)


def decode_float16(stored: Value, target: Target) -> Value:
    if _has_float16(target):
        return stored.bitcast(F16.of(stored.type.lanes)).to(F32)
    wide = stored.to(I32)
    code = wide & 0x7FFF
    moved = code << _EXTRA_BITS
    size = from_bits((code < 0x7C00).select(moved + _REBIAS, moved | _EXPONENT_FIELD))
    # Scaling the moved bits instead would pass through a float32 denormal, which is flushed.
    size = (code < 0x400).select(code.to(F32) * 2.0**-24, size)
    return copy_sign(size, from_bits(wide << 16))
