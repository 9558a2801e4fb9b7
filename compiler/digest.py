"""A hash of a program's structure that is the same in every process."""

from __future__ import annotations

import hashlib
from dataclasses import fields, is_dataclass, replace
from types import NoneType
from typing import Any

import numpy as np

from fjax.compiler.ir import ArrayType, Atom, Literal, Program, memoized
from fjax.compiler.primitive import Primitive, sends_messages
from fjax.compiler.transforms.prune import drop_dead_code


class _Opaque(Exception):
    """A parameter, such as a callback's function, means something only in this process."""


def _spell(value: Any) -> str:
    if type(value) in (int, bool, float, str, NoneType) or isinstance(value, np.number):
        return repr(value)
    if isinstance(value, tuple):
        return f"({','.join(map(_spell, value))})"
    if isinstance(value, ArrayType):
        return f"{_spell(value.dtype)}{_spell(value.shape)}{value.weak}"
    if isinstance(value, np.dtype):
        return str(value.type.__name__ + repr(value.names) + str(value.itemsize))
    if isinstance(value, Literal):
        return _spell(value.type) + hashlib.sha256(value.value.tobytes()).hexdigest()
    if isinstance(value, Program) and (inner := digest(value)):
        return inner
    kind = type(value)
    if kind.__module__.startswith("fjax.compiler.") and (isinstance(value, Primitive) or is_dataclass(value)):
        # What does not count for equality, such as a derivative rule, has no say in compiled code.
        parameters = [getattr(value, x.name) for x in fields(value) if x.compare] if is_dataclass(value) else []
        return f"{kind.__module__}.{kind.__name__}{_spell(tuple(parameters))}"
    raise _Opaque


@memoized
def digest(program: Program) -> str | None:
    """None if the program holds something that cannot be written down. Source lines do not count."""
    defined = [*program.inputs, *(var for equation in program.equations for var in equation.outputs)]
    names: dict[Atom | Primitive, str] = {var: str(number) for number, var in enumerate(defined)}
    spell = lambda x: names.get(x) or names.setdefault(x, _spell(x))
    try:
        lines = [" ".join(map(spell, (primitive, *inputs))) for primitive, inputs, _, _ in program.equations]
        lines += [_spell(program.input_types), " ".join(map(spell, program.outputs))]
    except _Opaque:
        return None
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def outline(program: Program) -> tuple[int, int]:
    """Two hashes that ranks compare: of the operations with their types, and of the constants.

    A callback without results, such as a print on one rank only, counts for neither, and nor does what only it reads.
    """
    return _outline(drop_dead_code(_without_prints(program)))


def _without_prints(program: Program) -> Program:
    def within(primitive: Any) -> Any:  # `map_programs` does not enter a call or a scan.
        named = {x.name: getattr(primitive, x.name) for x in fields(primitive)} if is_dataclass(primitive) else {}
        inner = {name: _without_prints(value) for name, value in named.items() if isinstance(value, Program)}
        return replace(primitive, **inner) if inner else primitive.map_programs(_without_prints)

    kept = (x for x in program.equations if x.outputs or sends_messages(x.primitive))
    equations = [x._replace(primitive=within(x.primitive)) for x in kept]
    return Program(program.inputs, equations, program.outputs)


def _outline(program: Program) -> tuple[int, int]:
    names: dict[Atom, int] = {}
    structure, constants = list[str](), list[str]()

    def read(atom: Atom) -> str:
        if isinstance(atom, Literal):
            constants.append(_spell(atom))
            return str(atom.type.shape)
        return f"{names.setdefault(atom, len(names))}:{atom.type}"

    structure += map(read, program.outputs)
    for primitive, inputs, outputs, _ in reversed(program.equations):
        if not names.keys().isdisjoint(outputs) or sends_messages(primitive):
            inner = [_outline(each) for _, each in primitive.programs()]
            try:
                spelled = f"{primitive.name}{[pair[0] for pair in inner]}" if inner else _spell(primitive)
            except _Opaque:
                spelled = primitive.name
            structure += [spelled, *map(read, (*outputs, *inputs))]
            constants += [str(pair[1]) for pair in inner]
    return short_hash(" ".join(structure)), short_hash(" ".join(constants))


def short_hash(text: str) -> int:
    """It fits an int64, and is not negative."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
