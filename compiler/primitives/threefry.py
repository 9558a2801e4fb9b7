"""The counter-based generator behind `fjax.random`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from fjax.compiler import expr
from fjax.compiler.dtypes import UINT32
from fjax.compiler.index import Expr
from fjax.compiler.primitive import primitive
from fjax.compiler.primitives.elementwise import Elementwise

# Threefry-2x32 with 20 rounds, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
# These are the rotations of each group of four rounds, after which the key is added again.
GROUPS = ((13, 15, 26, 6), (17, 29, 16, 24), (13, 15, 26, 6), (17, 29, 16, 24), (13, 15, 26, 6))
KEY_PARITY = 0x1BD11BDA
_LARGEST_PACKED = 64  # Up to about this many counters, one long Python integer is quicker than NumPy's 110 calls.
_LANE = np.dtype("<u8")


@lru_cache(maxsize=16)  # The second word of a key is asked for right after the first.
def _encrypt_packed(count: int, key0: int, key1: int, left: int, right: int) -> np.ndarray:
    """Each integer holds `count` words, 64 bits apart. Carries and shifted bits fall in the gaps, and are cleared."""
    ones = ((1 << 64 * count) - 1) // ((1 << 64) - 1)
    mask, keys = ones * 0xFFFFFFFF, (key0, key1, key0 ^ key1 ^ ones * KEY_PARITY)
    left, right = left + key0, (right + key1) & mask
    for done, rotations in enumerate(GROUPS, 1):
        for bits in rotations:
            left += right
            right = ((right << bits | right >> 32 - bits) ^ left) & mask
        left, right = left + keys[done % 3], (right + keys[(done + 1) % 3] + ones * done) & mask
    return np.frombuffer((left & mask | right << 32).to_bytes(8 * count, "little"), UINT32)


def _pack(words: np.ndarray, count: int) -> int:
    return int.from_bytes(words.astype(_LANE).tobytes() * (count // words.size), "little")


def encrypt(*words: np.ndarray) -> np.ndarray:
    """Both result words, along a new last axis, for (key0, key1, counter0, counter1): scalars, or of one shape."""
    widest = max(words, key=lambda word: word.ndim)
    if 0 < (count := widest.size) <= _LARGEST_PACKED:
        return _encrypt_packed(count, *[_pack(word, count) for word in words]).reshape(*widest.shape, 2)
    keys = (words[0], words[1], words[0] ^ words[1] ^ np.uint32(KEY_PARITY))
    left, right, spare = np.empty((3, *widest.shape), UINT32)
    np.add(words[2], keys[0], left)
    np.add(words[3], keys[1], right)
    for done, rotations in enumerate(GROUPS, 1):
        for bits in rotations:
            left += right
            np.right_shift(right, np.uint32(32 - bits), spare)
            right <<= np.uint32(bits)
            right |= spare
            right ^= left
        left += keys[done % 3]
        right += np.add(keys[(done + 1) % 3], np.uint32(done))
    return np.stack([left, right], -1)


@primitive
class Threefry(Elementwise):
    """Encrypts a counter of two uint32 words with a key of two: (key0, key1, counter0, counter1).

    `word` chooses the result: "first", "second", or "both" for their exclusive or.
    """

    word: str
    kinds = "u"
    cost = 80

    def reference(self, *words: np.ndarray) -> Any:
        pair = encrypt(*words)
        return pair[..., 0] ^ pair[..., 1] if self.word == "both" else pair[..., int(self.word == "second")]

    def compute(self, *values: Expr) -> Expr:
        do, number = expr.apply, lambda value: expr.const(value, UINT32)
        key0, key1, left, right = values
        keys = (key0, key1, do("xor", do("xor", key0, key1), number(KEY_PARITY)))
        left, right = do("add", left, key0), do("add", right, key1)
        for done, rotations in enumerate(GROUPS, 1):
            for bits in rotations:
                left = do("add", left, right)
                high, low = do("shift_left", right, number(bits)), do("shift_right_logical", right, number(32 - bits))
                right = do("xor", do("or", high, low), left)
            left = do("add", left, keys[done % 3])
            right = do("add", right, do("add", keys[(done + 1) % 3], number(done)))
        return left if self.word == "first" else right if self.word == "second" else do("xor", left, right)
