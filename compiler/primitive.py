"""What a primitive is: one definition that holds every rule the compiler needs for an operation."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

import numpy as np

from fjax.compiler.array import Array
from fjax.compiler.dtypes import EMULATED
from fjax.compiler.errors import DifferentiationError
from fjax.compiler.index import At, Expr
from fjax.compiler.ir import ArrayType, Program, all_equations
from fjax.compiler.symbolic.dims import Dim, Shape, estimate
from fjax.compiler.tracing import state

Tangent = Array | None  # None is a zero that nothing has to compute.
Tangents = Sequence[Tangent]
Flags = tuple[bool, ...]
Interpreter = Callable[[Program, Sequence[np.ndarray]], list[np.ndarray]]

PRIMITIVES: list[type[Primitive]] = []


class Unknown(NamedTuple):
    """In a transpose rule, an operand that the operation is linear in, and whose cotangent is wanted."""

    type: ArrayType


class Primitive:
    """An operation with its parameters, which are its fields. Rules take and return lists: see `Operation`."""

    name: ClassVar[str]
    has_effects: ClassVar[bool] = False
    _parameter_names: ClassVar[tuple[str, ...]] = ()  # `fields` is too slow to ask for each equation.

    def bind(self, *operands: Array) -> list[Array]:
        return state.trace.process(self, operands)

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        raise NotImplementedError

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Computes with NumPy. `run` interprets a sub-program."""
        raise NotImplementedError

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        """The JVP rule: the results and their tangents. At least one tangent is not None."""
        raise NotImplementedError

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        """The transpose rule: a cotangent for each operand, of which only those of the `Unknown` ones are read."""
        raise not_linear(self)

    def transposes_zeros(self) -> bool:
        """Whether `pull_back` runs even with no cotangent, since a user's rule may make something of zeros."""
        return False

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        """The batching rule: the results, and which are mapped (have a leading axis of `size`). Some operand is."""
        raise NotImplementedError

    def separate(self, operands: Sequence[Array], unknown: Flags, record: Recorder) -> list[Array]:
        """Partial evaluation: computes what the known operands decide, and passes the rest to `record`."""
        return record(self, operands)

    def prune(self, used: Flags, operand_count: int) -> tuple[Primitive, Flags, Flags]:
        """The DCE rule: a primitive that computes at least the `used` results, and which operands and results stay."""
        return self, (True,) * operand_count, (True,) * len(used)

    def expand(self, *operands: Array) -> Sequence[Array] | None:
        """A decomposition into simpler primitives, applied after differentiation and before scheduling; or None."""
        return None

    def named_axes(self) -> frozenset[Hashable]:
        """The named axes that it communicates over, apart from those of its sub-programs."""
        return frozenset()

    def remark(self, types: Sequence[ArrayType]) -> str:
        """What a printed program says of it, before the user's line."""
        return ""

    def parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._parameter_names}

    def free_parameters(self) -> dict[str, Any]:
        """Those whose symbols are the enclosing program's, and not bound by the primitive itself."""
        return self.parameters()

    def programs(self) -> Iterator[tuple[str, Program]]:
        """The sub-programs, by name: each parameter that is a program, or a tuple of them."""
        for name in self._parameter_names:
            if type(value := getattr(self, name)) is Program:
                yield name, value
            elif _are_programs(value):
                yield from ((f"{name}[{number}]", program) for number, program in enumerate(value))

    def map_programs(self, change: Callable[[Program], Program]) -> Self:
        """The primitive with `change` applied to each sub-program."""
        changed: dict[str, Any] = {}
        for name in self._parameter_names:
            if type(value := getattr(self, name)) is Program:
                changed[name] = change(value)
            elif _are_programs(value):
                changed[name] = tuple(map(change, value))
        return replace(self, **changed) if changed else self  # type: ignore[type-var]

    def __repr__(self) -> str:
        shown: list[str] = [each.name for each in fields(self) if each.repr] if is_dataclass(self) else []
        values = ((name, getattr(self, name)) for name in shown)
        parameters = ", ".join(f"{name}={value}" for name, value in values)
        return f"{self.name}[{parameters}]" if parameters else self.name


Recorder = Callable[[Primitive, Sequence[Array]], list[Array]]


def _are_programs(value: Any) -> bool:
    return type(value) is tuple and len(value) > 0 and type(value[0]) is Program


def is_emulated(primitive: Primitive, operands: Sequence[Any]) -> bool:
    """Whether it computes with an emulated dtype, and so must be widened. Operands are arrays, ndarrays or types."""
    if EMULATED.isdisjoint([x.dtype for x in operands]) and getattr(primitive, "dtype", None) not in EMULATED:
        return False
    from fjax.compiler.primitives.emulation import needs_widening

    return needs_widening(primitive, operands)


def not_linear(primitive: Primitive) -> DifferentiationError:
    return DifferentiationError(
        f"{primitive.name} was applied to a tangent, and is not linear in it.",
        "A custom derivative rule must be linear in its tangents.",
    )


class Operation(Primitive):
    """A primitive with one result and no sub-program. Its rules take their operands as plain arguments."""

    # Roughly the vector instructions for one element. 0 marks a view, which is index arithmetic alone.
    cost: ClassVar[int] = 1

    def __call__(self, *operands: Array) -> Array:
        return state.trace.process(self, operands)[0]

    infer: Callable[..., ArrayType]  # (*types)
    reference: Callable[..., np.ndarray]  # (*ndarrays); the result may be a view of an operand.
    element: Callable[..., Expr]  # (at, *operands): one element of the result. Every back end lowers from this.

    def jvp(self, result: Array, primals: Sequence[Array], tangents: Tangents) -> Tangent:
        return None

    def transpose(self, cotangent: Array, operands: Sequence[Any]) -> Tangents:
        raise not_linear(self)

    def batch(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> Array:
        raise NotImplementedError

    def reduced_shape(self, types: Sequence[ArrayType]) -> Shape:
        """The shape that one element of the result is reduced over."""
        return ()

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return (self.infer(*types),)

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(self.reference(*operands))]

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        result = self(*primals)
        return [result], [self.jvp(result, primals, tangents)]

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        assert cotangents[0] is not None
        return self.transpose(cotangents[0], operands)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        return [self.batch(operands, mapped, size)], (True,)


