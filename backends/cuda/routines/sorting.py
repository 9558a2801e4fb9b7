"""`Sort`. Each row's list of positions is sorted stably by one key after another, the least significant first.

A list that fits a block is sorted there by a bitonic network, and a longer one by radix. When only the first few are
wanted, rounds keep the first few of each tile, by selection or by the network, until what is left fits a block.
"""

from dataclasses import dataclass, field
from math import prod

from fjax.backends.cuda.launches import Pointer
from fjax.backends.cuda.routines import Site, cumulative
from fjax.backends.cuda.unit import memory_type
from fjax.compiler import dtypes
from fjax.compiler.dtypes import DType
from fjax.compiler.passes.gpu.sorted_keys import SortKeys
from fjax.compiler.schedule.gpu.spreading import WARP, power_above, power_below
from fjax.compiler.symbolic.dims import static

_ITEMS = 8  # The most entries that a thread holds.
_SMALLEST_TEAM = 8  # Its lanes read one sector of memory together.
_SMALLEST_BLOCK = 128
_TILE_BYTES = 16 * 1024  # Of a block's words. Twice as many, with their places, would overflow shared memory.
_SHRINKING = 8  # A round aims to keep at most one entry in this many, and is worth it if it keeps one in half as many.
_MANY_ENTRIES = 2**20  # From here on, a round should save more work than its launch costs.
_RADIX = _SELECTING_THREADS = 256  # As in radix.cuh and selection.cuh.
_RADIX_BYTES = 128  # Of the entries that a thread holds.
_RADIX_ITEMS = 16
_CHUNKS = 3  # Of a radix sort, for each multiprocessor: as many blocks as it holds at once.
_FEW_CHUNKS = 16  # A block adds up the counts of so many in less time than a launch takes.
_MOST_SELECTED = _SELECTING_THREADS // 2  # With more, the threads' first entries would rule out too few.
_SELECTING_BYTES = 128  # Of the words that a thread holds.
_SHORTEST_SELECTION = 1024


def _word_type(key: Pointer) -> DType:
    return dtypes.unsigned(dtypes.INT64 if key.dtype.itemsize == 8 else dtypes.INT32)


