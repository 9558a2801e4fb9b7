"""Prints the statements of a GPU kernel: what each thread of a block does, and the barriers between."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from fjax.backends.cuda.elementwise import COMBINERS, apply, constant
from fjax.backends.cuda.expressions import Emitter
from fjax.backends.cuda.tensor_cores import emit_tensor_product
from fjax.backends.cuda.unit import register_type
from fjax.compiler import dtypes, expr
from fjax.compiler.dtypes import DType
from fjax.compiler.expr import Apply, Load, Reduction, RunningTotal, Span, walk
from fjax.compiler.index import Expr
from fjax.compiler.schedule.gpu.registers import sweeps
from fjax.compiler.schedule.gpu.spreading import WARP, packs, positions
from fjax.compiler.schedule.loops import (
    Choose,
    Contraction,
    GridBarrier,
    Kernel,
    Panel,
    Repeat,
    RowNest,
    SideBySide,
    Statement,
    TensorProduct,
    ThreadNest,
    with_lanes,
)
from fjax.compiler.symbolic.dims import at_most, divide_exactly

_ENOUGH_LOADS = 12  # In flight at once. A loop with fewer in each turn is unrolled.


def reductions(spread: ThreadNest) -> list[Reduction]:
    return [x for x in walk(root for store in spread.stores for root in store.roots) if isinstance(x, Reduction)]


def spans_warps(spread: ThreadNest) -> bool:
    """Whether its teams combine through shared memory, in an array called `partial_<type>`."""
    return spread.team > 1 and spread.team * spread.step > WARP


def emit_statements(out: Emitter, statements: Sequence[Statement], threads: int, ends_in_barrier: bool = False) -> None:
    for number, statement in enumerate(statements, 1):
        match statement:
            case Kernel():
                with out.scope(""):  # A contraction's variables have the same names in every kernel.
                    emit_statements(out, statement.body, threads)
            case RowNest():
                _rows(out, statement, threads)
            case ThreadNest():
                _spread(out, statement, threads)
            case Contraction():
                _contraction(out, statement, threads)
            case TensorProduct():
                emit_tensor_product(out, statement)
            case SideBySide():
                _side_by_side(out, statement, threads)
            case GridBarrier():
                out.line("grid.barrier();")
            case Repeat():
                _repeat(out, statement, threads)
            case _:
                assert isinstance(statement, Choose), statement
                _choose(out, statement, threads)
        if number < len(statements) or ends_in_barrier:
            out.line("__syncthreads();")


def _side_by_side(out: Emitter, together: SideBySide, threads: int) -> None:
    ends = [f"(u32){out.value(end)}" for end in together.ends]
    in_turns = f"for (u32 task = blockIdx.x; task < {ends[-1]}; task += gridDim.x)"
    with out.scope(in_turns if together.in_turns else None):
        task = "task" if together.in_turns else "blockIdx.x"
        for number, (part, end) in enumerate(zip(together.parts, ends)):
            with out.scope(f"{'else ' * (number > 0)}if ({task} < {end})"):
                out.blocks(part.tasks, f"({task} - {ends[number - 1]})" if number else task)
                emit_statements(out, part.body, threads)
        if together.in_turns:
            out.line("__syncthreads();")
    if together.last and together.ticket:
        out.unit.include("tickets")
        with out.when([f"finishes_last({out.buffers[together.ticket]})"]):
            emit_statements(out, together.last.body, threads)


def _repeat(out: Emitter, loop: Repeat, threads: int) -> None:
    turns, turn = loop.limit if loop.count is None else loop.count, out.name("turn")
    assert turns is not None or loop.polls, "nothing could stop this kernel"
    tests = [f"{turn} < {turns}"] * (turns is not None) + ["!is_stopped"] * bool(loop.polls)
    with out.scope(f"for (i64 {turn} = 0; {' && '.join(tests)}; {turn}++)"):
        if loop.count is None:
            emit_statements(out, loop.condition, threads, ends_in_barrier=True)
            goes_on = out.define("bool", "v", f"widen({out.buffers[loop.predicate]}[0])")
            out.line("__syncthreads();")
            out.line(f"if (!{goes_on}) break;")
        emit_statements(out, loop.body, threads, ends_in_barrier=True)
        if loop.polls:  # The loops of a kernel count their turns together.
            with out.when([f"++unpolled >= {loop.polls}"]):
                out.line("unpolled = 0;")
                out.line("is_stopped |= poll();")


def _choose(out: Emitter, choice: Choose, threads: int) -> None:
    index = out.define("i32", "v", f"minimum(maximum({out.buffers[choice.index]}[0], 0), {len(choice.branches) - 1})")
    out.line("__syncthreads();")
    for number, branch in enumerate(choice.branches):
        with out.when([f"{index} == {number}"]):
            emit_statements(out, branch, threads)


def _below(out: Emitter, counter: str, spans: Sequence[Span], step: int) -> list[str]:
    """The test, if one is needed, that a counter which covers `step` positions at a time is inside the spans."""
    count = positions(spans)
    return [f"{counter} < {out.dim(count)}"] if divide_exactly(count, step) is None else []


def _spread(out: Emitter, spread: ThreadNest, threads: int) -> None:
    team, step, totals = spread.team, spread.step, reductions(spread)
    at_once, count = threads // team, positions(spread.spans)
    own = "threadIdx.x" if team == 1 else f"threadIdx.x / {team}" if step == 1 else f"threadIdx.x % {step}"
    is_repeated = not (spread.block or (at_most(1, count) and at_most(count, at_once)))
    with ExitStack() as stack:
        if spread.block:
            own = f"({out.counter}){out.value(spread.block)} * {at_once} + {own}"
        elif not is_repeated:
            stack.enter_context(out.scope())
        else:  # Every thread makes every iteration, since a barrier must not be divergent.
            first = out.name("first")
            stack.enter_context(
                out.scope(f"for ({out.counter} {first} = 0; {first} < {out.dim(count)}; {first} += {at_once})")
            )
            own = f"{first} + {own}"
        counter = out.define(out.counter, "n", own)
        if team == 1:
            stack.enter_context(out.when(_below(out, counter, spread.spans, at_once)))
            stack.enter_context(out.when(out.unflatten(counter, spread.spans)))
            _reduce(out, totals, spread.spans, None)
        else:
            active = _below(out, counter, spread.spans, at_once) + out.unflatten(counter, spread.spans)
            member = out.define("u32", "member", f"threadIdx.x % {team}" if step == 1 else f"threadIdx.x / {step}")
            _reduce(out, totals, spread.spans, (member, team), active, spread.is_sparse)
            if step == 1 and len(totals) <= WARP and not any(span.lanes > 1 for span in spread.spans):
                _combine_rows(out, totals, team, threads // WARP, 0)
                if team > WARP and is_repeated:
                    out.line("__syncthreads();")
            else:
                _combine(out, totals, spread)
            stack.enter_context(out.when([*active, f"{member} == 0"]))
        out.stores(spread.spans, spread.stores, spread.collides)


def _reduce(
    out: Emitter,
    totals: Sequence[Reduction],
    spans: Sequence[Span],
    team: tuple[str, int] | None,
    active: Sequence[str] = (),
    is_sparse: bool = False,
) -> None:
    """Each thread's own part of the reductions, which share one loop. `team` is its place in its team, and the size."""
    if not totals:
        return
    lanes, reduced, bodies = spans[-1].lanes if spans else 1, totals[0].spans, [total.body for total in totals]
    _start_totals(out, totals, lanes)
    running = {node: _start_running(out, node) for node in walk(bodies) if isinstance(node, RunningTotal)}
    assert not running or (team is None and lanes == 1), "one thread must go along each line"
    loads = sum(isinstance(x, Load) and any(span.axis in x.axes for span in reduced) for x in walk(bodies))
    unroll = "1" if loads >= _ENOUGH_LOADS else "8" if is_sparse and loads <= 2 else "4"
    with out.when(active), ExitStack() as stack:
        (first, step), groups = team or ("0", 1), [reduced] if team else [[span] for span in reduced]
        for group in groups:
            out.hoist(bodies)
            k = out.name("k")
            loop = f"for ({out.counter} {k} = {first}; {k} < {out.dim(positions(group))}; {k} += {step})"
            stack.enter_context(out.scope(loop, unroll=unroll if team or running else None))
            stack.enter_context(out.when(out.unflatten(k, group)))
        with out.lanes(spans if lanes > 1 else reduced, bodies):
            for node, (name, wide) in running.items():
                out.line(f"{name} = {COMBINERS[node.name]}::of({name}, ({register_type(wide)}){out.value(node.body)});")
                rounded = apply("convert", [name], wide, node.dtype, out.unit)
                out.values[node] = out.define(register_type(node.dtype), "v", rounded)
            _accumulate(out, totals)


