"""What the routines that walk along rows share: loops over vectors, and numbers as integers in the same order."""

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np

from fjax.backends.cpu.access import first_lanes
from fjax.backends.cpu.builder import I64, Function, Type, Value
from fjax.compiler import dtypes
from fjax.compiler.dtypes import DType


def vector_steps(function: Function, count: Value | int, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Covers `count` elements. Yields where a vector starts, and its mask, in a loop and then for any tail."""
    whole = count & -lanes
    if not isinstance(whole, int) or whole:
        with function.loop(0, whole, lanes) as start:
            yield start, None
    if not isinstance(count, int) or count % lanes:
        left = function.coerce(count & (lanes - 1), I64)
        with nullcontext() if isinstance(count, int) else function.when(left.ne(0)):  # Scratch is used unmasked.
            yield function.coerce(whole, I64), first_lanes(left, lanes)


def bits_type(dtype: DType) -> Type:
    return Type("u", 8 * dtype.itemsize)


def ordered(bits: Value, dtype: DType, by_bits: bool = False) -> Value:
    """Unsigned integers that are in the order of the numbers with these bits. `Sort` explains `by_bits`."""
    sign, kind = 1 << (bits.type.bits - 1), dtypes.kind(dtype)
    if kind == "b":  # A C caller's true may be any byte but 0.
        return bits.ne(0).to(bits.type)
    if kind != "f":
        return bits ^ sign if kind == "i" else bits
    is_negative = bits >= sign
    if by_bits:
        return is_negative.select(~bits, bits | sign)
    magnitude, infinity = bits & (sign - 1), int(np.array(np.inf, dtype).view(dtypes.unsigned(dtype)))
    return (magnitude > infinity).select(-1, is_negative.select(sign - magnitude, magnitude | sign))
