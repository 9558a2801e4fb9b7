"""`grad`, `value_and_grad`, `jvp`, `vjp`, `linearize` and `linear_transpose`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fjax._api.arguments import (
    Function,
    Names,
    argument_names,
    check_callable,
    flatten_arrays,
    leaf_names,
    name_of,
    parameter_name,
    positions,
    tangent_type,
    to_arrays,
)
from fjax._api.config.devices import placed
from fjax._api.shapes import types_of
from fjax._api.wrapping import wraps
from fjax._base.operands import reject
from fjax.backends.memory.placement import meshes
from fjax.compiler import dtypes
from fjax.compiler.array import Array, scalar
from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError, DifferentiationError
from fjax.compiler.ir import ArrayType, Program
from fjax.compiler.lists import chosen, cut, merge, others, spread
from fjax.compiler.primitive import Flags, Tangent, Tangents, Unknown
from fjax.compiler.primitives import views
from fjax.compiler.primitives.elementwise import convert
from fjax.compiler.symbolic.dims import static
from fjax.compiler.tracebacks import boundary
from fjax.compiler.tracing import Tracer, evaluate
from fjax.compiler.transforms import forward, linear
from fjax.compiler.transforms.prune import drop_dead_code
from fjax.tree_util import Partial, PyTreeDef, tree_flatten
from fjax.tree_util._structure import check_same_structure


def export_tangents(tangents: Tangents, primals: Iterable[ArrayType]) -> list[Any]:
    """Tangents as users see them: zeros are arrays, and those of integers are NumPy arrays of dtype float0."""

    def export(tangent: Tangent, primal: ArrayType) -> Any:
        if not dtypes.is_inexact(primal.dtype):
            if not isinstance(primal.size, int):  # NumPy has no array of a symbolic size.
                return views.zeros(ArrayType(primal.shape, dtypes.FLOAT0))
            return np.zeros(static(primal.shape), dtypes.FLOAT0)
        return views.zeros(primal) if tangent is None else tangent

    return [export(tangent, primal) for tangent, primal in zip(tangents, primals, strict=True)]


def import_tangents(tree: Any, structure: PyTreeDef, primals: Sequence[ArrayType], root: str, where: str) -> Tangents:
    """The leaves of a user's tree of tangents, which must be like the primals. Errors call the tree `root`."""
    tangents, found = flatten_arrays(tree, root, where)
    if found != structure:
        advice = f"In {where}, each value needs one {root}, in the same place."
        check_same_structure(structure.unflatten(primals), tree, "the value", f"its {root}", advice)
    for position, (tangent, primal) in enumerate(zip(tangents, primals)):
        is_unread = root == "cotangent" and not dtypes.is_inexact(primal.dtype)  # So `ones_like(result)` will do.
        if not is_unread and not tangent.type.matches(tangent_type(primal)):
            raise DifferentiationError(
                f"in {where}, {leaf_names(tree, root)[position]} is {tangent.type}, and belongs to a {primal}.",
                "Give it the shape and dtype of its value."
                if dtypes.is_inexact(primal.dtype)
                else "Only floats have derivatives: use `np.zeros(shape, fjax.float0)`, or make the value a float.",
            )
    return [tangent if dtypes.is_inexact(primal.dtype) else None for tangent, primal in zip(tangents, primals)]


