"""Which contractions go to cuBLAS. The rule reads shapes and the target alone, so that results repeat.

A library reads plain matrices and writes one. So a computed operand costs a pass over memory before it, and an epilogue
costs one after it. The thresholds follow from NVIDIA's published rates, and are not measured.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fjax.compiler import dtypes
from fjax.compiler.dtypes import DType
from fjax.compiler.expr import Apply, Buffer, Load, Reduction, Span, const, convert, load
from fjax.compiler.index import Axis, Expr, Index, constant
from fjax.compiler.ir import memoized
from fjax.compiler.schedule.gpu.looping.cooperative import stays_in_loop
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.schedule.gpu.tiling import matrices
from fjax.compiler.schedule.loops import MatrixProduct
from fjax.compiler.schedule.stage import Stage, Store, row_major, spacing, volume
from fjax.compiler.symbolic.dims import Dim, at_most, divide_exactly, estimate, product

# The multiply-adds from which a library is quicker, by the operands' width. Only float32 has no tensor cores.
_FEWEST_PRODUCTS = {1: 2**24, 2: 2**22, 4: 2**27, 8: 2**24}
_FEWEST_IN_TF32 = 2**24
_NARROWEST = 16
_PASS_REUSE = 1024  # An element of n bytes repays a pass over memory if it is in this many products, divided by n.
_PASS_PRODUCTS = 2**28  # With fewer, our own tensor-core kernel is done before one more kernel has started.
_DEEPEST_UNSPLIT = 1024  # A sum that was left whole for the library stays with it, whatever is fused with it later.
_SHORTEST_STACKED = 128  # Rows in each matrix, if rows that lie in blocks are taken as a stack.
_INTEGER_MULTIPLE = 16  # Of the sizes and strides that cuBLAS's integer tensor-core kernels take.
_DEEPEST_INTEGERS = 2**17 - 1  # No sum of so many leaves int32, where a library might saturate instead of wrapping.

_Group = Sequence[Span]  # Nested spans that count as one axis, outermost first.


class LibraryProduct(NamedTuple):
    before: list[Stage]  # They copy operands into matrices.
    call: MatrixProduct
    after: list[Stage]  # The epilogue, if there is one.


def _read(value: Expr) -> Load | None:
    """The load that an operand is or widens, if cuBLAS multiplies its dtype."""
    read = value.children[0] if isinstance(value, Apply) and value.name == "convert" else value
    if not isinstance(read, Load):
        return None
    if read.dtype == dtypes.INT8:
        return read if dtypes.kind(value.dtype) == "i" else None
    summed = dtypes.FLOAT32 if read.dtype.itemsize == 2 else read.dtype
    return read if dtypes.kind(read.dtype) == "f" and value.dtype == summed else None


def _extent(group: _Group) -> Dim:
    return product(span.axis.extent for span in group)


def _stride(read: Load, group: _Group) -> Dim | None:
    """Along the group as one axis, if the load has one."""
    strides = [read.offset.stride(span.axis) for span in group]
    for outer, inner, span in zip(strides, strides[1:], group[1:]):
        if inner is None or outer != inner * span.axis.extent:
            return None
    return strides[-1] if group else 0


def _is_multiple(*sizes: Dim) -> bool:
    return all(size == 0 or divide_exactly(size, _INTEGER_MULTIPLE) is not None for size in sizes)


def _matrix(read: Load, groups: Sequence[_Group], axes: Sequence[Axis]) -> Load | None:
    """The load along the batch, its own side and the depth. One stride must be 1, and the other step over a line."""
    strides = [stride for group in groups if (stride := _stride(read, group)) is not None]
    if len(strides) < 3 or read.checked or not all(type(x) is Axis for x in read.offset.children):
        return None
    (apart, *steps), extents = strides, [axis.extent for axis in axes[1:]]
    is_integer = read.dtype == dtypes.INT8  # Tensor cores take those only if both lie along the depth.
    if not any(steps[unit] == 1 and at_most(extents[unit], steps[1 - unit]) for unit in (0, 1)[is_integer:]):
        return None
    if not at_most(0, apart) or max(map(estimate, steps)) >= 2**31:
        return None
    if is_integer and not _is_multiple(apart, steps[0], read.offset.constant):
        return None
    offset = sum((axis.index * stride for axis, stride in zip(axes, strides)), constant(read.offset.constant))
    return Load.intern(read.buffer, offset, False)


def _copied(stage: Stage, read: Load, groups: Sequence[_Group], axes: Sequence[Axis]) -> tuple[Stage, Load]:
    """A stage that stores an operand as a stack of matrices, and the load of those. It transposes only if it must."""
    nearest = lambda group: min(filter(None, (spacing(read.offset, span.axis) for span in group)), default=2**62)
    order = (0, 1, 2) if read.dtype == dtypes.INT8 or nearest(groups[2]) <= nearest(groups[1]) else (0, 2, 1)
    spans = tuple(span for at in order for span in groups[at])
    copy = Buffer(read.dtype, _extent(spans))
    store = Store(copy, row_major(span.axis for span in spans), read)
    return Stage(spans, (store,), stage.sources), load(copy, row_major(axes[at] for at in order))


def _result_dtype(stage: Stage, total: Reduction, operands: DType) -> DType:
    """cuBLAS rounds sums to the 16 bits of their operands, if that is all that the stage does with them."""
    if operands == dtypes.INT8:
        return dtypes.INT32
    readers = {node for node in stage.nodes if total in node.children}
    is_rounded = readers == {convert(total, operands)} and all(total not in store.roots for store in stage.stores)
    return operands if is_rounded else total.dtype


def _own_buffer(stage: Stage, result: Expr, offset: Index) -> Buffer | None:
    """One in which the stage stores just the result, and which the library may therefore write before the epilogue.

    A stage may update a value in place. So the buffer might be the home of any of its size that the epilogue reads.
    """
    later = stage.substitute({result: const(0, result.dtype)})
    for store in stage.stores:
        is_alone = [other.buffer for other in stage.stores].count(store.buffer) == 1
        is_apart = all(read.buffer.bytes != store.buffer.bytes for read in later.loads)
        if is_alone and is_apart and store == Store(store.buffer, offset, result):
            return store.buffer
    return None


def _is_faster(stage: Stage, found: LibraryProduct, target: GpuTarget) -> bool:
    call, size = found.call, found.call.left.dtype.itemsize
    rows, columns, depth = (estimate(axis.extent) for axis in (call.row, call.column, call.depth))
    is_tf32 = size == 4 and call.allows_tf32 and target.architecture >= 80
    if stage.iterations < (_FEWEST_IN_TF32 if is_tf32 else _FEWEST_PRODUCTS[size]):
        return False
    if min(rows, columns, depth) < _NARROWEST:
        return False
    copies = {copy.stores[0].buffer for copy in found.before}
    reuses = [count for read, count in ((call.left, columns), (call.right, rows)) if read.buffer in copies]
    if reuses and (min(reuses) * size < _PASS_REUSE or stage.iterations < _PASS_PRODUCTS):
        return False
    has_rival = target.allows(Path.TENSOR_CORES) and (size < 4 or is_tf32)
    if has_rival and stays_in_loop(stage, target):
        return False
    if found.after and has_rival and depth <= _DEEPEST_UNSPLIT:
        return depth * size >= _PASS_REUSE and stage.iterations >= _PASS_PRODUCTS
    return True


@memoized
def library_product(stage: Stage, target: GpuTarget) -> LibraryProduct | None:
    """The stage as a call of cuBLAS, if it is a product of stored matrices for which that is quicker."""
    if not target.allows(Path.CUBLAS) or (found := matrices(stage)) is None:
        return None
    left, right, (total,) = _read(found.left), _read(found.right), stage.reductions
    spans = stage.spans + stage.reduced
    if not (left and right and left.dtype == right.dtype) or stage.counting or not all(x.is_whole for x in spans):
        return None
    if left.dtype == dtypes.BFLOAT16 and target.architecture < 80:  # It has no quick kernels for those.
        return None
    batch, rows, columns = found.batch, found.rows, found.columns
    if not batch and _stride(left, rows) is None and volume(rows[1:]) >= _SHORTEST_STACKED:
        batch, rows = rows[:1], rows[1:]
    larger = left if volume(rows) >= volume(columns) else right
    terms = sorted(stage.reduced, key=lambda span: -spacing(larger.offset, span.axis))
    stack, row, column, depth = (Axis(_extent(group)) for group in (batch, rows, columns, terms))
    if max(estimate(axis.extent) for axis in (stack, row, column, depth)) >= 2**31:
        return None
    if left.dtype == dtypes.INT8 and not (
        _is_multiple(column.extent, depth.extent) and at_most(depth.extent, _DEEPEST_INTEGERS)
    ):
        return None

    before, operands = [], []
    for read, side, axis in ((left, rows, row), (right, columns, column)):
        groups, axes = (batch, side, terms), (stack, axis, depth)
        if (matrix := _matrix(read, groups, axes)) is None:
            copy, matrix = _copied(stage, read, groups, axes)
            if volume(copy.spans) > estimate(read.buffer.size):  # As for a convolution's windows.
                return None
            before.append(copy)
        operands.append(matrix)

    dtype, offset = _result_dtype(stage, total, left.dtype), row_major(x.axis for x in (*batch, *rows, *columns))
    result: Expr = total if left.dtype == dtypes.INT8 else convert(total, dtype)
    into = _own_buffer(stage, result, offset) if result.dtype == dtype else None
    # With a workspace, cuBLAS allocates nothing, and always takes the same kernels. These sizes are NVIDIA's advice.
    room, (left, right) = (32 if target.architecture >= 90 else 4) << 20, operands
    sums = into or Buffer(dtype, stage.size)
    call = MatrixProduct(sums, left, right, stack, row, column, depth, total.allows_tf32, room)
    rest = replace(stage, stores=tuple(store for store in stage.stores if store.buffer is not into))
    after = [rest.substitute({result: convert(load(sums, offset), result.dtype)})] if rest.stores else []
    chosen = LibraryProduct(before, call, after)
    return chosen if target.is_forced or _is_faster(stage, chosen, target) else None