def _start_totals(out: Emitter, totals: Sequence[Reduction], lanes: int) -> None:
    for total in totals:
        name, start = out.name("total"), constant(expr.identity(total.name, total.dtype), total.dtype)
        declared = f"{name}[] = {{{', '.join([start] * lanes)}}}" if lanes > 1 else f"{name} = {start}"
        out.line(f"{register_type(total.dtype)} {declared};")
        out.values[total] = f"{name}[lane]" if lanes > 1 else name


def _accumulate(out: Emitter, totals: Sequence[Reduction]) -> None:
    shared = {child for total in totals for child in total.body.children}
    for total in totals:
        old, body = out.values[total], total.body
        if total.name == "add" and isinstance(body, Apply) and body.name == "mul" and body not in shared:
            out.line(f"{old} = multiply_add({', '.join(map(out.value, body.children))}, {old});")
        else:
            out.line(f"{old} = {COMBINERS[total.name]}::of({old}, {out.value(body)});")


def _start_running(out: Emitter, total: RunningTotal) -> tuple[str, DType]:
    """Declares its variable. A sum of floats starts from -0, which changes no term."""
    is_rounded = dtypes.kind(total.dtype) == "f" and total.name in ("add", "mul")
    wide, name = dtypes.FLOAT64 if is_rounded else total.dtype, out.name("running")
    start = -0.0 if is_rounded and total.name == "add" else expr.identity(total.name, wide)
    out.line(f"{register_type(wide)} {name} = {constant(start, wide)};")
    return name, wide