class _Differentiated:
    """A function of leaves that returns its results' leaves, and then the traced leaves of its auxiliary data."""

    is_reversed = False  # Whether its derivative is to be transposed.

    def __init__(self, function: Function, structure: PyTreeDef, has_aux: bool, where: str) -> None:
        self.function, self.structure, self.has_aux, self.where = function, structure, has_aux, where

    def __call__(self, *leaves: Array) -> list[Array]:
        if is_checked := self.is_reversed and settings().checked_axes:
            from fjax.compiler.primitives.variance import as_argument, as_result

            leaves = tuple(map(as_argument, leaves))
        result, aux = self.function(*self.structure.unflatten(leaves)), None
        if self.has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise DifferentiationError(
                    f"{self.where} has `has_aux=True`, and the function returned {result!r:.80}.",
                    "Return a pair: the value to differentiate, and the auxiliary data.",
                )
            result, aux = result
        results, self.result_structure = flatten_arrays(result, "result", self.where)
        results = list(map(as_result, results)) if is_checked else results
        aux_leaves, self.aux_structure = tree_flatten(aux)
        self.is_traced = [isinstance(leaf, Tracer) for leaf in aux_leaves]
        self.untraced = others(aux_leaves, self.is_traced)  # A tracer that was kept here would outlive its trace.
        return [*results, *chosen(aux_leaves, self.is_traced)]

    def split(self, outputs: Sequence[Array]) -> tuple[list[Array], tuple[Any, ...]]:
        """The results' leaves, and what follows the transform's own results: the auxiliary data, if there is any."""
        results, traced = cut(outputs, self.result_structure.num_leaves)
        aux = self.aux_structure.unflatten(merge(self.is_traced, traced, self.untraced))
        return results, (aux,) * self.has_aux


def _flattened(fun: Function, primals: Any, has_aux: bool, where: str) -> tuple[_Differentiated, list[Array]]:
    leaves, structure = tree_flatten(primals)
    arrays = to_arrays(leaves, lambda: argument_names(fun, primals, {}), where)
    return _Differentiated(fun, structure, has_aux, where), arrays


@boundary
def jvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """Forward mode: `fun(*primals)`, and its derivative in the direction `tangents`.

    With `has_aux`, `fun` returns (result, auxiliary data), and the data comes back as a third item.
    """
    check_callable(fun, "jvp")
    where = f"jvp of {name_of(fun)}"
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise ArgumentError(
            f"{where} takes its primals and tangents as tuples, with an item for each argument.",
            "For one argument, write `jvp(f, (x,), (dx,))`.",
        )
    flat, arrays = _flattened(fun, tuple(primals), has_aux, where)
    directions = import_tangents(tuple(tangents), flat.structure, [x.type for x in arrays], "tangent", where)
    outputs, slopes = forward.jvp(flat, arrays, directions)
    results, aux = flat.split(outputs)
    exported = export_tangents(slopes[: len(results)], [x.type for x in results])
    return flat.result_structure.unflatten(results), flat.result_structure.unflatten(exported), *aux


@dataclass(frozen=True, eq=False)
class _Derivative:
    """A function's derivative, given what the forward pass saved. Calling it runs it backwards."""

    program: Program  # Linear: from the residuals and the arguments' tangents, to the `nonzero` outputs' tangents.
    nonzero: Flags  # Of the results, and then of the auxiliary data.
    structure: PyTreeDef
    result_structure: PyTreeDef
    result_types: Sequence[ArrayType]
    where: str
    shardings: Sequence[Any] = ()  # Those that the gradients must have, if there is a mesh.

    @boundary
    def __call__(self, residuals: Sequence[Array], *cotangents: Any) -> Any:
        if len(cotangents) != 1:
            raise ArgumentError(
                f"the function from {self.where} takes one argument, and got {len(cotangents)}.",
                "Pass one pytree with the structure of the result: `pull_back((a, b))` for a pair.",
            )
        given = import_tangents(cotangents[0], self.result_structure, self.result_types, "cotangent", self.where)
        return self.pull_back(residuals, given)

    def push_forward(self, residuals: Sequence[Array], *tangents: Any) -> Any:
        types = self.program.input_types[len(residuals) :]
        given = import_tangents(tangents, self.structure, types, "tangent", self.where)
        inputs = views.instantiate(given, [Unknown(type) for type in types])
        slopes = spread(evaluate(drop_dead_code(self.program), [*residuals, *inputs]), self.nonzero)
        return self.result_structure.unflatten(export_tangents(slopes[: len(self.result_types)], self.result_types))

    def pull_back(self, residuals: Sequence[Array], cotangents: Tangents) -> Any:
        types = self.program.input_types[len(residuals) :]
        padded = [*cotangents, *[None] * (len(self.nonzero) - len(cotangents))]
        shares = linear.pull_back(self.program, [*residuals, *map(Unknown, types)], chosen(padded, self.nonzero))
        # A gradient is weak only if its argument is, whatever the seed or a loop's first carry was.
        shares = [x if x is None or t.weak else convert(x, x.dtype) for x, t in zip(shares[len(residuals) :], types)]
        gradients = export_tangents(shares, types)
        for position, sharding in enumerate(self.shardings):
            if dtypes.is_inexact(types[position].dtype):
                gradients[position] = placed(gradients[position], sharding, self.where)
        return self.structure.unflatten(gradients)


