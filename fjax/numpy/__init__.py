"""NumPy's functions for fjax's arrays, with JAX's dtypes and promotion."""

from fjax.namespaces import explain_missing_names, family_exports
from fjax.numpy import methods
from fjax.numpy.aliases import *
from fjax.numpy.arithmetic import *
from fjax.numpy.complex_numbers import *
from fjax.numpy.conversion import *
from fjax.numpy.creation import *
from fjax.numpy.cumulative import *
from fjax.numpy.joining import *
from fjax.numpy.logic import *
from fjax.numpy.polynomials import *
from fjax.numpy.products import *
from fjax.numpy.quantiles import *
from fjax.numpy.reductions import *
from fjax.numpy.sampled import *
from fjax.numpy.scalar_types import *
from fjax.numpy.selection import *
from fjax.numpy.sets import *
from fjax.numpy.shapes import *
from fjax.numpy.sorting import *
from fjax.numpy.statistics import *
from fjax.numpy.subscripts import *
from fjax.numpy.transcendental import *

__all__ = family_exports(__name__)
explain_missing_names(__name__)

methods.attach()
