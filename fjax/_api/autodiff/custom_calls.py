"""What `custom_jvp` and `custom_vjp` share: their arguments, and the check of their results."""

import functools
from collections.abc import Sequence
from types import MethodType
from typing import Any, ClassVar

from fjax._api.arguments import (
    POSITIONAL,
    Function,
    check_callable,
    flatten_arrays,
    leaf_names,
    name_of,
    parameter_name,
    signature_of,
    tangent_type,
    to_arrays,
)
from fjax._api.autodiff.closures import held_tracers
from fjax._api.autodiff.gradients import export_tangents
from fjax._api.jit import statics
from fjax._api.shapes import ShapedArray, retyping, with_typed_shardings
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError, DifferentiationError
from fjax.compiler.ir import ArrayType
from fjax.compiler.lists import chosen, cut, merge, others
from fjax.compiler.primitive import Tangents
from fjax.compiler.primitives.custom import CustomFunction
from fjax.compiler.primitives.elementwise import stop_gradient
from fjax.compiler.tracebacks import boundary
from fjax.compiler.tracing import Tracer
from fjax.tree_util import PyTreeDef, tree_flatten
from fjax.tree_util._structure import check_same_structure


class SymbolicZero:
    """With `symbolic_zeros=True`, stands for a tangent or cotangent that is known to be zero."""

    def __init__(self, aval: Any) -> None:
        self.aval, self.shape, self.dtype = aval, aval.shape, aval.dtype
        self.ndim, self.size = aval.ndim, aval.size

    def __repr__(self) -> str:
        return f"SymbolicZero({self.aval})"


def symbolic_zero(primal: ArrayType) -> SymbolicZero:
    return SymbolicZero(ShapedArray(primal.shape, tangent_type(primal).dtype))


class CustomDerivative:
    """A function that is called as usual, and differentiated by a rule."""

    kind: ClassVar[str]
    _push_forward: Function  # A `Rule`, once it is given the `CustomCall` and the `_rules`.

    def __init__(
        self, fun: Function, nondiff_argnums: Sequence[int] = (), nondiff_argnames: Sequence[str] = ()
    ) -> None:
        check_callable(fun, self.kind)
        functools.update_wrapper(self, fun, updated=())
        self.fun = fun
        self.symbolic_zeros = False
        by_number = statics.select(fun, "nondiff", nondiff_argnums, None)
        by_name = statics.select(fun, "nondiff", None, nondiff_argnames)
        self._fixed = statics.ArgumentSet(by_number.numbers | by_name.numbers, frozenset())
        self.nondiff_argnums = tuple(sorted(self._fixed.numbers))
        self._signature = signature_of(fun)
        self._arity = sum(p.kind in POSITIONAL for p in self._signature.parameters.values()) if self._signature else 0

    def _rules(self) -> tuple[Function | None, ...]:
        raise NotImplementedError

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @boundary
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) < self._arity:
            args = self._by_position(args, kwargs)
        call = CustomCall(self, [self._fixed.has_position(position, len(args)) for position in range(len(args))])
        operands, rules = call.flatten(args), self._rules()
        held = lambda: held_tracers([*rules, *call.constants])
        typed = retyping(operands)
        rule = lambda primals, tangents: self._push_forward(call, *rules, typed(primals), typed(tangents))
        function, _ = with_typed_shardings(call.function, operands)
        results = CustomFunction(function, rule, held, self.kind, call.title)(*operands)
        assert call.result_structure is not None
        return call.result_structure.unflatten(results)

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The rule takes primals by position, so keywords and defaults are put in their places."""
        if self._signature is not None:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, {name: value for name, value in bound.kwargs.items() if name in kwargs}
        if kwargs:
            raise ArgumentError(
                f"the {self.kind} function {name_of(self.fun)} cannot pass `{next(iter(kwargs))}` on to its rule.",
                "Make it a parameter that can be given by position.",
            )
        return args


class CustomCall:
    """One call, on flat lists. The rule may run long after it, so this holds none of the arguments' tracers.

    The operands are the leaves of the differentiable arguments, and then those other arguments that are traced.
    """

    def __init__(self, custom: CustomDerivative, is_fixed: Sequence[bool]) -> None:
        self.fun, self.is_fixed, self.symbolic_zeros = custom.fun, is_fixed, custom.symbolic_zeros
        self.title = name_of(custom.fun)
        self.where = f"the {custom.kind} function {self.title}"
        self.result_structure: PyTreeDef | None = None
        self.result_types: list[ArrayType] = []

    def flatten(self, args: Sequence[Any]) -> list[Array]:
        fixed, places = chosen(args, self.is_fixed), others(range(len(args)), self.is_fixed)
        self.is_traced = [isinstance(value, Tracer) for value in fixed]
        self.constants = others(fixed, self.is_traced)
        leaves, self.structure = tree_flatten(tuple([args[place] for place in places]))
        names = lambda: [name for place in places for name in leaf_names(args[place], parameter_name(self.fun, place))]
        arrays = to_arrays(leaves, names, self.where, "List the argument in `nondiff_argnums`.")
        return [*arrays, *map(stop_gradient, chosen(fixed, self.is_traced))]

    def unflatten(self, operands: Sequence[Array]) -> tuple[list[Any], tuple[Any, ...]]:
        """The arguments that have no tangents, and those that do."""
        leaves, traced = cut(operands, self.structure.num_leaves)
        return merge(self.is_traced, traced, self.constants), self.structure.unflatten(leaves)

    def function(self, *operands: Array) -> list[Array]:
        return self.flatten_result(self.fun(*merge(self.is_fixed, *self.unflatten(operands))))[0]

    def flatten_result(self, result: Any) -> tuple[list[Array], PyTreeDef]:
        """Whichever of the function and the rule runs first decides the types, and the other must agree."""
        results, structure = flatten_arrays(result, "result", self.where)
        if self.result_structure is None:
            self.result_structure, self.result_types = structure, [x.type for x in results]
        elif structure != self.result_structure or not all(
            x.type.matches(t) for x, t in zip(results, self.result_types)
        ):
            expected = self.result_structure.unflatten(self.result_types)
            advice = "The first item that the rule returns must be what the function returns."
            check_same_structure(expected, result, f"the result of {self.where}", "that of its rule", advice)
            found = structure.unflatten([x.type for x in results])
            raise DifferentiationError(f"{self.where} returns {expected}, and its rule returns {found}.", advice)
        return results, structure

    def export(self, tangents: Tangents, primals: Sequence[ArrayType]) -> list[Any]:
        """Tangents or cotangents as the rule wants them."""
        if self.symbolic_zeros:
            return [symbolic_zero(type) if tangent is None else tangent for tangent, type in zip(tangents, primals)]
        return export_tangents(tangents, primals)

    def check_pair(self, pair: Any, second: str) -> None:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise DifferentiationError(
                f"the rule of {self.where} returned {pair!r:.80}.", f"Return a pair: the result, and {second}."
            )
