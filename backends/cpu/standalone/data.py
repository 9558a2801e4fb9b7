"""Writes arrays as an ELF object file. They go straight from memory to the file, since a model may have gigabytes."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fjax.backends.cpu.runtime.memory import ALIGNMENT
from fjax.backends.cpu.target import Target

SYMBOL = "fjax_data"

_HEADER, _SECTION, _SYMBOL = map(struct.Struct, ("<16sHHIQQQIHHHHHH", "<IIQQQQIIQQ", "<IBBHQQ"))
_IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1.
_RELOCATABLE, _X86_64, _AARCH64 = 1, 62, 183
_BITS, _SYMBOLS, _STRINGS = 1, 2, 3
_ALLOCATED, _LARGE = 0x2, 0x10000000  # A large section goes last, so that the others stay within 2 GB of the code.
_GLOBAL_OBJECT, _HIDDEN = 0x11, 2


def offsets(arrays: Sequence[np.ndarray]) -> list[int]:
    """Where each array lies from `SYMBOL`, and then where the last one ends."""
    starts = [0]
    for array in arrays:
        starts.append(starts[-1] + array.nbytes + -array.nbytes % ALIGNMENT)
    return starts


def write_object(path: Path, arrays: Sequence[np.ndarray], target: Target) -> None:
    names = ["", SYMBOL, ".lrodata" if target.is_x86 else ".rodata", ".symtab", ".strtab", ".note.GNU-stack"]
    strings = "".join(f"{name}\0" for name in names).encode()
    _, symbol, data_name, symbols_name, strings_name, note_name = (strings.index(f"{x}\0".encode()) for x in names)
    size = offsets(arrays)[-1] + ALIGNMENT  # Never empty.
    symbols = bytes(_SYMBOL.size) + _SYMBOL.pack(symbol, _GLOBAL_OBJECT, _HIDDEN, 1, 0, size)
    symbols_at = _HEADER.size + size
    strings_at = symbols_at + len(symbols)
    strings += bytes(-len(strings) % 8)
    # The name, type, flags, address, offset, size, two links, alignment and size of an entry.
    sections = [
        (0,) * 10,
        (data_name, _BITS, _ALLOCATED | _LARGE * target.is_x86, 0, _HEADER.size, size, 0, 0, ALIGNMENT, 0),
        (symbols_name, _SYMBOLS, 0, 0, symbols_at, len(symbols), 3, 1, 8, _SYMBOL.size),
        (strings_name, _STRINGS, 0, 0, strings_at, len(strings), 0, 0, 1, 0),
        (note_name, _BITS, 0, 0, strings_at, 0, 0, 0, 1, 0),  # Without it, linkers make the stack executable.
    ]
    machine, sections_at = _X86_64 if target.is_x86 else _AARCH64, strings_at + len(strings)
    table = (_SECTION.size, len(sections), 3)
    with path.open("wb") as file:
        file.write(_HEADER.pack(_IDENTITY, _RELOCATABLE, machine, 1, 0, 0, sections_at, 0, _HEADER.size, 0, 0, *table))
        for array in arrays:
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            file.write(bytes(-array.nbytes % ALIGNMENT))
        file.write(b"".join([bytes(ALIGNMENT), symbols, strings, *(_SECTION.pack(*row) for row in sections)]))
