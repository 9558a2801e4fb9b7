"""Calls LAPACK and BLAS from generated code, at the addresses that SciPy publishes for Cython."""

from __future__ import annotations

import ctypes
import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from fjax.backends.cpu.builder import BOOL, I8, I32, I64, Function, Type, Value, Variable
from fjax.compiler.errors import UnsupportedError

_STRIP = 16  # Columns transposed together, so that both sides use whole cache lines.
_LARGEST_INTEGER = 2**31 - 1
_COMPLEX_NAMES = {"syevd": "heevd", "orgqr": "ungqr"}


@cache
def _address(name: str) -> int:
    module = importlib.import_module(f"scipy.linalg.cython_{'blas' if name[1:] == 'trsm' else 'lapack'}")
    capsule, api = module.__pyx_capi__[name], ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    return int(pointer_of(capsule, name_of(capsule)))


class Block(NamedTuple):
    """A matrix in memory, or a vector as one row. An element is `parts` numbers: two if it is complex."""

    pointer: Value
    part: Type
    parts: int
    rows: int
    columns: int
    by_columns: bool = False

    @property
    def transposed(self) -> Block:
        return self._replace(rows=self.columns, columns=self.rows, by_columns=not self.by_columns)

    def at(self, row: Value | int, column: Value | int) -> Value:
        position = column * self.rows + row if self.by_columns else row * self.columns + column
        return self.pointer.offset(position * self.parts, self.part)

    def get(self, row: Value | int, column: Value | int) -> Value:
        """An element, which is a vector of two lanes if it is complex."""
        return self.at(row, column).load(self.part.of(self.parts))

    def set(self, row: Value | int, column: Value | int, value: Value | float) -> None:
        self.at(row, column).store(self.pointer.function.coerce(value, self.part.of(self.parts)))

    @contextmanager
    def positions(self) -> Iterator[tuple[Value, Value]]:
        function = self.pointer.function
        with function.loop(0, self.rows) as row, function.loop(0, self.columns) as column:
            yield row, column

    def copy_from(self, source: Block, upper_only: bool = False) -> None:
        """Copies the corner that both blocks have. With `upper_only`, zeros go below the diagonal."""
        function = self.pointer.function
        rows, columns = min(self.rows, source.rows), min(self.columns, source.columns)
        strip = max(columns, 1) if self.by_columns == source.by_columns else _STRIP
        with function.loop(0, columns, strip) as start:
            stop = function.intrinsic("smin", start + strip, columns)
            with function.loop(0, rows) as row, function.loop(start, stop) as column:
                value = source.get(row, column)
                self.set(row, column, keep(row <= column, value) if upper_only else value)

    def fill_with_nan(self) -> None:
        with self.positions() as (row, column):
            self.set(row, column, math.nan)

    def is_finite(self) -> Value:
        function = self.pointer.function
        finite = Variable(function.constant(BOOL, True))
        with function.loop(0, self.rows * self.columns * self.parts) as position:
            magnitude = function.intrinsic("fabs", self.pointer.offset(position, self.part).load(self.part))
            finite.set(finite.get() & (magnitude < math.inf))
        return finite.get()


def keep(condition: Value, element: Value) -> Value:
    """The element if a scalar condition holds, and otherwise zero."""
    return condition.splat(element.type.lanes).select(element, 0)


class Lapack:
    """The routines of one dtype, and the scratch memory from which their arrays are cut."""

    def __init__(self, function: Function, letter: str, scratch: Block) -> None:
        self.function, self.letter, self._free = function, letter, scratch
        self.is_complex = scratch.parts == 2
        if scratch.columns > _LARGEST_INTEGER:
            raise UnsupportedError("this matrix is too large for LAPACK's 32-bit sizes.", "Work on blocks of it.")

    def matrix(self, rows: int, columns: int) -> Block:
        """Scratch memory in LAPACK's order."""
        free, size = self._free, rows * columns
        assert size <= free.columns
        self._free = free._replace(pointer=free.at(0, size), columns=free.columns - size)
        return free._replace(rows=rows, columns=columns, by_columns=True)

    def copy_of(self, source: Block) -> Block:
        copy = self.matrix(source.rows, source.columns)
        copy.copy_from(source)
        return copy

    def real_work(self, size: int) -> list[Block]:
        """The further array that only the complex routines take."""
        return [self.matrix(1, size)] if self.is_complex else []

    def work(self) -> tuple[Block, int]:
        """All the scratch memory that is left, and its length."""
        return self._free, self._free.columns

    def call(self, name: str, *arguments: Block | Value | int | str) -> Value:
        """Calls a routine, passing letters and integers by reference. Gives the `info` that LAPACK's take last."""
        name = self.letter + (_COMPLEX_NAMES.get(name, name) if self.is_complex else name)
        self.function.module.imports[f"fjax_{name}"] = _address(name)
        info = self._reference(0)
        pointers = [*map(self._reference, arguments), *[info] * (name[1:] != "trsm")]
        self.function.call_void(f"fjax_{name}", *pointers)
        return info.load(I32).to(I64)

    def _reference(self, argument: Block | Value | int | str) -> Value:
        if isinstance(argument, Block | Value):
            return argument.pointer if isinstance(argument, Block) else argument
        type, number = (I8, ord(argument)) if isinstance(argument, str) else (I32, argument)
        return Variable(self.function.constant(type, number)).slot
