"""The typed IR: an immutable program in single-assignment form, with its printer and verifier."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.dtypes import DType
from fjax.compiler.errors import Source
from fjax.compiler.lazy import cached_property
from fjax.compiler.symbolic import guards
from fjax.compiler.symbolic.dims import Dim, Shape, product

if TYPE_CHECKING:
    from fjax.compiler.primitive import Primitive


class ArrayType:
    """A shape, a dtype and whether the dtype is weak. Equal types are one object, so `is` compares them."""

    __slots__ = ("__weakref__", "dtype", "ndim", "shape", "size", "weak")
    _interned: ClassVar[WeakValueDictionary[Hashable, ArrayType]] = WeakValueDictionary()
    shape: Shape
    dtype: DType
    weak: bool
    ndim: int
    size: Dim

    def __new__(cls, shape: Iterable[Dim], dtype: DType, weak: bool = False) -> ArrayType:
        key = (tuple(shape), dtype, weak)
        found = cls._interned.get(key)
        if found is None:
            found = super().__new__(cls)
            found.shape = tuple(int(dim) if isinstance(dim, np.integer) else dim for dim in key[0])
            dtype = dtypes.KEY if dtype == dtypes.KEY else dtype  # One object, however it was shown or pickled.
            found.dtype, found.weak, found.ndim, found.size = dtype, weak, len(key[0]), product(found.shape)
            found = cls._interned.setdefault(key, found)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayType, (self.shape, self.dtype, self.weak)

    def with_shape(self, shape: Iterable[Dim]) -> ArrayType:
        return ArrayType(shape, self.dtype, self.weak)

    def matches(self, other: ArrayType) -> bool:
        """Whether the types are equal but for weakness, which decides promotion while tracing and nothing after."""
        return self is other or (self.shape == other.shape and self.dtype == other.dtype)

    def __repr__(self) -> str:
        return f"{'~' * self.weak}{dtypes.short_name(self.dtype)}[{','.join(map(str, self.shape))}]"


class Var:
    __slots__ = ("composition", "type")
    composition: Composition  # Set on few: see `tracing.known_as`.

    def __init__(self, type: ArrayType) -> None:
        self.type = type


class Literal:
    """A constant, nearly always a scalar: the larger arrays that a function closes over become inputs."""

    __slots__ = ("_key", "type", "value")

    def __init__(self, value: np.ndarray, type: ArrayType) -> None:
        self.value, self.type = value, type
        self._key = (value.tobytes(), type)  # Bits, so that -0.0 differs from 0.0 and a NaN equals itself.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"constant:{self.type}" if self.type.shape else f"{self.value!s}:{dtypes.short_name(self.type.dtype)}"


Atom = Var | Literal


class Composition(NamedTuple):
    """Says that the equations from `operands` to `results` are one of JAX's primitives. Only a jaxpr reads it."""

    name: str
    operands: tuple[Atom, ...]
    results: tuple[Var, ...]
    params: dict[str, Any]


class Equation(NamedTuple):
    primitive: Primitive
    inputs: tuple[Atom, ...]
    outputs: tuple[Var, ...]
    source: Source | None


class EquationBuilder:
    """Builds the equations that replace one, and keep its source line."""

    def __init__(self, original: Equation) -> None:
        self.original, self.equations = original, list[Equation]()

    def bind(self, primitive: Primitive, operands: Sequence[Atom], into: tuple[Var, ...] = ()) -> tuple[Var, ...]:
        outputs = into or tuple(map(Var, primitive.result_types([atom.type for atom in operands])))
        self.equations.append(Equation(primitive, tuple(operands), outputs, self.original.source))
        return outputs

    def __call__(self, primitive: Primitive, *operands: Atom) -> Var:
        return self.bind(primitive, operands)[0]

    def finish(self) -> list[Equation]:
        """The last one defines the original's result."""
        return [*self.equations[:-1], self.equations[-1]._replace(outputs=self.original.outputs)]


class Program:
    """Programs that differ only in their variables' identities and their source lines are equal."""

    def __init__(self, inputs: Iterable[Var], equations: Iterable[Equation], outputs: Iterable[Atom]) -> None:
        self.inputs, self.equations, self.outputs = tuple(inputs), tuple(equations), tuple(outputs)
        self.derived: dict[Hashable, Any] = {}  # See `memoized`.

    @property
    def input_types(self) -> tuple[ArrayType, ...]:
        return tuple(var.type for var in self.inputs)

    @property
    def output_types(self) -> tuple[ArrayType, ...]:
        return tuple(atom.type for atom in self.outputs)

    @cached_property
    def _structure(self) -> tuple[int, Hashable]:
        defined = [*self.inputs, *(var for equation in self.equations for var in equation.outputs)]
        numbers: dict[Atom, int] = {var: number for number, var in enumerate(defined)}
        body = tuple((e.primitive, *(numbers.get(atom, atom) for atom in e.inputs)) for e in self.equations)
        structure = (self.input_types, body, tuple(numbers.get(atom, atom) for atom in self.outputs))
        return hash(structure), structure

    def __hash__(self) -> int:
        return self._structure[0]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._structure == other._structure)

    def __repr__(self) -> str:
        return "\n".join(_print(self, "program", {}))


