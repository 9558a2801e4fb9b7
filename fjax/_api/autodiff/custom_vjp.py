"""Functions whose reverse-mode derivative is given by a rule."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fjax._api.arguments import Flattened, Function, argument_names, check_callable, leaf_names, name_of, to_arrays
from fjax._api.autodiff.closures import held_tracers
from fjax._api.autodiff.custom_calls import CustomCall, CustomDerivative, SymbolicZero
from fjax._api.shapes import ShapeDtypeStruct, retyping, types_of
from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError, DifferentiationError
from fjax.compiler.ir import ArrayType
from fjax.compiler.lists import chosen, cut, merge, others, present, spread
from fjax.compiler.primitive import Tangent, Tangents
from fjax.compiler.primitives.calls import nonzero
from fjax.compiler.primitives.custom import OpaqueLinear
from fjax.compiler.primitives.elementwise import convert
from fjax.compiler.promotion import to_array
from fjax.compiler.tracing import Tracer, evaluate, naming_axes, state, trace_program
from fjax.tree_util import tree_flatten, tree_map
from fjax.tree_util._mapping import repeat_prefix

_Backward = Callable[[Sequence[Array], Tangents], Tangents]


@dataclass
class CustomVJPPrimal:
    """With `symbolic_zeros=True`, a leaf of the forward rule's arguments, and whether it is being differentiated."""

    value: Any
    perturbed: bool


class custom_vjp(CustomDerivative):
    """Wraps a function so that reverse-mode differentiation uses the two rules given to `defvjp`.

    The arguments at `nondiff_argnums` or `nondiff_argnames` have no cotangents, and may be any Python values.
    """

    kind = "custom_vjp"
    fwd: Function | None = None
    bwd: Function | None = None

    def defvjp(self, fwd: Function, bwd: Function, symbolic_zeros: bool = False, optimize_remat: bool = False) -> None:
        """Sets the rules. `fwd` takes the function's arguments, and returns (result, residuals).

        `bwd(*nondiff, residuals, cotangent)` returns a tuple with the cotangent of each other argument, where None is
        zero. With `symbolic_zeros`, `fwd` gets `CustomVJPPrimal`s and `bwd` may get `SymbolicZero`s.
        `optimize_remat` is a hint.
        """
        self.fwd, self.bwd, self.symbolic_zeros = fwd, bwd, symbolic_zeros

    def _rules(self) -> tuple[Function | None, ...]:
        return self.fwd, self.bwd

    @staticmethod
    def _push_forward(
        call: CustomCall, fwd: Function | None, bwd: Function | None, primals: Sequence[Array], tangents: Tangents
    ) -> tuple[Sequence[Array], Tangents]:
        if fwd is None or bwd is None:
            raise DifferentiationError(f"{call.where} has no rules.", "Give it them with `defvjp` before calling it.")
        count = call.structure.num_leaves
        fixed, moving = call.unflatten(primals)
        given, types = present(tangents[:count]), [x.type for x in primals[:count]]
        if call.symbolic_zeros:
            moving = call.structure.unflatten(list(map(CustomVJPPrimal, primals, given)))
        pair = fwd(*merge(call.is_fixed, fixed, moving))
        call.check_pair(pair, "the residuals")
        results, result_structure = call.flatten_result(pair[0])
        leaves, structure = tree_flatten(pair[1])
        is_array = [isinstance(leaf, Array) for leaf in leaves]
        constants, result_types = others(leaves, is_array), [x.type for x in results]
        is_inexact = [dtypes.is_inexact(x.dtype) for x in results]
        as_residuals, as_results = retyping(chosen(leaves, is_array)), retyping(results)

        @naming_axes(state.axes)
        def backward(saved: Sequence[Array], cotangents: Tangents) -> Tangents:
            arrays, traced = cut(saved, sum(is_array))
            residuals = structure.unflatten(merge(is_array, as_residuals(arrays), constants))
            cotangent = result_structure.unflatten(
                call.export(as_results(spread(cotangents, is_inexact)), result_types)
            )
            shares = bwd(*merge(call.is_traced, traced, call.constants), residuals, cotangent)
            return chosen(_import_cotangents(shares, call, types), given)

        held = held_tracers([bwd, *call.constants])
        saved = [*held, *chosen(leaves, is_array), *primals[count:]]
        rule = _replacing(held, backward)
        if settings().checked_axes:
            from fjax.compiler.primitives.variance import with_whole_cotangents

            ends = chosen(primals[:count], given), chosen(results, is_inexact)
            rule, saved = with_whole_cotangents(rule, *map(len, ends)), [*ends[0], *ends[1], *saved]
        linear = OpaqueLinear(rule, len(saved), tuple(chosen(result_types, is_inexact)))
        return results, spread(linear.bind(*saved, *nonzero(tangents[:count])), is_inexact)