@dataclass
class _Sorter:
    site: Site
    rows: int
    length: int
    listed: int  # How many positions of each row are left.
    positions: Pointer | None = None  # The lists so far. None stands for whole rows in order.
    spares: dict[tuple[DType, int], list[Pointer]] = field(default_factory=dict)

    def spare(self, dtype: DType, width: int, in_use: Pointer | None) -> Pointer:
        """Memory for `width` elements in each row. Passes ping-pong between two buffers."""
        made = self.spares.setdefault((dtype, width), [])
        if all(pointer == in_use for pointer in made):
            made.append(self.site.temporary(dtype, self.rows * width))
        return next(pointer for pointer in made if pointer != in_use)

    def key_list(self, key: Pointer, in_order: bool = False) -> tuple[str, dict[str, Pointer | int]]:
        """A line of C++ that declares `list`, and the arguments that it names."""
        order = {} if self.positions is None else {"positions": self.positions}
        flags = f"{in_order or not order}, {self.site.routine.descending}, {self.site.routine.by_bits}".lower()
        fields = f"keys, {'positions' if order else 'nullptr'}, length, listed, {flags}"
        arguments: dict[str, Pointer | int] = {"keys": key, **order, "length": self.length, "listed": self.listed}
        return f"const KeyList<{memory_type(key.dtype)}> list = {{{fields}}};\n", arguments

    def sort(self, key: Pointer, kept: int, result: Pointer | None) -> None:
        """Sorts the lists by one key, and leaves the first `kept` of each in `result`, or else in a temporary."""
        while kept <= _MOST_SELECTED and self.listed > _SHORTEST_SELECTION:
            self.select(key, kept, result)
            if self.listed == kept:
                return
        longest = _TILE_BYTES // _word_type(key).itemsize
        tile = min(max(power_above(_SHRINKING * kept), _SMALLEST_TEAM * _ITEMS), longest)
        if 2 * tile >= _SHRINKING * kept:
            while self.listed > (tile if self.rows * self.listed >= _MANY_ENTRIES else longest):
                self.sort_tiles(key, tile, kept, None)
        if self.listed <= longest:
            self.sort_tiles(key, power_above(self.listed), kept, result)
        else:
            self.sort_by_radix(key, kept, result or self.site.temporary(dtypes.INT32, self.rows * kept))

    def select(self, key: Pointer, kept: int, result: Pointer | None) -> None:
        """Keeps the first of each tile. They go to `result` if a row is one tile."""
        word_bytes = _word_type(key).itemsize
        items = min(power_above(-(-self.listed // _SELECTING_THREADS)), _SELECTING_BYTES // word_bytes)
        tile, room = items * _SELECTING_THREADS, -(-kept // 16) * 16
        width = self.listed // tile * kept + min(self.listed % tile, kept)
        result = result if result and width == kept else self.spare(dtypes.INT32, width, self.positions)
        declaration, arguments = self.key_list(key)
        arguments |= {"result": result, "kept": kept, "width": width}
        statement = f"{declaration}select_in_tiles<{items}, {room}>(list, result, kept, width);"
        blocks, shared = self.rows * -(-self.listed // tile), room * items * (word_bytes + 2) + 4
        self.site.launch("sorting/selection", statement, blocks, _SELECTING_THREADS, shared, **arguments)
        self.positions, self.listed = result, width

    def sort_tiles(self, key: Pointer, tile: int, kept: int, result: Pointer | None) -> None:
        items = min(max(tile // _SMALLEST_TEAM, 1), _ITEMS)
        team, width = tile // items, self.listed // tile * kept + min(self.listed % tile, kept)
        threads = max(team, _SMALLEST_BLOCK)
        blocks = -(-self.rows * -(-self.listed // tile) * team // threads)
        shared = cumulative.redeal_bytes(threads, team, 1, items, 2)
        shared += items * threads * (_word_type(key).itemsize + 2) if team > WARP else 0

        result = result or self.spare(dtypes.INT32, width, self.positions)
        declaration, arguments = self.key_list(key)
        arguments |= {"result": result, "rows": self.rows, "kept": kept, "width": width}
        statement = f"{declaration}sort_tiles<{threads}, {team}, {items}>(list, result, rows, kept, width);"
        self.site.launch("sorting/bitonic", statement, blocks, threads, shared, **arguments)
        self.positions, self.listed = result, width

    def sort_by_radix(
        self, key: Pointer, kept: int, result: Pointer | None, sorted_keys: Pointer | None = None
    ) -> None:
        """For each byte of the key: a histogram of each chunk, a prefix sum of the counts, and a scatter.

        Positions move only if they have a `result`.
        """
        site, size = self.site, key.dtype.itemsize
        entry_bytes = size + 4 * bool(result)
        items = min(power_below(_RADIX_BYTES // entry_bytes), _RADIX_ITEMS)
        tile = items * _RADIX
        chunk_length = -(-self.listed // (tile * max(_CHUNKS * site.target.processors // self.rows, 1))) * tile
        chunks = -(-self.listed // chunk_length)
        counts = self.spare(dtypes.unsigned(dtypes.INT32), _RADIX * chunks, None)
        ends = self.spare(counts.dtype, _RADIX * chunks, counts) if chunks > _FEW_CHUNKS else counts
        # The sorted tile; then for each digit its move, a tally for each warp, and two totals of `scan_team`.
        shared = tile * entry_bytes + _RADIX * 4 * (1 + _RADIX // WARP + 2)
        listed = self.rows * self.listed
        keys = [  # The last pass would write to the first of these.
            sorted_keys or site.temporary(key.dtype, listed * (size > 2)),
            site.temporary(key.dtype, listed * (size > 1)),
        ]
        blocks, are_totals = self.rows * chunks, ends != counts
        for byte in range(size):
            declaration, source = self.key_list(keys[(size - byte) % 2] if byte else key, in_order=byte > 0)
            declaration += f"const RadixPass<{memory_type(key.dtype)}, {items}> pass = {{list, byte, chunk_length}};\n"
            source.update(byte=byte, chunk_length=chunk_length, counts=counts)
            site.launch("sorting/radix", f"{declaration}pass.count(counts);", blocks, _RADIX, 4 * _RADIX + 4, **source)
            if are_totals:
                cumulative.scan(site, "add", [counts], ends, (self.rows * _RADIX, chunks, 1))

            is_last = byte == size - 1
            if result:
                self.positions = result if is_last else self.spare(dtypes.INT32, self.listed, self.positions)
            new_keys = sorted_keys if is_last else keys[(size - 1 - byte) % 2]
            moved = {"new_keys": new_keys, "new_positions": self.positions}
            flags = f"{bool(new_keys)}, {bool(result)}, {are_totals}".lower()
            names = ", ".join(name if x else "nullptr" for name, x in moved.items())
            source.update({k: x for k, x in moved.items() if x}, counts=ends, kept=kept if is_last else self.listed)
            statement = f"{declaration}pass.deal<{flags}>(counts, {names}, kept);"
            site.launch("sorting/radix", statement, blocks, _RADIX, shared, **source)
        self.listed = kept


def plan(site: Site) -> None:
    *batch, length = static(site.types[0].shape)
    (result, *others), rows = site.results, prod(batch)
    sorter = _Sorter(site, rows, length, length)
    if isinstance(site.routine, SortKeys):
        sorter.sort_by_radix(site.operands[0], length, others[0] if others else None, result)
    elif result.count:
        for key in site.operands[:0:-1]:
            sorter.sort(key, length, None)
        sorter.sort(site.operands[0], result.count // rows, result)