class _Source(Protocol):
    @property
    def derived(self) -> dict[Hashable, Any]: ...


_Owner = TypeVar("_Owner", bound=_Source)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def memoized(
    derive: Callable[Concatenate[_Owner, _Arguments], _Result],
) -> Callable[Concatenate[_Owner, _Arguments], _Result]:
    """Keeps what is derived from the first argument, such as a program, on it, so that both are dropped together.

    Deriving may run a user's rule that compares symbolic sizes, so there is one result for each set of guards.
    """

    @wraps(derive)
    def lookup(owner: _Owner, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        key = (derive, *args, *kwargs.items())
        for assumed, kept in owner.derived.get(key, ()):
            if not assumed or guards.hold(assumed):
                return kept  # type: ignore[no-any-return]
        with guards.Recorder() as recorder:
            result = derive(owner, *args, **kwargs)
        owner.derived.setdefault(key, []).append((recorder.guards, result))
        return result

    return lookup


@memoized
def reader_counts(program: Program) -> Counter[Atom]:
    """How often each value is an operand or an output."""
    return Counter([*program.outputs, *(atom for equation in program.equations for atom in equation.inputs)])


def all_programs(program: Program, enters: Callable[[Primitive], bool] | None = None) -> Iterator[Program]:
    """The program and its sub-programs at any depth, each once, within the primitives that it `enters`."""
    seen, pending = {id(program)}, [program]
    while pending:
        yield (current := pending.pop())
        for primitive, _, _, _ in current.equations:
            for _, inner in primitive.programs():
                if id(inner) not in seen and (enters is None or enters(primitive)):
                    seen.add(id(inner))
                    pending.append(inner)


def all_equations(program: Program, seen: set[int] | None = None) -> Iterator[Equation]:
    """Those of the program and its sub-programs, depth first. A program that is called twice counts once."""
    seen = set() if seen is None else seen
    for equation in program.equations:
        yield equation
        for _, inner in equation.primitive.programs():
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from all_equations(inner, seen)


def _print(program: Program, title: str, names: dict[Atom, str]) -> list[str]:
    def define(variables: Sequence[Var]) -> str:
        return ", ".join(f"{names.setdefault(var, f'%{len(names)}')}: {var.type}" for var in variables)

    def use(atoms: Sequence[Atom]) -> str:
        return ", ".join(names.get(atom, "%?") if isinstance(atom, Var) else repr(atom) for atom in atoms)

    lines = [f"{title}({define(program.inputs)}):"]
    for primitive, inputs, outputs, source in program.equations:
        comment = ", ".join(str(x) for x in (primitive.remark([atom.type for atom in inputs]), source) if x)
        lines.append(f"  {define(outputs)} = {primitive}({use(inputs)})" + (f"  # {comment}" if comment else ""))
        for name, inner in primitive.programs():
            lines += ["    " + line for line in _print(inner, name, names)]
    return [*lines, f"  return {use(program.outputs)}"]


def verify(program: Program, after: str = "tracing") -> None:
    """Checks that each variable is defined once, before its uses, with the type that its primitive gives it."""

    def check(holds: bool, problem: str) -> None:
        if not holds:
            raise AssertionError(f"invalid program after {after}: {problem}\n{program}")

    defined = set(program.inputs)
    check(len(defined) == len(program.inputs), "an input is repeated")
    for primitive, inputs, outputs, _ in program.equations:
        check(all(isinstance(a, Literal) or a in defined for a in inputs), f"{primitive.name} reads an undefined value")
        inferred = primitive.result_types([atom.type for atom in inputs])
        same = len(inferred) == len(outputs) and all(var.type.matches(type) for var, type in zip(outputs, inferred))
        check(same, f"{primitive.name} has results of the wrong type")
        check(defined.isdisjoint(outputs), f"{primitive.name} defines a value again")
        defined.update(outputs)
        for _, inner in primitive.programs():
            verify(inner, after)
    check(all(isinstance(atom, Literal) or atom in defined for atom in program.outputs), "an output is undefined")
