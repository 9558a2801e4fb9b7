"""Integer operations that have an answer for every input, where LLVM's would trap or give poison."""

from fjax.backends.cpu.builder import BOOL, F32, F64, I32, Value


def absolute(x: Value) -> Value:
    if x.type.kind != "i":
        return x
    return x.function.call(f"llvm.abs.{x.type.suffix}", x.type, x, x.function.constant(BOOL, False))


def sign(x: Value) -> Value:
    if x.type.kind != "i":
        return x.function.intrinsic("umin", x, 1)
    return x.function.intrinsic("smax", x.function.intrinsic("smin", x, 1), -1)


def maximum(x: Value, y: Value) -> Value:
    return x.function.intrinsic("smax" if x.type.kind == "i" else "umax", x, y)


def minimum(x: Value, y: Value) -> Value:
    return x.function.intrinsic("smin" if x.type.kind == "i" else "umin", x, y)


def divide(x: Value, y: Value) -> Value:
    """The quotient rounded towards zero. Division by 0 sets every bit, and the least integer over -1 wraps."""
    type = x.type
    awkward = y.eq(0) | y.eq(-1) if type.kind == "i" else y.eq(0)
    divisor = awkward.select(1, y)
    # LLVM folds these guards around a constant divisor, and then multiplies by its reciprocal.
    if type.lanes == 1 or type.bits == 64 or not y.ref.startswith("%"):
        quotient = x / divisor
    elif type.bits == 32:  # A float with more bits than the dividend never rounds a quotient up to an integer.
        quotient = (x.to(F64) / divisor.to(F64)).to(type)
    else:
        quotient = (x.to(F32) / divisor.to(F32)).to(I32).to(type)
    if type.kind == "i":
        quotient = y.eq(-1).select(-x, quotient)
    return y.eq(0).select(-1, quotient)


def remainder(x: Value, y: Value) -> Value:
    """The remainder with the sign of x. By 0, it is x."""
    return x - divide(x, y) * y


def _unsigned(x: Value) -> Value:
    """The same bits, unsigned. A negative shift thereby counts as a huge one."""
    return x.bitcast(x.type.as_kind("u"))


def shift_left(x: Value, amount: Value) -> Value:
    return (_unsigned(amount) < x.type.bits).select(x << amount, 0)


def shift_right_logical(x: Value, amount: Value) -> Value:
    amount = _unsigned(amount)
    return (amount < x.type.bits).select(_unsigned(x) >> amount, 0).bitcast(x.type)


def shift_right_arithmetic(x: Value, amount: Value) -> Value:
    signed = x.type.as_kind("i")
    amount = x.function.intrinsic("umin", amount, x.type.bits - 1)
    return (x.bitcast(signed) >> amount.bitcast(signed)).bitcast(x.type)


def population_count(x: Value) -> Value:
    return x.function.intrinsic("ctpop", x)


def leading_zeros(x: Value) -> Value:
    return x.function.call(f"llvm.ctlz.{x.type.suffix}", x.type, x, x.function.constant(BOOL, False))
