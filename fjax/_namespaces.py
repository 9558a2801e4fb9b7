"""How the public packages gather their names, and what they say about a name that they lack."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from typing import Any, NoReturn


def family_exports(package: str) -> list[str]:
    """A package's public names: those in the `__all__` of each of its files that it has imported everything from."""
    namespace, names = vars(sys.modules[package]), set[str]()
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[0] == package:
            exported = getattr(module, "__all__", ())
            names.update(each for each in exported if namespace.get(each, package) is getattr(module, each, None))
    return sorted(names)


def explain_missing_names(module_name: str, later: Sequence[str] = ()) -> None:
    """Gives a module a `__getattr__` that imports the submodule of that name, or else says what is missing.

    Most programs need none of a package's `later` families, which are imported in turn until one has the name.

    Type checkers would take a `__getattr__` that was written out as a promise that every name exists.
    """

    def import_families(until: str) -> None:
        for family in later:
            if until not in namespace:
                module = importlib.import_module(f"{module_name}.{family}")
                namespace.update({each: getattr(module, each) for each in module.__all__ if each not in namespace})
        if later and until not in namespace:
            namespace["__all__"] = family_exports(module_name)

    def __dir__() -> list[str]:
        import_families("__all__")
        return sorted({*namespace, *namespace.get("__all__", ())})

    def __getattr__(name: str) -> Any:
        submodule = f"{module_name}.{name}"
        may_exist = "__path__" in namespace and name.isidentifier() and not name.startswith("_")
        if may_exist and (submodule in sys.modules or importlib.util.find_spec(submodule)):
            return importlib.import_module(submodule)
        if name == "__all__" or not name.startswith("_"):
            import_families(name)
        return namespace[name] if name in namespace else missing(module_name, name)

    namespace = vars(sys.modules[module_name])
    namespace.update(__getattr__=__getattr__, __dir__=__dir__)


def missing(module_name: str, name: str) -> NoReturn:
    """Raises the error for a name that a module lacks. Call it from the module's `__getattr__`."""
    if name.startswith("__"):  # Python and its tools probe for these all the time.
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    import fjax._missing as _missing  # `from fjax import` would ask the `__getattr__` that is calling.

    caller = sys._getframe(1).f_back
    if caller and _missing.is_importing_a_name(caller):  # Python would swap an AttributeError for a message of its own.
        raise ImportError(_missing.explanation(module_name, name), name=module_name)
    # With no name on the error, Python does not add a second suggestion.
    raise AttributeError(_missing.explanation(module_name, name), name=None, obj=sys.modules[module_name])


class _MissingModules:
    """The last finder that Python asks, so it hears only of modules that do not exist."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        package, _, child = name.rpartition(".")
        if package.partition(".")[0] not in ("fjax", "jax"):
            return
        package = getattr(sys.modules.get(package), "__name__", "")  # Under `fjax run`, "jax" is one of ours.
        importing = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"  # `find_spec` must still answer None.
        if importing and package.partition(".")[0] == "fjax":
            import fjax._missing as _missing  # `from fjax import` would ask the `__getattr__` that is calling.

            raise ModuleNotFoundError(_missing.explanation(package, child), name=name)


sys.meta_path.append(_MissingModules)
