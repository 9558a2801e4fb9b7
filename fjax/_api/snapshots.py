"""Lets one thread go on under the settings of an earlier moment, while all others share the process's own.

Settings are plain attributes, since every jitted call reads them. Only while some thread has a snapshot in use do the
two objects that hold them change to classes that look at which thread is asking.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fjax.backends.devices import defaults
from fjax.compiler.config import settings

Snapshot = dict[int, Any]  # A copy of each shared object, by the id of the original.


class _Thread(threading.local):
    snapshot: Snapshot = {}  # noqa: RUF012


_thread = _Thread()


class _Redirected:
    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(_thread.snapshot.get(id(self), self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(_thread.snapshot.get(id(self), self), name, value)


_CLASSES = [(x, type(x), type(type(x).__name__, (type(x), _Redirected), {})) for x in (settings, defaults)]


def take() -> Snapshot:
    """This thread's settings, as they are now."""
    defaults.home  # noqa: B018  (Found once for the process, and not once for each copy.)
    snapshot: Snapshot = {}
    for shared, plain, _ in _CLASSES:
        snapshot[id(shared)] = copy = object.__new__(plain)
        vars(copy).update(vars(shared))
    return snapshot


def allow(is_allowed: bool) -> None:
    """Snapshots have an effect only while this is on."""
    for shared, plain, redirected in _CLASSES:
        object.__setattr__(shared, "__class__", redirected if is_allowed else plain)


@contextmanager
def using(snapshot: Snapshot) -> Iterator[None]:
    """Inside, this thread reads and changes the snapshot."""
    outer, _thread.snapshot = _thread.snapshot, snapshot
    try:
        yield
    finally:
        _thread.snapshot = outer
