"""Saves a tree as a checkpoint."""

from pathlib import Path
from typing import Any

from fjax._api.shapes import ShapeDtypeStruct
from fjax._conventions import to_count, to_step
from fjax.compiler.array import Array, Concrete
from fjax.compiler.errors import DeletedArrayError
from fjax.train import _directory, _format, _leaves
from fjax.train._directory import PathLike
from fjax.train._errors import CheckpointError
from fjax.train._format import Hollow, Leaf
from fjax.train._safetensors import METADATA
from fjax.tree_util import tree_leaves_with_path
from fjax.tree_util._registry import container_of


def _is_hollow(node: Any) -> bool:
    container = container_of(type(node))
    return container is not None and not list(container.flatten(node)[0])


def _check(name: str, value: Any) -> None:
    where = _leaves.shown(name)
    if name == METADATA or name.encode(errors="replace").decode() != name:
        raise CheckpointError(f"safetensors does not allow the name {name!r}.", "Give that leaf another key.")
    if isinstance(value, ShapeDtypeStruct):
        raise CheckpointError(f"{where} is a ShapeDtypeStruct, which has no elements to save.", "Pass an array.")
    if isinstance(value, Array) and not isinstance(value, Concrete):
        raise CheckpointError(
            f"{where} is being traced, so it has no elements to save.", "Save outside `jit`, `grad` and `vmap`."
        )
    if isinstance(value, Concrete) and value.data is None:
        raise DeletedArrayError(
            f"{where} was donated to a jitted function, or deleted. Nothing was saved.",
            "Save the tree that the function returned.",
        )


def save_checkpoint(directory: PathLike, tree: Any, step: int | Array | None = None, keep: int | None = None) -> Path:
    """Saves a pytree of arrays and numbers as one safetensors file, atomically and durably, and returns its path.

    `step` is by default one more than the highest there. With `keep`, only that many of the highest steps stay, and
    this one.
    """
    directory = _directory.to_path(directory)
    number = None if step is None else to_step(step)
    keep = None if keep is None else to_count(keep, "`keep`", 1)
    if directory.exists() and not directory.is_dir():
        raise CheckpointError(f"{directory} is a file.", "Pass a directory, in which each step gets a file of its own.")
    leaves: dict[str, Leaf] = {}
    values, hollows = {}, []
    for keys, value in tree_leaves_with_path(tree, _is_hollow):
        path = _leaves.parts_of(keys)
        if _is_hollow(value):
            hollows.append(Hollow(path, "none" if value is None else "container"))
        else:
            _check(_leaves.name_of(path), value)
            values[_leaves.add_named(leaves, _leaves.describe(path, value))] = value
    if number is None:
        number = max(_directory.checkpoint_steps(directory), default=-1) + 1
    final = _directory.file_of(directory, number)
    try:
        with _directory.creating(final) as file:
            _format.write(file, number, leaves, hollows, lambda name: _leaves.elements(values[name]))
    except OSError as error:
        problem = f"{error.strerror or error}. Saving step {number} failed, and earlier checkpoints are untouched"
        raise OSError(error.errno, problem, str(final)) from error
    if keep is not None:
        _directory.prune(directory, keep, number)
    return final
