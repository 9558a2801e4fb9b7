"""Saves a tree as a checkpoint."""

import hashlib
from pathlib import Path
from typing import Any

from fjax._api.shapes import ShapeDtypeStruct
from fjax._conventions import to_count, to_step
from fjax._sharded import holds_sharded, is_sharded
from fjax.compiler.array import Array, Concrete
from fjax.compiler.errors import DeletedArrayError
from fjax.train import _directory, _format, _leaves, _parts
from fjax.train._directory import PathLike
from fjax.train._errors import CheckpointError
from fjax.train._format import Hollow, Leaf
from fjax.train._safetensors import METADATA
from fjax.train._together import on_all, on_first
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


class _Saving:
    """The checked arguments of a save."""

    def __init__(self, directory: PathLike, tree: Any, step: int | Array | None, keep: int | None) -> None:
        self.directory = _directory.to_path(directory)
        self.step = None if step is None else to_step(step)
        self.keep = None if keep is None else to_count(keep, "`keep`", 1)
        if self.directory.exists() and not self.directory.is_dir():
            raise CheckpointError(
                f"{directory} is a file.", "Pass a directory, in which each step gets a file of its own."
            )
        self.leaves, self.values, self.hollows = dict[str, Leaf](), dict[str, Any](), list[Hollow]()
        for keys, value in tree_leaves_with_path(tree, lambda node: is_sharded(node) or _is_hollow(node)):
            path = _leaves.parts_of(keys)
            if _is_hollow(value):
                self.hollows.append(Hollow(path, "none" if value is None else "container"))
            else:
                _check(_leaves.name_of(path), value.part if is_sharded(value) else value)
                self.values[_leaves.add_named(self.leaves, _leaves.describe(path, value))] = value

    def number(self) -> int:
        return max(_directory.checkpoint_steps(self.directory), default=-1) + 1 if self.step is None else self.step

    def fingerprint(self) -> bytes:
        """Of what the ranks must agree on."""
        sharded = [(name, x.shape, x.count, str(x.dtype)) for name, x in self.values.items() if is_sharded(x)]
        return hashlib.sha256(repr((self.step, list(self.leaves), sharded)).encode()).digest()

    def prune(self, number: int) -> None:
        if self.keep is not None:
            _directory.prune(self.directory, self.keep, number)


def _agreed(*arguments: Any) -> _Saving:
    own = list[_Saving]()

    def check() -> tuple[bytes, int | None]:
        own.append(_Saving(*arguments))
        return own[0].fingerprint(), own[0].step

    first, *others = on_all(check, "saves a checkpoint")
    for rank, other in enumerate(others, 1):
        if other != first:
            what = "trees" if other[1] == first[1] else f"steps, {first[1]} and {other[1]}"
            raise CheckpointError(
                f"ranks 0 and {rank} save different {what}.", "Pass the same step, paths, shapes and dtypes on all."
            )
    return own[0]


def save_checkpoint(directory: PathLike, tree: Any, step: int | Array | None = None, keep: int | None = None) -> Path:
    """Saves a pytree of arrays and numbers as one safetensors file, atomically and durably, and returns its path.

    `step` is by default one more than the highest there. With `keep`, only that many of the highest steps stay, and
    this one. If the tree holds a `Sharded`, every process must call it, and writes its own parts.
    """
    is_joint = holds_sharded(tree)
    saving = (_agreed if is_joint else _Saving)(directory, tree, step, keep)
    number = on_first(saving.number, "numbers a checkpoint") if is_joint else saving.number()
    final, contents = _directory.file_of(saving.directory, number), (number, saving.leaves, saving.hollows)
    try:
        if is_joint:
            _parts.write(final, *contents, saving.values)
        else:
            with _directory.creating(final) as file:
                _format.write(file, *contents, lambda name: _leaves.elements(saving.values[name]))
    except OSError as error:
        problem = f"{error.strerror or error}. Saving step {number} failed, and earlier checkpoints are untouched"
        raise OSError(error.errno, problem, str(final)) from error
    if is_joint:
        on_first(lambda: saving.prune(number), "removes old checkpoints")
    else:
        saving.prune(number)
    return final