def _forward_pass(
    flat: _Differentiated, arrays: Sequence[Array], is_reversed: bool = True
) -> tuple[Any, _Derivative, list[Array], tuple[Any, ...]]:
    """The result, the backward pass, its residuals, and the auxiliary data as `_Differentiated.split` gives it."""
    flat.is_reversed = is_reversed
    outputs, (program, residuals), nonzero = linear.linearize(flat, arrays)
    results, aux = flat.split(outputs)
    shardings: Sequence[Any] = ()
    if meshes:
        from fjax._api.meshes.staging import gradient_shardings

        shardings = gradient_shardings(arrays)
    types = [x.type for x in results]
    backward = _Derivative(program, nonzero, flat.structure, flat.result_structure, types, flat.where, shardings)
    return flat.result_structure.unflatten(results), backward, residuals, aux


@boundary
def vjp(fun: Function, *primals: Any, has_aux: bool = False, reduce_axes: Sequence[Any] = ()) -> tuple[Any, ...]:
    """Reverse mode: `fun(*primals)`, and a function from a cotangent of that result to a tuple of the primals'.

    The function is a pytree, so it can pass through `jit`. With `has_aux`, auxiliary data comes back as a third item.
    """
    check_callable(fun, "vjp")
    reject("vjp", reduce_axes=reduce_axes or None)
    result, backward, residuals, aux = _forward_pass(*_flattened(fun, primals, has_aux, f"vjp of {name_of(fun)}"))
    return result, Partial(backward, residuals), *aux


