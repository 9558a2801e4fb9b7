"""Functions whose derivative is given by a rule."""

import functools
from collections.abc import Sequence
from types import MethodType
from typing import Any, TypeVar

from fjax._api import statics
from fjax._api.arguments import (
    POSITIONAL,
    Function,
    check_callable,
    flatten_arrays,
    leaf_names,
    name_of,
    parameter_name,
    signature_of,
    to_arrays,
)
from fjax._api.autodiff import export_tangents, import_tangents
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError, DifferentiationError, UnsupportedError
from fjax.compiler.ir import ArrayType
from fjax.compiler.lists import chosen, cut, merge, others
from fjax.compiler.primitive import Tangents
from fjax.compiler.primitives.custom import CustomFunction
from fjax.compiler.primitives.elementwise import stop_gradient
from fjax.compiler.tracing import Tracer
from fjax.tree_util import PyTreeDef, tree_flatten, tree_map
from fjax.tree_util._structure import check_same_structure

_Rule = TypeVar("_Rule", bound=Function)


class custom_jvp:
    """Wraps a function so that every kind of differentiation uses the rule given to `defjvp` or `defjvps`.

    The arguments at `nondiff_argnums` or `nondiff_argnames` have no tangents, and may be any Python values.
    """

    def __init__(
        self, fun: Function, nondiff_argnums: Sequence[int] = (), nondiff_argnames: Sequence[str] = ()
    ) -> None:
        check_callable(fun, "custom_jvp")
        functools.update_wrapper(self, fun, updated=())
        self.fun = fun
        self.jvp: Function | None = None
        by_number = statics.select(fun, "nondiff", nondiff_argnums, None)
        by_name = statics.select(fun, "nondiff", None, nondiff_argnames)
        self._fixed = statics.Selection(by_number.numbers | by_name.numbers, frozenset())
        self.nondiff_argnums = tuple(sorted(self._fixed.numbers))
        self._signature = signature_of(fun)
        self._arity = sum(p.kind in POSITIONAL for p in self._signature.parameters.values()) if self._signature else 0

    def defjvp(self, jvp: _Rule, symbolic_zeros: bool = False) -> _Rule:
        """Sets the rule: `jvp(*nondiff, primals, tangents)` returns (result, tangent), linear in the tangents."""
        if symbolic_zeros:
            raise UnsupportedError("defjvp does not take `symbolic_zeros`.", "Leave it out: zeros then come as arrays.")
        self.jvp = jvp
        return jvp

    def defjvps(self, *jvps: Function | None) -> None:
        """Sets a rule for each argument: `rule(tangent, result, *primals)` is its share of the result's tangent."""
        if self.nondiff_argnums:
            raise ArgumentError("defjvps cannot be used with `nondiff_argnums`.", "Use `defjvp`.")

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            result = self(*primals)
            shares = [rule(tangent, result, *primals) for rule, tangent in zip(jvps, tangents) if rule is not None]
            if not shares:
                leaves, structure = tree_flatten(result)
                return result, structure.unflatten(export_tangents([None] * len(leaves), [x.type for x in leaves]))
            return result, tree_map(lambda first, *rest: sum(rest, first), *shares)

        self.jvp = jvp

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) < self._arity:
            args = self._by_position(args, kwargs)
        call = _Call(self, [self._fixed.has_position(position, len(args)) for position in range(len(args))])
        results = CustomFunction(call.function, call.rule)(*call.flatten(args))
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
                f"the custom_jvp function {name_of(self.fun)} cannot pass `{next(iter(kwargs))}` on to its rule.",
                "Make it a parameter that can be given by position.",
            )
        return args


class _Call:
    """One call, on flat lists. The rule may run long after it, so this holds none of the arguments' tracers.

    The operands are the leaves of the differentiable arguments, and then those other arguments that are traced.
    """

    def __init__(self, custom: custom_jvp, is_fixed: Sequence[bool]) -> None:
        self.fun, self.jvp, self.is_fixed = custom.fun, custom.jvp, is_fixed
        self.where = f"the custom_jvp function {name_of(custom.fun)}"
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

    def rule(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        if self.jvp is None:
            raise DifferentiationError(f"{self.where} has no rule.", "Give it one with `defjvp` before calling it.")
        count = self.structure.num_leaves
        fixed, moving = self.unflatten(primals)
        directions = self.structure.unflatten(export_tangents(tangents[:count], [x.type for x in primals[:count]]))
        pair = self.jvp(*fixed, moving, directions)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise DifferentiationError(
                f"the rule of {self.where} returned {pair!r:.80}.", "Return a pair: the result, and its tangent."
            )
        results, structure = self.flatten_result(pair[0])
        types = [x.type for x in results]
        return results, import_tangents(pair[1], structure, types, "tangent", f"the rule of {self.where}")
