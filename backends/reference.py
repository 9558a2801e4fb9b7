"""The reference back end: interprets a program with each primitive's NumPy rule. Slow, and the yardstick for tests."""

from collections.abc import Sequence

import numpy as np

from fjax.compiler.ir import Atom, Literal, Program


def run(program: Program, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        return _interpret(program, arguments)


def _interpret(program: Program, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    values: dict[Atom, np.ndarray] = dict(zip(program.inputs, arguments, strict=True))
    read = lambda atom: atom.value if isinstance(atom, Literal) else values[atom]
    for primitive, inputs, outputs, _ in program.equations:
        for var, value in zip(outputs, primitive.interpret(_interpret, [read(atom) for atom in inputs]), strict=True):
            assert (value.shape, value.dtype) == (var.type.shape, var.type.dtype), (primitive, value.dtype, var.type)
            values[var] = value
    return [read(atom) for atom in program.outputs]
