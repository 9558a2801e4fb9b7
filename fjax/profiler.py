"""The labels that training loops carry for a profiler. They are hints, since fjax records no profiles."""

from collections.abc import Callable
from typing import Any, Self

from fjax._namespaces import explain_missing_names

__all__ = ["StepTraceAnnotation", "TraceAnnotation", "annotate_function"]


class TraceAnnotation:
    """Names a `with` block."""

    def __init__(self, name: str, **details: Any) -> None:
        self.name = name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass


class StepTraceAnnotation(TraceAnnotation):
    """Names a `with` block that is one step of a loop."""


def annotate_function(func: Callable[..., Any], name: str | None = None, **details: Any) -> Callable[..., Any]:
    """Returns the function."""
    return func


explain_missing_names(__name__)
