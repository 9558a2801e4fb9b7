"""Names for annotations: `ArrayLike` is anything that converts to an array, and `DTypeLike` to a dtype."""

from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from fjax._namespaces import explain_missing_names
from fjax._operands import ArrayLike

__all__ = ["ArrayLike", "DTypeLike"]


@runtime_checkable
class _HasDType(Protocol):
    @property
    def dtype(self) -> np.dtype[Any]: ...


DTypeLike: TypeAlias = str | type[Any] | np.dtype | _HasDType

explain_missing_names(__name__)
