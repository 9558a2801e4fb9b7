"""Calls to the C library, for rare float64 functions and rare float32 inputs.

The loop over lanes lives in a function that the module shares, so a use costs its kernel one call.
"""

from fjax.backends.cpu.builder import BOOL, F64, I32, Function, Type, Value, Variable


def each_lane(name: str, *operands: Value) -> Value:
    """The float64 libm function `name`, applied to every lane."""
    caller, type = operands[0].function, operands[0].type
    helper = Function(caller.module, [type] * len(operands), type)
    arrays = [Variable(parameter).slot for parameter in helper.parameters]
    element = type.of(1)
    with helper.loop(0, type.lanes) as lane:
        cells = [array.offset(lane, element) for array in arrays]
        arguments = [cell.load(element).to(F64) for cell in cells]
        if name == "lgamma_r":  # It writes the sign here, where plain `lgamma` would race on a global.
            arguments.append(helper.allocate(I32))
        cells[0].store(helper.call(name, F64, *arguments).to(element))
    helper.ret(arrays[0].load(type))
    return caller.call(caller.module.share(f"lanes_{name}", helper), type, *operands)


def where_rare(rare: Value, usual: Value, name: str, *operands: Value) -> Value:
    """`usual`, except in the lanes marked `rare`, which a cold branch fills from libm."""
    lanes = rare.type.lanes
    result = Variable(usual)
    any_rare = rare if rare.type == BOOL else rare.bitcast(Type("u", lanes)).ne(0)
    with usual.function.when(any_rare, rarely=True):
        result.set(rare.select(each_lane(name, *operands), usual))
    return result.get()