class Linear(Operation):
    """An operation that is linear in its first operand, and has no derivative in any other."""

    def jvp(self, result: Array, primals: Sequence[Array], tangents: Tangents) -> Tangent:
        return None if tangents[0] is None else self(tangents[0], *primals[1:])


class Identity(Linear):
    """Its result equals its operand. It is there to tell a transform or a back end something."""

    def infer(self, x: ArrayType) -> ArrayType:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def transpose(self, cotangent: Array, operands: Sequence[Any]) -> Tangents:
        return [cotangent]

    def batch(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> Array:
        return self(*operands)

    def expand(self, *operands: Array) -> Sequence[Array] | None:
        return operands


class Communication(Primitive):
    """Moves one array between examples or ranks. It is linear, and its own transpose unless it says otherwise."""

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        assert tangents[0] is not None
        return self.bind(*primals), self.bind(tangents[0])

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        assert cotangents[0] is not None
        return [self.transpose(cotangents[0])]

    def transpose(self, cotangent: Array) -> Array:
        return self.bind(cotangent)[0]


def sends_messages(primitive: Primitive) -> bool:
    """Whether it, or anything in its programs, talks to other ranks."""
    inner = (x.primitive for _, program in primitive.programs() for x in all_equations(program))
    return any(isinstance(each, Communication) and each.has_effects for each in (primitive, *inner))


class Routine(Primitive):
    """A primitive that stands apart from fusion, such as a sort. Back ends have code of their own for its `family`.

    Its operands and results lie in memory in row-major order, and never overlap.
    """

    family: ClassVar[str]
    can_fail: ClassVar[bool] = False  # Whether it can end the program with a Python exception.
    reads_stored: ClassVar[bool] = False  # Whether others had best share its operands, instead of computing them too.
    numpy_cost: ClassVar[int] = 0  # Of `interpret`, for each element of the last operand, if compiled code is quicker.

    def __call__(self, *operands: Array) -> Array:
        (result,) = self.bind(*operands)
        return result

    def items(self, types: Sequence[ArrayType]) -> Dim:
        """How many independent parts the work has, such as rows to sort. Threads share them out."""
        return 1

    def workspace_bytes(self, types: Sequence[ArrayType]) -> Dim:
        """The scratch memory that one item needs."""
        return 0

    def multiply_adds(self, types: Sequence[ArrayType]) -> Dim:
        """Of the matrix products that it stands for."""
        return 0

    def cycles(self, types: Sequence[ArrayType]) -> float:
        """An estimate for all items, which decides whether threads are worth it."""
        return sum(estimate(type.size) for type in types)


_Class = TypeVar("_Class", bound=type[Primitive])


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def shares_parameters(cls: _Class) -> _Class:
    """For a base class whose annotated fields are the first parameters of each primitive derived from it."""
    dataclass(eq=False, repr=False)(cls)
    return cls


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def primitive(cls: _Class) -> _Class:
    """Makes the class's annotated fields its parameters, and names it in snake case."""
    cls.name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
    cls.__doc__ = cls.__doc__ or cls.name  # Or `dataclass` would take its time to make one up.
    PRIMITIVES.append(cls)
    if is_dataclass(cls) or any("ClassVar" not in str(hint) for hint in inspect.get_annotations(cls).values()):
        # Each method that `dataclass` writes adds a fifth of a millisecond to the import, so it writes only one.
        parameters = attrgetter(*(x.name for x in fields(dataclass(eq=False, repr=False)(cls)) if x.compare))  # type: ignore[arg-type]
        cls._parameter_names = tuple(x.name for x in fields(cls))  # type: ignore[arg-type]
        cls.__eq__ = lambda a, b: type(a) is type(b) and parameters(a) == parameters(b)  # type: ignore[method-assign]
        cls.__hash__ = lambda self: hash((cls, parameters(self)))  # type: ignore[method-assign]
    else:  # One instance, equal by identity, is quicker both to define and to look up.
        only = object.__new__(cls)
        cls.__new__ = lambda kind, *_, **__: only if kind is cls else object.__new__(kind)  # type: ignore[method-assign,assignment]
    return cls


_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def registrar(add: Callable[[Any, Any], object]) -> Callable[..., Callable[[_Rule], _Rule]]:
    """Makes a decorator `@register(*keys)`, which calls `add(key, rule)` for each key, such as a primitive's class."""

    def register(keys: Sequence[Any], rule: _Rule) -> _Rule:
        for key in keys:
            add(key, rule)
        return rule

    return lambda *keys: partial(register, keys)


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    """Axes of an array that has gained a leading one."""
    return tuple(axis + 1 for axis in axes)


def replaced(items: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> tuple[Any, ...]:
    changes = dict(zip(positions, values))
    return tuple(changes.get(position, item) for position, item in enumerate(items))


def without(items: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    return tuple(item for position, item in enumerate(items) if position not in positions)


def inserted(at: Sequence[Any], positions: Sequence[int], values: At | Shape) -> tuple[Any, ...]:
    """The inverse of `without`: `values` at `positions` of the result, and `at` everywhere else."""
    placed, rest = dict(zip(positions, values)), iter(at)
    return tuple(placed[i] if i in placed else next(rest) for i in range(len(at) + len(placed)))
