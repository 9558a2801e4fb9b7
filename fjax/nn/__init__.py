"""The functions that neural networks are built from."""

from fjax.namespaces import family_exports
from fjax.nn.activations import *
from fjax.nn.aliases import *
from fjax.nn.normalization import *

__all__ = family_exports(__name__)
