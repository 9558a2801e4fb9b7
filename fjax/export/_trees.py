"""The structures of pytrees as JSON. A class of container is in a file only by the name that a user registered."""

import json
from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple, TypeVar

from fjax.compiler.errors import ArgumentError, StructureError
from fjax.export._container import MAX_NESTING, ExportFileError, Invalid, fixed, require, typed
from fjax.tree_util import PyTreeDef, tree_structure
from fjax.tree_util._registry import NAMED_TUPLE, container_of
from fjax.tree_util._structure import Node

_Class = TypeVar("_Class", bound=type)
_BUILT_IN = {NoneType: "none", tuple: "tuple", list: "list", dict: "dict", OrderedDict: "ordered_dict"}


class _Registration(NamedTuple):
    name: str
    write: Callable[[Any], bytes]
    read: Callable[[bytes], Any]
    build: Callable[[Any, Sequence[Any]], Any]


_registered: dict[type, _Registration] = {}


def register_pytree_node_serialization(
    nodetype: _Class,
    *,
    serialized_name: str,
    serialize_auxdata: Callable[[Any], bytes],
    deserialize_auxdata: Callable[[bytes], Any],
    from_children: Callable[[Any, Sequence[Any]], Any] | None = None,
) -> _Class:
    """Lets a class of pytree container be in an export's arguments and results. Call it before reading too.

    The two functions turn its static data into bytes and back. Those come from the file, so do not unpickle them.
    `from_children(data, children)` builds an instance, by default as the class was registered to.
    """
    for cls, known in _registered.items():
        if cls is nodetype or known.name == serialized_name:
            raise ArgumentError(
                f"Duplicate serialization registration: {cls.__name__} is already registered as {known.name!r}.",
                "Register each class once, under a name of its own.",
            )
    if not isinstance(serialized_name, str):
        raise ArgumentError(f"`serialized_name` cannot be {serialized_name!r:.80}.", "Pass a string.")

    def unflatten(data: Any, children: Sequence[Any]) -> Any:
        container = container_of(nodetype)  # It may have been made a container since.
        if container is None:
            raise StructureError(f"{nodetype.__name__} is not a pytree container.")
        return container.unflatten(data, tuple(children))

    build = from_children or unflatten
    _registered[nodetype] = _Registration(serialized_name, serialize_auxdata, deserialize_auxdata, build)
    return nodetype


def register_namedtuple_serialization(nodetype: _Class, *, serialized_name: str) -> _Class:
    """Lets a class of named tuple be in an export's arguments and results. Call it before reading too."""
    if not isinstance(nodetype, type) or container_of(nodetype) is not NAMED_TUPLE:
        raise ArgumentError(f"{nodetype!r:.80} is not a named tuple.", "Use `register_pytree_node_serialization`.")
    fields = json.dumps(nodetype._fields).encode()  # type: ignore[attr-defined]

    def read(written: bytes) -> type:
        if written != fields:
            raise StructureError(f"it was written with the fields {written!r:.200}, and now has {fields!r}.")
        return nodetype

    return register_pytree_node_serialization(
        nodetype, serialized_name=serialized_name, serialize_auxdata=lambda _: fields, deserialize_auxdata=read
    )


def write_tree(node: Node) -> Any:
    """null for a leaf, and otherwise [kind, details, children]."""
    if node is None:
        return None
    cls, data, below = node
    children = list(map(write_tree, below))
    if cls in (dict, OrderedDict) and not all(type(key) in (str, int) for key in data):
        raise StructureError(f"a file cannot hold the keys {list(data)!r:.80}.", "Use strings or integers as keys.")
    if cls in _BUILT_IN:
        return [_BUILT_IN[cls], None if data is None else list(data), children]
    if cls not in _registered:
        kind = "namedtuple" if container_of(cls) is NAMED_TUPLE else "pytree_node"
        raise StructureError(
            f"the arguments or results hold a container of the unregistered type {cls.__name__}.",
            f"Name it with `export.register_{kind}_serialization`, or use tuples, lists and dictionaries.",
        )
    written = _registered[cls].write(data)
    if not isinstance(written, bytes | bytearray):
        raise ArgumentError(f"`serialize_auxdata` of {cls.__name__} gave {written!r:.80}.", "It must return bytes.")
    return ["registered", [_registered[cls].name, written.hex()], children]


def count_leaves(node: Any, depth: int = 0) -> int:
    """Checks a written tree, without needing its classes."""
    if node is None:
        return 1
    require(depth < MAX_NESTING, f"a pytree is nested deeper than the limit of {MAX_NESTING}")
    kind, details, children = fixed(node, 3, "a container")
    typed(children, list, "a container's children")
    if kind in ("dict", "ordered_dict"):
        kinds = set(map(type, fixed(details, len(children), "a dictionary's keys")))
        require(kinds <= {str, int} and len(set(details)) == len(details), "keys must be distinct strings or integers")
        require(kind != "dict" or (len(kinds) < 2 and details == sorted(details)), "keys must be in order")
    elif kind == "registered":
        typed(fixed(details, 2, "a registered container")[0], str, "a container's name")
        try:
            bytes.fromhex(typed(details[1], str, "a container's data"))
        except ValueError:
            raise Invalid("a container's data is not hexadecimal") from None
    else:
        is_known = kind in ("tuple", "list") or (kind == "none" and not children)
        require(is_known and details is None, f"there is no container {node!r:.60}")
    return sum(count_leaves(child, depth + 1) for child in children)


def read_tree(node: Any) -> PyTreeDef:
    structure = tree_structure(_example(node))
    require(structure.num_leaves == count_leaves(node), "a registered container does not keep its children")
    return structure


def _example(node: Any) -> Any:
    if node is None:
        return 0.0
    kind, details, below = node
    children = list(map(_example, below))
    if kind != "registered":
        cls: Any = next(cls for cls, name in _BUILT_IN.items() if name == kind)
        return None if cls is NoneType else cls(children if details is None else zip(details, children))
    name, data = details
    known = next((each for each in _registered.values() if each.name == name), None)
    if known is None:
        raise ExportFileError(
            f"the export's arguments or results hold a container {name!r:.80}, and no class has that name here.",
            "Register it first, with `register_namedtuple_serialization` or `register_pytree_node_serialization`.",
        )
    try:
        return known.build(known.read(bytes.fromhex(data)), children)
    except Exception as error:  # The user's functions, on bytes from the file.
        raise ExportFileError(
            f"the export's container {name!r:.80} cannot be built: {getattr(error, 'problem', repr(error))}",
            "Register the class as it was when the file was written.",
        ) from error
