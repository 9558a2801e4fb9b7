"""Traces the functions that control flow takes, and checks that their types fit together."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fjax._api.arguments import Flattened, Function, argument_names, flatten_arrays, leaf_names
from fjax._api.shapes import with_typed_shardings
from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.config import settings
from fjax.compiler.errors import DTypeError, ShapeError
from fjax.compiler.ir import ArrayType, Program, Var
from fjax.compiler.primitives.elementwise import convert
from fjax.compiler.primitives.variance import Variance, variance_of, varying
from fjax.compiler.tracing import Closure, trace_program
from fjax.tree_util import PyTreeDef, tree_flatten, treedef_tuple
from fjax.tree_util._structure import check_same_structure


def _check_types(
    expected: Sequence[ArrayType], found: Sequence[ArrayType], tree: Any, root: str, problem: str, advice: str
) -> None:
    """`problem` is a template with the fields `name`, `expected` and `found`."""
    for position, (one, other) in enumerate(zip(expected, found)):
        if not one.matches(other):
            error = DTypeError if one.shape == other.shape else ShapeError
            raise error(problem.format(name=leaf_names(tree, root)[position], expected=one, found=other), advice)


class Body(NamedTuple):
    """A loop's body, from (captured, carry, further inputs) to (carry, further results), and the first carry."""

    closure: Closure
    carry: list[Array]
    structure: PyTreeDef


def trace_body(
    step: Callable[..., tuple[Any, Sequence[Array]]],
    init: Any,
    types: Sequence[ArrayType],
    names: Callable[[], Sequence[str]],
    loop: str,
    stacks: Sequence[Array] = (),
) -> Body:
    """Traces `step(carry, *inputs)`, which returns the next carry and a list of arrays.

    The inputs have `types`, and may be rows of `stacks`.
    """
    carry, structure = flatten_arrays(init, "carry", loop)
    where, count = f"the body of {loop}", len(carry)
    variances = list[Variance | None]()  # Of the next carry, inside a `shard_map` that checks them.

    def flat(*inputs: Array) -> list[Array]:
        following, rest = step(structure.unflatten(inputs[:count]), *inputs[count:])
        results, found = flatten_arrays(following, "carry", where)
        if found != structure:
            advice = "The body must return a carry with the containers of the one that it takes."
            check_same_structure(init, following, f"the initial carry of {loop}", "the one from its body", advice)
        if settings().checked_axes:
            variances[:] = map(variance_of, results)
        return [*results, *rest]

    while True:
        input_names = lambda: [*leaf_names(init, "carry"), *names()]
        typed, _ = with_typed_shardings(flat, carry, stacks)
        closure = trace_program(typed, [*(x.type for x in carry), *types], where, input_names=input_names)
        found = closure.program.output_types[:count]
        # A Python number such as 0 takes the dtype that the body gives it. It is then no longer weak, so this ends.
        promoted = [_promoted(x, type) for x, type in zip(carry, found)]
        promoted = list(map(varying, promoted, variances)) or promoted
        if all(new is old for new, old in zip(promoted, carry)):
            break
        carry = promoted
    problem = where + " takes {name} as {expected}, and returns it as {found}."
    advice = "A carry keeps its type: start from a value of the type that the body returns, or convert in the body."
    _check_types([x.type for x in carry], found, init, "carry", problem, advice)
    return Body(closure, carry, structure)


def _promoted(initial: Array, returned: ArrayType) -> Array:
    if not initial.weak_type or initial.dtype == returned.dtype or dtypes.kind(returned.dtype) in "k0":
        return initial
    dtype, _ = dtypes.promote((initial.dtype, True), (returned.dtype, returned.weak))
    return initial if dtype == initial.dtype else convert(initial, dtype)


def trace_branches(
    branches: dict[str, Function], operands: tuple[Any, ...], operation: str
) -> tuple[list[Closure], list[Array], PyTreeDef]:
    """Traces functions, given by name, that must return the same types. Also gives the operands' leaves."""
    arrays, structure = flatten_arrays(operands, "operands", operation)
    arguments = treedef_tuple([structure, tree_flatten({})[1]])

    def trace(name: str) -> tuple[Closure, PyTreeDef]:
        flat = Flattened(branches[name], arguments, f"{name} of {operation}")
        names = lambda: argument_names(branches[name], operands, {})
        typed, _ = with_typed_shardings(flat, arrays)
        return trace_program(typed, [x.type for x in arrays], flat.where, input_names=names), flat.result_structure

    closures, structures = zip(*map(trace, branches))
    first, expected = next(iter(branches)), closures[0].program.output_types
    advice = "Every branch must return the same containers, shapes and dtypes."
    for name, closure, found in zip(branches, closures, structures):
        types = closure.program.output_types
        if found != structures[0] or not all(map(ArrayType.matches, expected, types)):
            tree = structures[0].unflatten(expected)
            check_same_structure(tree, found.unflatten(types), f"the result of {first}", f"that of {name}", advice)
            problem = f"in {operation}, {{name}} is {{expected}} from {first}, and {{found}} from {name}."
            _check_types(expected, types, tree, "result", problem, advice)
    return list(closures), arrays, structures[0]


def share_captured(closures: Sequence[Closure]) -> tuple[list[Program], list[Array]]:
    """Programs that all begin with the same inputs, and their values: whatever any of the closures captured."""
    shared = {id(value): value for closure in closures for value in closure.captured}

    def widen(program: Program, captured: Sequence[Array]) -> Program:
        own = {id(value): var for value, var in zip(captured, program.inputs)}
        inputs = [own.get(key) or Var(value.type) for key, value in shared.items()]
        return Program([*inputs, *program.inputs[len(captured) :]], program.equations, program.outputs)

    return [widen(*closure) for closure in closures], list(shared.values())
