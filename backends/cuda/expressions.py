"""Prints expressions as C++ statements. Each value is named once (CSE), and loop invariants are hoisted."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from fjax.backends.cuda import elementwise
from fjax.backends.cuda.elementwise import COMBINERS, exactly_to_memory, from_memory, to_memory
from fjax.backends.cuda.unit import Unit, memory_type, register_type
from fjax.compiler.dtypes import FLOAT32
from fjax.compiler.expr import Apply, Buffer, Const, Load, Lookup, NotNegative, Position, Span, walk
from fjax.compiler.index import Axis, Capped, Expr, Index, Quotient, Remainder
from fjax.compiler.schedule.gpu.spreading import is_packed, positions, straddled
from fjax.compiler.schedule.stage import Store
from fjax.compiler.symbolic.dims import Dim, Symbol, at_most, maximum, terms


def size_name(symbol: str, symbols: Sequence[str]) -> str:
    return f"size{symbols.index(symbol)}"


class Emitter:
    """Writes the body of one kernel. Indices have `index_bits`, and `counter` is their unsigned type."""

    def __init__(self, unit: Unit, buffers: Mapping[Buffer, str], symbols: Sequence[str], index_bits: int) -> None:
        self.unit, self.buffers, self._symbols = unit, buffers, symbols
        self.index, self.counter = f"i{index_bits}", f"u{index_bits}"
        self.lines: list[str] = []
        self.values: dict[Expr, str] = {}  # Text that needs no brackets as an operand.
        self._bound: frozenset[Axis] = frozenset()
        self._first_lane: dict[Axis, str] = {}  # Of an axis whose lanes are still to be run through.
        self._numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._depth = 0

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers[prefix])}"

    def define(self, type: str, prefix: str, text: str) -> str:
        self.line(f"const {type} {(name := self.name(prefix))} = {text};")
        return name

    @contextmanager
    def scope(self, header: str | None = None, unroll: str | None = None) -> Iterator[None]:
        """Braces after `header`, if there is one. What is named inside is forgotten afterwards."""
        saved = self.values, self._bound, self._first_lane, self._depth
        self.values, self._first_lane = dict(self.values), dict(self._first_lane)
        if unroll is not None:
            self.line(f"#pragma unroll {unroll}".rstrip())
        if header is not None:
            self.line(f"{header} {{".lstrip())
            self._depth += 1
        yield
        self.values, self._bound, self._first_lane, self._depth = saved
        if header is not None:
            self.line("}")

    def when(self, conditions: Sequence[str]) -> ExitStack:
        (stack := ExitStack()).enter_context(self.scope(f"if ({' && '.join(conditions)})" if conditions else None))
        return stack

    def dim(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return str(dim) if dim >= 0 else f"({dim})"
        factors = ([str(scale), *map(self._symbol, monomial)] for monomial, scale in terms(dim))
        return f"({' + '.join(' * '.join(each) for each in factors)})"

    def _symbol(self, symbol: Symbol) -> str:
        if not symbol.operation:
            return size_name(symbol.name, self._symbols)
        a, b = map(self.dim, symbol.operands)
        return f"({a} > {b} ? {a} : {b})" if symbol.operation == "max" else f"({a} / {b})"

    def bind(self, axis: Axis, text: str) -> None:
        self.values[axis], self._bound = text, self._bound | {axis}

    def unflatten(self, counter: str, spans: Sequence[Span]) -> list[str]:
        """Names the position that an unsigned counter has in nested spans. Returns the tests that their counts need."""
        for number, (axis, _, lanes) in enumerate(spans):
            inner, own = positions(spans[number + 1 :]), positions(spans[number : number + 1])
            text = counter + f" / {self.dim(inner)}" * (inner != 1) + f" % {self.dim(own)}" * (number > 0)
            name = self.define(self.index, "at", text + f" * {lanes}" * (lanes > 1))
            if lanes > 1:
                self._first_lane[axis] = name
            else:
                self.bind(axis, name)
        short = [span for span in spans if not span.is_whole]
        return [f"{self._first_lane.get(x.axis) or self.values[x.axis]} < {self.value(x.count)}" for x in short]

    def blocks(self, tasks: Sequence[Span], block: str = "blockIdx.x") -> None:
        """Names the block's position among the tasks."""
        for number, span in enumerate(tasks):
            inner = "".join(f" / {self.value(other.count)}" for other in tasks[number + 1 :])
            own = f" % {self.value(span.count)}" if number else ""
            self.bind(span.axis, self.define(self.index, "block", f"{block}{inner}{own}"))

    def hoist(self, roots: Iterable[Expr]) -> None:
        """Loop-invariant code motion: computes the parts of expressions whose axes are all bound by now."""
        stack, seen = list(roots)[::-1], set[Expr]()
        while stack:
            node = stack.pop()
            if node not in seen and node not in self.values:
                seen.add(node)
                if node.axes <= self._bound:
                    self.value(node)
                else:
                    stack += node.children[::-1]

    def _pending(self, roots: Iterable[Expr]) -> Iterator[Expr]:
        """The nodes that have no value yet, children first."""
        seen, stack = set[Expr](), [(root, False) for root in list(roots)[::-1]]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                yield node
            elif node not in seen and node not in self.values:
                seen.add(node)
                stack += [(node, True), *((child, False) for child in node.children[::-1])]

    def value(self, root: Expr) -> str:
        for node in self._pending([root]):
            self.values[node] = self._emit(node)
        return self.values[root]

    def _sum(self, index: Index) -> str:
        """Without brackets. An axis that has lanes counts as its first."""
        names = [self._first_lane.get(term) or self.values[term] for term in index.children]  # type: ignore[call-overload]
        parts = [name if scale == 1 else f"{name} * {self.dim(scale)}" for name, (_, scale) in zip(names, index.terms)]
        return " + ".join(parts + [self.dim(index.constant)] * (index.constant != 0 or not parts))

    def _emit(self, node: Expr) -> str:
        values = [self.values[child] for child in node.children]
        match node:
            case Const():
                return elementwise.constant(node.value, node.dtype)
            case Index():
                return f"({text})" if " " in (text := self._sum(node)) else text
            case Apply():
                name = "normal_rsqrt" if node.name == "rsqrt" and _is_never_denormal(node.children[0]) else node.name
                text = elementwise.apply(name, values, node.children[-1].dtype, node.dtype, self.unit)
                if text == values[0]:
                    return text
            case Load():
                text = self._read(
                    node, from_memory(f"{self.buffers[node.buffer]}[{self._sum(node.offset)}]", node.dtype)
                )
            case Position():
                text = f"({register_type(node.dtype)}){values[0]}"
            case NotNegative():
                text = f"{self._sum(node.index)} >= 0"
            case _:
                return self.define(self.index, "at", self._term(node, values[0]))
        return self.define(register_type(node.dtype), "v", text)

    def _read(self, read: Load, text: str, type: str | None = None) -> str:
        inside = f"({self.counter})({self._sum(read.offset)}) < {self.dim(read.buffer.size)}"
        return f"{inside} ? {text} : {type or register_type(read.dtype)}()" if read.checked else text

    def _term(self, node: Expr, operand: str) -> str:
        if isinstance(node, Capped):
            return f"minimum<{self.index}>({operand}, {node.high})"
        if isinstance(node, Lookup):
            wide, high = "u64" if node.value.dtype.itemsize == 8 else self.counter, self.dim(node.high)
            return f"{operand} > 0 ? minimum<{wide}>({operand}, {high}) : 0"
        assert isinstance(node, Quotient | Remainder), node
        divisor = self.dim(maximum(node.divisor, 1))
        if at_most(0, node.dividend.low):
            return f"({self.counter}){operand} {'/' if isinstance(node, Quotient) else '%'} {divisor}"
        quotient = f"({operand} < 0 ? {operand} - {divisor} + 1 : {operand}) / {divisor}"
        return quotient if isinstance(node, Quotient) else f"{operand} - {quotient} * {divisor}"

    @contextmanager
    def lanes(self, spans: Sequence[Span], roots: Sequence[Expr]) -> Iterator[str]:
        """Runs through the lanes of the last span, after loading what they read as vectors. Gives the lane's number."""
        if not spans or spans[-1].lanes == 1:
            yield "0"
            return
        axis, _, lanes = spans[-1]
        self.hoist(roots)
        packs: dict[Load, str] = {}
        elements: dict[Expr, str] = {}

        def pack(read: Load) -> str:
            if read not in packs:
                type = f"Pack<{memory_type(read.dtype)}, {lanes}>"
                text = f"load<{lanes}>({self.buffers[read.buffer]} + ({self._sum(read.offset)}))"
                packs[read] = self.define(type, "v", self._read(read, text, type))
            return packs[read]

        for read in [node for node in self._pending(roots) if isinstance(node, Load)]:
            if is_packed(read, axis, lanes):
                elements[read] = from_memory(f"{pack(read)}.at[lane]", read.dtype)
            elif found := straddled(read, axis, lanes):
                self.unit.include("shifts")
                elements[read] = from_memory(
                    f"across({pack(found[0])}, {pack(found[1])}, lane + {found[2]})", read.dtype
                )
        with self.scope(f"for (int lane = 0; lane < {lanes}; lane++)", unroll=""):
            self.bind(axis, f"({self._first_lane.pop(axis)} + lane)")
            self.values.update(elements)
            yield "lane"

    def stores(self, spans: Sequence[Span], stores: Sequence[Store], collides: bool = False) -> None:
        """With lanes, all stores are packs. Either way every value is read before any is stored."""
        lanes, roots = spans[-1].lanes if spans else 1, [root for store in stores for root in store.roots]
        if lanes == 1:
            for root in roots:
                self.value(root)
            for store in stores:
                self._store(store, collides)
            return
        packs = [self.name("packed") for _ in stores]
        for pack, store in zip(packs, stores):
            self.line(f"Pack<{memory_type(store.buffer.dtype)}, {lanes}> {pack};")
        with self.lanes(spans, roots):
            for pack, store in zip(packs, stores):
                self.line(f"{pack}.at[lane] = {exactly_to_memory(self.value(store.value), store.buffer.dtype)};")
        for pack, store in zip(packs, stores):
            if store.combine:
                self.unit.include("atomics")
            address = f"{self.buffers[store.buffer]} + ({self._sum(store.offset)})"
            text = f"{'add_atomically' if store.combine else 'store'}({address}, {pack});"
            self.line(f"if ({self.value(store.guard)}) {text}" if store.guard else text)

    def _store(self, store: Store, collides: bool) -> None:
        dtype, value = store.buffer.dtype, self.values[store.value]
        element = f"{self.buffers[store.buffer]}[{self._sum(store.offset)}]"
        if store.combine and collides:
            self.unit.include("atomics")
            text = f"combine_atomically({COMBINERS[store.combine]}(), &{element}, {value});"
        else:
            if store.combine:
                value = f"{COMBINERS[store.combine]}::of({from_memory(element, dtype)}, {value})"
            text = f"{element} = {to_memory(value, dtype)};"
        self.line(f"if ({self.values[store.guard]}) {text}" if store.guard else text)


def _is_never_denormal(x: Expr) -> bool:
    """For a float32 such as `variance + epsilon`. What a constant term leaves is 0, or at least 2**-48 of it."""
    if not isinstance(x, Apply) or x.dtype != FLOAT32 or x.name not in ("add", "fma"):
        return False
    return any(isinstance(y, Const) and abs(y.value) >= 2**-64 for y in x.children[2 * (x.name == "fma") :])


def fits_32_bits(roots: Iterable[Expr]) -> bool:
    """Whether no index in them can overflow, whatever order its terms are added in."""
    for node in walk(roots):
        if isinstance(node, Index):
            parts = [(node.constant,), *((term.low * scale, term.high * scale) for term, scale in node.terms)]
            largest = (max(abs(x) if isinstance(x, int) else math.inf for x in part) for part in parts)
            if sum(largest) >= 2**31 - 2**24:  # The margin is for counters, which overshoot by up to a block.
                return False
    return True
