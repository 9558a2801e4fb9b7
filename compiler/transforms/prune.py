"""Dead-code elimination, through sub-programs."""

from fjax.compiler.ir import Atom, Equation, Program, memoized
from fjax.compiler.lists import chosen
from fjax.compiler.primitive import Flags, Primitive


def has_effects(primitive: Primitive) -> bool:
    return primitive.has_effects or any(_program_has_effects(inner) for _, inner in primitive.programs())


@memoized
def _program_has_effects(program: Program) -> bool:
    return any(has_effects(equation.primitive) for equation in program.equations)


@memoized
def prune(program: Program, used: Flags, kept_inputs: Flags | None = None) -> tuple[Program, Flags]:
    """The program with only its `used` outputs, and which inputs it still has: those it needs, and `kept_inputs`."""
    outputs = chosen(program.outputs, used)
    live: set[Atom] = set(outputs)
    equations = []
    for primitive, inputs, results, source in reversed(program.equations):
        wanted = tuple([var in live for var in results])
        if True in wanted or has_effects(primitive):
            primitive, operands_kept, results_kept = primitive.prune(wanted, len(inputs))
            inputs, results = tuple(chosen(inputs, operands_kept)), tuple(chosen(results, results_kept))
            equations.append(Equation(primitive, inputs, results, source))
            live.update(inputs)
    needed = tuple(
        var in live or kept for var, kept in zip(program.inputs, kept_inputs or [False] * len(program.inputs))
    )
    return Program(chosen(program.inputs, needed), reversed(equations), outputs), needed


def drop_dead_code(program: Program) -> Program:
    return prune(program, (True,) * len(program.outputs), (True,) * len(program.inputs))[0]
