"""Counts the NaNs and infinities in the leaves of a tree, on the host and in little memory."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fjax.compiler.dtypes import DType
from fjax.train.checkpoints import boxes, leaves, safetensors


class Counts(NamedTuple):
    nans: int = 0
    infinities: int = 0


def is_inexact(dtype: DType) -> bool:
    return leaves.family_of(dtype) in ("f", "c")


def count_in(pieces: Iterable[bytes | memoryview], dtype: DType) -> Counts:
    nans = infinities = 0
    with np.errstate(invalid="ignore"):
        for piece in pieces:
            if not np.isfinite(values := np.frombuffer(piece, dtype)).all():
                nans += int(np.isnan(values).sum())
                infinities += int(np.isinf(values).sum())
    return Counts(nans, infinities)


def count(value: Any) -> Counts:
    """Of an array that is split over processes, those in the pieces that this one owns."""
    if not is_inexact(dtype := leaves.describe((), value).dtype):
        return Counts()
    own = boxes.owned_pieces(value).values() if boxes.is_split(value) else [value]
    return count_in((piece for x in own for piece in safetensors.pieces(leaves.elements(x))), dtype)
