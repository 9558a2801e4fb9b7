"""What the cost models need to know about one core."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Core:
    """The thread count is left out on purpose: schedules, and so results, must not depend on it."""

    vector_bytes: int
    vector_registers: int
    cache_bytes: int  # The largest cache that is private to a core.

    @property
    def has_masks(self) -> bool:
        """Whether masks have registers of their own, as with AVX-512."""
        return self.vector_bytes == 64

    def lanes(self, dtype: np.dtype) -> int:
        """Elements per register. Narrow types count as 32 bits, the width that they are computed in."""
        return self.vector_bytes // max(dtype.itemsize, 4)
