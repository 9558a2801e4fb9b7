"""Sharded safetensors: a JSON index whose `weight_map` says which of the files beside it holds each tensor."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np

from fjax.backends.cluster.global_arrays import Box
from fjax.train.checkpoints.errors import CheckpointError, CheckpointNotFoundError, DamagedCheckpointError
from fjax.train.checkpoints.format import EmptyNode, FileReader
from fjax.train.checkpoints.safetensors import LARGEST_HEADER

INDEX_SUFFIX = ".safetensors.index.json"
_AGAIN = "Copy or download the index and its shards again, from one revision."


def weight_map(file: BinaryIO, path: Path) -> dict[str, str] | None:
    """The shard of each tensor, or None if the file is no index. A cache may give an index any name."""
    head = file.read(8)
    file.seek(0)
    is_named = path.name.endswith(".index.json") and not head.lstrip().startswith((b"<", b"version "))  # HTML, Git LFS.
    # A safetensors file has four zeros here, and no text does.
    if head[4:] == bytes(4) or not (is_named or b"{" in head) or os.fstat(file.fileno()).st_size > LARGEST_HEADER:
        return None
    try:
        fields = json.loads(file.read())
    except (ValueError, RecursionError) as error:
        if is_named:
            raise DamagedCheckpointError(f"the index {path} is damaged: it is not JSON ({error}).", _AGAIN) from None
        return None
    finally:
        file.seek(0)
    if not isinstance(fields, dict) or "weight_map" not in fields:
        return None
    table = fields["weight_map"]
    if not isinstance(table, dict) or not table or not all(isinstance(name, str) for name in table.values()):
        raise CheckpointError(f"the `weight_map` of {path} does not map the names of tensors to files.", _AGAIN)
    return table


def _files(index: Path, table: Mapping[str, str]) -> dict[str, Path]:
    """Only the names are held to the folder. The files may be links, as they are in the Hugging Face cache."""
    files = {name: index.parent / name for name in sorted(set(table.values()))}
    for name in files:
        if (parts := PurePosixPath(name)).is_absolute() or ".." in parts.parts:
            raise CheckpointError(
                f"{index} names the shard {name!r}, which is outside its folder.",
                "Put the shards beside the index, and list them by their plain names.",
            )
    if missing := [name for name, path in files.items() if not os.path.isfile(path)]:
        shown = [repr(name) + " (a link to nothing)" * os.path.islink(files[name]) for name in missing[:8]]
        raise CheckpointNotFoundError(
            f"{index.parent} lacks {len(missing)} of the {len(files)} shards that {index.name} lists: "
            f"{', '.join(shown)}{', ...' * (len(missing) > 8)}.",
            "Copy or download the missing shards into that folder.",
        )
    return files


class Shards:
    """The shards of an index, read as one file of another tool. A tensor that the index leaves out is read too."""

    version = step = None

    def __init__(self, index: Path, table: Mapping[str, str], open_shard: Callable[[Path], FileReader]) -> None:
        files = _files(index, table)
        self.path, self.empties = index, list[EmptyNode]()
        self.shards = {path: open_shard(path) for path in dict.fromkeys(files.values())}
        self.owners = {tensor: self.shards[files[name]] for tensor, name in table.items()}
        for tensor, shard in self.owners.items():
            if tensor not in shard.leaves:
                raise CheckpointError(f"{index} places {tensor!r} in {shard.path.name}, which lacks it.", _AGAIN)
        for shard in self.shards.values():
            for tensor in shard.leaves:
                if tensor not in table and (other := self.owners.setdefault(tensor, shard)) is not shard:
                    raise CheckpointError(
                        f"{other.path.name} and {shard.path.name} both hold {tensor!r}, and {index} does not list it.",
                        _AGAIN,
                    )
        self.leaves = {tensor: shard.leaves[tensor] for tensor, shard in self.owners.items()}

    @property
    def headers(self) -> bytes:
        return b"".join(shard.headers for shard in self.shards.values())

    def read(self, name: str, box: Box | None = None) -> np.ndarray:
        return self.owners[name].read(name, box)