@boundary
def linearize(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and its derivative there as a linear function of tangents, which does not run `fun` again.

    The function is a pytree, so it can pass through `jit`. With `has_aux`, auxiliary data comes back as a third item.
    """
    check_callable(fun, "linearize")
    flat, arrays = _flattened(fun, primals, has_aux, f"linearize of {name_of(fun)}")
    result, derivative, residuals, aux = _forward_pass(flat, arrays, is_reversed=False)
    return result, Partial(derivative.push_forward, residuals), *aux


@boundary
def linear_transpose(fun: Function, *primals: Any, reduce_axes: Sequence[Any] = ()) -> Function:
    """The transpose of a linear function: from a value like its result to a tuple of values like its arguments.

    Only the shapes and dtypes of `primals` are read, so they may be `ShapeDtypeStruct`s.
    """
    check_callable(fun, "linear_transpose")
    reject("linear_transpose", reduce_axes=reduce_axes or None)
    where = f"linear_transpose of {name_of(fun)}"
    leaves, structure = tree_flatten(primals)
    flat = _Differentiated(fun, structure, False, where)
    types = types_of(leaves, lambda: argument_names(fun, primals, {}), where)
    if not all(dtypes.is_inexact(type.dtype) for type in types):
        raise DifferentiationError(f"{where} needs floating-point arguments, and got {types}.", "Convert them.")
    with (trace := linear.PartialEvaluation()):
        inputs = [trace.new_input(type) for type in types]
        program, constants = trace.finish(inputs, flat(*inputs))
    nonzero = (True,) * len(program.outputs)
    return Partial(
        _Derivative(program, nonzero, structure, flat.result_structure, program.output_types, where), constants
    )


def check_inputs(arrays: Sequence[Array], names: Names, where: str, holomorphic: bool, allow_int: bool) -> None:
    for position, array in enumerate(arrays):
        kind = dtypes.kind(array.dtype)
        if holomorphic and kind != "c":
            raise DifferentiationError(
                f"{where} is holomorphic, and {names()[position]} is {array.type}.", "Convert it to a complex dtype."
            )
        if kind not in "fc" and not allow_int:
            raise DifferentiationError(
                f"{where} needs floating-point values to differentiate by, and {names()[position]} is {array.type}.",
                "Convert it to a float (`2.0` for `2`), choose other `argnums`, or pass `allow_int=True`.",
            )


def _check_result(result: Any, where: str, holomorphic: bool) -> None:
    if not isinstance(result, Array):
        raise DifferentiationError(
            f"{where} needs a function that returns one scalar, and it returned {result!r:.80}.",
            "To return more beside the scalar, return a pair and pass `has_aux=True`.",
        )
    if result.shape:
        raise DifferentiationError(
            f"{where} needs a function that returns a scalar, and it returned {result.type}.",
            "Reduce the result, as in `.sum()` or `.mean()`, or use `vjp` or `vmap(grad(f))`.",
        )
    if dtypes.kind(result.dtype) != ("c" if holomorphic else "f"):
        raise DifferentiationError(
            f"{where} needs a {'complex' if holomorphic else 'real floating-point'} result, and got {result.type}.",
            "Return a float; or for a complex function of complex arguments, pass `holomorphic=True`.",
        )


def choose_arguments(
    fun: Function, numbers: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any], where: str
) -> tuple[Function, list[Array], PyTreeDef, Names]:
    """The function of the arguments at `numbers` alone, and the leaves, structure and names of their tuple."""
    places = [number + len(args) * (number < 0) for number in numbers]
    if len(set(places)) != len(places) or not all(0 <= place < len(args) for place in places):
        raise ArgumentError(
            f"{where} has argnums={', '.join(map(str, numbers))}, "
            f"and was called with {len(args)} positional arguments.",
            "List each argument once, and pass those that it lists by position.",
        )

    def of_chosen(*values: Any) -> Any:
        replaced = dict(zip(places, values))
        return fun(*[replaced.get(place, value) for place, value in enumerate(args)], **kwargs)

    names = lambda: [name for place in places for name in leaf_names(args[place], parameter_name(fun, place))]
    leaves, structure = tree_flatten(tuple([args[place] for place in places]))
    arrays = to_arrays(leaves, names, where)
    return of_chosen, arrays, structure, names


def value_and_grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
) -> Function:
    """Like `grad`, but the function returns (value, gradient), or ((value, auxiliary data), gradient)."""
    check_callable(fun, "grad")
    reject("grad", reduce_axes=reduce_axes or None)
    where, numbers = f"grad of {name_of(fun)}", positions(argnums, "argnums")

    @wraps(fun)
    @boundary
    def with_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        of_chosen, arrays, structure, names = choose_arguments(fun, numbers, args, kwargs, where)
        check_inputs(arrays, names, where, holomorphic, allow_int)
        value, backward, residuals, aux = _forward_pass(_Differentiated(of_chosen, structure, has_aux, where), arrays)
        _check_result(value, where, holomorphic)
        gradients = backward.pull_back(residuals, [scalar(1, value.dtype, value.weak_type)])
        return (value, *aux) if has_aux else value, gradients if isinstance(argnums, Iterable) else gradients[0]

    return with_gradient


def grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
) -> Function:
    """The gradient of a scalar function with respect to the argument at `argnums`, or a tuple of gradients for several.

    With `has_aux`, `fun` returns (scalar, auxiliary data), and the result is (gradient, auxiliary data). `holomorphic`
    promises that a complex function is so. With `allow_int`, integer arguments get gradients of dtype float0.
    """
    with_gradient = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int, reduce_axes)

    @wraps(fun)
    @boundary
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = with_gradient(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient
