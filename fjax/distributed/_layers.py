"""Layers whose parameters may be sharded, and looking rows up in a sharded table."""

from collections.abc import Mapping
from typing import Any

from fjax._api.autodiff.checkpoint import checkpoint
from fjax._base.operands import ArrayLike
from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError, DTypeError
from fjax.compiler.promotion import to_array
from fjax.layers._weights import Path, replaced
from fjax.layers.base import Layer, Scope, check_layer
from fjax.layers.basic import Embedding

__all__ = ["Gathered", "ShardedEmbedding", "lookup"]


def lookup(table: ArrayLike, ids: ArrayLike) -> Array:
    """The rows of a table at some integers. If the table is sharded, only integers and rows are sent.

    One that is out of range, or negative, gives a row of NaN and no gradient.
    """
    if (table := to_array(table)).ndim != 2 or not table.size:
        raise ArgumentError(f"lookup cannot read {table.type}.", "Pass a matrix that is not empty.")
    if not dtypes.is_inexact(table.dtype):
        raise DTypeError(f"lookup needs a table of floats, and got {table.type}.", "Convert it with `astype`.")
    if dtypes.kind((ids := to_array(ids)).dtype) not in "iu":
        raise DTypeError(f"lookup needs integers, and got {ids.type}.", 'Convert them with `ids.astype("int32")`.')
    return table.at[ids].get(mode="fill", wrap_negative_indices=False)  # type: ignore[no-any-return]


def _at(nodes: Any, path: Path) -> Any:
    for name in path:
        nodes = nodes.get(name) if isinstance(nodes, Mapping) else None
    return nodes


def _with(nodes: Any, path: Path, value: Any) -> Any:
    return nodes if value is None else replaced(nodes, path, value) if path else value


class Gathered(Layer):
    """Runs a layer as `gathering` runs a function: its sharded parameters are whole only while it computes, in each
    pass. Their paths and first values are those of the layer alone."""

    layer: Layer

    def __post_init__(self) -> None:
        super().__post_init__()
        check_layer(self.layer)
        if not isinstance(self.layer, Layer):
            raise ArgumentError(f"{self.layer!r:.60} has no parameters to gather.", "For a function, use `gathering`.")

    def accepts(self, option: str) -> bool:
        return self.layer.accepts(option)

    def forward(self, scope: Scope, /, *inputs: Any, **options: Any) -> Any:
        if scope.initializing:
            return self.layer.forward(scope, *inputs, **options)
        trees, path = scope._run.trees, scope._path
        state = trees["state"]

        def whole() -> tuple[Any, Any]:
            return self.layer.forward(scope, *inputs, **options), _at(trees["state"], path)

        output, own_state = checkpoint(whole)()
        trees["state"] = _with(state, path, own_state)
        return output


class ShardedEmbedding(Embedding):
    """An `Embedding`, by a name that says that its table is sharded. Only integers and rows are then sent."""
