"""Random numbers from explicit keys, bit for bit as JAX draws them."""

from fjax.namespaces import family_exports
from fjax.random.continuous import *
from fjax.random.discrete import *
from fjax.random.keys import *

__all__ = family_exports(__name__)
