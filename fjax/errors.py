"""The errors that report a mistake in a program. All derive from `FjaxError`."""

from fjax.compiler.errors import (
    ArgumentError,
    AxisError,
    ConcretizationTypeError,
    DeletedArrayError,
    DifferentiationError,
    DTypeError,
    FjaxError,
    IndexingError,
    NonConcreteBooleanIndexError,
    ShapeError,
    StructureError,
    TracerArrayConversionError,
    TracerBoolConversionError,
    TracerIntegerConversionError,
    UnexpectedTracerError,
    UnsupportedError,
)
from fjax.namespaces import explain_missing_names

__all__ = [
    "ArgumentError",
    "AxisError",
    "ConcretizationTypeError",
    "DTypeError",
    "DeletedArrayError",
    "DifferentiationError",
    "FjaxError",
    "IndexingError",
    "NonConcreteBooleanIndexError",
    "ShapeError",
    "StructureError",
    "TracerArrayConversionError",
    "TracerBoolConversionError",
    "TracerIntegerConversionError",
    "UnexpectedTracerError",
    "UnsupportedError",
]
explain_missing_names(__name__)
