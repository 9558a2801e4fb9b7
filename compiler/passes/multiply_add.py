"""Chooses where a product and a sum become one rounded operation."""

from collections import Counter

from fjax.compiler import dtypes
from fjax.compiler.ir import Atom, Equation, Program
from fjax.compiler.primitives.elementwise import Add, Fma, Mul


def fuse_multiply_add(program: Program) -> Program:
    """Fuses only a product that has one reader, so no value is ever seen both rounded and unrounded."""
    readers = Counter([*program.outputs, *(atom for equation in program.equations for atom in equation.inputs)])
    products: dict[Atom, Equation] = {}
    equations: dict[Atom, Equation] = {}  # By first result, in order.
    for equation in program.equations:
        primitive, inputs, outputs, source = equation
        if isinstance(primitive, Mul) and outputs[0].type.dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
            if readers[outputs[0]] == 1:
                products[outputs[0]] = equation
        elif isinstance(primitive, Add):
            for product, addend in (inputs, inputs[::-1]):
                if product in products and product.type.shape == outputs[0].type.shape:
                    equation = Equation(Fma(), (*equations.pop(product).inputs, addend), outputs, source)
                    break
        else:
            equation = equation._replace(primitive=primitive.map_programs(fuse_multiply_add))
        equations[outputs[0]] = equation
    return Program(program.inputs, equations.values(), program.outputs)
