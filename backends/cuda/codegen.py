"""Turns a plan into CUDA source and the commands that run it. Neither needs CuPy or a GPU."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fjax.backends.cuda.blas import WORKSPACE_ALIGNMENT, Gemm
from fjax.backends.cuda.counting import counted
from fjax.backends.cuda.expressions import Emitter, fits_32_bits, size_name
from fjax.backends.cuda.graphs.conditions import with_conditional_nodes
from fjax.backends.cuda.graphs.overlap import streamed, with_overlaps
from fjax.backends.cuda.launches import (
    ALIGNMENT,
    STOP,
    Branch,
    Command,
    HostCall,
    HostLoop,
    Launch,
    LaunchPlan,
    Pointer,
    all_commands,
)
from fjax.backends.cuda.routines import Site, plan_routine
from fjax.backends.cuda.statements import emit_statements, reductions, spans_warps
from fjax.backends.cuda.unit import Unit, memory_type, register_type
from fjax.compiler import dtypes
from fjax.compiler.expr import Buffer, Span
from fjax.compiler.index import Axis, Capped, Expr, Index, Quotient, constant
from fjax.compiler.ir import ArrayType
from fjax.compiler.schedule.gpu.merging import turns_in_stretch
from fjax.compiler.schedule.gpu.spreading import THREADS, positions, processors_to_fill
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.schedule.loops import (
    Choose,
    Contraction,
    Invocation,
    Kernel,
    MatrixProduct,
    Plan,
    Repeat,
    RowNest,
    SideBySide,
    Slot,
    Statement,
    Step,
    TensorProduct,
    ThreadNest,
    blocks_of,
)
from fjax.compiler.symbolic import dims
from fjax.compiler.symbolic.dims import Dim
from fjax.compiler.symbolic.sizing import resized
from fjax.compiler.timing import timed

_FEW_TOTALS = 8  # In one thread.
_Work = ThreadNest | Contraction | TensorProduct


@timed("generate")
def generate(plan: Plan, sizes: Mapping[str, int], target: GpuTarget) -> LaunchPlan:
    """`sizes` are the values of the plan's symbols. Kernels take them as arguments, so their source serves any."""
    planner = _Planner(plan, sizes, target)
    commands = planner.commands(plan.steps)
    commands, arena_bytes = with_conditional_nodes(commands, planner.unit, planner.arena_bytes, target, _is_straight)
    commands = with_overlaps(commands, target)
    kernels = [command for command in all_commands(commands) if isinstance(command, Launch)]
    is_any_size = bool(sizes) and target.allows(Path.DEPENDENT_LAUNCH)
    planner.unit.start_early(each.kernel for each in kernels if each.overlaps or is_any_size)
    return LaunchPlan(planner.unit.text(), commands, arena_bytes, target.allows(Path.GRAPHS))


def _is_straight(kernel: Kernel) -> bool:
    return not any(isinstance(statement, Repeat | Choose | Invocation) for statement in _nested([kernel]))


def _nested(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Kernel):
            yield from _nested(statement.body)
        elif isinstance(statement, SideBySide):
            yield from _nested(statement.kernels)
        elif isinstance(statement, Repeat | Choose):
            yield from _nested([step for block in blocks_of(statement) for step in block])


def _index_bits(kernel: Kernel, work: Sequence[_Work]) -> int:
    """Offsets of 32 bits take half the registers, and a quarter of the instructions to divide."""
    ranges: list[Sequence[Span]] = []
    roots: list[Expr] = [root for each in work for store in each.stores for root in store.roots]
    for each in work:
        if isinstance(each, ThreadNest):
            ranges += [each.spans, *(total.spans for total in reductions(each))]
        elif isinstance(each, TensorProduct):
            roots += [
                each.inside,
                each.turn.index,
                *(x for side in (each.left, each.right) for x in (side.value, side.inside)),
            ]
        else:
            ranges += [each.left.spans, each.right.spans, each.reduced]
    roots += map(constant, [*map(positions, ranges), *(buffer.size for buffer in kernel.buffers)])
    return 32 if fits_32_bits([*roots, *(span.count for spans in ranges for span in spans)]) else 64


