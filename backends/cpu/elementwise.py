"""How each elementwise operation is computed on the CPU, at any lane count.

The results are those of JAX's `lax` functions, and no input traps or gives poison. In registers, float16 and
bfloat16 are float32s that have been rounded to the narrower precision.
"""

import math
import operator
import re
import struct
from collections.abc import Callable, Sequence

from fjax.backends.cpu.builder import BOOL, F32, U8, U16, U64, Type, Value
from fjax.backends.cpu.maths import (
    algebraic,
    basic,
    conversion,
    error_function,
    exponential,
    gamma,
    integer,
    logarithm,
    trigonometric,
)
from fjax.backends.cpu.target import Target
from fjax.compiler import dtypes
from fjax.compiler.dtypes import BFLOAT16, FLOAT16, DType


def register_type(dtype: DType) -> Type:
    """The type of one lane of this dtype while it is computed with."""
    kind = dtypes.kind(dtype)
    assert kind in "biufk", dtype
    if kind == "b":
        return BOOL
    if kind == "k":
        return U64
    return F32 if dtype in (FLOAT16, BFLOAT16) else Type(kind, 8 * dtype.itemsize)


def memory_type(dtype: DType) -> Type:
    """The type of one element of this dtype in an array."""
    return U8 if dtype == dtypes.BOOL else U16 if dtype in (FLOAT16, BFLOAT16) else register_type(dtype)


def from_memory(value: Value, dtype: DType, target: Target) -> Value:
    if dtype == FLOAT16:
        return conversion.decode_float16(value, target)
    if dtype == BFLOAT16:
        return conversion.decode_bfloat16(value)
    return value.ne(0) if dtype == dtypes.BOOL else value


def to_memory(value: Value, dtype: DType, target: Target) -> Value:
    """The value as it is stored. A float32 with more precision than the dtype, such as a sum, is rounded."""
    if dtype == FLOAT16:
        return conversion.encode_float16(value, target)
    if dtype == BFLOAT16:
        return conversion.encode_bfloat16(value)
    return value.to(U8) if dtype == dtypes.BOOL else value


def apply(name: str, operands: Sequence[Value], source: DType, result: DType, target: Target) -> Value:
    """Emits the operation `name`. `source` is the dtype of its last operand."""
    if name == "convert":
        return _convert(operands[0], source, result, target)
    if name == "bitcast":
        stored = to_memory(operands[0], source, target)
        return from_memory(stored.bitcast(memory_type(result).of(stored.type.lanes)), result, target)
    if name == "nextafter":
        return _next_after(operands[0], operands[1], source, target)
    if name in _ANY_DTYPE:
        return _ANY_DTYPE[name](*operands)
    kind = dtypes.kind(source)
    if kind != "f":
        return (_BOOLEAN if kind == "b" else _INTEGER)[name](*operands)
    if name in _EXACT_FLOAT:
        return _EXACT_FLOAT[name](*operands, target)
    return _round(_ROUNDED_FLOAT[name](*operands, target), result, target)


def _round(x: Value, dtype: DType, target: Target) -> Value:
    if dtype == FLOAT16:
        return conversion.round_to_float16(x, target)
    return conversion.round_to_bfloat16(x) if dtype == BFLOAT16 else x


def _convert(x: Value, source: DType, result: DType, target: Target) -> Value:
    type = register_type(result)
    if source == result:
        return x
    if type == BOOL:
        return x.ne(0)
    if type.kind != "f":
        return conversion.saturate(x, type, target) if x.type.kind == "f" else x.to(type)
    if source == dtypes.BOOL:
        return x.select(x.function.constant(type, 1), 0)
    # As in JAX, a wider number reaches float16 and bfloat16 through float32.
    return _round(x.to(type), result, target)


def _next_after(x: Value, towards: Value, dtype: DType, target: Target) -> Value:
    """Steps through the encodings as integers, so that denormals are not flushed."""
    stored = memory_type(dtype).of(x.type.lanes)
    start, goal = (to_memory(each, dtype, target).bitcast(stored.as_kind("i")) for each in (x, towards))
    sign_bit = 1 << (stored.bits - 1)
    size, goal_size = start & (sign_bit - 1), goal & (sign_bit - 1)
    shrinks = ((start ^ goal) < 0) | (size > goal_size)
    stepped = size.eq(0).select((goal & sign_bit) | 1, shrinks.select(start - 1, start + 1))
    stepped = (start.eq(goal) | (size | goal_size).eq(0)).select(goal, stepped)
    return (x.ne(x) | towards.ne(towards)).select(math.nan, from_memory(stepped.bitcast(stored), dtype, target))


def _is_constant_number(x: Value) -> bool:
    """Whether a float is a constant with no NaN in any lane."""
    lanes = re.findall(r"0x(\w{16})", x.ref)
    return bool(lanes) and not any(math.isnan(struct.unpack(">d", bytes.fromhex(lane))[0]) for lane in lanes)


def _extreme(bound: Callable[[Value, Value, Target], Value], x: Value, y: Value, target: Target) -> Value:
    """A maximum or minimum that keeps a NaN on either side. `llvm.maximum` also orders zeros, at twice the cost."""
    if _is_constant_number(x):
        x, y = y, x
    result = bound(x, y, target)
    if not target.is_x86 or _is_constant_number(y):
        return result
    # x86's instruction keeps only the NaN of x. AVX-512 masks it for free; elsewhere an `or` is cheaper than a blend.
    if target.core.has_masks:
        return y.eq(y).select(result, y)
    every_bit = x.function.constant(x.type.as_kind("i"), -1)
    return basic.from_bits(basic.bits_of(result) | y.ne(y).select(every_bit, 0))


_Rules = dict[str, Callable[..., Value]]

_ANY_DTYPE: _Rules = {"eq": Value.eq, "ne": Value.ne, "lt": operator.lt, "le": operator.le, "select": Value.select}
_BITWISE: _Rules = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_BOOLEAN: _Rules = _BITWISE | {
    "add": operator.or_,
    "mul": operator.and_,
    "max": operator.or_,
    "min": operator.and_,
    "fma": lambda a, b, c: (a & b) | c,
}
_INTEGER: _Rules = _BITWISE | {
    "neg": operator.neg,
    "abs": integer.absolute,
    "sign": integer.sign,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": integer.divide,
    "rem": integer.remainder,
    "max": integer.maximum,
    "min": integer.minimum,
    "fma": lambda a, b, c: a * b + c,
    "shift_left": integer.shift_left,
    "shift_right_logical": integer.shift_right_logical,
    "shift_right_arithmetic": integer.shift_right_arithmetic,
    "population_count": integer.population_count,
    "clz": integer.leading_zeros,
}
# The float rules take the target after their operands. These give results that the operands' dtype holds exactly.
_EXACT_FLOAT: _Rules = {
    "neg": lambda x, _: -x,
    "abs": lambda x, _: basic.absolute(x),
    "sign": lambda x, _: (basic.absolute(x) > 0).select(basic.copy_sign(1, x), x),
    "floor": basic.floor,
    "ceil": basic.ceil,
    "round_even": basic.round_even,
    "round_away": basic.round_away,
    "max": lambda x, y, target: _extreme(basic.at_least, x, y, target),
    "min": lambda x, y, target: _extreme(basic.at_most, x, y, target),
    "rem": algebraic.remainder,
}
_ROUNDED_FLOAT: _Rules = {
    "add": lambda x, y, _: x + y,
    "sub": lambda x, y, _: x - y,
    "mul": lambda x, y, _: x * y,
    "div": lambda x, y, _: x / y,
    "fma": basic.fma,
    "sqrt": lambda x, _: basic.square_root(x),
    "rsqrt": lambda x, _: 1 / basic.square_root(x),
    "cbrt": algebraic.cbrt,
    "pow": algebraic.power,
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "tanh": exponential.tanh,
    "logistic": exponential.logistic,
    "log": logarithm.log,
    "log1p": logarithm.log1p,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "atan2": trigonometric.atan2,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
    "erf_inv": error_function.erf_inv,
    "lgamma": gamma.lgamma,
    "digamma": gamma.digamma,
}
