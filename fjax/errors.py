"""The errors that report a mistake in a program. All derive from `FjaxError`."""

from fjax.compiler.errors import (
    ArgumentError,
    AxisError,
    BackendError,
    CallbackError,
    ConcretizationTypeError,
    DeletedArrayError,
    DifferentiationError,
    DTypeError,
    FjaxError,
    IndexingError,
    NonConcreteBooleanIndexError,
    SettingError,
    ShapeError,
    StructureError,
    TracerArrayConversionError,
    TracerBoolConversionError,
    TracerIntegerConversionError,
    UnboundAxisError,
    UnexpectedTracerError,
    UnsupportedError,
)
from fjax.namespaces import explain_missing_names

__all__ = [
    "ArgumentError",
    "AxisError",
    "BackendError",
    "CallbackError",
    "ConcretizationTypeError",
    "DTypeError",
    "DeletedArrayError",
    "DifferentiationError",
    "FjaxError",
    "IndexingError",
    "NonConcreteBooleanIndexError",
    "SettingError",
    "ShapeError",
    "StructureError",
    "TracerArrayConversionError",
    "TracerBoolConversionError",
    "TracerIntegerConversionError",
    "UnboundAxisError",
    "UnexpectedTracerError",
    "UnsupportedError",
]
explain_missing_names(__name__)
