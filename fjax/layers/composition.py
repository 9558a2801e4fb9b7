"""Layers that are made of other layers."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError, ShapeError
from fjax.compiler.promotion import to_array
from fjax.layers.base import Layer, Scope, check_layer, check_name, title

__all__ = ["Residual", "Sequential"]

_Part = Callable[..., Any]


def _named(parts: Sequence[Any], reserved: Sequence[str]) -> Iterator[tuple[str, _Part]]:
    """Each kind of layer is numbered apart, so that adding an activation or a dropout renames no parameter."""
    is_pair = lambda part: isinstance(part, tuple) and len(part) == 2 and not callable(part[0])
    taken = set(reserved)
    for name, _ in filter(is_pair, parts):
        check_name(name)
        if name in taken:
            raise ArgumentError(f"two layers are named {name!r}.", "Name each one differently.")
        taken.add(name)
    for part in parts:
        name, layer = part if is_pair(part) else (None, part)
        check_layer(layer)
        if name is None:
            kind = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", title(layer)).lower()
            name = next(name for number in itertools.count(1) if (name := f"{kind}{number}") not in taken)
            taken.add(name)
        yield name, layer


def _accepts(layer: _Part | None, option: str) -> bool:
    return isinstance(layer, Layer) and layer.accepts(option)


def _run(scope: Scope, name: str, layer: _Part, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    return scope.apply(name, layer, *inputs, **{key: value for key, value in options.items() if _accepts(layer, key)})


class Sequential(Layer):
    """Runs layers and plain functions, such as activations, one after another. They may also come as one list.

    A layer is named by a keyword or in a pair `("head", layer)`, or else by its kind and number: `conv1`, `conv2`,
    `batch_norm1`. Further inputs of `apply` go to the first layer, and a keyword such as `mask` or `lengths` goes to
    every layer that takes it.
    """

    layers: tuple[tuple[str, _Part], ...]

    def __init__(self, *layers: Any, **named: _Part) -> None:
        self._gather(layers, named)

    def _gather(self, layers: Sequence[Any], named: dict[str, _Part], reserved: Sequence[str] = ()) -> None:
        parts = layers[0] if len(layers) == 1 and isinstance(layers[0], list | Iterator) else layers
        object.__setattr__(self, "layers", tuple(_named([*parts, *named.items()], reserved)))
        self.__post_init__()

    def accepts(self, option: str) -> bool:
        return any(_accepts(layer, option) for _, layer in self.layers)

    def forward(self, scope: Scope, x: Any, *others: Any, **options: Any) -> Any:
        for option in options:
            if not self.accepts(option):
                raise ArgumentError(f"none of its layers takes `{option}`.", "Check the spelling, or leave it out.")
        for name, layer in self.layers:
            x, others = _run(scope, name, layer, (x, *others), options), ()
        return x


class Residual(Sequential):
    """`x + Sequential(*layers)(x)`. Where the layers change the shape, a `shortcut` layer brings `x` to the same."""

    shortcut: _Part | None

    def __init__(self, *layers: Any, shortcut: _Part | None = None, **named: _Part) -> None:
        if shortcut is not None:
            check_layer(shortcut)
        object.__setattr__(self, "shortcut", shortcut)
        self._gather(layers, named, reserved=["shortcut"])

    def accepts(self, option: str) -> bool:
        return super().accepts(option) or _accepts(self.shortcut, option)

    def forward(self, scope: Scope, x: Any, *others: Any, **options: Any) -> Array:
        y = to_array(super().forward(scope, x, *others, **options))
        kept = to_array(x if self.shortcut is None else _run(scope, "shortcut", self.shortcut, (x,), options))
        if kept.shape != y.shape:
            raise ShapeError(
                f"its layers give {y.type}, which cannot be added to {kept.type}.",
                "Keep the shape, or pass a `shortcut` that changes it too, such as `Dense(features)`.",
            )
        return kept + y
