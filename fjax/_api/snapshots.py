"""Gives one thread settings of its own, for a `with` block or a submitted call, while the others share the process's.

Settings are plain attributes, since every jitted call reads them. Only while some thread has a snapshot in use do the
two objects that hold them change to classes that look at which thread is asking.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import pairwise
from operator import attrgetter
from typing import Any

from fjax.backends.devices import defaults
from fjax.backends.eager import evaluate_primitive
from fjax.compiler.config import settings
from fjax.compiler.tracing import install_evaluator


class Snapshot:
    write: Callable[[], None] | None = None  # For a `with` block: what makes it differ from the settings around it.

    def __init__(self, settings: Any, defaults: Any) -> None:
        self.settings, self.defaults = settings, defaults


def _twin(shared: Any) -> Any:
    """It has the very same attributes, and never changes class."""
    twin = object.__new__(type(shared))
    twin.__dict__ = vars(shared)
    return twin


_SHARED = Snapshot(_twin(settings), _twin(defaults))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.snapshot, self.stack = _SHARED, [_SHARED]  # Outermost first.


_thread = _Thread()
_in_use: list[Snapshot] = []  # By any thread.
_lock = threading.RLock()


def _redirected(shared: Any, part: str) -> type:
    def member(name: str) -> property:
        write = lambda _, value: setattr(getattr(_thread.snapshot, part), name, value)
        return property(attrgetter(f"_thread.snapshot.{part}.{name}"), write)

    members = {name: member(name) for name in [*vars(type(shared)), *vars(shared)] if not name.startswith("_")}
    return type(type(shared).__name__, (type(shared),), {"_thread": _thread, **members})


_CLASSES = [(x, type(x), _redirected(x, part)) for x, part in [(settings, "settings"), (defaults, "defaults")]]


def _refresh() -> None:
    """Makes the process pay for snapshots, and for watching NaNs, only while some thread needs that."""
    with _lock:
        for shared, plain, redirected in _CLASSES:
            shared.__class__ = redirected if _in_use else plain
        if any(each.settings.modes.is_watching for each in (_SHARED, *_in_use)):
            from fjax._api.nonfinite import evaluate_watched

            install_evaluator(evaluate_watched)
        else:
            install_evaluator(evaluate_primitive)


def take() -> Snapshot:
    """This thread's settings, as they are now."""
    return Snapshot(copy(_thread.snapshot.settings), copy(_thread.snapshot.defaults))


def own() -> Snapshot | None:
    """What this thread uses in place of the process's settings."""
    return None if _thread.snapshot is _SHARED else _thread.snapshot


@contextmanager
def using(snapshot: Snapshot) -> Iterator[None]:
    """Inside, this thread reads the snapshot. A generator's block may end out of order, and on another thread."""
    thread, stack = vars(_thread), _thread.stack
    with _lock:
        _in_use.append(snapshot)
        stack.append(snapshot)
        thread["snapshot"] = snapshot
        _refresh()
    try:
        yield
    finally:
        with _lock:
            del stack[position := stack.index(snapshot)]
            thread["snapshot"] = stack[-1]
            if snapshot in _in_use:  # Unless a fork left its thread behind.
                _in_use.remove(snapshot)
            _refresh()
            for outer, inner in pairwise(stack[position - 1 :]):  # They began as copies of the one that has ended.
                if inner.write and inner in _in_use:
                    _write_to([fresh := Snapshot(copy(outer.settings), copy(outer.defaults))], inner.write)
                    inner.settings, inner.defaults = fresh.settings, fresh.defaults


def _write_to(snapshots: Sequence[Snapshot], write: Callable[[], None]) -> None:
    try:
        for snapshot in snapshots:
            _thread.snapshot = snapshot
            write()
    finally:
        _thread.snapshot = _thread.stack[-1]
        _refresh()


@contextmanager
def changed(write: Callable[[], None]) -> Iterator[None]:
    """A block with a change of settings that only this thread sees."""
    with using(snapshot := take()):
        _write_to([snapshot], write)
        snapshot.write = write
        yield


def change(write: Callable[[], None]) -> None:
    """Applies a change to the process's settings, and to those of the blocks that this thread is in."""
    _write_to([*_thread.stack], write)


def _after_fork() -> None:
    _in_use[:] = _thread.stack[1:]  # The other threads are gone.
    _refresh()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)
