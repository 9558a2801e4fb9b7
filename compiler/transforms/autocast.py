"""Mixed precision: marks each float32 contraction with the dtype that its operands are rounded to.

No value changes its type, so carries, results and cotangents need no care. The rounding belongs to the contraction, and
not to conversions around it, whose transposes would round each gradient instead of the cotangent that it is made from.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ParamSpec, TypeVar

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.dims import Dim
from fjax.compiler.dtypes import DType
from fjax.compiler.ir import ArrayType, Program, memoized
from fjax.compiler.primitive import Flags, Operation, Primitive, Tangents
from fjax.compiler.primitives.calls import Call, Cond
from fjax.compiler.primitives.checkpoint import Checkpoint
from fjax.compiler.primitives.contractions import Convolve, Dot
from fjax.compiler.primitives.custom import CustomFunction, CustomJvp, OpaqueLinear
from fjax.compiler.primitives.elementwise import convert
from fjax.compiler.primitives.loops import Scan, While
from fjax.compiler.tracing import Trace, using

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


# Not frozen, since no primitive really is, and from Python 3.13 on a frozen class must have only frozen bases.
@dataclass(unsafe_hash=True, repr=False)
class _Rounding(Operation):
    """A float32 contraction that rounds its operands first, as do those that are derived from it."""

    rounding: DType = field(kw_only=True)  # float32 rounds nothing, and keeps an enclosing cast away.

    def plain(self) -> Operation:
        kind = Dot if isinstance(self, Dot) else Convolve
        return kind(**_parameters(self, kind))

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        return self.plain().reference(*(x.astype(self.rounding).astype(x.dtype) for x in operands))

    def transpose(self, cotangent: Array, operands: Sequence[Any]) -> Tangents:
        return casting(self.plain().transpose, self.rounding)(cotangent, operands)

    def batch(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> Array:
        return casting(self.plain().batch, self.rounding)(operands, mapped, size)

    def expand(self, *operands: Array) -> Sequence[Array]:
        """A GPU's contraction reads through the widening, so it fetches 16 bits."""
        return [self.plain()(*(convert(convert(x, self.rounding), x.dtype) for x in operands))]


@dataclass(unsafe_hash=True, repr=False)
class RoundingDot(_Rounding, Dot):  # type: ignore[misc]
    name = Dot.name


@dataclass(unsafe_hash=True, repr=False)
class RoundingConvolve(_Rounding, Convolve):  # type: ignore[misc]
    name = Convolve.name


def _parameters(contraction: Operation, kind: type[Dot | Convolve]) -> dict[str, Any]:
    return {each.name: getattr(contraction, each.name) for each in fields(kind)}


def _cast(primitive: Primitive, types: Sequence[ArrayType], dtype: DType) -> Primitive:
    """The innermost cast decides. The solver of an implicit system is left alone, since it might never converge."""
    match primitive:
        case _Rounding():
            return primitive
        case Dot() if types[0].dtype == dtypes.FLOAT32:
            return RoundingDot(**_parameters(primitive, Dot), rounding=dtype)
        case Convolve() if types[0].dtype == dtypes.FLOAT32:
            return RoundingConvolve(**_parameters(primitive, Convolve), rounding=dtype)
        case Call() | Checkpoint():
            return replace(primitive, program=_cast_program(primitive.program, dtype))
        case Scan():
            return replace(primitive, body=_cast_program(primitive.body, dtype))
        case Cond() | While():
            return primitive.map_programs(lambda program: _cast_program(program, dtype))
        case CustomJvp():
            return CustomJvp(_cast_program(primitive.program, dtype), casting(primitive.rule, dtype))
        case OpaqueLinear():
            return replace(primitive, backward=casting(primitive.backward, dtype))
    return primitive


@memoized
def _cast_program(program: Program, dtype: DType) -> Program:
    equations = [e._replace(primitive=_cast(e.primitive, [x.type for x in e.inputs], dtype)) for e in program.equations]
    return Program(program.inputs, equations, program.outputs)


class _Casting(Trace):
    """It has no tracers, so outside `jit` the function still sees concrete values."""

    name = "autocast"

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def process(self, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
        with using(self.parent):
            return self.parent.process(_cast(primitive, [x.type for x in operands], self.dtype), operands)

    def process_custom(self, custom: CustomFunction, operands: Sequence[Array]) -> list[Array]:
        function, rule = casting(custom.function, self.dtype), casting(custom.rule, self.dtype)
        return self.parent.process_custom(custom._replace(function=function, rule=rule), operands)


def casting(function: Callable[_Arguments, _Result], dtype: DType) -> Callable[_Arguments, _Result]:
    """The function, with the operands of every float32 contraction that it applies rounded to `dtype`."""

    def cast(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with _Casting(dtype):
            return function(*args, **kwargs)

    return cast
