"""The switches that users set, under JAX's names."""

from collections.abc import Iterator
from contextlib import contextmanager

from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError


class Config:
    """The type of `fjax.config`. Its settings hold for every thread."""

    __slots__ = ()

    @property
    def jax_enable_x64(self) -> bool:
        """Whether 64-bit types are kept, and are the defaults."""
        return settings.x64

    x64_enabled = jax_enable_x64

    def read(self, name: str) -> bool:
        """The value of a setting."""
        _check_name(name)
        return settings.x64

    def update(self, name: str, val: bool) -> None:
        """Changes a setting."""
        _check_name(name)
        settings.x64 = bool(val)


def _check_name(name: str) -> None:
    if name != "jax_enable_x64":
        raise ArgumentError(f"fjax has no setting called {name!r}.", "Its one setting is 'jax_enable_x64'.")


config = Config()


@contextmanager
def enable_x64(new_val: bool = True) -> Iterator[None]:
    """Turns 64-bit types on or off inside a `with` block."""
    outer, settings.x64 = settings.x64, bool(new_val)
    try:
        yield
    finally:
        settings.x64 = outer
