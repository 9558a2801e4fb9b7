"""Replaces a file in one step, for files that can be made again and so need not survive a power cut."""

import glob
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

_ABANDONED = 600  # Seconds after which an unfinished file is taken to be a killed process's.


def replace_file(path: Path, contents: bytes) -> None:
    """Readers see the old contents or the new ones, even when several processes write at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for left in path.parent.glob(f".{glob.escape(path.name)}.*.fjax-partial"):
        with suppress(OSError):
            if time.time() - left.stat().st_mtime > _ABANDONED:
                left.unlink()
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(8)}.fjax-partial")
    try:
        unfinished.write_bytes(contents)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)
