"""How each elementwise operation is written in CUDA C++. The results are those of JAX's `lax` functions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fjax.backends.cuda.unit import Unit, memory_type, register_type
from fjax.compiler import dtypes
from fjax.compiler.dtypes import DType

COMBINERS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}

# In these templates, `{0}` is an operand, `{T}` the result's type, and `{f}` the suffix of a function for floats.
_ANY_DTYPE = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "select": "{0} ? {1} : {2}",
    "max": "maximum<{T}>({0}, {1})",
    "min": "minimum<{T}>({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}
_INTEGER = {
    "not": "~{0}",
    "neg": "negate<{T}>({0})",
    "abs": "absolute<{T}>({0})",
    "sign": "{0} > 0 ? 1 : {0} == 0 ? 0 : ({T})-1",
    "div": "divide<{T}>({0}, {1})",
    "rem": "modulo<{T}>({0}, {1})",
    "fma": "multiply_add<{T}>({0}, {1}, {2})",
    **{name: name + "<{T}>({0})" for name in ("population_count", "clz")},
    **{
        name: name + "<{T}>({0}, {1})"
        for name in ("add", "sub", "mul", "shift_left", "shift_right_logical", "shift_right_arithmetic")
    },
}
_BOOLEAN = _INTEGER | {"not": "!{0}"}
# These give results that the operands' dtype holds exactly.
_EXACT_FLOAT = {
    "neg": "-{0}",
    "abs": "fabs{f}({0})",
    "sign": "fabs{f}({0}) > 0 ? copysign{f}(1.0{f}, {0}) : {0}",
    "floor": "floor{f}({0})",
    "ceil": "ceil{f}({0})",
    "round_even": "rint{f}({0})",
    "round_away": "round{f}({0})",
    "rem": "fmod{f}({0}, {1})",
}
_LIBRARY = ("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "tanh", "log", "log1p", "sin", "cos", "tan", "erf", "erfc")
_ROUNDED_FLOAT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "fma{f}({0}, {1}, {2})",
    "pow": "pow{f}({0}, {1})",
    "atan2": "atan2{f}({0}, {1})",
    "logistic": "logistic({0})",
    "normal_rsqrt": "normal_rsqrt({0})",
    "erf_inv": "erfinv{f}({0})",
    "lgamma": "lgamma{f}({0})",
    "digamma": "({T})digamma({0})",
    **{name: name + "{f}({0})" for name in _LIBRARY},
}
_SHORT_FLOAT = {
    **{(name, x): f"short_{name}({{0}})" for name in ("exp", "logistic") for x in (dtypes.FLOAT16, dtypes.BFLOAT16)},
    ("div", dtypes.BFLOAT16): "short_divide({0}, {1})",
}
_HEADERS = {"digamma": "gamma", "logistic": "maths", "normal_rsqrt": "maths"}


def constant(value: Any, dtype: DType) -> str:
    """Text that needs no brackets as an operand."""
    type = register_type(dtype)
    if type == "bool":
        return "true" if value else "false"
    if dtypes.kind(dtype) != "f":
        if value == -(2**63):
            return "(i64)(1ull << 63)"
        text = {"i32": f"{value}", "u32": f"{value}u", "i64": f"{value}ll", "u64": f"{value}ull"}.get(type)
        return f"({type}){value}" if text is None or value == -(2**31) else f"({text})" if value < 0 else text
    number: Any = np.float32(value) if type == "float" else np.float64(value)
    if math.isinf(value):
        return f"infinity<{type}>()" if value > 0 else f"(-infinity<{type}>())"
    if math.isnan(value):
        bits = number.view(f"u{number.itemsize}")
        return f"bit_cast<{type}>({bits:#x}{'u' if type == 'float' else 'ull'} /* NaN */)"
    text = str(number) + "f" * (type == "float")
    return f"({text})" if text.startswith("-") else text


def from_memory(text: str, dtype: DType) -> str:
    return text if memory_type(dtype) == register_type(dtype) else f"widen({text})"


def to_memory(text: str, dtype: DType) -> str:
    return text if memory_type(dtype) == register_type(dtype) else f"narrow<{memory_type(dtype)}>({text})"


def exactly_to_memory(text: str, dtype: DType) -> str:
    """For a value that the dtype holds, as that of any expression is."""
    return f"upper_half({text})" if dtype == dtypes.BFLOAT16 else to_memory(text, dtype)


def _rounded(text: str, dtype: DType) -> str:
    return f"rounded<{dtype.name}>({text})" if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else text


def apply(name: str, operands: Sequence[str], source: DType, result: DType, unit: Unit) -> str:
    """The operation `name`. `source` is the dtype of its last operand."""
    type, kind, first = register_type(result), dtypes.kind(source), operands[0]
    fill = lambda template: template.format(*operands, T=type, f="f" * (type == "float"))
    if name in _ANY_DTYPE:
        return str(fill(_ANY_DTYPE[name]))
    if name == "bitcast":
        return from_memory(f"bit_cast<{memory_type(result)}>({to_memory(first, source)})", result)
    if name == "convert" and (kind != "f" or dtypes.kind(result) in "bf"):
        cast = first if type == register_type(source) else f"({type}){first}"
        # As in JAX, a wider number reaches float16 and bfloat16 through float32.
        return cast if dtypes.holds(result, source) else _rounded(cast, result)
    if kind == "f" and name in _EXACT_FLOAT:
        return str(fill(_EXACT_FLOAT[name]))
    if kind == "f" and name in _ROUNDED_FLOAT:
        if template := _SHORT_FLOAT.get((name, result)):
            unit.include("maths")
            return _rounded(fill(template), result)
        if name in _HEADERS:
            unit.include(_HEADERS[name])
        return _rounded(fill(_ROUNDED_FLOAT[name]), result)
    unit.include("integers")
    if name == "convert":
        return f"saturate<{type}>({first})"
    if name == "nextafter":
        return f"next_after<{memory_type(source)}>({first}, {operands[1]})"
    return str(fill((_BOOLEAN if kind == "b" else _INTEGER)[name]))
