"""Python imports this as it starts, because `fjax run` has put this folder on PYTHONPATH."""

import importlib.util
import os
import sys


def _install_alias(folder: str) -> None:
    spec = importlib.util.spec_from_file_location("fjax.alias", os.path.join(folder, os.pardir, os.pardir, "alias.py"))
    assert spec and spec.loader
    alias = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(alias)
    alias.install()


if __name__ == "sitecustomize":
    _folder = os.path.dirname(__file__)
    _install_alias(_folder)
    # Step aside for the `sitecustomize` that this one hides. If there is none, Python ignores the error.
    sys.path[:] = [entry for entry in sys.path if entry != _folder]
    del sys.modules[__name__]
    importlib.import_module(__name__)