def _combine(out: Emitter, totals: Sequence[Reduction], spread: ThreadNest) -> None:
    out.unit.include("teams")
    lanes = spread.spans[-1].lanes if spread.spans else 1
    for total in totals:
        name, type = out.values[total], register_type(total.dtype)
        shared = f"partial_{type}" if spans_warps(spread) else f"({type}*)nullptr"
        team = f"<{COMBINERS[total.name]}, {spread.team}, {spread.step}>"
        if lanes > 1:
            out.line(f"combine_teams{team}({name.removesuffix('[lane]')}, {shared});")
        else:
            out.line(f"{name} = combine_team{team}({name}, {shared});")


def _rows(out: Emitter, nest: RowNest, threads: int) -> None:
    """A team past the last row repeats that one and stores nothing, since a barrier must not be divergent."""
    team, column, at_once = nest.team, nest.column, threads // nest.team
    items, kept = -(-packs([column]) // team), dict[Expr, str]()

    @contextmanager
    def elements() -> Iterator[None]:
        with out.scope(f"for (int item = 0; item < {items}; item++)", unroll=""):
            k = out.define(out.counter, "k", f"item * {team} + {member}")
            with out.when(_below(out, k, [column], team)):
                out.unflatten(k, [column])
                out.values |= kept
                yield

    with out.scope(""):
        first = f"({out.counter}){out.value(nest.block)} * {at_once} + " if nest.block else ""
        row = out.define(out.counter, "n", f"{first}threadIdx.x / {team}")
        member, exists = out.define("u32", "member", f"threadIdx.x % {team}"), _below(out, row, nest.spans, at_once)
        out.unflatten(f"({exists[0]} ? {row} : {out.dim(positions(nest.spans) - 1)})" if exists else row, nest.spans)
        for read in walk(root for store in nest.stores for root in store.roots):  # Before any member overwrites it.
            if isinstance(read, Load) and column.axis not in read.axes and read.offset.is_affine:
                out.value(read)
        combined = 0
        for totals, keeps in sweeps(nest.stores, column.axis)[0]:
            bodies, slot = [total.body for total in totals], "[item][lane]" if column.lanes > 1 else "[item][0]"
            out.hoist(bodies)
            _start_totals(out, totals, 1)
            arrays = {node: out.name("kept") for node in keeps}
            for node, name in arrays.items():
                out.line(f"{register_type(node.dtype)} {name}[{items}][{column.lanes}];")
            with elements(), out.lanes([column], bodies):
                for node, name in arrays.items():
                    out.line(f"{name}{slot} = {out.value(node)};")
                _accumulate(out, totals)
            kept |= {node: name + slot for node, name in arrays.items()}
            _combine_rows(out, totals, team, threads // WARP, combined)
            combined += len(totals)
        along = [store for store in nest.stores if column.axis in store.offset.axes]
        if team <= WARP and len(along) < len(nest.stores):  # A shuffle does not order those reads before the stores.
            out.line("__syncwarp(FULL_WARP);")
        with out.when(exists):
            if along:
                out.hoist(root for store in along for root in store.roots)
                with elements():
                    out.stores([column], along)
            if len(along) < len(nest.stores):
                with out.when([f"{member} == 0"]):
                    out.stores([], [store for store in nest.stores if store not in along])


def _combine_rows(out: Emitter, totals: Sequence[Reduction], team: int, warps: int, before: int) -> None:
    """Each of a kernel's totals has its own place in shared memory for each warp, so one barrier serves a sweep."""
    out.unit.include("teams")
    finishing = []
    for number, total in enumerate(totals, before):
        name, type, kind = out.values[total], register_type(total.dtype), COMBINERS[total.name]
        out.line(f"{name} = combine_team<{kind}, {min(team, WARP)}, 1>({name}, ({type}*)nullptr);")
        if team > WARP:
            out.line(
                f"if (threadIdx.x % {WARP} == 0) partial_{type}[{number * warps} + threadIdx.x / {WARP}] = {name};"
            )
            finishing.append(f"{name} = combine_warps<{kind}, {team // WARP}>(partial_{type} + {number * warps});")
    for line in ["__syncthreads();", *finishing] if finishing else ():
        out.line(line)


def _enter(
    out: Emitter, stack: ExitStack, position: str, spans: Sequence[Span], step: int, lanes: int
) -> tuple[Span, ...]:
    """Goes on only if a position, counted in elements, is inside the spans. Names it, and gives the spans lanes."""
    counter, widened = out.define(out.counter, "n", position), with_lanes(spans, lanes)
    stack.enter_context(out.when(_below(out, counter, spans, step)))
    stack.enter_context(out.when(out.unflatten(counter + f" / {lanes}" * (lanes > 1), widened)))
    return widened


def _first(out: Emitter, panel: Panel) -> str:
    return f"({out.counter}){out.value(panel.tile)} * {panel.width} + " if panel.tile.terms else ""


def _fetch(out: Emitter, tiles: Contraction, panel: Panel, side: str) -> None:
    """What lies beyond the operand is zero in both panels, and so adds nothing."""
    kind, (across, deep) = side.title(), (1, panel.lanes) if panel.is_along_depth else (panel.lanes, 1)
    with out.scope(f"for (int part = 0; part < {kind}::PARTS; part++)", unroll=""), ExitStack() as stack:
        out.line(f"{side}.fetched[part] = {{}};")
        stack.enter_context(out.when([f"{kind}::has(part)"]))
        spans = _enter(out, stack, f"{_first(out, panel)}{kind}::across(part)", panel.spans, panel.width, across)
        reduced = _enter(out, stack, f"turn * {tiles.depth} + {kind}::deep(part)", tiles.reduced, tiles.depth, deep)
        with out.lanes(reduced if panel.is_along_depth else spans, [panel.value]) as lane:
            out.line(f"{side}.fetched[part].at[{lane}] = {out.value(panel.value)};")


def _contraction(out: Emitter, tiles: Contraction, threads: int) -> None:
    out.unit.include("products/tiles")
    type, left, right = register_type(tiles.total.dtype), tiles.left, tiles.right
    panels = {"left": left, "right": right}
    for side, panel in panels.items():
        shape = panel.width, tiles.depth, panel.per_thread, panel.lanes, str(panel.is_along_depth).lower(), threads
        out.line(f"using {side.title()} = Panel<{type}, {', '.join(map(str, shape))}>;")
        out.line(f"{side.title()} {side};")
    out.line(f"{type} sums[{left.per_thread}][{right.per_thread}] = {{}};")
    out.hoist([left.value, right.value])
    shared, depth = [out.buffers[panel.shared] for panel in panels.values()], positions(tiles.reduced)
    out.line(f"const {out.counter} turns = ({out.dim(depth)} + {tiles.depth - 1}) / {tiles.depth};")
    with out.scope(f"for ({out.counter} turn = 0; turn <= turns; turn++)"):
        with out.when(["turn < turns"]):
            for side, panel in panels.items():
                _fetch(out, tiles, panel, side)
        out.line(f"if (turn > 0) multiply_panels<Left, Right>({', '.join(shared)}, (turn - 1) % 2, sums);")
        for side, name in zip(panels, shared):
            out.line(f"if (turn < turns) {side}.stash({name}, turn % 2);")
        out.line("__syncthreads();")
    with ExitStack() as stack:
        stack.enter_context(out.scope(f"for (int i = 0; i < {left.per_thread}; i++)", unroll=""))
        _enter(
            out, stack, f"{_first(out, left)}Left::owned(threadIdx.x / Right::MEMBERS, i)", left.spans, left.width, 1
        )
        stack.enter_context(out.scope(f"for (int j = 0; j < {right.per_thread}; j += {tiles.lanes})", unroll=""))
        column = f"{_first(out, right)}Right::owned(threadIdx.x % Right::MEMBERS, j)"
        columns = _enter(out, stack, column, right.spans, right.width, tiles.lanes)
        out.values[tiles.total] = "sums[i][j + lane]" if tiles.lanes > 1 else "sums[i][j]"
        out.stores(columns, tiles.stores)
