"""Vector loads, stores and shuffles. A mask switches lanes off, and such a lane touches no memory."""

from fjax.backends.cpu.builder import BOOL, I32, Type, Value
from fjax.compiler.schedule.cpu.vectorize import LARGEST_SHUFFLED_STRIDE


def lane_numbers(like: Value, lanes: int) -> Value:
    """0, 1, 2, ... in the element type of `like`."""
    return like.function.integers(like.type.of(1), range(lanes))


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of the lanes below `count`, which may be negative but must fit in 32 bits."""
    if count.literals:
        return count.function.integers(BOOL, [lane < int(count.literals[0]) for lane in range(lanes)])
    narrow = count.to(I32)
    return lane_numbers(narrow, lanes) < narrow


def _reversed(vector: Value) -> Value:
    return vector.shuffle(range(vector.type.lanes - 1, -1, -1))


def _masked_read(name: str, pointer: Value, type: Type, mask: Value) -> Value:
    function = pointer.function
    name = f"llvm.masked.{name}.{type.suffix}.{pointer.type.suffix}"
    return function.call(name, type, pointer, mask, function.constant(type, 0))


def load_contiguous(pointer: Value, type: Type, mask: Value | None) -> Value:
    if mask is None:
        return pointer.load(type)
    if pointer.function.module.has_avx_masks and type.bits >= 32 and mask.literals is None:
        return _load_by_avx(pointer, type, mask)
    return _masked_read("load", pointer, type, mask)


def _load_by_avx(pointer: Value, type: Type, mask: Value) -> Value:
    """Names the instruction. Where LLVM finds out late that a mask is constant, its own load may read masked lanes."""
    function, lanes = pointer.function, min(max(type.lanes, 128 // type.bits), 256 // type.bits)
    name = f"llvm.x86.avx.maskload.{'ps' if type.bits == 32 else 'pd'}{'.256' * (lanes * type.bits == 256)}"
    signs = mask.select(function.constant(type.as_kind("i"), -1), 0)
    parts = []
    for start in range(0, type.lanes, lanes):
        wanted = signs.shuffle(
            [min(at, type.lanes) for at in range(start, start + lanes)], function.constant(signs.type, 0)
        )
        parts.append(function.call(name, Type("f", type.bits, lanes), pointer.offset(start, type.of(1)), wanted))
    return _joined(parts).shuffle(range(type.lanes)).bitcast(type)


def can_load_strided(stride: object) -> bool:
    return isinstance(stride, int) and stride != 0 and -1 <= stride <= LARGEST_SHUFFLED_STRIDE


def load_strided(pointer: Value, stride: int, type: Type, mask: Value | None) -> Value:
    """Loads the whole run that the lanes lie in, and picks them out of it."""
    lanes = type.lanes
    if stride == 1:
        return load_contiguous(pointer, type, mask)
    if stride == -1:
        return _reversed(
            load_contiguous(pointer.offset(1 - lanes, type.of(1)), type, None if mask is None else _reversed(mask))
        )
    if mask is None and lanes >= stride:  # The last vector is moved back, so that it ends with the last lane.
        starts = [*range(0, (stride - 1) * lanes, lanes), (stride - 1) * (lanes - 1)]
        run = _joined([pointer.offset(start, type.of(1)).load(type) for start in starts])
        return run.shuffle(
            [at + (stride - 1) * (at >= (stride - 1) * lanes) for at in range(0, lanes * stride, stride)]
        )
    wanted = _spread(_or_all(mask, pointer.function.constant(type, 0)), stride)
    parts = [
        load_contiguous(pointer.offset(start, type.of(1)), type, wanted.shuffle(range(start, start + lanes)))
        for start in range(0, lanes * stride, lanes)
    ]
    return _joined(parts).shuffle(range(0, lanes * stride, stride))


def _joined(vectors: list[Value]) -> Value:
    """One after another, and then anything, up to a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [a.shuffle(range(2 * a.type.lanes), b) for a, b in pairs]
    return vectors[0]


def transposed(vectors: list[Value]) -> list[Value]:
    """Transposes a square, by swapping ever larger blocks across the diagonal. An element may take several lanes."""
    lanes, size = vectors[0].type.lanes, 1
    while size < len(vectors):
        width = size * lanes // len(vectors)
        low = [lane if lane & width == 0 else lanes + lane - width for lane in range(lanes)]
        for first in (row for row in range(len(vectors)) if row & size == 0):
            a, b = vectors[first], vectors[first + size]
            vectors[first], vectors[first + size] = a.shuffle(low, b), a.shuffle([pick + width for pick in low], b)
        size *= 2
    return vectors


def store_interleaved(pointer: Value, values: list[Value]) -> None:
    """The first lane of each value, then the second lane of each, and so on."""
    run, count, type = _joined(values), len(values), values[0].type
    for start in range(0, count * type.lanes, type.lanes):
        picks = [at % count * type.lanes + at // count for at in range(start, start + type.lanes)]
        pointer.offset(start, type.of(1)).store(run.shuffle(picks))


def store_first(pointer: Value, value: Value, count: int) -> None:
    """The first lanes, in pieces. Without AVX-512, one masked store takes longer than all of them."""
    start = 0
    while start < count:
        size = 1 << (count - start).bit_length() - 1
        piece = value.shuffle(range(start, start + size)) if size > 1 else value.lane(start)
        pointer.offset(start, value.type.of(1)).store(piece)
        start += size


def _spread(vector: Value, stride: int) -> Value:
    """The lanes `stride` apart in a vector of a power-of-two length, with zeros between them."""
    lanes = vector.type.lanes
    picks = range(lanes << (stride - 1).bit_length())
    zeros = vector.function.constant(vector.type, 0)
    return vector.shuffle([i // stride if i % stride == 0 and i < lanes * stride else lanes for i in picks], zeros)


def gather(pointers: Value, type: Type, mask: Value | None) -> Value:
    return _masked_read("gather", pointers, type, _or_all(mask, pointers))


def store_contiguous(pointer: Value, value: Value, mask: Value | None) -> None:
    if mask is None:
        pointer.store(value)
    else:
        pointer.function.call_void(f"llvm.masked.store.{value.type.suffix}.p0", value, pointer, mask)


def store_strided(pointer: Value, stride: int, value: Value, mask: Value | None) -> None:
    """Spreads the lanes over the whole run that they lie in, and stores that with the gaps masked off."""
    if stride > 1:
        value, mask = _spread(value, stride), _spread(_or_all(mask, value), stride)
    store_contiguous(pointer, value, mask)


def scatter(pointers: Value, value: Value, mask: Value | None) -> None:
    name = f"llvm.masked.scatter.{value.type.suffix}.{pointers.type.suffix}"
    pointers.function.call_void(name, value, pointers, _or_all(mask, pointers))


def _or_all(mask: Value | None, like: Value) -> Value:
    return like.function.constant(BOOL.of(like.type.lanes), True) if mask is None else mask


def prefetch(pointer: Value) -> None:
    """Asks for a cache line, which may lie outside every buffer: a prefetch never faults."""
    options = (pointer.function.constant(I32, option) for option in (0, 3, 1))  # For reading, to keep, as data.
    pointer.function.call_void("llvm.prefetch.p0", pointer, *options)
