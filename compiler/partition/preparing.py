"""Puts a program in the form that splits spread through best."""

from collections.abc import Hashable, Sequence
from functools import reduce

from fjax.compiler.array import Array, scalar
from fjax.compiler.ir import Atom, Literal, Program, memoized
from fjax.compiler.partition.manual import Manual
from fjax.compiler.primitive import Operation, Primitive, replaced
from fjax.compiler.primitives import elementwise, views
from fjax.compiler.primitives.calls import Cond, Inlined
from fjax.compiler.primitives.external import External
from fjax.compiler.primitives.indexing import Gather
from fjax.compiler.primitives.loops import Scan, While
from fjax.compiler.primitives.reductions import ArgReduce
from fjax.compiler.symbolic.dims import Shape, product, static
from fjax.compiler.tracing import ProgramTrace, retrace
from fjax.compiler.transforms.prune import drop_dead_code


def _as_slice(gather: Gather, shape: Shape, indices: Sequence[Atom]) -> views.Slice | None:
    """The same, if it reads one window whose starts are known."""
    known = [int(index.value) for index in indices if isinstance(index, Literal) and not index.type.shape]
    if len(known) < len(indices) or not all(isinstance(n, int) and n for n in (*shape, *gather.sizes)):
        return None
    starts = [min(max(start, 0), last) for start, last in zip(known, static(gather.last_starts(shape)))]
    return views.Slice(replaced([0] * len(shape), gather.axes, starts), gather.window(shape), (1,) * len(shape))


class _Preparer(ProgramTrace):
    def __init__(self) -> None:
        super().__init__("the partitioner")
        self._shared: dict[Hashable, list[Array]] = {}
        self._iotas: set[int] = set()  # By id. `_shared` keeps them alive.

    def process(self, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
        is_opaque = isinstance(primitive, Manual) or primitive.has_effects
        if isinstance(primitive, Inlined | External | ArgReduce) and not is_opaque:
            return list(primitive.expand(*operands))
        if isinstance(primitive, Cond | While | Scan):
            return self.record(primitive.map_programs(lambda inner: retrace(inner, _Preparer())), operands)
        if not isinstance(primitive, Operation) or primitive.has_effects or isinstance(primitive, views.Uninitialized):
            return self.record(primitive, operands)
        key = (primitive, *(atoms := list(map(self.atom, operands))))
        if isinstance(primitive, Gather) and (known := _as_slice(primitive, operands[0].shape, atoms[1:])):
            return self.process(known, operands[:1])
        if key not in self._shared:
            self._shared[key] = self._counted(primitive, operands) or self.record(primitive, operands)
            if (
                isinstance(primitive, views.Iota)
                and isinstance(primitive.length, int)
                and primitive.dtype.itemsize >= 4
            ):
                self._iotas.add(id(self._shared[key][0]))
        return self._shared[key]

    def _counted(self, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
        """Row-major positions, such as a random draw's counters, as a sum over axes, any of which can be split."""
        if not isinstance(primitive, views.Reshape) or id(operands[0]) not in self._iotas:
            return []
        shape, dtype = primitive.shape, operands[0].dtype
        axes = [axis for axis, n in enumerate(shape) if n != 1]
        if len(axes) < 2 or not 0 < product(shape) < 2 ** (8 * dtype.itemsize - 1):
            return []
        stride = lambda axis: scalar(product(shape[axis + 1 :]), dtype)
        return [reduce(elementwise.add, (views.iota(shape, axis, dtype) * stride(axis) for axis in axes))]


@memoized
def prepare(program: Program) -> Program:
    """Inlines calls, and shares or drops work, since the optimiser will do neither to a message.

    Each loop and branch gets variables of its own, so that two uses of one function may be split differently.
    """
    return drop_dead_code(retrace(drop_dead_code(program), _Preparer()))
