"""Reads the batches of a run, and makes global arrays of them, split by rows."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from fjax._kit.conventions import path_text
from fjax.backends.cluster.global_arrays import assemble
from fjax.backends.cluster.topology import topology
from fjax.backends.memory.devices import Place
from fjax.compiler.array import Array, as_array
from fjax.compiler.errors import ArgumentError, DistributedError, ShapeError
from fjax.compiler.tracing import concrete
from fjax.data import Pipeline, from_arrays, from_generator
from fjax.data.elements import to_numpy
from fjax.experimental.multihost_utils import gather_objects
from fjax.sharding import NamedSharding
from fjax.train.loop import coordination
from fjax.tree_util import PyTreeDef, tree_flatten, tree_leaves_with_path

ARRAYS = (np.ndarray, Array, tuple, Mapping)


class FlatBatch(NamedTuple):
    leaves: list[np.ndarray]
    structure: PyTreeDef

    @property
    def rows(self) -> int:
        return len(self.leaves[0])

    def kind(self) -> int:
        """A hash of its dtypes and of the shapes of one example."""
        return zlib.crc32(repr([(leaf.shape[1:], leaf.dtype.str) for leaf in self.leaves]).encode())


def _to_batch(element: Any, role: str) -> FlatBatch:
    leaves, structure = tree_flatten(element)
    arrays = [to_numpy(leaf, f"`{role}`") for leaf in leaves]
    if len(lengths := {leaf.shape[:1] for leaf in arrays}) != 1 or () in lengths:
        shapes = [f"{path_text(path)} {np.shape(leaf)}".strip() for path, leaf in tree_leaves_with_path(element)]
        raise ShapeError(
            f"`{role}` must give batches, whose arrays all have a row for each example. "
            f"It gave the shapes: {', '.join(shapes[:8]) or 'none'}.",
            "Call `.batch(size)` on a pipeline, or pass a tuple of whole arrays and `batch_size`.",
        )
    return FlatBatch(arrays, structure)


class DataSource:
    """Data in any of the forms that a run takes. Only a function gives each rank batches of its own."""

    def __init__(self, data: Any, role: str, batch_size: int | None, seed: int | None = None, repeats: bool = False):
        self.data, self.role, self.batch_size, self.seed, self.repeats = data, role, batch_size, seed, repeats
        self.is_shared = not callable(data)
        self.pipeline = self._pipeline(data) if self.is_shared else None

    def _pipeline(self, data: Any) -> Pipeline:
        if isinstance(data, Pipeline):
            return data
        if not isinstance(data, ARRAYS):
            if not isinstance(data, Iterable) or isinstance(data, str | bytes):
                raise ArgumentError(
                    f"`{self.role}` cannot be {data!r:.60}.",
                    "Pass a pipeline or an iterable of batches, a tuple of arrays, or a function of (index, count).",
                )
            return from_generator(data)
        if self.batch_size is None:
            raise ArgumentError(f"`{self.role}` is whole arrays, and there is no `batch_size`.", "Pass one.")
        rows = from_arrays(data)
        batches = (rows if self.seed is None else rows.shuffle(self.seed)).batch(self.batch_size)
        return batches.repeat() if self.repeats and len(batches) else batches

    def open(self, index: int, count: int, position: Sequence[int] = (0, -1)) -> "Feed":
        pipeline = self._pipeline(self.data(index, count)) if self.pipeline is None else self.pipeline
        return Feed(pipeline, self, position)


class Feed:
    """Reads batches, skipping empty ones. A position is (batches taken, the pipeline's fingerprint or -1 for any)."""

    def __init__(self, pipeline: Pipeline, source: DataSource, position: Sequence[int]) -> None:
        taken, fingerprint = position
        if fingerprint < 0:
            with pipeline.read() as unread:
                fingerprint = unread.position["fingerprint"]
        self.reader, self.source = pipeline.read({"taken": taken, "fingerprint": fingerprint}), source
        self.given, self.checksum = 0, 0  # That of the first batch, if all ranks must read the same.

    def take(self) -> FlatBatch | None:
        for element in self.reader:
            if (batch := _to_batch(element, self.source.role)).rows:
                if not self.given and self.source.is_shared:
                    self.checksum = zlib.crc32(b"".join(leaf.tobytes() for leaf in batch.leaves))
                self.given += 1
                return batch
        return None

    def position(self) -> tuple[int, int]:
        position = self.reader.position
        return position["taken"], position["fingerprint"]

    def close(self) -> None:
        self.reader.close()


class GlobalBatch(NamedTuple):
    """The examples of all ranks for one step. Its arrays may end in padding, so that the devices divide them."""

    arrays: Any
    rows: int


def _padded(by_rows: NamedSharding, rows: int) -> int:
    return rows + -rows % by_rows._counts(1)[0]


@lru_cache(maxsize=64)
def _placed(by_rows: NamedSharding, rows: int) -> tuple[Place, int, range]:
    """Where a batch goes, its length there, and the rows of that which this process needs."""
    length = _padded(by_rows, rows)
    shares = [range(length)[index] for (index,) in by_rows.addressable_devices_indices_map((length,)).values()]
    return by_rows._place(), length, range(min(each.start for each in shares), max(each.stop for each in shares))


def spread(batch: FlatBatch, by_rows: NamedSharding | None, rows: int | None = None, first: int = 0) -> GlobalBatch:
    """A batch on a mesh, if there is one.

    With `rows`, this process has only some of the batch, from the row `first`.
    """
    rows = rows or batch.rows
    if by_rows is None:
        return GlobalBatch(batch.structure.unflatten(batch.leaves), rows)
    place, length, own = _placed(by_rows, rows)

    def array(leaf: np.ndarray) -> Array:
        leaf = leaf[own.start - first : own.stop - first]
        if missing := len(own) - len(leaf):
            leaf = np.concatenate([leaf, np.zeros((missing, *leaf.shape[1:]), leaf.dtype)])
        share = concrete(as_array(leaf))
        type, box = share.type.with_shape((length, *leaf.shape[1:])), (own, *map(range, leaf.shape[1:]))
        return assemble(type, place, [(box, share)])

    return GlobalBatch(batch.structure.unflatten(list(map(array, batch.leaves))), rows)


@lru_cache(maxsize=64)
def _is_in_place(by_rows: NamedSharding, rows: tuple[int, ...]) -> bool:
    """Whether ranks that have read so many rows each have all that their devices are to hold."""
    ends = [0, *accumulate(rows)]
    places = by_rows.devices_indices_map((_padded(by_rows, ends[-1]),))
    shares = ((device.process_index, range(ends[-1])[index]) for device, (index,) in places.items())
    return all(ends[rank] <= own.start and own.stop <= ends[rank + 1] for rank, own in shares)


def not_shared(role: str) -> DistributedError:
    """Each rank keeps only its part of shared batches, so ranks that read different ones would lose the rest."""
    return DistributedError(
        f"the ranks read different batches from `{role}`, which the runner shares out itself.",
        "Give every rank the same data and seeds, or pass a function of (index, count) that gives a rank its own.",
    )


class Sharder:
    """Joins the batches of all ranks in lockstep, until the last has none left."""

    def __init__(self, feed: Feed, by_rows: NamedSharding | None) -> None:
        self.feed, self.by_rows = feed, by_rows

    def next(self, purpose: str) -> GlobalBatch | None:
        batch, source = self.feed.take(), self.feed.source
        if topology.count == 1 or self.by_rows is None:
            return batch and spread(batch, self.by_rows)
        own = (batch.rows, batch.kind()) if batch else (0, -1)
        rows, kinds, checksums = zip(*coordination.gather_integers([*own, self.feed.checksum], purpose))
        if not any(rows):
            return None
        if source.is_shared:
            if len(set(zip(rows, kinds, checksums))) > 1:
                raise not_shared(source.role)
            return batch and spread(batch, self.by_rows)
        if len(set(kinds) - {-1}) > 1:
            raise DistributedError(
                f"the ranks read examples of different shapes or dtypes from `{source.role}`, which make no one batch.",
                "Pad them to the same shapes on every rank.",
            )
        if _is_in_place(self.by_rows, rows) and all(rows):
            return batch and spread(batch, self.by_rows, sum(rows), sum(rows[: topology.rank]))
        shares = gather_objects(batch and batch.structure.unflatten(batch.leaves), "shares out unequal batches")
        present = [_to_batch(share, source.role) for share, count in zip(shares, rows) if count]
        leaves = list(map(np.concatenate, zip(*(each.leaves for each in present))))
        return spread(FlatBatch(leaves, present[0].structure), self.by_rows)
