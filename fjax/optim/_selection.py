"""Picking parameters by their paths, such as "encoder/0/kernel"."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import fjax.numpy as jnp
import fjax.tree as tree
from fjax._kit.conventions import path_text
from fjax.compiler import dtypes
from fjax.compiler.errors import ArgumentError, StructureError
from fjax.optim._protocol import GradientTransformation, Transformation, no_change, update_of

__all__ = ["combine", "matching", "partition", "train_only"]

Patterns = str | Iterable[str] | Callable[[str], bool]
_MOST_LISTED = 40


def _glob(pattern: str) -> Callable[[str], bool]:
    containers = lambda path: accumulate(path.split("/"), lambda outer, inner: f"{outer}/{inner}")
    return lambda path: any(each == pattern or fnmatchcase(each, pattern) for each in containers(path))


def matching(patterns: Patterns) -> Callable[[Any], Any]:
    """A mask: a function from parameters to a pytree that is True where a path, such as "head/kernel", matches.

    `patterns` is a glob, several, or a predicate of the path. `*` also matches "/", and a container's path stands for
    all that it holds. A pattern that matches no parameter is an error.
    """
    if callable(patterns):
        tests = {"the predicate": patterns}
    else:
        globs = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
        if not globs or not all(isinstance(glob, str) for glob in globs):
            raise ArgumentError(
                f"{patterns!r:.60} cannot pick parameters.",
                'Pass a pattern such as "head/*", a list of them, or a function from a path to a boolean.',
            )
        tests = {f"the pattern {glob!r}": _glob(glob) for glob in globs}

    def mask(params: Any) -> Any:
        paths = [path_text(path) for path, _ in tree.leaves_with_path(params)]
        matches = {name: [bool(test(path)) for path in paths] for name, test in tests.items()}
        for name, flags in matches.items():
            if not any(flags):
                rest = f" and {len(paths) - _MOST_LISTED} more" * (len(paths) > _MOST_LISTED)
                listed = ", ".join(paths[:_MOST_LISTED]) or "none"
                raise ArgumentError(f"{name} matches no parameter.", f"Their paths are: {listed}{rest}.")
        return tree.structure(params).unflatten(list(map(any, zip(*matches.values()))))

    return mask


def _where(flags: Any, values: Any, wanted: bool) -> Any:
    return tree.map(lambda flag, value: value if flag is wanted else None, flags, values)


def partition(params: Any, patterns: Patterns) -> tuple[Any, Any]:
    """The parameters that match, as in `matching`, and the others. Each tree has None in place of the other's leaves.

    Differentiate `lambda trained: loss(combine(trained, frozen))` and give the optimiser only `trained`: the rest then
    have no gradient and no state, with or without `jit`.
    """
    flags = matching(patterns)(params)
    return _where(flags, params, True), _where(flags, params, False)


def combine(trained: Any, frozen: Any) -> Any:
    """The whole tree that `partition` took apart."""

    def either(path: Any, first: Any, second: Any) -> Any:
        if first is not None and second is not None:
            raise StructureError(
                f"both trees to combine have a value at `{path_text(path)}`.", "Pass the two parts from `partition`."
            )
        return second if first is None else first

    return tree.map_with_path(either, trained, frozen, is_leaf=lambda node: node is None)


def train_only(optimizer: Transformation, patterns: Patterns) -> GradientTransformation:
    """An optimiser of the whole tree that trains only the parameters that match, as in `matching`.

    `optimizer` never sees the others, so they have no state, do not decay, and keep their bits. Put clipping and
    accumulation inside it. Under `jit` their gradients are never computed, unless something else reads them, as
    `LossScale.step` does. `partition` saves that work everywhere.
    """
    inner, mask = update_of(optimizer, "train_only"), matching(patterns)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        flags = mask(updates if params is None else params)
        trained = None if params is None else _where(flags, params, True)
        steps, state = inner(_where(flags, updates, True), state, trained, **extra)
        # Optax's `apply_updates` needs an array for each parameter. Integers have gradients that hold nothing.
        still = lambda x: no_change(x) if dtypes.is_inexact(jnp.asarray(x).dtype) else None
        return combine(steps, tree.map(still, _where(flags, updates, False))), state

    return GradientTransformation(lambda params: optimizer.init(_where(mask(params), params, True)), update)
