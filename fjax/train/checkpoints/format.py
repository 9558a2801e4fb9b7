"""What a checkpoint adds to a safetensors file, as docs/checkpoints.md specifies it.

Whatever was once written must be read for ever. Raise `VERSION` for anything that an older reader would misread.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fjax.backends.cluster.global_arrays import Box
from fjax.compiler import dtypes
from fjax.compiler.dtypes import DType
from fjax.train.checkpoints import boxes
from fjax.train.checkpoints import safetensors as container
from fjax.train.checkpoints.checksums import CrcBlock, joined
from fjax.train.checkpoints.errors import CheckpointError, DamagedCheckpointError
from fjax.train.checkpoints.safetensors import Malformed

VERSION = 1
_PREFIX = "fjax.checkpoint."
# Every version's header starts with this and then eight digits, so that damage is never taken for a newer version.
_OPENING = f'{{"{container.METADATA}":{{"{_PREFIX}header_crc32":"'.encode()
_DIGITS = slice(8 + len(_OPENING), 16 + len(_OPENING))

BIG_INT = np.dtype(object)  # How NumPy holds an int of more than 64 bits.
# For each dtype that safetensors lacks: its name, the code of its parts, and their number along a last axis.
_ENCODINGS: dict[DType, tuple[str, str, int | None]] = {
    dtypes.COMPLEX128: ("complex128", "F64", 2),
    dtypes.KEY: ("threefry2x32", "U32", 2),
    dtypes.FLOAT0: ("float0", "U8", 0),
    BIG_INT: ("integer", "U8", None),
    **{dtype: (dtype.name, "U8", 1) for dtype in dtypes.EMULATED if dtype not in container.CODES},
}
_DECODINGS = {name: dtype for dtype, (name, _, _) in _ENCODINGS.items()}
_KINDS = ("array", "weak_array", "numpy", "numpy_scalar", "python")

Parts = tuple[str | int, ...]


class Leaf(NamedTuple):
    """All that is known of a leaf without its elements."""

    path: Parts
    kind: str  # One of `_KINDS`.
    dtype: DType
    shape: tuple[int, ...]


class EmptyNode(NamedTuple):
    """A None or an empty container in a tree."""

    path: Parts
    kind: str  # "none" or "container".


def is_storable(dtype: DType) -> bool:
    return dtype in container.CODES or (dtype in _ENCODINGS and dtype != BIG_INT)


def _header_checksum(raw: bytes) -> bytes:
    return b"%08x" % zlib.crc32(raw[_DIGITS.stop :], zlib.crc32(raw[: _DIGITS.start]))


def _integer_bytes(value: np.ndarray) -> np.ndarray:
    number: int = value.item()
    return np.frombuffer(number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True), np.uint8)


def write_elements(file: BinaryIO, value: np.ndarray) -> int:
    """Streams an array, and returns its checksum."""
    checksum = 0
    for piece in container.pieces(value):
        checksum = zlib.crc32(piece, checksum)
        file.write(piece)
    return checksum


class FileWriter:
    """Lays a file out, and streams the leaves, whose elements `fetch` gives by name, one at a time.

    Others write those that are named in `block_sizes`.
    """

    def __init__(
        self,
        file: BinaryIO,
        step: int,
        leaves: Mapping[str, Leaf],
        empties: Sequence[EmptyNode],
        fetch: Callable[[str], np.ndarray],
        block_sizes: Mapping[str, Sequence[int]],
    ) -> None:
        self._file, self._step, self._hollows, self._in_blocks = file, step, empties, block_sizes.keys()
        self._stored = lambda name: _integer_bytes(fetch(name)) if leaves[name].dtype == BIG_INT else fetch(name)
        self._records: dict[str, dict[str, Any]] = {}
        types = {}
        for name, leaf in leaves.items():
            self._records[name] = {"path": leaf.path, "kind": leaf.kind, "crc32": "0" * 8}
            if leaf.dtype in _ENCODINGS:
                self._records[name]["encoding"], code, count = _ENCODINGS[leaf.dtype]
                types[name] = code, (*leaf.shape, len(self._stored(name)) if count is None else count)
            else:
                types[name] = container.CODES[leaf.dtype], leaf.shape
            if name in block_sizes:
                self._records[name]["blocks"] = [(size, "0" * 8) for size in block_sizes[name]]
        self._tensors = container.lay_out(types)
        # Checksums have a fixed width, so the header's length is known before they are.
        self._start = len(self._header())
        if self._start > container.LARGEST_HEADER:
            raise CheckpointError(
                f"the paths of these {len(leaves):,} leaves take {self._start:,} bytes, which is more than safetensors "
                "allows.",
                "Stack small leaves into arrays.",
            )

    def _header(self) -> bytes:
        fields = {"header_crc32": "0" * 8, "version": str(VERSION), "step": str(self._step)}
        fields["leaves"] = container.to_json(self._records)
        fields["empty"] = container.to_json([empty._asdict() for empty in self._hollows])
        raw = container.header_bytes({_PREFIX + key: value for key, value in fields.items()}, self._tensors)
        return raw[: _DIGITS.start] + _header_checksum(raw) + raw[_DIGITS.stop :]

    def reserve(self) -> dict[str, int]:
        """Gives the file its length, and returns where each leaf starts that others write."""
        self._file.truncate(self._start + max((tensor.end for tensor in self._tensors.values()), default=0))
        return {name: self._start + self._tensors[name].start for name in self._in_blocks}

    def write_whole_leaves(self) -> None:
        for name, tensor in self._tensors.items():
            if name not in self._in_blocks:
                if self._file.tell() != self._start + tensor.start:  # Seeking empties the buffer.
                    self._file.seek(self._start + tensor.start)
                self._records[name]["crc32"] = f"{write_elements(self._file, self._stored(name)):08x}"
        self._file.flush()

    def write_header(self, blocks: Mapping[str, Sequence[CrcBlock]]) -> None:
        for name, each in blocks.items():
            self._records[name]["crc32"] = f"{joined(each):08x}"
            self._records[name]["blocks"] = [(size, f"{checksum:08x}") for size, checksum in each]
        self._file.seek(0)
        self._file.write(self._header())


def write(
    file: BinaryIO,
    step: int,
    leaves: Mapping[str, Leaf],
    empties: Sequence[EmptyNode],
    fetch: Callable[[str], np.ndarray],
) -> None:
    """A checkpoint of which one process has all."""
    writer = FileWriter(file, step, leaves, empties, fetch, {})
    writer.write_whole_leaves()
    writer.write_header({})


class FileReader:
    """An open checkpoint, or another tool's safetensors file, which has no `version`, `step` or checksums.

    It reads through one descriptor, so a saver that replaces or removes the file cannot disturb it.
    """

    def __init__(self, file: BinaryIO, path: Path, advice: Callable[[], str]) -> None:
        """`advice` says what to try if the file is damaged."""
        self.path, self._file, self._advice = path, file, advice
        self.version: int | None = None
        self.step: int | None = None
        self.leaves: dict[str, Leaf] = {}
        self.empties: list[EmptyNode] = []
        self.blocks: dict[str, list[CrcBlock]] = {}  # Of the leaves that were saved in parts.
        self._checksums: dict[str, int] = {}
        with self._naming_damage():
            self.header = container.read_header(file)
            if any(key.startswith(_PREFIX) for key in self.header.metadata):
                self._check_header()
                try:
                    self._read_records()
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    raise Malformed("its metadata does not describe its tensors") from None
            else:
                for name, tensor in self.header.tensors.items():
                    # Packed dtypes, such as F4, are listed as void, and refused only if they are read.
                    dtype = container.DTYPES.get(tensor.code, np.dtype("V1"))
                    self.leaves[name] = Leaf(tuple(re.split("[./]", name)), "array", dtype, tensor.shape)

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except Malformed as reason:
            raise DamagedCheckpointError(f"{self.path} is damaged: {reason}.", self._advice()) from None
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error

    def _check_header(self) -> None:
        raw, version = self.header.raw, self.header.metadata.get(_PREFIX + "version", "")
        self.version = int(version) if re.fullmatch("[1-9][0-9]{0,8}", version) else None
        newer = f"format version {version}, which is newer than the {VERSION} that this fjax reads"
        is_newer = self.version is not None and self.version > VERSION
        if not raw.startswith(_OPENING, 8) or raw[_DIGITS] != _header_checksum(raw):
            raise Malformed("its header does not match its checksum" + f", and claims {newer}" * is_newer)
        if is_newer:
            raise CheckpointError(f"{self.path} has {newer}.", "Upgrade fjax to restore it.")
        if self.version is None:
            raise Malformed("it has no format version")

    def _read_records(self) -> None:
        metadata, tensors = self.header.metadata, self.header.tensors
        parts = lambda record: tuple(part if type(part) is int else str(part) for part in record["path"])
        self.step = int(metadata[_PREFIX + "step"])
        self.empties = [EmptyNode(parts(record), record["kind"]) for record in json.loads(metadata[_PREFIX + "empty"])]
        for name, record in json.loads(metadata[_PREFIX + "leaves"]).items():
            code, shape = tensors[name][:2]
            dtype = _DECODINGS[record["encoding"]] if "encoding" in record else container.DTYPES[code]
            if dtype in _ENCODINGS:
                _, expected_code, count = _ENCODINGS[dtype]
                if code != expected_code or (len(shape) != 1 if count is None else shape[-1] != count):
                    raise ValueError(name)
                shape = shape[:-1]
            if record["kind"] not in _KINDS or (shape and record["kind"] in ("python", "numpy_scalar")):
                raise ValueError(name)
            self.leaves[name] = Leaf(parts(record), record["kind"], dtype, shape)
            self._checksums[name] = int(record["crc32"], 16)
            if "blocks" in record:
                blocks = self.blocks[name] = [CrcBlock(size, int(checksum, 16)) for size, checksum in record["blocks"]]
                are_sizes = all(type(block.size) is int and block.size > 0 for block in blocks)
                if not are_sizes or sum(block.size for block in blocks) != tensors[name].end - tensors[name].start:
                    raise ValueError(name)
        if self.leaves.keys() != tensors.keys():
            raise ValueError

    @property
    def headers(self) -> bytes:
        return self.header.raw

    def pieces(self, name: str) -> Iterator[memoryview]:
        """A leaf's bytes, unchecked, through a small buffer."""
        tensor = self.header.tensors[name]
        with self._naming_damage():
            yield from container.read_pieces(
                self._file, len(self.header.raw) + tensor.start, tensor.end - tensor.start, None
            )

    def _checked(self, name: str, wanted: range, into: memoryview | None = None) -> Iterator[tuple[int, memoryview]]:
        """Reads the blocks that hold some bytes of a leaf, and yields each piece with its position."""
        tensor, end = self.header.tensors[name], 0
        origin = len(self.header.raw) + tensor.start
        with self._naming_damage():
            for length, expected in self.blocks.get(name, [(tensor.end - tensor.start, self._checksums.get(name))]):
                start, end, checksum = end, end + length, 0
                if (low := max(start, wanted.start)) >= (high := min(end, wanted.stop)):
                    continue
                at, stop = (low, high) if expected is None else (start, end)
                target = None if into is None else into[at:stop]
                for piece in container.read_pieces(self._file, origin + at, stop - at, target):
                    yield at, piece
                    at, checksum = at + len(piece), zlib.crc32(piece, checksum)
                if expected not in (None, checksum):
                    where = f", in its bytes {start:,} to {end - 1:,}" * (name in self.blocks)
                    raise Malformed(f"the elements of {name!r} do not match their checksum{where}")

    def verify(self, name: str, into: np.ndarray | None = None) -> None:
        """Holds all of a leaf to its checksums, and reads it `into` an array if one is given."""
        size = self.header.tensors[name].end - self.header.tensors[name].start
        buffer = into.reshape(-1).view(np.uint8).data if into is not None and size else None
        for _ in self._checked(name, range(size), buffer):
            pass

    def verify_box(self, name: str, box: Box) -> None:
        """Holds the blocks that a box of a leaf lies in to their checksums."""
        leaf = self.leaves[name]
        for _ in self._checked(
            name, boxes.span((*box, range(leaf.dtype.itemsize)), (*leaf.shape, leaf.dtype.itemsize))
        ):
            pass

    def _read_box(self, name: str, box: Box, into: np.ndarray) -> None:
        box, shape = (*box, range(into.itemsize)), (*self.leaves[name].shape, into.itemsize)  # Of bytes.
        for at, piece in self._checked(name, boxes.span(box, shape)):
            boxes.fill(into[..., None].view(np.uint8), box, shape, at, np.frombuffer(piece, np.uint8))

    def read(self, name: str, box: Box | None = None) -> np.ndarray:
        """A leaf's elements, or a box of them, in memory of their own."""
        leaf, tensor = self.leaves[name], self.header.tensors[name]
        if tensor.code not in container.DTYPES:
            raise CheckpointError(
                f"{name!r} in {self.path} has the dtype {tensor.code}, which fjax cannot read.",
                f"Leave it out, with `rename={{{name!r}: None}}`.",
            )
        if leaf.dtype == BIG_INT:
            self.verify(name, digits := np.empty(tensor.shape, np.uint8))
            return np.array(int.from_bytes(digits.tobytes(), "little", signed=True), BIG_INT)
        with self._naming_damage():
            try:
                value = np.empty(leaf.shape if box is None else boxes.shape_of(box), leaf.dtype)
            except ValueError:
                raise Malformed(f"no array can have the shape of {name!r}") from None
        if box is None:
            self.verify(name, value)
        else:
            self._read_box(name, box, value)
        if leaf.dtype == dtypes.BOOL:  # Compiled code takes every bool for 0 or 1.
            np.not_equal(value.view(np.uint8), 0, out=value)
        return value
