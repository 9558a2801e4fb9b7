"""Splitting and joining the flat lists of operands and results that transforms shuffle."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def chosen(items: Iterable[_Item], flags: Iterable[bool]) -> list[_Item]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def others(items: Iterable[_Item], flags: Iterable[bool]) -> list[_Item]:
    return [item for item, flag in zip(items, flags, strict=True) if not flag]


def merge(flags: Iterable[bool], if_true: Iterable[_Item], if_false: Iterable[_Item]) -> list[_Item]:
    """The inverse of `chosen` and `others`."""
    sources = iter(if_false), iter(if_true)
    return [next(sources[flag]) for flag in flags]


def spread(items: Iterable[_Item], flags: Iterable[bool]) -> list[_Item | None]:
    """The inverse of `chosen`, with None for what was left out."""
    source = iter(items)
    return [next(source) if flag else None for flag in flags]


def cut(items: Sequence[_Item], *counts: int) -> list[list[_Item]]:
    """Consecutive runs of the given lengths, and then the rest."""
    runs, start = [], 0
    for count in counts:
        runs.append(list(items[start : start + count]))
        start += count
    return [*runs, list(items[start:])]


def present(items: Iterable[object]) -> tuple[bool, ...]:
    return tuple(item is not None for item in items)


def either(*flag_lists: Iterable[bool]) -> tuple[bool, ...]:
    return tuple(map(any, zip(*flag_lists, strict=True)))


def fixpoint(flags: Iterable[bool], step: Callable[[tuple[bool, ...]], Iterable[bool]]) -> tuple[bool, ...]:
    """The fewest flags that include the given ones, and all that one more `step` of a loop would set."""
    current = tuple(flags)
    while (following := either(current, step(current))) != current:
        current = following
    return current
