"""Restores a checkpoint, whole or in part."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fjax._kit.conventions import to_step
from fjax.backends.cluster.global_arrays import within
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError
from fjax.train.checkpoints import boxes, leaves, renaming
from fjax.train.checkpoints.collective import on_all, on_first
from fjax.train.checkpoints.directory import PathLike, latest_step, to_path
from fjax.train.checkpoints.errors import CheckpointError, CheckpointMismatchError
from fjax.train.checkpoints.format import Leaf
from fjax.train.checkpoints.leaves import shown, type_text
from fjax.train.checkpoints.opening import Opened, reading
from fjax.train.checkpoints.renaming import Rename
from fjax.tree_util import tree_flatten_with_path

Convert = Callable[[str, np.ndarray], Any] | None

_ADVICE = {
    "missing": "To keep what `like` has where the file has nothing, use `restore_partial`. `rename` maps other paths.",
    "unexpected": "To leave saved paths out, map them, or their first parts, to None in `rename`. Or use "
    "`restore_partial`.",
    "wrong shape": "Build `like` as the saved model was built. For fine-tuning, `rename={path: None}` leaves a path "
    "out of `restore_partial`, and `convert` can transpose or reshape it.",
    "wrong dtype": "`cast=True` converts numbers to the dtypes of `like`. To keep 64 bits, turn on x64, or put a NumPy "
    "array in `like`.",
    "does not fit": "Give it a wider dtype in `like`.",
}


@dataclass(frozen=True)
class RestoreReport:
    """What `restore_partial` did: the paths of `like` that it `restored` and `kept`, and the file's `unused` ones.

    `restored` maps each path to its name in the file. Print the report to see them all.
    """

    file: Path
    step: int | None
    restored: dict[str, str]
    kept: list[str]
    unused: list[str]

    def __str__(self) -> str:
        lines = [f"Restored {len(self.restored)} of {len(self.restored) + len(self.kept)} leaves from {self.file}"]
        for path, name in self.restored.items():
            lines.append(f"  restored: {shown(path)}" + f" (from {shown(name)})" * (name != path))
        lines += [f"  kept as it was: {shown(path)}" for path in self.kept]
        return "\n".join(lines + [f"  unused: {shown(name)}" for name in self.unused])


def _through(
    convert: Callable[[str, np.ndarray], Any], reader: Opened, name: str, path: str
) -> tuple[np.ndarray, Leaf]:
    result = convert(path, reader.read(name))
    if not isinstance(result, Array | np.ndarray | np.generic | int | float | complex):
        raise ArgumentError(f"`convert` gave {result!r:.60} for {path!r}.", "Return an array for every path.")
    saved, found = reader.leaves[name], leaves.describe((path,), result)
    kind = "array" if found.shape and saved.kind in ("python", "numpy_scalar") else saved.kind
    # A copy, since the function may hold on to what it returned.
    return np.array(leaves.elements(result), found.dtype, order="C"), found._replace(kind=kind)


def _as_dicts(reader: Opened, rename: Rename, convert: Convert) -> Any:
    items = []
    for name, new in renaming.renamed(reader, rename).items():
        if new is not None:
            leaf = reader.leaves[name]
            path = leaf.path if new == name else renaming.split(reader, new)
            value, leaf = _through(convert, reader, name, new) if convert else (reader.read(name), leaf)
            items.append((path, name, leaves.as_saved(value, leaf)))
    if rename is None:
        items += [(path, leaves.name_of(path), None if kind == "none" else {}) for path, kind in reader.empties]
    elif not items:
        raise CheckpointMismatchError(f"`rename` leaves out all of {reader.path}.", "Return a path for some leaves.")
    return renaming.nested(reader, items)


def _into(
    reader: Opened, like: Any, rename: Rename, convert: Convert, cast: bool, whole: bool
) -> tuple[Any, RestoreReport]:
    pairs, structure = tree_flatten_with_path(like)
    wanted: dict[str, Leaf] = {}
    values = {leaves.add_named(wanted, leaves.describe(leaves.parts_of(keys), leaf)): leaf for keys, leaf in pairs}
    names = renaming.renamed(reader, rename)
    sources = renaming.sources(reader, names, wanted)
    used = set(sources.values())
    restored = {path: sources[path] for path in wanted if path in sources}
    kept, unused = [path for path in wanted if path not in sources], [name for name in names if name not in used]
    label = lambda path, name: shown(path) + f" (saved as {shown(name)})" * (name != path)

    problems: list[tuple[str, str]] = []
    if whole:
        problems += [("missing", f"{shown(path)} is {type_text(wanted[path])} in `like`") for path in kept]
        for name in unused:
            if (new := names[name]) is not None:
                problems.append(("unexpected", f"{label(new, name)} is {type_text(reader.leaves[name])} in the file"))
    elif not restored:
        raise CheckpointMismatchError(
            f"nothing in {reader.path} has a path that `like` has, so nothing would be restored.\n"
            f"  the file{', renamed' * (rename is not None)}: {renaming.listing(filter(None, names.values()))}\n"
            f"  `like`: {renaming.listing(wanted)}",
            "Map the file's paths to those of `like`, as in `rename={'params/encoder': 'encoder'}`.",
        )

    for path, name in restored.items():
        value, saved = _through(convert, reader, name, path) if convert else (None, reader.leaves[name])
        goal, fault = wanted[path], ""
        if saved.shape != goal.shape:
            fault = "wrong shape"
        elif not (leaves.dtype_fits(saved, goal) or (cast and leaves.can_cast(saved.dtype, goal.dtype))):
            fault = "wrong dtype"
        elif saved.dtype != goal.dtype or not problems:  # After a problem, only what may have another is read.
            if (box := boxes.needed(values[path])) is not None and value is not None:
                value = value[within(box, tuple(map(range, goal.shape)))].copy()
            value = leaves.converted(reader.read(name, box) if value is None else value, goal)
            if value is None:
                fault = "does not fit"
            elif not problems:
                values[path] = leaves.as_wanted(value, saved, goal, values[path])
        if fault:
            where = "after `convert`" if convert else "in the file"
            problems.append((fault, f"{label(path, name)} is {type_text(saved)} {where}, {type_text(goal)} in `like`"))
    if problems:
        lines = "".join(f"\n  {fault}: {text}" for fault, text in problems)
        advice = "\n".join(dict.fromkeys(_ADVICE[fault] for fault, _ in problems))
        raise CheckpointMismatchError(f"{reader.path} does not match `like`:{lines}", advice)
    return structure.unflatten(list(values.values())), RestoreReport(reader.path, reader.step, restored, kept, unused)


def _step(step: int | Array | None) -> int | None:
    return None if step is None else to_step(step)


def _restored(directory: PathLike, step: int | Array | None, like: Any, *options: Any) -> tuple[Any, RestoreReport]:
    """`_into`. If `like` is split over processes, all ranks read the step that rank 0 finds, and fail together."""
    if not boxes.holds_split(like):
        with reading(to_path(directory), _step(step)) as reader:
            return _into(reader, like, *options)
    own = list[tuple[Any, RestoreReport]]()

    def latest() -> int | None:
        return latest_step(directory) if to_path(directory).is_dir() else None

    def read() -> tuple[bytes, Path]:
        with reading(to_path(directory), newest if step is None else to_step(step)) as reader:
            own.append(_into(reader, like, *options))
            return hashlib.sha256(reader.headers).digest(), reader.path

    newest = on_first(latest, "looks for a checkpoint")
    first, *others = on_all(read, "restores a checkpoint")
    for rank, other in enumerate(others, 1):
        if other[0] != first[0]:
            raise CheckpointError(
                f"ranks 0 and {rank} read different checkpoints: {first[1]} and {other[1]}.",
                "Pass the same step on all, and a directory that they share.",
            )
    return own[0]


def restore_checkpoint(
    directory: PathLike,
    like: Any = None,
    step: int | Array | None = None,
    *,
    rename: Rename = None,
    convert: Convert = None,
    cast: bool = False,
) -> Any:
    """The tree of a directory's latest step, of a given `step`, or of any safetensors file, index or model folder.

    It has the structure, kinds of leaf and shardings of `like`, whose paths, shapes and dtypes must be those saved.
    Without `like` it is nested dicts. The other options are those of `restore_partial`. If a leaf of `like` is split
    over processes, every process must call it, and reads its own parts.
    """
    if cast and like is None:
        raise ArgumentError("`cast=True` has no dtypes to cast to.", "Pass `like`.")
    if like is not None:
        return _restored(directory, step, like, rename, convert, cast, True)[0]
    with reading(to_path(directory), _step(step)) as reader:
        return _as_dicts(reader, rename, convert)


def restore_partial(
    directory: PathLike,
    like: Any,
    step: int | Array | None = None,
    *,
    rename: Rename = None,
    convert: Convert = None,
    cast: bool = False,
) -> tuple[Any, RestoreReport]:
    """`like` with those of its leaves replaced that a checkpoint or a safetensors file has, and a `RestoreReport`.

    `rename` maps saved paths, or their first parts, to those of `like` or to None; or is a function of a saved path.
    `convert(path, array)` may then transpose or reshape each NumPy array, and `cast` allows other dtypes.
    """
    return _restored(directory, step, like, rename, convert, cast, False)
