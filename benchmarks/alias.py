"""Lets a file written for JAX run on fjax, unchanged."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Redirect(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "jax" or name.startswith("jax.") else None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever is in `sys.modules` once the loader has finished.
        sys.modules[module.__name__] = importlib.import_module("fjax" + module.__name__.removeprefix("jax"))


def import_fjax_as_jax() -> None:
    """From now on, importing `jax` or a module in it gives fjax's module of that name."""
    assert "jax" not in sys.modules, "the real JAX is already imported"
    sys.meta_path.insert(0, _Redirect())
