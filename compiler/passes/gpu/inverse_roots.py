"""`x ** -0.5` and `x ** -1.5` by `rsqrt`. A GPU has that as one instruction, and a root and a quotient as twenty."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete, scalar
from fjax.compiler.ir import Program, all_equations
from fjax.compiler.passes.gpu.remembering import Remembering
from fjax.compiler.primitive import Primitive
from fjax.compiler.primitives import views
from fjax.compiler.primitives.elementwise import Abs, Add, Eq, Mul, Select
from fjax.compiler.primitives.maths import IntegerPow, Pow, rsqrt
from fjax.compiler.primitives.reductions import Reduce
from fjax.compiler.tracing import retrace

_DEEPEST = 6


class _InverseRoots(Remembering):
    def process(self, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
        if isinstance(primitive, Pow) and operands[0].dtype == dtypes.FLOAT32 and operands[0].shape:
            x, y = operands
            if isinstance(y, Concrete) and not y.shape and y.known_value() in (-0.5, -1.5):
                if not self._is_never_negative(x, _DEEPEST):  # `pow` takes -inf as positive, and so it does -0.
                    x = Select()(Eq()(x, scalar(-math.inf, x.dtype)), scalar(math.inf, x.dtype), x)
                root = Abs()(rsqrt(x))
                return [root if y.known_value() == -0.5 else IntegerPow(3)(root)]
        return self.remember(primitive.map_programs(use_inverse_roots), operands)

    def _is_never_negative(self, x: Array, depth: int) -> bool:
        if isinstance(x, Concrete):
            return not x.shape and bool(x.known_value() >= 0)
        primitive, operands = self.maker(x)
        if isinstance(primitive, Mul | IntegerPow):
            return primitive.exponent % 2 == 0 if isinstance(primitive, IntegerPow) else operands[0] is operands[1]
        keeps_sign = isinstance(primitive, Add | Reduce | views.Broadcast | views.Reshape)
        is_empty = isinstance(primitive, Reduce) and primitive.operation == "max"  # Perhaps, and then -inf.
        return (
            keeps_sign and not is_empty and depth > 0 and all(self._is_never_negative(y, depth - 1) for y in operands)
        )


def use_inverse_roots(program: Program) -> Program:
    has_powers = any(isinstance(equation.primitive, Pow) for equation in all_equations(program))
    return retrace(program, _InverseRoots()) if has_powers else program
