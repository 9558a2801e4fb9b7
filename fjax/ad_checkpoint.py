"""Control over what reverse mode keeps in memory."""

from fjax import checkpoint_policies
from fjax._api.checkpoint import checkpoint, checkpoint_name, remat
from fjax._namespaces import explain_missing_names

__all__ = ["checkpoint", "checkpoint_name", "checkpoint_policies", "remat"]

explain_missing_names(__name__)
