"""Parallel I/O for arrays that are split over processes. Each rank writes slabs where they lie in the whole array, so
the file is an ordinary one: it takes its name atomically, and any number of ranks can read it."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fjax.backends.cluster.global_arrays import Box, overlap, within
from fjax.backends.cluster.topology import topology
from fjax.train.checkpoints import boxes, durable, format
from fjax.train.checkpoints.adding import AtomicSave
from fjax.train.checkpoints.checksums import CrcBlock
from fjax.train.checkpoints.collective import exchange, on_all, on_first
from fjax.train.checkpoints.errors import CheckpointError, DamagedCheckpointError
from fjax.train.checkpoints.format import EmptyNode, Leaf
from fjax.train.checkpoints.leaves import elements

BLOCK_BYTES = 4 << 20  # A rank reads less than this beyond each end of its part. A block takes 21 bytes of the header.
_SHARED = "All ranks must see one directory, on a file system that lets them write different ranges of a file."
_PURPOSE = "saves a checkpoint"

_Fragments = list[tuple[Box, np.ndarray]]


class _Slab(NamedTuple):
    """A block of a leaf. `holder` is the rank that has all of it, if one does."""

    name: str
    box: Box
    holder: int | None


def _slabs(name: str, leaf: Leaf, value: Any) -> Iterator[_Slab]:
    owners = boxes.owners(value)
    for box in boxes.slabs(leaf.shape, BLOCK_BYTES // (leaf.dtype.itemsize or 1), owners):
        ranks = {device.process_index for piece, device in owners.items() if overlap(piece, box) is not None}
        yield _Slab(name, box, ranks.pop() if len(ranks) == 1 else None)


def _open(path: Path) -> BinaryIO:
    try:
        return open(path, "r+b")
    except FileNotFoundError:
        raise CheckpointError(f"rank {topology.rank} does not see {path}, which rank 0 has made.", _SHARED) from None


class _SlabWriter:
    """One rank's share of the writing. `starts` has the place of each leaf in the file."""

    def __init__(self, path: Path, starts: dict[str, int], leaves: Mapping[str, Leaf], values: dict[str, Any]) -> None:
        self.path, self.starts, self.leaves = path, starts, leaves
        self.checksums: dict[_Slab, int] = {}
        on_host = lambda name: {box: elements(x) for box, x in boxes.owned_pieces(values[name]).items()}
        self.pieces = functools.lru_cache(maxsize=1)(on_host)

    def fragments(self, slab: _Slab) -> _Fragments:
        """What this rank has of a slab."""
        found = ((overlap(box, slab.box), box, piece) for box, piece in self.pieces(slab.name).items())
        return [(common, piece[within(common, box)]) for common, box, piece in found if common is not None]

    def write(self, slabs: Iterable[tuple[_Slab, _Fragments]]) -> None:
        with _open(self.path) as file:
            for slab, fragments in slabs:
                leaf = self.leaves[slab.name]
                content = np.empty(boxes.shape_of(slab.box), leaf.dtype)
                for box, fragment in fragments:
                    content[within(box, slab.box)] = fragment
                file.seek(self.starts[slab.name] + boxes.span(slab.box, leaf.shape).start * content.itemsize)
                self.checksums[slab] = format.write_elements(file, content)

    def write_shared(self, slabs: Sequence[_Slab]) -> None:
        """All ranks call it with the same slabs, at most one for each, and send each its fragments."""
        received = exchange([*map(self.fragments, slabs), *[[]] * (topology.count - len(slabs))], _PURPOSE)
        own = [(slab, [x for each in received for x in each]) for slab in slabs[topology.rank : topology.rank + 1]]
        on_all(lambda: self.write(own), _PURPOSE)

    def check(self) -> None:
        """Reads back all that this rank wrote, once the file is complete.

        A network file system that writes back whole pages would let one host's write undo its neighbour's.
        """
        with _open(self.path) as file:
            durable.forget(file)
            try:
                reader = format.FileReader(file, self.path, str)
                for slab in self.checksums:
                    reader.verify_box(slab.name, slab.box)
                for name in self.leaves.keys() - self.starts if topology.rank == 0 else ():
                    reader.verify(name)
            except DamagedCheckpointError:
                raise CheckpointError(
                    f"{self.path.parent} lost what rank {topology.rank} wrote, so nothing was saved.", _SHARED
                ) from None


def write(save: AtomicSave, leaves: Mapping[str, Leaf], empties: Sequence[EmptyNode], values: dict[str, Any]) -> None:
    """Rank 0 owns the file, and also writes its header and the leaves that are not split."""
    plan = {name: list(_slabs(name, leaves[name], x)) for name, x in values.items() if boxes.is_split(x)}
    slabs, stack = [slab for each in plan.values() for slab in each], ExitStack()
    size = lambda slab: math.prod(boxes.shape_of(slab.box)) * leaves[slab.name].dtype.itemsize
    writer: format.FileWriter
    file: BinaryIO

    def begin() -> tuple[int, str, dict[str, int]]:
        nonlocal writer, file
        sizes = {name: list(map(size, each)) for name, each in plan.items()}
        file = stack.enter_context(save.creating())
        writer = format.FileWriter(file, save.step, leaves, empties, lambda name: elements(values[name]), sizes)
        return save.step, Path(file.name).name, writer.reserve()

    def write_own() -> dict[_Slab, int]:
        own.write((slab, own.fragments(slab)) for slab in slabs if slab.holder == topology.rank)
        if topology.rank == 0:
            writer.write_whole_leaves()
        with _open(own.path) as written:
            durable.flush(written)
        return own.checksums

    def write_header() -> None:
        writer.write_header({name: [CrcBlock(size(x), checksums[x]) for x in each] for name, each in plan.items()})
        durable.flush(file)

    with stack:
        save.step, unfinished, starts = on_first(begin, _PURPOSE)
        own = _SlabWriter(save.directory / unfinished, starts, leaves, values)
        shared = [slab for slab in slabs if slab.holder is None]
        for first in range(0, len(shared), topology.count):
            own.write_shared(shared[first : first + topology.count])
        checksums = {slab: checksum for each in on_all(write_own, _PURPOSE) for slab, checksum in each.items()}
        on_first(write_header, _PURPOSE)
        on_all(own.check, _PURPOSE)
        on_first(stack.close, _PURPOSE)  # The file takes its name.
