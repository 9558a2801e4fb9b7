"""Names that are defined elsewhere, and that JAX also offers here."""

from numpy import (
    complexfloating,
    dtype,
    e,
    euler_gamma,
    floating,
    generic,
    inexact,
    inf,
    integer,
    nan,
    newaxis,
    number,
    pi,
    s_,
    signedinteger,
    unsignedinteger,
)

from fjax.compiler.array import Array as ndarray
from fjax.lax.shapes import broadcast_shapes
from fjax.numpy.scalar_types import bool_, complex128, float32, float64, int64, uint64

__all__ = [
    "bool", "broadcast_shapes", "complex_", "complexfloating", "double", "dtype", "e", "euler_gamma", "float_",
    "floating", "generic", "inexact", "inf", "int_", "integer", "nan", "ndarray", "newaxis", "number", "pi", "s_",
    "signedinteger", "single", "uint", "unsignedinteger",
]  # fmt: skip

bool, int_, uint, float_, complex_ = bool_, int64, uint64, float64, complex128
single, double = float32, float64
