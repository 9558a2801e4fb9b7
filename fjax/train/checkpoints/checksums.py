"""CRC-32s of the blocks of a tensor, which let a process check the part that it reads, and that of the whole."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

_POLYNOMIAL = 0xEDB88320  # With the bits reversed, so the highest bit is the constant term.
_ONE = 1 << 31


class CrcBlock(NamedTuple):
    size: int  # In bytes.
    checksum: int


def _product(a: int, b: int) -> int:
    total = 0
    for power in range(32):
        total ^= b * bool(a & _ONE >> power)
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return total


@functools.lru_cache(maxsize=1024)
def _shift(size: int) -> int:
    """What so many further bytes multiply a checksum by: `x ** (8 * size)` modulo the polynomial, over GF(2)."""
    if size < 2:
        return _ONE >> 8 * size
    return _product(_product(_shift(size // 2), _shift(size // 2)), _shift(size % 2))


def joined(blocks: Iterable[CrcBlock]) -> int:
    """The checksum of the blocks end to end, without their bytes, as zlib's `crc32_combine` gives it."""
    return functools.reduce(lambda total, block: _product(total, _shift(block.size)) ^ block.checksum, blocks, 0)
