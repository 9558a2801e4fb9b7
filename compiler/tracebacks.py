"""Leaves fjax's own frames out of the tracebacks of mistakes. Those of its own faults keep them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from fjax.compiler.config import settings

_Function = TypeVar("_Function", bound=Callable[..., Any])
_WRAPPERS = ("fjax", "contextlib")


def without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    if settings.traceback_filtering == "off":
        return traceback
    entries, kept = [], None
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        if not _is_own(entry):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept


def _is_own(entry: TracebackType, packages: tuple[str, ...] = _WRAPPERS) -> bool:
    return entry.tb_frame.f_globals.get("__name__", "").partition(".")[0] in packages


def hide_frames(error: BaseException) -> None:
    """For an error that is passing through: one that reports a mistake, or that the user's own code raised."""
    innermost = traceback = BaseException.__traceback__.__get__(error)  # type: ignore[union-attr]
    while innermost is not None and innermost.tb_next is not None:
        innermost = innermost.tb_next
    if hasattr(error, "advice") or (innermost is not None and not _is_own(innermost, (*_WRAPPERS, "numpy"))):
        error.with_traceback(without_own_frames(traceback))


def boundary(function: _Function) -> _Function:
    """For a function that calls the user's code."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hide_frames(error)
            raise

    return cast(_Function, call)


@functools.cache
def hide_when_uncaught() -> None:
    """Plain functions have no `boundary`, which would slow every call. So the first mistake sets a hook instead."""
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if hasattr(error, "advice"):
            error.with_traceback(traceback := without_own_frames(traceback))
        report(kind, error, traceback)

    sys.excepthook = hook
