"""Tells the profiler, while one is recording, how long each stage of the compiler takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter_ns

listeners: list[Callable[[str, int, int], None]] = []  # Each is given a stage, its start and its end.


@contextmanager
def timed(stage: str) -> Iterator[None]:
    start = perf_counter_ns()
    yield
    for listener in listeners:
        listener(stage, start, perf_counter_ns())
