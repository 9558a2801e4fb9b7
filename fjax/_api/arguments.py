"""Between a user's pytrees and the compiler's flat lists of arrays, with the names that errors give to leaves."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete, advice_on
from fjax.compiler.errors import ArgumentError, DeletedArrayError, DTypeError, OutOfRangeError, ShapeError
from fjax.compiler.ir import ArrayType
from fjax.compiler.promotion import to_array
from fjax.tree_util import PyTreeDef, keystr, tree_flatten, tree_leaves_with_path, tree_map

Function = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # (args, kwargs)
Names = Callable[[], Sequence[str]]  # A name for each leaf. Lazy, since only errors need them.

POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def name_of(function: Function) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def check_callable(function: object, transform: str) -> None:
    if not callable(function):
        raise ArgumentError(
            f"{transform} needs a function, and got a value of type {type(function).__name__}.",
            "Pass the function itself, not the result of calling it.",
        )


def signature_of(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def positions(numbers: int | Iterable[int], option: str) -> tuple[int, ...]:
    """An option such as `argnums`, which is one integer or several."""
    try:
        return tuple(map(operator.index, numbers if isinstance(numbers, Iterable) else [numbers]))
    except TypeError:
        raise ArgumentError(
            f"`{option}` cannot be {numbers!r}.", "Pass the position of an argument, or a tuple of positions."
        ) from None


def leaf_names(tree: Any, root: str) -> list[str]:
    return [f"`{root}{keystr(path)}`" for path, _ in tree_leaves_with_path(tree)]


def map_leaves(function: Function, names: Names, *columns: Iterable[Any]) -> list[Any]:
    """As `map`, over the leaves of a tree. An error says which of them it is about."""
    results = list[Any]()
    try:
        for row in zip(*columns):
            results.append(function(*row))
    except (ArgumentError, ShapeError) as error:
        error.problem = f"for {names()[len(results)]}, {error.problem}"
        error.args = (error.problem, error.advice)
        raise
    return results


def parameter_name(function: Function, position: int) -> str:
    signature = signature_of(function)
    names = [name for name, p in signature.parameters.items() if p.kind in POSITIONAL] if signature else []
    return names[position] if position < len(names) else f"args[{position}]"


def named_arguments(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each argument with its name, in the order in which (args, kwargs) is flattened."""
    return [*((parameter_name(function, position), x) for position, x in enumerate(args)), *sorted(kwargs.items())]


def argument_names(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """A name, such as `params['w']`, for each leaf of (args, kwargs)."""
    return [name for root, value in named_arguments(function, args, kwargs) for name in leaf_names(value, root)]


def is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, Array | int | float | complex)


def as_traced(tree: Any) -> Any:
    """For `disable_jit`: numbers and NumPy arrays as fjax's, so that a function computes what it does when compiled."""
    return tree_map(lambda leaf: to_array(leaf) if is_numeric(leaf) else leaf, tree)


def to_arrays(
    leaves: Sequence[Any], names: Names, where: str, advice: str = "Use arrays, numbers and pytrees of them."
) -> list[Array]:
    arrays = list(leaves)
    for position, leaf in enumerate(leaves):
        if not isinstance(leaf, Array):
            try:
                arrays[position] = to_array(leaf)
            except OutOfRangeError as error:
                raise OutOfRangeError(f"in {names()[position]} of {where}, {error.problem}", error.advice) from None
            except DTypeError:
                kind = f"dtype {leaf.dtype}" if isinstance(leaf, np.ndarray) else f"type {type(leaf).__name__}"
                raise DTypeError(
                    f"{where} needs a numeric array for {names()[position]}, and got a value of {kind}: {leaf!r:.60}",
                    advice_on(leaf, advice),
                ) from None
    return arrays


def check_not_deleted(arrays: Sequence[Array], names: Names, where: str) -> None:
    for position, array in enumerate(arrays):
        if type(array) is Concrete and array.data is None:
            raise DeletedArrayError(
                f"{names()[position]}, passed to {where}, was donated to an earlier call, or deleted.",
                "Use the array that the earlier call returned, or take it out of `donate_argnums`.",
            )


def flatten_arrays(tree: Any, root: str, where: str) -> tuple[list[Array], PyTreeDef]:
    """The leaves as arrays, and the structure. Errors call the tree `root`."""
    leaves, structure = tree_flatten(tree)
    return to_arrays(leaves, lambda: leaf_names(tree, root), where), structure


class Flattened:
    """A function of a pytree of arguments, as a function of its leaves. A call leaves behind `result_structure`."""

    result_structure: PyTreeDef

    def __init__(self, function: Function, structure: PyTreeDef, where: str) -> None:
        """`structure` is that of (args, kwargs)."""
        self.function, self.structure, self.where = function, structure, where

    def __call__(self, *leaves: Any) -> list[Array]:
        args, kwargs = self.structure.unflatten(leaves)
        results, self.result_structure = flatten_arrays(self.function(*args, **kwargs), "result", self.where)
        return results


def tangent_type(primal: ArrayType) -> ArrayType:
    """Integers, booleans and keys have tangents that hold nothing."""
    return primal if dtypes.is_inexact(primal.dtype) else ArrayType(primal.shape, dtypes.FLOAT0)
