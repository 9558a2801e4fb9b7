"""Reads the IDX format: a magic number, the sizes of the axes as big-endian words, and then the elements."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from fjax.data.errors import DataError

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES_MAGIC = b"\0\0\x08"


def _contents(path: Path) -> bytes:
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        # Browsers often unpack a download and keep its name, so the bytes decide, and not the suffix.
        return gzip.decompress(contents) if contents.startswith(_GZIP_MAGIC) else contents
    except EOFError:
        raise DataError(f"{path} is truncated: its compressed data ends early.", "Download it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is corrupt: {error}.", "Download it again.") from None


def read_idx(path: Path) -> np.ndarray:
    """The unsigned bytes in an IDX file, gzipped or not, as a read-only array."""
    contents = _contents(path)
    if not _UNSIGNED_BYTES_MAGIC.startswith(contents[:3]):
        raise DataError(f"{path} is not an IDX file of bytes: it starts with {contents[:4]!r}.", "Download it again.")
    if len(contents) < 4 or len(contents) < (start := 4 + 4 * contents[3]):
        raise DataError(f"{path} is truncated: it ends inside its header.", "Download it again.")
    shape = struct.unpack_from(f">{contents[3]}I", contents, 4)
    found, declared = len(contents) - start, math.prod(shape)
    if found != declared:
        raise DataError(
            f"{path} is {'truncated' if found < declared else 'corrupt'}: "
            f"it holds {found:,} bytes of data, and its header declares {declared:,}.",
            "Download it again.",
        )
    try:
        return np.frombuffer(contents, np.uint8, offset=start).reshape(shape)
    except ValueError:
        raise DataError(f"{path} is corrupt: its header declares an impossible shape.", "Download it again.") from None
