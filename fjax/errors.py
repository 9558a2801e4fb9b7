"""The errors that report a mistake in a program. All derive from `FjaxError`."""

from fjax.compiler.errors import (
    ArgumentError,
    ConcretizationTypeError,
    DeletedArrayError,
    DifferentiationError,
    DTypeError,
    FjaxError,
    IndexingError,
    ShapeError,
    StructureError,
    TracerArrayConversionError,
    TracerBoolConversionError,
    TracerIntegerConversionError,
    UnexpectedTracerError,
    UnsupportedError,
)

__all__ = [
    "ArgumentError",
    "ConcretizationTypeError",
    "DTypeError",
    "DeletedArrayError",
    "DifferentiationError",
    "FjaxError",
    "IndexingError",
    "ShapeError",
    "StructureError",
    "TracerArrayConversionError",
    "TracerBoolConversionError",
    "TracerIntegerConversionError",
    "UnexpectedTracerError",
    "UnsupportedError",
]
