"""How the public packages gather their names."""

import sys


def family_exports(package: str) -> list[str]:
    """A package's public names: those in the `__all__` of each of its files that it has imported everything from."""
    namespace, names = vars(sys.modules[package]), set[str]()
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[0] == package:
            exported = getattr(module, "__all__", ())
            names.update(each for each in exported if namespace.get(each, package) is getattr(module, each, None))
    return sorted(names)
