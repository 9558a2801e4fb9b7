"""The classes of a jitted function and of its stages, for type annotations."""

from fjax._api.jit import Jitted as Wrapped
from fjax._api.stages import Compiled, Lowered
from fjax._api.stages import Lowered as Traced
from fjax._namespaces import explain_missing_names

__all__ = ["Compiled", "Lowered", "Traced", "Wrapped"]

explain_missing_names(__name__)
