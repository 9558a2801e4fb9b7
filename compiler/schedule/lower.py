"""Turns equations into stages, by following element rules back from each stored value to the stored ones that it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fjax.compiler import expr
from fjax.compiler.dims import Shape, row_major_strides
from fjax.compiler.errors import Source
from fjax.compiler.expr import Buffer, Const, Operand, whole
from fjax.compiler.index import At, Axis, Expr, new_axes, unflatten, weighted_sum
from fjax.compiler.ir import ArrayType, Equation
from fjax.compiler.primitive import Operation, replaced
from fjax.compiler.primitives.indexing import Scatter
from fjax.compiler.primitives.views import Concatenate
from fjax.compiler.schedule.graph import Graph, Node
from fjax.compiler.schedule.layout import Rearranger, memory_order
from fjax.compiler.schedule.loops import Store
from fjax.compiler.schedule.machine import Machine
from fjax.compiler.schedule.splitting import split_reduction
from fjax.compiler.schedule.stage import Stage, split_axes
from fjax.compiler.schedule.tiling import factors


@dataclass(frozen=True)
class Stored:
    """A value in memory, with its axes in any order."""

    type: ArrayType
    buffer: Buffer
    strides: Shape

    def __getitem__(self, at: At) -> Expr:
        checked = not all(map(lambda index, extent: index.within(extent), at, self.type.shape))
        return expr.load(self.buffer, weighted_sum(zip(at, self.strides)), checked)

    def store(self, at: At, value: Expr) -> Store:
        return Store(self.buffer, weighted_sum(zip(at, self.strides)), value)

    @property
    def is_row_major(self) -> bool:
        expected = row_major_strides(self.type.shape)
        return all(n == 1 or a == b for n, a, b in zip(self.type.shape, self.strides, expected))


def allocate(type: ArrayType, order: Sequence[int] | None = None) -> Stored:
    order = range(type.ndim) if order is None else order
    strides = dict(zip(order, row_major_strides(type.shape[axis] for axis in order)))
    return Stored(type, Buffer(type.dtype, type.size), tuple(strides[axis] for axis in range(type.ndim)))


@dataclass(frozen=True)
class Constant:
    type: ArrayType
    value: Const

    def __getitem__(self, at: At) -> Expr:
        return self.value


class Computed:
    """A value that is computed wherever it is read."""

    def __init__(self, operation: Operation, operands: Sequence[Operand], type: ArrayType) -> None:
        self.operation, self.operands, self.type = operation, operands, type
        self._elements: dict[At, Expr] = {}

    def __getitem__(self, at: At) -> Expr:
        if at not in self._elements:
            self._elements[at] = self.operation.element(at, *self.operands)
        return self._elements[at]


class Lowering:
    """Appends stages to a graph. `source` is the line that they are attributed to."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.graph, self.machine, self._rearrange = graph, machine, Rearranger(machine)
        self.source: Source | None = None

    def _stage(self, shape: Shape, store: Callable[[At], Store]) -> Stage:
        axes, at = new_axes(shape)
        return split_axes(Stage(tuple(map(whole, axes)), (store(at),), (self.source,) if self.source else ()))

    def _append(self, stage: Stage) -> None:
        *copies, stage = self._rearrange(stage)
        for each in [*copies, *split_reduction(stage, self.machine)]:
            self.graph.append(Node([each]))

    def store(self, value: Operand, row_major: bool = False, natural: Sequence[int] | None = None) -> Stored:
        """Computes a value into a new buffer."""
        result = allocate(value.type)
        if result.buffer.bytes == 0:
            return result
        stage = self._stage(value.type.shape, lambda at: result.store(at, value[at]))
        if factors(stage) or not row_major:
            order = memory_order(stage, value.type.shape, self.machine, natural)
            if order != sorted(order):
                result, (store,) = allocate(value.type, order), stage.stores
                stage = replace(stage, stores=(result.store(unflatten(store.offset, value.type.shape), store.value),))
        self._append(stage)
        return self.store(result, row_major) if row_major and not result.is_row_major else result

    def stored(self, value: Operand) -> Stored:
        return value if isinstance(value, Stored) else self.store(value)

    def contraction(self, product: Computed, natural: Sequence[int] | None) -> Stored:
        """Copies any operand whose views leave no constant strides, as after reshaping a slice."""
        probe = self._stage(product.type.shape, lambda at: allocate(product.type).store(at, product[at]))
        if not all(read.offset.is_affine for read in probe.loads):
            has_strides = lambda x: all(
                r.offset.is_affine
                for r in self._stage(x.type.shape, lambda at: allocate(x.type).store(at, x[at])).loads
            )
            operands = [x if has_strides(x) else self.store(x) for x in product.operands]
            product = Computed(product.operation, operands, product.type)
        return self.store(product, natural=natural)

    def concatenation(self, equation: Equation, parts: Sequence[Operand]) -> Stored:
        """Computes each part straight into its place, in the layout that the largest would choose."""
        operation, type = equation.primitive, equation.outputs[0].type
        assert isinstance(operation, Concatenate)
        filled = [
            pair for pair in zip(parts, operation.starts([part.type for part in parts])) if pair[0].type.size != 0
        ]
        first = filled[0][0]
        probe = self._stage(first.type.shape, lambda at: allocate(first.type).store(at, first[at]))
        result = allocate(type, memory_order(probe, first.type.shape, self.machine))
        for part, start in filled:
            shifted = lambda at, start=start: replaced(at, [operation.axis], [at[operation.axis] + start])
            self._append(
                self._stage(part.type.shape, lambda at, part=part, shifted=shifted: result.store(shifted(at), part[at]))
            )
        return result

    def scatter(
        self, operation: Scatter, array: Operand, values: Operand, *indices: Operand, row_major: bool
    ) -> tuple[Stored, Buffer]:
        """Changes a copy of the array, which `elide_copies` may later drop. Returns the result and that copy."""
        if isinstance(array, Stored):  # The array cannot be changed in place by a stage that also reads it.
            reads_array = lambda x: any(
                isinstance(node, expr.Load) and node.buffer is array.buffer
                for node in expr.walk([x[new_axes(x.type.shape)[1]]])
            )
            values, *rest = (self.store(x) if x.type.size != 0 and reads_array(x) else x for x in (values, *indices))
            indices = tuple(rest)
        start = self.store(array, row_major)
        result = replace(start, buffer=Buffer(start.buffer.dtype, start.buffer.size))
        axes, at = new_axes(values.type.shape)
        position = operation.position(at, array.type.shape, indices)
        fits = operation.fits(at, array.type.shape, indices)
        combine = None if operation.operation == "set" else operation.operation
        store = replace(
            result.store(position, values[at]),
            combine=combine,
            guard=None if fits is expr.const(True, fits.dtype) else fits,
        )
        # Two positions land on different elements if some coordinate is one axis alone, plus what no axis changes.
        alone: set[Axis] = {
            axis for index in position if index.is_affine and len(index.axes) == 1 for axis in index.axes
        }
        stage = Stage(tuple(map(whole, axes)), (store,), (self.source,) if self.source else (), frozenset(axes) - alone)
        self.graph.append(Node([split_axes(stage)], overwrites=[start.buffer]))
        return result, start.buffer
