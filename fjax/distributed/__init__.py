"""Jobs of several processes, which MPI launches and connects."""

from fjax._namespaces import explain_missing_names
from fjax.distributed._launch import initialize, is_initialized, shutdown

__all__ = ["initialize", "is_initialized", "shutdown"]

explain_missing_names(__name__)
