"""The loop IR as readable text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from fjax.compiler.dtypes import short_name
from fjax.compiler.expr import (
    Apply,
    Buffer,
    Const,
    Load,
    Lookup,
    NotNegative,
    Position,
    Reduction,
    RunningTotal,
    Span,
    walk,
)
from fjax.compiler.index import Axis, Capped, Expr, Index, Quotient, Remainder
from fjax.compiler.schedule.loops import (
    Choose,
    Contraction,
    GridBarrier,
    Invocation,
    Kernel,
    Loop,
    MatrixProduct,
    Nest,
    Plan,
    Repeat,
    SideBySide,
    Statement,
    Step,
    TensorProduct,
    ThreadNest,
    Tile,
)


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return ("  " + line for line in lines)


def print_plan(plan: Plan) -> str:
    names: dict[Buffer, str] = {}
    for buffer, place in plan.places.items():
        names[buffer] = f"t{len(names)}" if place.argument is None else f"arg{place.argument}"
    return "\n".join([f"arena: {plan.arena_bytes} bytes", *_steps(plan.steps, names)])


def _steps(steps: Sequence[Step], names: dict[Buffer, str], axes: dict[Axis, str] | None = None) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Kernel):
            yield from _KernelPrinter(step, names, axes).lines()
        elif isinstance(step, Repeat):
            yield "repeat:" if step.count is None else f"repeat {step.count} times:"
            yield from _indented(_steps(step.condition, names, axes))
            if step.condition or step.count is None:
                yield f"  stop unless {names[step.predicate]}[0]"
            yield from _indented(_steps(step.body, names, axes))
        else:
            for number, branch in enumerate(step.branches):
                yield f"when {names[step.index]}[0] is {number}:"
                yield from _indented(_steps(branch, names, axes))


class _KernelPrinter:
    def __init__(self, kernel: Kernel, names: dict[Buffer, str], axes: dict[Axis, str] | None) -> None:
        self.kernel, self.names = kernel, names
        own = [f"({names[b]} + {n})" if n != 0 else names[b] for b, n in kernel.shifted_buffers()]
        self.buffers = dict(zip((kernel.original or kernel).buffers, own))
        self.buffers |= {buffer: f"s{number}" for number, buffer in enumerate(kernel.scratch)}
        self.axes = dict(axes or {})  # Those of an enclosing kernel keep their names.

    def lines(self) -> Iterator[str]:
        kernel = self.kernel
        title = "kernel" + (f" for tasks {self.spans(kernel.tasks)}" if kernel.tasks else "")
        title += f" of {kernel.threads} threads" if kernel.threads > 1 else ""
        yield f"{title}:" + (f"  # {', '.join(dict.fromkeys(map(str, kernel.sources)))}" if kernel.sources else "")
        for buffer in kernel.scratch:
            yield f"  scratch {self.buffers[buffer]}: {short_name(buffer.dtype)}[{buffer.size}]"
        yield from _indented(self.statements(kernel.body))

    def spans(self, spans: Sequence[Span]) -> str:
        describe = lambda span: f"{self.text(span.axis)} < {self.text(span.count)}"
        return ", ".join(describe(span) + (f" in {span.lanes} lanes" if span.lanes > 1 else "") for span in spans)

    def statements(self, statements: Sequence[Statement]) -> Iterator[str]:
        for statement in statements:
            if isinstance(statement, Nest | Loop):
                if statement.spans:
                    yield f"for {self.spans(statement.spans)}:"
                body = self.stores(statement) if isinstance(statement, Nest) else self.statements(statement.body)
                yield from _indented(body) if statement.spans else body
            elif isinstance(statement, Kernel | Repeat | Choose):
                yield from _steps([statement], self.names | self.buffers, self.axes)
            elif isinstance(statement, SideBySide):
                yield "side by side:"
                yield from _indented(_steps(statement.parts, self.names))
                if statement.last:
                    yield "in the block that finishes last:"
                    yield from _indented(_steps([statement.last], self.names))
            elif isinstance(statement, GridBarrier):
                yield "wait for all blocks"
            elif isinstance(statement, ThreadNest):
                teams = f", by teams of {statement.team} that lie {statement.step} apart" if statement.team > 1 else ""
                yield f"spread {self.spans(statement.spans)}{teams}:"
                yield from _indented(self.stores(statement))
            elif isinstance(statement, Contraction):
                sides = (f"{x.width} of ({self.spans(x.spans)})" for x in (statement.left, statement.right))
                yield f"tile {' by '.join(sides)}, {statement.depth} terms at a time:"
                yield from _indented(self.stores(statement))
            elif isinstance(statement, TensorProduct):
                sides = (f"{self.text(x)} < {x.extent}" for x in (statement.row, statement.column))
                lanes = f" of {self.text(statement.lane)} < {statement.lanes}" if statement.lane else ""
                pipeline = f"{statement.depth} terms at a time in {statement.stages} stages"
                yield f"tile {' by '.join(sides)}{lanes} on tensor cores, {pipeline}:"
                yield from _indented(self.stores(statement))
            elif isinstance(statement, MatrixProduct):
                product = f"{self.text(statement.left)} * {self.text(statement.right)}"
                yield f"{self.buffers[statement.into]} = library({product} for {self.text(statement.depth)})"
            elif isinstance(statement, Tile):
                yield f"tile {self.text(statement.row)} < {statement.row.extent}, {self.spans([statement.column])}:"
                product = f"{self.text(statement.scalars)} * {self.text(statement.vectors)}"
                yield f"  {self.text(statement.into)} += add({product} for {self.spans(statement.reduced)})"
            elif isinstance(statement, Invocation):
                results, operands = (
                    ", ".join(self.buffers[b] for b in each) for each in (statement.results, statement.operands)
                )
                yield f"{results or '_'} = {statement.routine}({operands})"
            else:
                yield f"transpose {self.spans([statement.rows, statement.columns])}:"
                yield f"  {self.text(statement.into)} = {self.text(statement.source)}"

    def stores(self, nest: Nest | ThreadNest | Contraction | TensorProduct) -> Iterator[str]:
        """Names each computed value that is used twice, so that the text is no larger than the code."""
        roots = [root for store in nest.stores for root in store.roots]
        nodes, named = list(walk(roots)), dict[Expr, str]()
        uses = Counter([*roots, *(child for node in nodes for child in node.children)])
        depths: dict[Expr, int] = {}
        for node in nodes:
            depths[node] = 1 + max((depths[child] for child in node.children if child not in named), default=0)
            if isinstance(node, Apply | Reduction) and (uses[node] > 1 or depths[node] > 8):
                yield f"v{len(named)} = {self.text(node, named)}"
                named[node] = f"v{len(named)}"
        for store in nest.stores:
            guard = f" if {self.text(store.guard, named)}" if store.guard else ""
            target = f"{self.buffers[store.buffer]}[{self.text(store.offset, named)}]"
            yield f"{target} {store.combine or ''}= {self.text(store.value, named)}{guard}"

    def text(self, node: Expr, named: dict[Expr, str] | None = None) -> str:
        if named and node in named:
            return named[node]
        inner = [self.text(child, named) for child in node.children]
        match node:
            case Axis():
                return self.axes.setdefault(node, f"i{len(self.axes)}")
            case Index():
                parts = [text if scale == 1 else f"{scale}*{text}" for text, (_, scale) in zip(inner, node.terms)]
                return " + ".join(parts + [str(node.constant)] * (node.constant != 0 or not parts)).replace("+ -", "- ")
            case Quotient() | Remainder():
                return f"(({inner[0]}) {'//' if isinstance(node, Quotient) else '%'} {node.divisor})"
            case Capped() | Lookup():
                return f"{'min' if isinstance(node, Capped) else 'clamp'}({inner[0]}, {node.high})"
            case Const():
                return f"{node.value:.7g}" if isinstance(node.value, float) else str(node.value)
            case Load():
                return f"{self.buffers[node.buffer]}[{inner[0]}]" + "?" * node.checked
            case Position():
                return f"{short_name(node.dtype)}({inner[0]})"
            case NotNegative():
                return f"{inner[0]} >= 0"
            case RunningTotal():
                return f"running_{node.name}({inner[0]})"
            case Reduction():
                return f"{node.name}({inner[0]} for {self.spans(node.spans)})"
        assert isinstance(node, Apply)
        return f"{short_name(node.dtype) if node.name == 'convert' else node.name}({', '.join(inner)})"
