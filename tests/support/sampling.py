"""Chooses the part of a sweep that plain pytest runs, and marks the rest as slow."""

import re
import zlib
from collections import defaultdict

import pytest


def seeds(start, quick, total):
    return [pytest.param(start + n, marks=() if n < quick else pytest.mark.slow) for n in range(total)]


def sampled(rows, share):
    """One row in `share` runs in plain pytest."""
    rows = [row if isinstance(row, tuple) else (row,) for row in rows]
    text = lambda row: re.sub(" at 0x[0-9a-f]+", "", repr(row))  # A function's address differs between workers.
    return [
        pytest.param(*row, marks=pytest.mark.slow if zlib.crc32(text(row).encode()) % share else ()) for row in rows
    ]


def thin_out(items):
    """Applies the marker `one_in(n)` to the cases of a test that are not slow already. One always stays."""
    cases = defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("one_in")) and not item.get_closest_marker("slow"):
            cases[item.function, *marker.args].append(item)
    for (_, share), group in cases.items():
        group.sort(key=lambda item: zlib.crc32(item.name.encode()))
        for item in group[-(-len(group) // share) :]:
            item.add_marker(pytest.mark.slow)
