"""Makes `import jax` yield fjax, so that code written for JAX runs unchanged."""

# `fjax run` loads this file by its path as Python starts, so that a script can still set environment variables before
# fjax and NumPy read them. It must import nothing but the standard library.

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

__all__ = ["install"]


class _Redirect:
    """The finder and the loader of every module in `jax`."""

    yields_fjax = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "jax" or (name.startswith("jax.") and importlib.util.find_spec(f"f{name}")):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever is in `sys.modules` once the loader has finished.
        sys.modules[module.__name__] = importlib.import_module(f"f{module.__name__}")


def install() -> None:
    """From now on, importing `jax` or a module in it gives fjax's module of that name."""
    if getattr(sys.modules.get("jax"), "__name__", "fjax") != "fjax":
        raise RuntimeError("JAX itself is already imported. Call `fjax.alias.install()` first, or use `fjax run`.")
    if not any(hasattr(finder, "yields_fjax") for finder in sys.meta_path):
        sys.meta_path.insert(0, _Redirect())
