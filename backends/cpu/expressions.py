"""Prints expressions and the loops around them. Each value is computed once, in the outermost loop that can."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from fjax.backends.cpu import access, elementwise
from fjax.backends.cpu.builder import I32, I64, Function, Type, Value, Variable
from fjax.backends.cpu.target import Target
from fjax.compiler import expr
from fjax.compiler.dims import Dim, at_most, estimate, maximum, terms
from fjax.compiler.dtypes import DType
from fjax.compiler.expr import Apply, Buffer, Const, Load, Lookup, NotNegative, Position, Reduce, Span
from fjax.compiler.index import Axis, Capped, Expr, Index, Quotient, Remainder, Term
from fjax.compiler.schedule.cpu.vectorize import LARGEST_SHUFFLED_STRIDE, interleaved, is_unbounded_sum
from fjax.compiler.schedule.loops import Store
from fjax.compiler.schedule.stage import instruction_costs

_PREFETCHED_BYTES = 512 * 1024
_PREFETCHED_RUNS = 8
_MOST_INLINED = 8  # With more long operations than this, a loop spills its registers anyway, and calls them.


class _Vector(NamedTuple):
    """The axis that fills the lanes, its value in the first lane, and the lanes in use if not all are."""

    axis: Axis
    lanes: int
    first: Value
    mask: Value | None
    used: int | None = None  # How many lanes that is, if it is known.


def dim_value(function: Function, dim: Dim, symbols: Mapping[str, Value]) -> Value:
    total: Value | None = None
    for monomial, coefficient in terms(dim):
        term = function.constant(I64, coefficient)
        for name, _, operation, operands, _ in monomial:
            if not operation:
                term = term * symbols[name]
                continue
            a, b = (dim_value(function, operand, symbols) for operand in operands)
            unsigned = I64.as_kind("u")
            derived = function.intrinsic("smax", a, b) if operation == "max" else a.to(unsigned) / b.to(unsigned)
            term = term * derived.to(I64)
        total = term if total is None else total + term
    assert total is not None
    return total


def is_long(node: Expr) -> bool:
    """Whether it is an operation, such as `exp`, whose code is much longer than a call."""
    return isinstance(node, Apply) and instruction_costs().get(node.name, 1) >= 16


def _prefetch_distance(each: Store | Load, spans: Sequence[Span]) -> int:
    """Bytes to look ahead, for short runs that lie far apart in a large buffer, which hardware does not predict."""
    if len(spans) < 2 or spans[-1].lanes == 1 or each.offset.stride(spans[-1].axis) != 1:
        return 0
    size, stride = each.buffer.dtype.itemsize, each.offset.stride(spans[-2].axis)
    if not isinstance(stride, int):
        return 0
    run = estimate(spans[-1].axis.extent) * size
    is_sparse = run <= 512 and stride * size >= 2 * run and estimate(each.buffer.bytes) >= _PREFETCHED_BYTES
    return _PREFETCHED_RUNS * stride * size if is_sparse else 0


def _fits_32_bits(node: Index | Term) -> bool:
    parts: list[tuple[Dim, Dim]] = [(node.low, 1), (node.high, 1)]
    if isinstance(node, Index):
        parts += [
            (node.constant, 1),
            *((bound, scale) for term, scale in node.terms for bound in (term.low, term.high)),
        ]
    return all(isinstance(size := bound * scale, int) and abs(size) < 2**30 for bound, scale in parts)


class Emitter:
    def __init__(
        self, function: Function, target: Target, pointers: Mapping[Buffer, Value], symbols: Mapping[str, Value]
    ) -> None:
        self.function, self.target, self.pointers, self.symbols = function, target, pointers, symbols
        self._values: dict[Expr, Value] = {}
        self.is_cold = False  # Whether the kernel does so little that its compile time is what counts.
        self.is_compact = False  # Whether the current nest is written short rather than as fast as it can be.
        self._bound: frozenset[Axis] = frozenset()
        self._vector: _Vector | None = None
        self._reductions: Sequence[Reduce] = ()  # Those of the current nest, which share one loop.

    def dim(self, dim: Dim) -> Value:
        return dim_value(self.function, dim, self.symbols)

    @contextmanager
    def scope(
        self, axis: Axis | None = None, position: Value | None = None, vector: _Vector | None = None
    ) -> Iterator[None]:
        """Values computed inside are forgotten afterwards, since they do not dominate what follows."""
        saved = self._values, self._bound, self._vector
        self._values, self._vector = dict(self._values), vector or self._vector
        if axis is not None:
            self._bound |= {axis}
            if position is not None:
                self._values[axis] = position
        yield
        self._values, self._bound, self._vector = saved

    def loops(self, spans: Sequence[Span], roots: Sequence[Expr], body: Callable[[], None]) -> None:
        """Emits `body` inside loops, with the parts of `roots` that a loop does not change computed before it."""
        if not spans:
            return body()
        self._hoist(roots)
        (axis, count, lanes), inner = spans[0], lambda: self.loops(spans[1:], roots, body)
        known = count.constant if not count.terms and isinstance(count.constant, int) else None
        if lanes == 1:
            with (
                self._counting(self.value(count) if known is None else known, 1) as position,
                self.scope(axis, position),
            ):
                return inner()
        assert self._vector is None
        has_tail = (count % lanes).high != 0
        if has_tail and self.is_compact and self.target.core.has_masks and not at_most(count.high, lanes - 1):
            with self._counting(self.value(count), lanes) as position:  # Masks are free here, so one body serves.
                mask = access.first_lanes(self.function.intrinsic("smin", self.value(count) - position, lanes), lanes)
                with self.scope(axis, vector=_Vector(axis, lanes, position, mask)):
                    return inner()
        full = self.value(count) & -lanes if known is None else known // lanes * lanes
        if not at_most(count.high, lanes - 1):
            with self._counting(full, lanes) as position, self.scope(axis, vector=_Vector(axis, lanes, position, None)):
                inner()
        if has_tail:
            first = self.function.coerce(full, I64)
            with self.function.when(first < self.value(count)):
                mask = (
                    access.first_lanes(self.value(count) - first, lanes)
                    if known is None
                    else self._mask(known % lanes, lanes)
                )
                with self.scope(axis, vector=_Vector(axis, lanes, first, mask, known and known % lanes)):
                    inner()
        return None

    def _mask(self, count: int, lanes: int) -> Value:
        return self.function.integers(Type("b", 1), [lane < count for lane in range(lanes)])

    @contextmanager
    def _counting(self, stop: Value | int, step: int) -> Iterator[Value]:
        if isinstance(stop, int) and stop == step:
            yield self.function.constant(I64, 0)
        else:
            with self.function.loop(0, stop, step) as position:
                yield position

    def _hoist(self, roots: Iterable[Expr]) -> None:
        stack, seen = list(roots), set[Expr]()
        while stack:
            node = stack.pop()
            if node not in seen and node not in self._values:
                seen.add(node)
                if node.axes <= self._bound and not isinstance(node, Index | Axis):
                    self.value(node)
                else:
                    stack += node.children

    def _in_lanes(self, node: Expr) -> bool:
        return self._vector is not None and self._vector.axis in node.axes

    def value(self, root: Expr) -> Value:
        """A vector if the expression depends on the vector axis, and otherwise a scalar."""
        stack, values = [root], self._values
        while stack:
            node = stack[-1]
            if node in values:
                stack.pop()
            elif waiting := [child for child in self._needs(node) if child not in values]:
                stack += reversed(waiting)
            else:
                values[node] = self._emit(node)
        return values[root]

    def _needs(self, node: Expr) -> Sequence[Expr]:
        if isinstance(node, Load):  # A contiguous load needs only its first lane's offset.
            return [term for term in node.offset.children if not isinstance(term, Axis)]
        return () if isinstance(node, Reduce) else node.children

    def _emit(self, node: Expr) -> Value:
        function, values = self.function, self._values
        match node:
            case Apply():
                lanes = max(values[child].type.lanes for child in node.children)
                operands = [values[child].splat(lanes) for child in node.children]
                return self._apply(node, operands)
            case Const():
                return function.constant(elementwise.register_type(node.dtype), node.value)
            case Load():
                return self._load(node.buffer, node.offset, self._bounds(node) if node.checked else None)
            case Reduce():
                return self._reduce(node)
            case Position():
                return values[node.index].to(elementwise.register_type(node.dtype))
            case NotNegative():
                return values[node.index] >= 0
        assert isinstance(node, Index | Term), node
        # Lanes of 32 bits fill one register, where those of 64 would need two.
        return self._index(node, I32 if self._in_lanes(node) and _fits_32_bits(node) else I64)

    def _apply(self, node: Apply, operands: Sequence[Value]) -> Value:
        compute = lambda values: elementwise.apply(node.name, values, node.children[-1].dtype, node.dtype, self.target)
        if not (self.is_compact and is_long(node)):
            return compute(operands)
        result = elementwise.register_type(node.dtype).of(operands[0].type.lanes)
        shared, key = self.function.module.routines, (node.name, node.dtype, result)
        if key not in shared:
            function = Function(self.function.module, [operand.type for operand in operands], result)
            function.ret(compute(function.parameters))
            shared[key] = function.module.share(node.name, function)
        return self.function.call(shared[key], result, *operands)

    def _index(self, node: Index | Term, type: Type) -> Value:
        values = self._values
        match node:
            case Index():
                scalar = self._sum(node, lambda term: None if self._in_lanes(term) else values[term])
                total = scalar.to(type)
                for term, scale in node.terms:
                    if self._in_lanes(term):
                        total = self._scaled(values[term].to(type), scale) + total
                return total
            case Axis():
                assert self._vector is not None and self._vector.axis is node
                first = self._vector.first.to(type)
                return access.lane_numbers(first, self._vector.lanes) + first
            case Quotient() | Remainder():
                dividend = values[node.dividend]
                dividend = dividend.to(type if type.bits > dividend.type.bits else dividend.type)
                divisor = self.dim(maximum(node.divisor, 1)).to(dividend.type)
                if at_most(0, node.dividend.low):
                    unsigned = dividend.type.as_kind("u")
                    quotient = (dividend.to(unsigned) / divisor.to(unsigned)).to(dividend.type)
                else:
                    quotient = (dividend < 0).select(dividend - divisor + 1, dividend) / divisor
                return (quotient if isinstance(node, Quotient) else dividend - quotient * divisor).to(type)
            case Capped():
                return self.function.intrinsic("smin", values[node.value], self.dim(node.high))
        assert isinstance(node, Lookup)
        value = values[node.value]
        value = value.to(Type(value.type.kind, max(value.type.bits, type.bits)))
        value = self.function.intrinsic("smax", value, 0) if value.type.kind == "i" else value
        return self.function.intrinsic("umin", value, self.dim(node.high).to(value.type)).to(type)

    def _scaled(self, value: Value, scale: Dim) -> Value:
        return value if scale == 1 else value * self.dim(scale).to(value.type)

    def _sum(self, index: Index, value_of: Callable[[Term], Value | None]) -> Value:
        total = None if index.constant == 0 else self.dim(index.constant)
        for term, scale in index.terms:
            if (value := value_of(term)) is not None:
                total = self._scaled(value, scale) if total is None else total + self._scaled(value, scale)
        return self.dim(0) if total is None else total

    def address(self, buffer: Buffer, offset: Index, at_zero: Iterable[Axis] = ()) -> Value:
        """The element in the first lane, with the axes `at_zero` taken as 0."""
        ignored, vector = set(at_zero), self._vector
        first = lambda term: (
            None if term in ignored else vector.first if vector and term is vector.axis else self.value(term)
        )
        return self.pointers[buffer].offset(self._sum(offset, first), elementwise.memory_type(buffer.dtype))

    def _bounds(self, read: Load) -> Value:
        offset = self.value(read.offset)
        size = self.dim(read.buffer.size)
        offset = offset if at_most(read.buffer.size, 2**31 - 1) else offset.to(I64)
        return offset.to(offset.type.as_kind("u")) < size.to(offset.type.as_kind("u"))

    def _active(self, condition: Value | None) -> Value | None:
        assert self._vector is not None
        mask = self._vector.mask
        return mask if condition is None else condition.splat(self._vector.lanes) if mask is None else mask & condition

    def _load(self, buffer: Buffer, offset: Index, condition: Value | None) -> Value:
        type = elementwise.memory_type(buffer.dtype)
        if self._vector is None or not self._in_lanes(offset):
            position = self.value(offset) if condition is None else condition.select(self.value(offset), 0)
            pointer = self.pointers[buffer].offset(position, type)
            if condition is not None and not at_most(1, buffer.size):  # It may have no first element to read instead.
                pointer = condition.select(pointer, self.function.allocate(type))
            value = pointer.load(type)
        elif access.can_load_strided(stride := offset.stride(self._vector.axis)):
            assert isinstance(stride, int)
            value = access.load_strided(
                self.address(buffer, offset), stride, type.of(self._vector.lanes), self._active(condition)
            )
        else:
            pointers = self.pointers[buffer].offset(self.value(offset), type)
            value = access.gather(pointers, type.of(self._vector.lanes), self._active(condition))
        return elementwise.from_memory(value, buffer.dtype, self.target)

    def _combine(self, name: str, dtype: DType, *operands: Value) -> Value:
        lanes = max(operand.type.lanes for operand in operands)
        return elementwise.apply(name, [operand.splat(lanes) for operand in operands], dtype, dtype, self.target)

    def _reduce(self, wanted: Reduce) -> Value:
        group = [r for r in self._reductions if r.axes == wanted.axes and r not in self._values]
        across = wanted.spans[-1].lanes
        lanes = self._vector.lanes if self._vector and self._in_lanes(wanted) else across
        start = lambda r: self.function.constant(
            elementwise.register_type(r.dtype).of(lanes), expr.identity(r.name, r.dtype)
        )
        totals = {reduction: Variable(start(reduction)) for reduction in group}

        def accumulate(totals: dict[Reduce, Variable]) -> None:
            for reduction, total in totals.items():
                old, body = total.get(), reduction.body
                if reduction.name == "add" and isinstance(body, Apply) and body.name == "mul" and body not in shared:
                    new = self._combine("fma", reduction.dtype, *map(self.value, body.children), old)
                else:
                    new = self._combine(reduction.name, reduction.dtype, old, self.value(body))
                mask = self._vector.mask if self._vector and across > 1 else None
                total.set(new if mask is None else mask.select(new, old))

        shared = {child for reduction in group for child in reduction.body.children}
        bodies, spans = [reduction.body for reduction in group], wanted.spans
        cut = max((n + 1 for n, span in enumerate(spans[:-1]) if not isinstance(span.axis.extent, int)), default=0)

        def add_block() -> None:
            parts = {reduction: Variable(start(reduction)) for reduction in group}
            self.loops(spans[cut:], bodies, lambda: accumulate(parts))
            for reduction, total in totals.items():
                total.set(self._combine(reduction.name, reduction.dtype, total.get(), parts[reduction].get()))

        if cut and is_unbounded_sum(group):
            self.loops(spans[:cut], bodies, add_block)
        else:
            self.loops(spans, bodies, lambda: accumulate(totals))
        for reduction, total in totals.items():
            value = total.get()
            while across > 1 and (half := value.type.lanes // 2):
                parts = [value.shuffle(range(i, i + half)) if half > 1 else value.lane(i) for i in (0, half)]
                value = self._combine(reduction.name, reduction.dtype, *parts)
            self._values[reduction] = value
        return self._values[wanted]

    def nest(self, spans: Sequence[Span], stores: Sequence[Store]) -> None:
        roots = [root for store in stores for root in store.roots]
        nodes = list(expr.walk(roots))
        self._reductions = [node for node in nodes if isinstance(node, Reduce)]
        self.is_compact = self.is_cold or sum(map(is_long, nodes)) > _MOST_INLINED

        accesses: list[Store | Load] = [*stores, *(node for node in nodes if isinstance(node, Load))]
        ahead = [] if self._reductions else [(x, gap) for x in accesses if (gap := _prefetch_distance(x, spans))]

        def assign() -> None:
            values = [(self.value(store.value), self.value(store.guard) if store.guard else None) for store in stores]
            for term in (term for store in stores for term in store.offset.children if not isinstance(term, Axis)):
                self.value(term)
            for each, distance in ahead:
                access.prefetch(self.address(each.buffer, each.offset).offset(distance))
            vector, computed = self._vector, dict(zip(stores, values))
            for group in interleaved(stores, vector.axis) if vector and vector.mask is None else ():
                assert vector is not None
                buffer, parts = group[0].buffer, [computed.pop(store)[0].splat(vector.lanes) for store in group]
                stored = [elementwise.to_memory(part, buffer.dtype, self.target) for part in parts]
                access.store_interleaved(self.address(buffer, group[0].offset), stored)
            for store, (value, guard) in computed.items():
                if vector and guard is not None and guard.type.lanes == 1:  # A branch is cheaper than a mask.
                    with self.function.when(guard), self.scope():
                        self._store(store, value, None)
                else:
                    self._store(store, value, guard)

        with self.scope():
            self.loops(spans, roots, assign)

    def _store(self, store: Store, value: Value, guard: Value | None) -> None:
        buffer, offset, vector = store.buffer, store.offset, self._vector
        if store.combine:
            value = self._combine(store.combine, buffer.dtype, self._load(buffer, offset, None), value)
        value = elementwise.to_memory(value.splat(vector.lanes if vector else 1), buffer.dtype, self.target)
        if vector is None:
            pointer = self.address(buffer, offset)
            pointer.store(value if guard is None else guard.select(value, pointer.load(value.type)))
        elif vector.used and guard is None and offset.stride(vector.axis) == 1 and not self.target.core.has_masks:
            access.store_first(self.address(buffer, offset), value, vector.used)
        elif isinstance(stride := offset.stride(vector.axis), int) and 1 <= stride <= LARGEST_SHUFFLED_STRIDE:
            access.store_strided(self.address(buffer, offset), stride, value, self._active(guard))
        else:
            access.scatter(
                self.pointers[buffer].offset(self.value(offset), value.type.of(1)), value, self._active(guard)
            )
