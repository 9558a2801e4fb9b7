"""The errors that report a mistake in a program. All but the warning derive from `FjaxError`."""

from fjax._namespaces import explain_missing_names
from fjax.compiler.errors import (
    ArgumentError,
    AxisError,
    BackendError,
    CallbackError,
    ConcretizationTypeError,
    DeletedArrayError,
    DifferentiationError,
    DistributedError,
    DivisionError,
    DTypeError,
    FjaxError,
    InconclusiveDimensionOperation,
    IndexingError,
    LinkError,
    NonConcreteBooleanIndexError,
    NonFiniteError,
    PlacementError,
    ProfilerError,
    RecompilationWarning,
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

# The classes that JAX users catch. What would be a `JaxRuntimeError` is a `RuntimeError`, or a callback's own error.
JAXTypeError = ConcretizationTypeError
JAXIndexError = NonConcreteBooleanIndexError
JaxRuntimeError = RuntimeError

__all__ = [
    "ArgumentError",
    "AxisError",
    "BackendError",
    "CallbackError",
    "ConcretizationTypeError",
    "DTypeError",
    "DeletedArrayError",
    "DifferentiationError",
    "DistributedError",
    "DivisionError",
    "FjaxError",
    "InconclusiveDimensionOperation",
    "IndexingError",
    "JAXIndexError",
    "JAXTypeError",
    "JaxRuntimeError",
    "LinkError",
    "NonConcreteBooleanIndexError",
    "NonFiniteError",
    "PlacementError",
    "ProfilerError",
    "RecompilationWarning",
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