def _widened(buffer: Buffer) -> tuple[str, Buffer]:
    """The type of a shared array that holds a buffer's elements as registers do, and a buffer of its size."""
    type = register_type(buffer.dtype)
    return type, Buffer(dtypes.FLOAT32, buffer.size) if type == "float" else buffer


class _Planner:
    def __init__(self, plan: Plan, sizes: Mapping[str, int], target: GpuTarget) -> None:
        self.plan, self.sizes, self.target, self.unit = plan, sizes, target, Unit()
        self.arena_bytes = self.size(plan.arena_bytes)  # Routines' temporaries come after the plan's.

    def size(self, dim: Dim) -> int:
        return dims.evaluate(dim, self.sizes)

    def count(self, index: Index) -> int:
        """The value of an index that has no axis."""
        total = self.size(index.constant)
        for term, scale in index.terms:
            if isinstance(term, Capped):
                total += self.size(scale) * min(self.count(term.value), self.size(term.high))
                continue
            assert isinstance(term, Quotient)
            total += self.size(scale) * (self.count(term.dividend) // self.size(term.divisor))
        return total

    def pointer(self, buffer: Buffer) -> Pointer:
        argument, offset = self.plan.places[buffer]
        return Pointer(argument, self.size(offset), buffer.dtype, self.size(buffer.size))

    def commands(self, steps: Sequence[Step]) -> list[Command]:
        commands: list[Command] = []
        for step in steps:
            match step:
                case Repeat():
                    condition = self.commands(step.condition) if step.count is None else []
                    predicate, body = self.pointer(step.predicate), self.commands(step.body)
                    turn = [*step.condition, *step.body] if condition else step.body
                    stretch = turns_in_stretch(turn, processors_to_fill(self.target))
                    commands.append(HostLoop(condition, predicate, body, step.count, stretch))
                case Choose():
                    commands.append(Branch(self.pointer(step.index), list(map(self.commands, step.branches))))
                case Kernel():
                    commands += counted(self._kernel(step), step, self.sizes, self.target)
        return [command for command in commands if not isinstance(command, Launch) or command.blocks]

    def _kernel(self, kernel: Kernel) -> list[Command]:
        match kernel.body:
            case [Invocation() as call]:
                return self._routine(call, kernel)
            case [MatrixProduct() as product]:
                return self._product(product, kernel)
        return [self._launch(kernel)]

    def _product(self, product: MatrixProduct, kernel: Kernel) -> list[Command]:
        left, right, into = map(self.pointer, (product.left.buffer, product.right.buffer, product.into))
        commands: list[Command] = []
        if not dims.at_most(1, product.depth.extent):  # cuBLAS takes no empty sum. The source serves every size.
            line = "if (i64 at = blockIdx.x * (i64)blockDim.x + threadIdx.x; at < count) y[at] = {};"
            name = self.unit.kernel("zeros", [f"{memory_type(into.dtype)}* y", "i64 count"], [line], THREADS, ())
            count = 0 if self.size(product.depth.extent) else into.count
            commands.append(Launch(name, -(-count // THREADS), THREADS, 0, (into, count), 64, kernel.sources))
        if into.count and self.size(product.depth.extent):
            name, paths = "cuBLAS's matrix product", frozenset([Path.CUBLAS])
            start = -(-self.size(self.plan.arena_bytes) // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
            pointers = left, right, into, Pointer(None, start, dtypes.UINT8, product.workspace_bytes)
            self.arena_bytes = max(self.arena_bytes, start + product.workspace_bytes)
            commands.append(HostCall(name, self._gemm(product), pointers, kernel.sources, kernel, paths))
        return commands

    def _gemm(self, product: MatrixProduct) -> Gemm:
        batch, row, column, depth, left, right = (
            product.batch, product.row, product.column, product.depth, product.left.offset, product.right.offset,
        )  # fmt: skip

        def strides(offset: Index, *axes: Axis) -> tuple[int, int, int]:
            first, second, third = (self.size(offset.stride(axis) or 0) for axis in axes)
            return first, second, third

        rows, columns, terms, count = (self.size(axis.extent) for axis in (row, column, depth, batch))
        return Gemm(
            rows, columns, terms, count, product.left.dtype, product.into.dtype,
            strides(left, batch, row, depth), strides(right, batch, depth, column),
            self.size(left.constant), self.size(right.constant), product.allows_tf32, product.workspace_bytes,
        )  # fmt: skip

    def _routine(self, call: Invocation, kernel: Kernel) -> list[Command]:
        def whole(buffer: Buffer, type: ArrayType) -> Pointer:
            return self.pointer(buffer)._replace(dtype=type.dtype, count=self.size(type.size))

        routine, types = resized((call.routine, call.types), self.sizes) if self.sizes else (call.routine, call.types)
        operands, results = map(whole, call.operands, types), map(whole, call.results, routine.result_types(types))
        if call.views:
            operands, results = map(self.pointer, call.operands), map(self.pointer, call.results)
        site = Site(
            routine, types, [*operands], [*results],
            kernel.sources, self.unit, self.size(self.plan.arena_bytes), self.target,
            resized(call.views, self.sizes), bool(self.sizes),
        )  # fmt: skip
        if routine.has_effects or any(result.count for result in site.results):
            plan_routine(site)
        self.arena_bytes = max(self.arena_bytes, site.arena_bytes)
        return [replace(x, origin=kernel) if isinstance(x, Launch | HostCall) else x for x in site.commands]

    def _launch(self, kernel: Kernel) -> Launch:
        statements, symbols, threads = list(_nested([kernel])), self.plan.symbols, kernel.threads
        work = [each for each in statements if isinstance(each, _Work)]
        tickets = [each.ticket for each in statements if isinstance(each, SideBySide) and each.ticket]
        written = {self.plan.places.get(store.buffer) for each in work for store in each.stores}
        written |= {self.plan.places[counter] for counter in filter(None, [*tickets, kernel.arrivals])}
        # A value that is updated in place is one parameter with the value that it replaces.
        homes: dict[Slot, Buffer] = {self.plan.places[buffer]: buffer for buffer in kernel.buffers}
        names = {place: f"{'out' if place in written else 'in'}{number}" for number, place in enumerate(homes)}
        parameters = []
        for place, buffer in homes.items():
            # `__restrict__` would let the compiler keep a value in a register across a barrier.
            is_alone = place not in written or (kernel.body == tuple(work[:1]) and not isinstance(work[0], RowNest))
            type = "const " * (place not in written) + memory_type(buffer.dtype)
            parameters.append(f"{type}* {'__restrict__ ' * is_alone}{names[place]}")
        polls = any(isinstance(each, Repeat) and each.polls for each in statements)
        parameters += ["const volatile u32* stop"] * polls
        parameters += [f"i64 {size_name(symbol, symbols)}" for symbol in symbols]

        scratch = {b: None for each in statements if isinstance(each, Kernel) for b in each.scratch}
        buffers = {buffer: names[self.plan.places[buffer]] for buffer in kernel.buffers}
        buffers |= {buffer: f"shared{number}" for number, buffer in enumerate(scratch)}
        panels = {panel.shared for each in work if isinstance(each, Contraction) for panel in (each.left, each.right)}
        arrays = {buffers[b]: _widened(b) if b in panels else (memory_type(b.dtype), b) for b in scratch}
        replicas = {self.plan.places[x]: f"own_{names[self.plan.places[x]]}" for x in kernel.replicated}
        buffers |= {buffer: replicas[self.plan.places[buffer]] for buffer in kernel.replicated}
        arrays |= {name: (memory_type(homes[place].dtype), homes[place]) for place, name in replicas.items()}
        for total in (
            x for each in work if isinstance(each, ThreadNest) and spans_warps(each) for x in reductions(each)
        ):
            arrays[f"partial_{register_type(total.dtype)}"] = _widened(Buffer(total.dtype, threads))

        bits = _index_bits(kernel, work)
        out = Emitter(self.unit, buffers, symbols, bits)
        for name, (type, buffer) in arrays.items():
            out.line(f"alignas({ALIGNMENT}) __shared__ {type} {name}[{buffer.size}];")
        if kernel.arrivals:
            out.unit.include("grid")
            out.line(f"Grid grid = {{{buffers[kernel.arrivals]}}};")
        if polls:
            look = "grid.is_stopped(stop)" if kernel.arrivals else "__syncthreads_or(threadIdx.x == 0 && *stop)"
            out.line(f"const auto poll = [&] {{ return {look}; }};")
            out.line("u32 unpolled = 0;")
            out.line("bool is_stopped = false;")
        out.blocks(kernel.tasks)
        with _replicating(out, [(name, names[place], homes[place].size) for place, name in replicas.items()]):
            emit_statements(out, kernel.body, threads)

        nests = [each for each in work if isinstance(each, ThreadNest)]
        totals = max((len(reductions(x)) * math.prod(span.lanes for span in x.spans) for x in nests), default=0)
        is_sparse = totals > 0 and dims.at_most(positions(kernel.tasks) * threads, 1024 * self.target.processors)
        tiles = [each for each in work if isinstance(each, TensorProduct)]
        # More blocks could not hide the latency, or a pipeline or a thread's own independent sums do.
        is_lavish = is_sparse or bool(tiles) or totals > _FEW_TOTALS
        blocks = math.prod(self.count(span.count) for span in kernel.tasks)
        resident = -(-blocks // self.target.processors) if kernel.arrivals else 0
        # What lies in the arena was written lately, and so is in the cache.
        given = [
            (x, size) for x, size in streamed(kernel) if x in kernel.buffers and self.pointer(x).argument is not None
        ]
        prefetches = {f"prefetch<{size}>({names[self.plan.places[x]]});": None for x, size in given}
        name = self.unit.kernel(
            _kind(kernel, work), parameters, out.lines, threads, kernel.sources, is_lavish, resident, [*prefetches]
        )
        shared_bytes = sum(-(-self.size(buffer.bytes) // ALIGNMENT) * ALIGNMENT for _, buffer in arrays.values())
        arguments: list[Pointer | int] = [
            *map(self.pointer, homes.values()),
            *[STOP] * polls,
            *(self.sizes[x] for x in symbols),
        ]
        paths = frozenset([Path.LOOP_KERNELS] if tickets or _is_persistent(kernel) else [])
        paths = frozenset([Path.COOPERATIVE_LOOPS]) if kernel.arrivals else paths
        launch = Launch(name, blocks, threads, shared_bytes, tuple(arguments), bits, kernel.sources, kernel, paths)
        if tiles:
            return replace(launch, paths=paths | {Path.TENSOR_CORES}, dynamic_bytes=max(x.shared_bytes for x in tiles))
        return launch


@contextmanager
def _replicating(out: Emitter, replicas: Sequence[tuple[str, str, Dim]]) -> Iterator[None]:
    """Each is the name of a block's array, that of the buffer which it stands in for, and their size."""
    for own, common, size in replicas:
        out.line(f"copy_in_block({own}, {common}, {size});")
    if replicas:
        out.line("__syncthreads();")
    yield
    for own, common, size in replicas:
        out.line(f"if (blockIdx.x == 0) copy_in_block({common}, {own}, {size});")


def _is_persistent(kernel: Kernel) -> bool:
    return bool(kernel.tasks) and any(isinstance(each, Repeat) for each in kernel.body)


def _kind(kernel: Kernel, work: Sequence[_Work]) -> str:
    """A word for the kernel's name, which is what profilers show."""
    match kernel.body:
        case _ if kernel.arrivals:
            return "cooperative"
        case [Contraction()]:
            return "contraction"
        case [TensorProduct()]:
            return "tensor_product"
        case [SideBySide()]:
            return "group"
        case [RowNest()]:
            return "rows"
        case [ThreadNest() as spread]:
            return "scatter" if spread.collides else "reduction" if reductions(spread) else "map"
    return "loop" if _is_persistent(kernel) else "fused" if kernel.body == tuple(work) else "steps"
