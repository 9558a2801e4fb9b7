"""Between the leaves of a tree and the elements in a file: names, kinds, dtypes and devices."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from fjax._api.config.devices import to_device
from fjax._api.meshes.assembly import make_array_from_callback
from fjax._api.shapes import ShapedArray, ShapeDtypeStruct
from fjax.backends.cluster.global_arrays import Box, box_of, within
from fjax.backends.memory import placement
from fjax.backends.memory.devices import Place, defaults
from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete
from fjax.compiler.dtypes import DType
from fjax.compiler.ir import ArrayType
from fjax.compiler.symbolic.dims import static
from fjax.sharding._base import Index
from fjax.sharding._named import NamedSharding
from fjax.train.checkpoints import boxes
from fjax.train.checkpoints.errors import CheckpointError
from fjax.train.checkpoints.format import BIG_INT, Leaf, Parts, is_storable
from fjax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey


def _part(key: Any) -> str | int:
    if isinstance(key, DictKey | SequenceKey | GetAttrKey | FlattenedIndexKey):
        key = getattr(key, dataclasses.fields(key)[0].name)
    return int(key) if isinstance(key, int | np.integer) and not isinstance(key, bool) else str(key)


def parts_of(keys: tuple[Any, ...]) -> Parts:
    return tuple(map(_part, keys))


def name_of(parts: Parts) -> str:
    return "/".join(map(str, parts))


def shown(name: str) -> str:
    return "(the whole tree)" if not name else name if name.isprintable() else repr(name)


def add_named(leaves: dict[str, Leaf], leaf: Leaf) -> str:
    name = name_of(leaf.path)
    if name in leaves:
        raise CheckpointError(
            f"two leaves have the one path {name!r}: those at {list(leaves[name].path)} and {list(leaf.path)}.",
            "Give one of them another key.",
        )
    leaves[name] = leaf
    return name


def _number(value: Any) -> np.ndarray:
    return np.array(next(kind(value) for kind in dtypes.PYTHON_KINDS if isinstance(value, kind)))


def describe(path: Parts, value: Any) -> Leaf:
    """What a checkpoint records of an array, a number or a `ShapeDtypeStruct`."""
    if isinstance(value, Array | ShapeDtypeStruct | ShapedArray):
        kind, dtype = "weak_array" if value.weak_type else "array", np.dtype(value.dtype)
    elif isinstance(value, np.ndarray | np.generic) and not hasattr(value, "mask"):
        kind, dtype = "numpy" if isinstance(value, np.ndarray) else "numpy_scalar", value.dtype
    elif isinstance(value, int | float | complex):
        return Leaf(path, "python", _number(value).dtype, ())
    else:
        raise CheckpointError(
            f"{shown(name_of(path))} is of type {type(value).__name__}, which a checkpoint cannot hold.",
            "Leaves are fjax or NumPy arrays, numbers and None. Convert it, register its class as a pytree, or leave "
            "it out.",
        )
    dtype = dtype if dtype.isnative else dtype.newbyteorder()
    if not is_storable(dtype):
        raise CheckpointError(
            f"{shown(name_of(path))} has the dtype {dtype}, which a checkpoint cannot hold.",
            "Convert it to booleans or numbers of a usual width.",
        )
    return Leaf(path, kind, dtype, tuple(static(value.shape)))


def elements(value: Any) -> np.ndarray:
    """A leaf on the host. One on a GPU does not keep the copy, as it would if it were read in the usual way."""
    if not isinstance(value, Array):
        return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else _number(value)
    if isinstance(value, Concrete) and isinstance(data := value.data, placement.Remote):
        return data.read(value.type)
    return value.known_value("array")


def dtype_name(leaf: Leaf) -> str:
    if leaf.kind == "python":
        return "Python " + {"b": "bool", "i": "int", "f": "float", "c": "complex"}[family_of(leaf.dtype)]
    special: Mapping[DType, str] = {dtypes.KEY: "key", dtypes.FLOAT0: "float0"}
    return special.get(leaf.dtype, leaf.dtype.name)


def type_text(leaf: Leaf) -> str:
    return dtype_name(leaf) + ("" if leaf.kind == "python" else f" {leaf.shape}")


def family_of(dtype: DType) -> str:
    """b(ool), i(nteger), f(loat) or c(omplex), and nothing for what is not a number."""
    dtype = dtypes.widened(dtype)
    return "f" if "float" in dtype.name else {"b": "b", "i": "i", "u": "i", "O": "i", "c": "c"}.get(dtype.kind, "")


def can_cast(saved: DType, wanted: DType) -> bool:
    return bool(family_of(saved) and family_of(wanted)) and (family_of(saved) != "c" or family_of(wanted) == "c")


def dtype_fits(saved: Leaf, wanted: Leaf) -> bool:
    """A Python number has no width. An int goes with any integer dtype, and a float with a weak one, as in `jit`."""
    if saved.dtype == wanted.dtype:
        return True
    is_number = saved.kind == "python" and (wanted.kind == "weak_array" or family_of(saved.dtype) == "i")
    return (is_number or wanted.kind == "python") and family_of(saved.dtype) == family_of(wanted.dtype)


def converted(value: np.ndarray, wanted: Leaf) -> np.ndarray | None:
    """The elements in the wanted dtype, or None if that would do more to any of them than round a float."""
    family = family_of(wanted.dtype)
    if value.dtype == wanted.dtype or (wanted.kind == "python" and family == family_of(value.dtype)):
        return value
    try:
        with np.errstate(all="ignore"):
            result = value.astype(wanted.dtype)
            if family in "bi":
                return result if np.array_equal(result, value) else None
            was_finite = value.dtype == BIG_INT or np.isfinite(value)
            return result if np.all(np.isfinite(result) == was_finite) else None
    except (OverflowError, ValueError):
        return None


def as_saved(value: np.ndarray, saved: Leaf) -> Any:
    """The kind of leaf that was saved, except that what fjax would narrow, or cannot hold, stays with NumPy."""
    if saved.kind == "python":
        return value.item()
    if saved.kind == "numpy_scalar":
        return value[()]
    if saved.kind == "numpy" or value.dtype == BIG_INT or dtypes.canonical(value.dtype) != value.dtype:
        return value
    return placement.hold(value, ArrayType(value.shape, value.dtype, saved.kind == "weak_array"), defaults().place)


def as_wanted(value: np.ndarray, saved: Leaf, wanted: Leaf, like: Any) -> Any:
    """The kind of leaf that `like` is, on its devices. `value` is what this process needs of it."""
    if not isinstance(like, Array | ShapeDtypeStruct | ShapedArray):
        return as_saved(value, wanted)
    # With x64 off, the next operation would narrow an fjax array of 64 bits unchecked.
    is_too_wide = not isinstance(like, Array) and dtypes.canonical(value.dtype) != value.dtype
    if is_too_wide or value.dtype == BIG_INT:
        return value
    # A step can change a leaf's weakness, so it is the saved one that makes the next step the same.
    is_as_saved = saved.kind != "python" and saved.dtype == value.dtype
    type = ArrayType(wanted.shape, value.dtype, (saved if is_as_saved else wanted).kind == "weak_array")
    if sharding := boxes.sharding_of(like):
        return laid_out(value, type, sharding, boxes.needed(like))
    place = placement.place_of(like) if isinstance(like, Array) else defaults().place
    if isinstance(like, ShapeDtypeStruct) and not isinstance(like.sharding, NamedSharding | None):
        place = Place(to_device(like.sharding, "restore_checkpoint"), True)
    return placement.hold(value, type, place)


def laid_out(value: np.ndarray, type: ArrayType, sharding: NamedSharding, held: Box | None = None) -> Array:
    """An array on a mesh, from all its elements or a box of them, which no user can write to. Nothing is sent."""
    shape = static(type.shape)
    held = tuple(map(range, shape)) if held is None else held

    def piece(index: Index) -> Array:
        own = value[within(box_of(index, type), held)]
        return Concrete(own, type.with_shape(own.shape))

    return make_array_from_callback(shape, sharding, piece)
