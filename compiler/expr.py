"""The scalar expressions that element rules build and back ends print."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.dtypes import BOOL, INT64, DType
from fjax.compiler.index import At, Axis, Expr, Index, Term, constant, new_axes
from fjax.compiler.ir import ArrayType
from fjax.compiler.symbolic.dims import Dim, Shape, at_most, maximum, product, static

UNROLLED_REDUCTION = 4  # Up to this many terms, such as a 2×2 pool or a 3-vector's norm, need no loop.


@dataclass(eq=False)
class Buffer:
    """A flat run of elements. Until memory is planned, each holds one value and is written once."""

    dtype: DType
    size: Dim

    @property
    def bytes(self) -> Dim:
        return self.size * self.dtype.itemsize


class Operand(Protocol):
    """An array as an element rule sees it."""

    @property
    def type(self) -> ArrayType: ...

    def __getitem__(self, at: At) -> Expr: ...


class Const(Expr):
    def __init__(self, bits: bytes, dtype: DType) -> None:
        super().__init__(dtype)
        self.value: Any = np.frombuffer(bits, np.uint64 if dtype == dtypes.KEY else dtype)[0].item()


class Apply(Expr):
    """An elementwise operation, by the name that back ends know it under."""

    def __init__(self, name: str, operands: tuple[Expr, ...], dtype: DType) -> None:
        super().__init__(dtype, operands)
        self.name = name

    def rebuild(self, children: Sequence[Expr]) -> Expr:
        return apply(self.name, *children, dtype=self.dtype)


class Load(Expr):
    """A `checked` read may fall outside its buffer, as under a pad. Back ends mask it, and a select discards it."""

    def __init__(self, buffer: Buffer, offset: Index, checked: bool) -> None:
        super().__init__(buffer.dtype, (offset,))
        self.buffer, self.offset, self.checked = buffer, offset, checked

    def rebuild(self, children: Sequence[Index]) -> Expr:
        return load(self.buffer, children[0], self.checked)


class Position(Expr):
    """An index as an integer value."""

    def __init__(self, index: Index, dtype: DType) -> None:
        super().__init__(dtype, (index,))
        self.index = index

    def rebuild(self, children: Sequence[Index]) -> Expr:
        return position(children[0], self.dtype)


class NotNegative(Expr):
    def __init__(self, index: Index) -> None:
        super().__init__(BOOL, (index,))
        self.index = index

    def rebuild(self, children: Sequence[Index]) -> Expr:
        return not_negative(children[0])


class Lookup(Term):
    """An integer value as an index, clamped to `0 .. high`."""

    def __init__(self, value: Expr, high: Dim) -> None:
        super().__init__(INT64, (value,))
        self.value, self.low, self.high = value, 0, high

    def rebuild(self, children: Sequence[Expr]) -> Index:
        return lookup(children[0], self.high)


class Span(NamedTuple):
    """How an axis is run through: `count` positions, `lanes` at a time."""

    axis: Axis
    count: Index  # type: ignore[assignment]  # It hides `tuple.count`.
    lanes: int = 1

    @property
    def is_whole(self) -> bool:
        return self.count is constant(self.axis.extent)


def whole(axis: Axis) -> Span:
    return Span(axis, constant(axis.extent))


class Reduction(Expr):
    """`body`, combined by the operation `name` over nested spans, outermost first.

    If it `allows_tf32`, it is a sum of products whose factors a GPU may round to TF32.
    """

    def __init__(self, name: str, spans: tuple[Span, ...], body: Expr, allows_tf32: bool) -> None:
        super().__init__(body.dtype, (body, *(span.count for span in spans)))
        self.name, self.spans, self.body, self.allows_tf32 = name, spans, body, allows_tf32
        self.axes -= {span.axis for span in spans}

    def rebuild(self, children: Sequence[Any]) -> Expr:
        spans = tuple(span._replace(count=count) for span, count in zip(self.spans, children[1:]))
        return self.over(spans, children[0])

    def over(self, spans: tuple[Span, ...], body: Expr) -> Reduction:
        return Reduction.intern(self.name, spans, body, self.allows_tf32)


class RunningTotal(Expr):
    """`body`, combined over the steps so far of the reduction that it is in, which `step` counts from 0.

    Only a GPU's scheduler makes one. Floats are summed and multiplied in float64, as by `Cumulative`.
    """

    def __init__(self, name: str, body: Expr, step: Index) -> None:
        super().__init__(body.dtype, (body, step))
        self.name, self.body, self.step = name, body, step

    def rebuild(self, children: Sequence[Any]) -> Expr:
        return RunningTotal.intern(self.name, *children)


def load(buffer: Buffer, offset: Index, checked: bool = False) -> Load:
    return Load.intern(buffer, offset, checked and not offset.within(buffer.size))


def const(value: Any, dtype: DType) -> Const:
    return Const.intern(np.asarray(value, dtype).tobytes(), dtype)


def apply(name: str, *operands: Expr, dtype: DType | None = None) -> Expr:
    """By default the result has the dtype of the last operand. Conditions that index ranges settle fold away."""
    first = operands[0]
    if name == "select" and isinstance(first, Const):
        return operands[1] if first.value else operands[2]
    if name == "and" and first.dtype == BOOL:
        for known, other in (operands, operands[::-1]):
            if isinstance(known, Const):
                return other if known.value else known
    return Apply.intern(name, operands, operands[-1].dtype if dtype is None else dtype)


def convert(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else apply("convert", value, dtype=dtype)


def position(index: Index, dtype: DType) -> Expr:
    if not index.terms and isinstance(index.constant, int):
        return const(np.array(index.constant).astype(dtype), dtype)
    return Position.intern(index, dtype)


def not_negative(index: Index) -> Expr:
    if at_most(0, index.low) or at_most(index.high, -1):
        return const(at_most(0, index.low), BOOL)
    return NotNegative.intern(index)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = const(True, BOOL)
    for condition in conditions:
        result = apply("and", result, condition)
    return result


def in_range(index: Index, extent: Dim) -> Expr:
    return all_of([not_negative(index), not_negative(extent - 1 - index)])


def is_multiple(index: Index, step: int) -> Expr:
    return not_negative(index % step * -1)


def lookup(value: Expr, high: Dim) -> Index:
    if high == 0:
        return constant(0)
    if isinstance(value, Const) and isinstance(high, int):
        return constant(min(max(value.value, 0), high))
    if isinstance(value, Position) and value.dtype.itemsize >= 4 and value.index.within(high + 1):
        return value.index
    return Lookup.intern(value, maximum(high, 0)).index  # So a read from an axis that may be empty is checked.


def identity(name: str, dtype: DType) -> Any:
    """The identity element of the operation `name`."""
    low, high = (complex(x, x) if dtypes.kind(dtype) == "c" else x for x in dtypes.limits(dtype))
    return {"add": 0, "mul": 1, "max": low, "min": high}[name]


def is_unrolled(shape: Shape) -> bool:
    return isinstance(count := product(shape), int) and count <= UNROLLED_REDUCTION


def reduce(name: str, shape: Shape, dtype: DType, body: Callable[[At], Expr], allows_tf32: bool = False) -> Expr:
    """`body` over all positions in `shape`, combined. Sums and products of 16-bit floats accumulate in float32."""
    is_short_float = dtypes.kind(dtype) == "f" and dtype.itemsize == 2
    wide = dtypes.FLOAT32 if is_short_float else dtype
    if not is_unrolled(shape):
        axes, at = new_axes(shape)
        return convert(Reduction.intern(name, tuple(map(whole, axes)), convert(body(at), wide), allows_tf32), dtype)
    total: Expr | None = None
    for numbers in () if 0 in shape else itertools.product(*map(range, static(shape))):
        term = convert(body(tuple(map(constant, numbers))), wide)
        total = term if total is None else apply(name, total, term)
    return const(identity(name, dtype), dtype) if total is None else convert(total, dtype)


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Every node once, children first."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, children_done = stack.pop()
        if children_done:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(node.children) if child not in seen)


_Node = TypeVar("_Node", bound=Expr)


class Substitution:
    """Replaces nodes, and simplifies all that is built on them. An axis is replaced by an index."""

    def __init__(self, replacements: Mapping[Any, Expr]) -> None:
        self._done: dict[Expr, Expr] = dict(replacements)
        only_axes = all(isinstance(node, Axis) for node in replacements)
        self._axes = frozenset(replacements) if only_axes else None

    def __call__(self, root: _Node) -> _Node:
        done: dict[Expr, Any] = self._done
        stack: list[Expr] = [root]
        while stack:
            node = stack[-1]
            if node in done:
                stack.pop()
            elif self._axes is not None and self._axes.isdisjoint(node.axes):
                done[node] = node
            elif waiting := [child for child in node.children if child not in done]:
                stack += waiting
            else:
                children = [done[child] for child in node.children]
                unchanged = all(new is old for new, old in zip(children, node.children))
                done[node] = node if unchanged else node.rebuild(children)
        return done[root]  # type: ignore[no-any-return]
