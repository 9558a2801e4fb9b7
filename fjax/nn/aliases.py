"""Names that are defined elsewhere, and that JAX also offers here."""

from fjax.numpy import tanh

__all__ = ["tanh"]
