"""Saves a tree as a checkpoint."""

import hashlib
from pathlib import Path
from typing import Any

from fjax._api.shapes import ShapedArray, ShapeDtypeStruct
from fjax._kit.conventions import to_count, to_step
from fjax.compiler.array import Array, Concrete
from fjax.compiler.errors import DeletedArrayError
from fjax.train.checkpoints import boxes, format, parts, pruning
from fjax.train.checkpoints.adding import AtomicSave
from fjax.train.checkpoints.collective import on_all, on_first
from fjax.train.checkpoints.directory import PathLike, to_path
from fjax.train.checkpoints.errors import CheckpointError
from fjax.train.checkpoints.format import EmptyNode, Leaf
from fjax.train.checkpoints.leaves import add_named, describe, elements, name_of, parts_of, shown
from fjax.train.checkpoints.safetensors import METADATA
from fjax.tree_util import tree_leaves_with_path
from fjax.tree_util._registry import container_of


def _is_empty(node: Any) -> bool:
    container = container_of(type(node))
    return container is not None and not list(container.flatten(node)[0])


def _check(name: str, value: Any) -> None:
    where = shown(name)
    if name == METADATA or name.encode(errors="replace").decode() != name:
        raise CheckpointError(f"safetensors does not allow the name {name!r}.", "Give that leaf another key.")
    if isinstance(value, ShapeDtypeStruct | ShapedArray):
        raise CheckpointError(f"{where} is a {type(value).__name__}, which has no elements to save.", "Pass an array.")
    if isinstance(value, Array) and not isinstance(value, Concrete):
        raise CheckpointError(
            f"{where} is being traced, so it has no elements to save.", "Save outside `jit`, `grad` and `vmap`."
        )
    if isinstance(value, Concrete) and value.data is None:
        raise DeletedArrayError(
            f"{where} was donated to a jitted function, or deleted. Nothing was saved.",
            "Save the tree that the function returned.",
        )


class _Request:
    """The checked arguments of a save."""

    def __init__(self, directory: PathLike, tree: Any, step: int | Array | None, keep: int | None) -> None:
        self.directory = to_path(directory)
        self.step = None if step is None else to_step(step)
        self.keep = None if keep is None else to_count(keep, "`keep`", 1)
        if self.directory.exists() and not self.directory.is_dir():
            raise CheckpointError(
                f"{directory} is a file.", "Pass a directory, in which each step gets a file of its own."
            )
        self.leaves, self.values, self.empties = dict[str, Leaf](), dict[str, Any](), list[EmptyNode]()
        for keys, value in tree_leaves_with_path(tree, _is_empty):
            path = parts_of(keys)
            if _is_empty(value):
                self.empties.append(EmptyNode(path, "none" if value is None else "container"))
            else:
                _check(name_of(path), value)
                self.values[add_named(self.leaves, describe(path, value))] = value

    def fingerprint(self) -> bytes:
        """Of what the ranks must agree on."""
        layout = lambda x: [(box, device.process_index) for box, device in boxes.owners(x).items()]
        split = [(name, str(x.dtype), layout(x)) for name, x in self.values.items() if boxes.is_split(x)]
        return hashlib.sha256(repr((self.step, list(self.leaves), split)).encode()).digest()


def _agreed(*arguments: Any) -> _Request:
    own = list[_Request]()

    def check() -> tuple[bytes, int | None]:
        own.append(_Request(*arguments))
        return own[0].fingerprint(), own[0].step

    first, *others = on_all(check, "saves a checkpoint")
    for rank, other in enumerate(others, 1):
        if other != first:
            what = "trees" if other[1] == first[1] else f"steps, {first[1]} and {other[1]}"
            raise CheckpointError(
                f"ranks 0 and {rank} save different {what}.",
                "Pass the same step, paths, shapes, dtypes and shardings on all.",
            )
    return own[0]


def save_checkpoint(directory: PathLike, tree: Any, step: int | Array | None = None, keep: int | None = None) -> Path:
    """Saves a pytree of arrays and numbers as one safetensors file, atomically and durably, and returns its path.

    `step` is by default one more than the highest there. With `keep`, only that many of the highest steps stay, and
    the last from before a leaf turned NaN or infinite. A step below the latest supersedes the checkpoints that are
    there: they stay, and are not resumed. If a leaf is split over processes, every process must call it, and writes
    its own parts.
    """
    is_joint = boxes.holds_split(tree)
    request = (_agreed if is_joint else _Request)(directory, tree, step, keep)
    save, contents = AtomicSave(request.directory, request.step), (request.leaves, request.empties)
    try:
        if is_joint:
            parts.write(save, *contents, request.values)
        else:
            with save.creating() as file:
                format.write(file, save.step, *contents, lambda name: elements(request.values[name]))
    except OSError as error:
        # Until the file is open, only rank 0 knows a step that was left to the default.
        what = f"step {save.step}" if step is not None or save.step else "a checkpoint"
        problem = f"{error.strerror or error}. Saving {what} failed, and earlier checkpoints are untouched"
        raise OSError(error.errno, problem, str(save.final)) from error
    save.warn()
    find_flaws = lambda: pruning.flaws_of(request.values) if request.keep else set()
    if is_joint:
        flaws = set[tuple[str, int]]().union(*on_all(find_flaws, "looks for NaNs"))
        on_first(lambda: pruning.prune(request.directory, request.keep, save.step, flaws), "removes old checkpoints")
    else:
        pruning.prune(request.directory, request.keep, save.step, find_flaws())
    return save.final