def _replacing(held: Sequence[Array], backward: _Backward) -> _Backward:
    """The rule with further first residuals, which stand in for the tracers that it holds once their trace is over."""
    count = len(held)

    def replaced(saved: Sequence[Array], cotangents: Tangents) -> Tangents:
        if all(map(operator.is_, held, saved)):
            return backward(saved[count:], cotangents)
        found: list[bool] = []

        def flat(*values: Array) -> list[Array]:
            shares = backward(values[count : len(saved)], spread(values[len(saved) :], present(cotangents)))
            found[:] = present(shares)
            return nonzero(shares)

        inputs = [*saved, *nonzero(cotangents)]
        program, captured = trace_program(flat, [x.type for x in inputs], "a custom_vjp rule", aliases=held)
        return spread(evaluate(program, [*captured, *inputs]), found)

    return replaced


def _import_cotangents(shares: Any, call: CustomCall, types: Sequence[ArrayType]) -> Tangents:
    where, arguments = f"the backward rule of {call.where}", call.structure.unflatten(types)
    if not isinstance(shares, tuple | list) or len(shares) != len(arguments):
        raise DifferentiationError(
            f"{where} returned {shares!r:.80}, for {len(arguments)} differentiable arguments.",
            "Return a tuple with one cotangent for each, as in `(dx,)`. None stands for zero.",
        )
    names = lambda: leaf_names(arguments, "cotangents")

    def checked(position: int, leaf: Any, type: ArrayType) -> Tangent:
        if leaf is None or isinstance(leaf, SymbolicZero) or not dtypes.is_inexact(type.dtype):
            return None
        (share,) = to_arrays([leaf], lambda: names()[position:], where)
        if share.dtype == dtypes.FLOAT0:
            return None
        if share.shape != type.shape:
            raise DifferentiationError(
                f"in {where}, {names()[position]} is {share.type}, and belongs to a {type}.",
                "Give it the shape of its argument, by summing over any axes that were broadcast.",
            )
        return share if share.dtype == type.dtype else convert(share, type.dtype)

    leaves = repeat_prefix(tuple(shares), arguments, f"the result of {where}", "its arguments")
    return [checked(position, *pair) for position, pair in enumerate(zip(leaves, types))]


def closure_convert(fun: Function, *example_args: Any) -> tuple[Function, list[Array]]:
    """`fun` with the traced values that it closes over as further arguments, and those values.

    A custom derivative can then cover them too. The new function takes arguments of the examples' types only.
    """
    check_callable(fun, "closure_convert")
    where, names = f"closure_convert of {name_of(fun)}", lambda: argument_names(fun, example_args, {})
    leaves, structure = tree_flatten((example_args, {}))
    flat = Flattened(fun, structure, where)
    program, captured = trace_program(flat, types_of(leaves, names, where), where, input_names=names)
    is_traced = [isinstance(value, Tracer) for value in captured]
    constants, count, result_structure = others(captured, is_traced), len(example_args), flat.result_structure

    def converted(*args: Any) -> Any:
        leaves, found = tree_flatten((args[:count], {}))
        arrays = to_arrays([*leaves, *args[count:]], lambda: leaf_names(args, "args"), where)
        if found == structure and len(args) == count + sum(is_traced):
            inputs = merge(is_traced, arrays[len(leaves) :], constants) + arrays[: len(leaves)]
            if all(x.type.matches(type) for x, type in zip(inputs, program.input_types)):
                return result_structure.unflatten(evaluate(program, inputs))
        raise ArgumentError(
            f"the function from {where} got arguments of the types {[x.type for x in arrays]}.",
            "Pass arguments like the examples, and then the values that came with the function.",
        )

    return converted, chosen(captured, is_traced)


def custom_gradient(fun: Function) -> custom_vjp:
    """A `custom_vjp` in one piece: `fun` returns (result, a function from its cotangent to the arguments')."""
    check_callable(fun, "custom_gradient")
    wrapped = custom_vjp(functools.wraps(fun)(lambda *args: fun(*args)[0]))

    def forward(*args: Any) -> tuple[Any, Any]:
        result, rule = fun(*args)
        inexact = lambda x: x if dtypes.is_inexact(x.dtype) else ShapeDtypeStruct(x.shape, dtypes.FLOAT0)
        return result, closure_convert(rule, tree_map(lambda x: inexact(to_array(x)), result))

    def backward(residuals: tuple[Function, list[Array]], cotangent: Any) -> Any:
        shares = residuals[0](cotangent, *residuals[1])
        return shares if isinstance(shares, tuple | list) else (shares,)

    wrapped.defvjp(forward, backward)
    return wrapped
