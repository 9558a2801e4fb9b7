"""`Search`, for one block of queries: a binary search without branches, in every lane of a vector at once."""

from fjax.backends.cpu.access import first_lanes, gather, load_contiguous, store_contiguous
from fjax.backends.cpu.builder import I32, Value, Variable
from fjax.backends.cpu.routines import Site
from fjax.backends.cpu.routines.vectors import bits_type, ordered
from fjax.compiler.primitives.ordering import SEARCH_BLOCK


def emit(site: Site) -> None:
    function, search, dtype = site.function, site.routine, site.types[0].dtype
    element, blocks = bits_type(dtype), search.blocks(site.types)
    # Two registers hide the latency of a gather. A lone query, as in a loop's body, needs neither.
    lanes = 1 if site.types[1].shape[1] == 1 else site.target.core.vector_bytes // 2
    length, count = (site.dim(type.shape[1]) for type in site.types)
    row, first = site.item / blocks, site.item % blocks * SEARCH_BLOCK
    table = site.operands[0].offset(row * length, element)
    end = count if blocks == 1 else function.intrinsic("smin", first + SEARCH_BLOCK, count)
    with function.loop(first, end, lanes) as start:
        at, mask = row * count + start, first_lanes(end - start, lanes) if lanes > 1 else None
        queries = ordered(load_contiguous(site.operands[1].offset(at, element), element.of(lanes), mask), dtype)
        # The answer lies in [low, low + span].
        low, span = Variable(function.constant(I32.of(lanes), 0)), Variable(length.to(I32))
        with function.forever() as done:
            function.leave_if(span.get().eq(0), done)
            half = span.get() >> 1
            places = table.offset(low.get() + half, element)
            probes = ordered(gather(places, element.of(lanes), None) if lanes > 1 else places.load(element), dtype)
            is_before: Value = probes <= queries if search.right else probes < queries
            low.set(is_before.select(low.get() + (span.get() - half), low.get()))
            span.set(half)
        store_contiguous(site.results[0].offset(at, I32), low.get(), mask)
