"""The counter-based generator behind `fjax.random`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fjax.compiler import expr
from fjax.compiler.dtypes import UINT32
from fjax.compiler.index import Expr
from fjax.compiler.primitive import primitive
from fjax.compiler.primitives.elementwise import Elementwise

# Threefry-2x32 with 20 rounds, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "xor": np.bitwise_xor,
    "or": np.bitwise_or,
    "shift_left": np.left_shift,
    "shift_right_logical": np.right_shift,
}


@primitive
class Threefry(Elementwise):
    """Encrypts a counter of two uint32 words with a key of two: (key0, key1, counter0, counter1).

    `word` chooses the result: "first", "second", or "both" for their exclusive or.
    """

    word: str
    kinds = "u"
    cost = 80

    def _encrypt(self, do: Callable[..., Any], number: Callable[[int], Any], *words: Any) -> Any:
        key0, key1, left, right = words
        keys = (key0, key1, do("xor", do("xor", key0, key1), number(_KEY_PARITY)))
        left, right = do("add", left, key0), do("add", right, key1)
        for done in range(1, 21):
            bits = _ROTATIONS[(done - 1) % 8]
            left = do("add", left, right)
            rotated = do(
                "or", do("shift_left", right, number(bits)), do("shift_right_logical", right, number(32 - bits))
            )
            right = do("xor", rotated, left)
            if done % 4 == 0:
                left = do("add", left, keys[done // 4 % 3])
                right = do("add", right, do("add", keys[(done // 4 + 1) % 3], number(done // 4)))
        return left if self.word == "first" else right if self.word == "second" else do("xor", left, right)

    def reference(self, *words: np.ndarray) -> np.ndarray:
        return self._encrypt(lambda name, a, b: _UFUNCS[name](a, b), np.uint32, *words)  # type: ignore[no-any-return]

    def compute(self, *values: Expr) -> Expr:
        return self._encrypt(expr.apply, lambda value: expr.const(value, UINT32), *values)  # type: ignore[no-any-return]
