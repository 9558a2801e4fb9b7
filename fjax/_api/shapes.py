"""Arrays known by their types alone."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from inspect import isfunction
from typing import Any, Self

import numpy as np

from fjax._api.arguments import Flattened, Function, Names, argument_names, check_callable, name_of, to_arrays
from fjax._api.config.devices import is_one_device
from fjax.backends.memory.placement import meshes
from fjax.compiler import dtypes
from fjax.compiler.array import Array, committed_place
from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError, ShapeError, UnsupportedError
from fjax.compiler.ir import ArrayType, Program
from fjax.compiler.primitives.views import Uninitialized
from fjax.compiler.symbolic.dims import Dim, Polynomial, product
from fjax.compiler.tracebacks import boundary
from fjax.compiler.tracing import FlatFunction, trace_program
from fjax.tree_util import tree_flatten, tree_map


class _Described:
    """A shape, a dtype, and whether that is weak."""

    __slots__ = ("_sharding", "dtype", "shape", "weak_type")
    shape: tuple[Dim, ...]
    dtype: Any
    weak_type: bool
    _sharding: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError("an array with no axes has no length.", "Use its `size`.")
        return self.shape[0]  # type: ignore[return-value]

    def update(self, **changes: Any) -> Self:
        """A copy with another `shape`, `dtype`, `weak_type` or `sharding`."""
        fields = {"shape": self.shape, "dtype": self.dtype, "weak_type": self.weak_type, "sharding": self._sharding}
        return type(self)(**fields | changes)

    def _fields(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.weak_type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Described) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())


def _shown_dtype(dtype: Any) -> Any:
    return dtypes.SHOWN_KEY if (found := np.dtype(dtype)) == dtypes.KEY else found


class ShapeDtypeStruct(_Described):
    """Stands for any array of this shape and dtype, in `eval_shape` and `jit(f).lower`."""

    __slots__ = ()

    is_ref = False
    manual_axis_type = None

    def __init__(
        self,
        shape: Iterable[Dim],
        dtype: Any,
        *,
        sharding: Any = None,
        weak_type: bool = False,
        manual_axis_type: Any = None,
        is_ref: bool = False,
    ) -> None:
        """`manual_axis_type` is a hint, since `shard_map` finds out what varies."""
        if dtype is None:
            raise ArgumentError("a ShapeDtypeStruct needs a dtype, and got None.", "Pass one, such as `jnp.float32`.")
        if is_ref:
            raise UnsupportedError("fjax does not support mutable references.", "Leave out `is_ref`.")
        self.shape, self.dtype, self.weak_type = tuple(shape), _shown_dtype(dtype), weak_type
        if not (sharding is None or is_one_device(sharding)):
            from fjax._api.meshes.constraints import described

            sharding = described(sharding)
        self._sharding = sharding

    @classmethod
    def like(cls, x: Any) -> "ShapeDtypeStruct":
        """The description of an array, with its sharding if it is committed to one."""
        aval = typeof(x)
        sharding = x.sharding if isinstance(x, ShapeDtypeStruct) or committed_place(x) else None
        return cls(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)

    @property
    def sharding(self) -> Any:
        """Where the array is, or None."""
        return getattr(self._sharding, "sharding", self._sharding)

    @property
    def format(self) -> Any:
        """Its sharding, and the layout that came with that, if any."""
        from fjax.sharding._layout import Format

        return self._sharding if isinstance(self._sharding, Format) else Format(None, self._sharding)

    def __repr__(self) -> str:
        rest = ("" if self.sharding is None else f", sharding={self.sharding}") + ", weak_type=True" * self.weak_type
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={self.dtype.name}{rest})"


class ShapedArray(_Described):
    """An abstract value: what `typeof` gives."""

    __slots__ = ("_varying",)
    _varying: frozenset[Hashable] | None  # If that is known.

    def __init__(
        self,
        shape: Iterable[Dim],
        dtype: Any,
        weak_type: bool = False,
        *,
        sharding: Any = None,
        manual_axis_type: Any = None,
        memory_space: Any = None,
    ) -> None:
        """`memory_space` is a hint."""
        self.shape, self.dtype, self.weak_type, self._sharding = tuple(shape), _shown_dtype(dtype), weak_type, sharding
        self._varying = getattr(manual_axis_type, "varying", None)

    def update(self, **changes: Any) -> Self:
        """A copy with another `shape`, `dtype`, `weak_type`, `sharding` or `manual_axis_type`."""
        copy = super().update(**changes)
        copy._varying = copy._varying if "manual_axis_type" in changes else self._varying
        return copy

    @property
    def sharding(self) -> Any:
        """How it is split over the explicit axes of an abstract mesh, which is empty for an array on one device."""
        from fjax._api.meshes.constraints import in_type

        return in_type(self._sharding, self.ndim)

    @property
    def manual_axis_type(self) -> Any:
        """The axes along which it varies, inside a `shard_map` that checks them."""
        from fjax.sharding._named import ManualAxisType

        if self._varying is None and settings().checked_axes:
            raise UnsupportedError(
                f"fjax does not know yet along which axes this {self} varies.",
                'Ask about an array that it comes from. `lax.pcast(x, axis, to="varying")` accepts one that varies.',
            )
        return ManualAxisType(varying=self._varying or frozenset())

    mat = manual_axis_type

    def update_weak_type(self, weak_type: bool) -> "ShapedArray":
        return self.update(weak_type=weak_type)

    def to_tangent_aval(self) -> "ShapedArray":
        """The type of its tangents, which is float0 for integers and booleans."""
        return self if self.dtype in dtypes.INEXACT else self.update(dtype=dtypes.FLOAT0, weak_type=False)

    to_ct_aval = to_tangent_aval

    def strip_weak_type(self) -> "ShapedArray":
        return self.update(weak_type=False)

    def str_short(self, short_dtypes: bool = False) -> str:
        name = "key<fry>" if self.dtype == dtypes.KEY else (self.dtype.names or [self.dtype.name])[0]  # As for float0.
        name = dtypes.short_name(self.dtype) if short_dtypes and self.dtype != dtypes.KEY else name
        splits = self.sharding._splits(self.ndim) if self._sharding else [()] * self.ndim
        over = lambda axes: f"@({','.join(map(str, axes))})" if len(axes) > 1 else f"@{axes[0]}" if axes else ""
        return f"{name}[{','.join(f'{size}{over(axes)}' for size, axes in zip(self.shape, splits))}]"

    def __repr__(self) -> str:
        return f"ShapedArray({self.str_short()}{', weak_type=True' * self.weak_type})"

    def __str__(self) -> str:
        return "~" * self.weak_type + self.str_short()


def aval_of(type: ArrayType) -> ShapedArray:
    return ShapedArray(type.shape, type.dtype, type.weak)


def typeof(x: Any, /) -> ShapedArray:
    """The shape, dtype and weakness of an array, a number or a `ShapeDtypeStruct`."""
    type = x.type if isinstance(x, Array) else types_of([x], lambda: ["`x`"], "typeof")[0]
    aval = ShapedArray(type.shape, type.dtype, type.weak, sharding=mesh_shardings([x])[0] if meshes else None)
    if meshes and (now := settings()).checked_axes and not isinstance(x, _Described):
        from fjax.compiler.primitives.variance import variance_of

        mapped = {*dict(now.checked_axes), *getattr(now.abstract_mesh, "manual_axes", ())}  # And not those of `vmap`.
        aval._varying = (found := variance_of(x)) and found & mapped
    return aval


def mesh_shardings(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """The sharding of each leaf that is on a mesh, and None for the others. It is empty if there is no mesh."""
    if not meshes:
        return ()
    from fjax._api.meshes.staging import shardings_of

    return shardings_of(leaves)


def describe(types: Iterable[ArrayType]) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct(type.shape, type.dtype, weak_type=type.weak) for type in types]


def describe_results(program: Program, shardings: Sequence[Any], on_devices: bool = False) -> list[ShapeDtypeStruct]:
    """With the shardings that follow from those of its inputs: in full, or only as far as types hold them.

    A split over several ranks is kept, so that what is restored into the description is not whole on each.
    """
    results = describe(program.output_types)
    if not meshes:
        return results
    from fjax._api.meshes.constraints import in_type
    from fjax._api.meshes.staging import of_results

    found = of_results(program, shardings)
    if not on_devices:
        typed = lambda x, y: in_type(y, x.ndim) if y and y.mesh.explicit_axes else None
        is_split = lambda y: y and y._spans_ranks and not y.is_fully_replicated
        found = [y if is_split(y) and not y.mesh.explicit_axes else typed(x, y) for x, y in zip(results, found)]
    return [x.update(sharding=sharding) for x, sharding in zip(results, found)]


def with_typed_shardings(
    function: FlatFunction, leaves: Sequence[Any], stacks: Sequence[Array] = ()
) -> tuple[FlatFunction, tuple[Any, ...]]:
    """The function, for tracing with inputs whose types say how the leaves lie on a mesh; and that, as a key.

    Rows of the `stacks` follow the leaves.
    """
    if not meshes:
        return function, ()
    from fjax._api.meshes.staging import declaring, in_types, row_shardings, variances_of

    shardings, variances = (*in_types(leaves), *row_shardings(stacks)), variances_of([*leaves, *stacks])
    if not any(shardings) and not variances:
        return function, ()
    return declaring(function, shardings, variances), (*shardings, *variances)


def retyping(originals: Sequence[Any]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Gives later values, such as tangents, what the types of these say about a mesh. They may be None."""
    if not meshes:
        return _as_they_are
    from fjax._api.meshes.staging import in_types, retyped, variances_of

    shardings, variances = in_types(originals), variances_of(originals)
    return partial(retyped, shardings, variances) if any(shardings) or variances else _as_they_are


def _as_they_are(values: Sequence[Any]) -> Sequence[Any]:
    return values


def types_of(leaves: Sequence[Any], names: Names, where: str) -> list[ArrayType]:
    """The types of arrays, of numbers, and of anything else that has a shape and a dtype."""

    def type_of(position: int, leaf: Any) -> ArrayType:
        if not isinstance(leaf, Array) and hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
            if not all(type(n) is Polynomial or (isinstance(n, int | np.integer) and n >= 0) for n in leaf.shape):
                raise ShapeError(
                    f"{names()[position]} of {where} cannot have the shape {leaf.shape}.",
                    'Use whole numbers, or name the sizes that vary, as in `export.symbolic_shape("batch, 784")`.',
                )
            return ArrayType(leaf.shape, dtypes.canonical(leaf.dtype), getattr(leaf, "weak_type", False))
        return to_arrays([leaf], lambda: names()[position:], where)[0].type

    return [type_of(position, leaf) for position, leaf in enumerate(leaves)]


@boundary
def eval_shape(fun: Function, /, *args: Any, **kwargs: Any) -> Any:
    """What `fun(*args, **kwargs)` would return, as `ShapeDtypeStruct`s, without computing anything."""
    check_callable(fun, "eval_shape")
    owner = getattr(getattr(fun, "eval_shape", None), "__self__", None)
    if isfunction(fun) and getattr(owner, "function", None) is getattr(fun, "__wrapped__", fun):
        return fun.eval_shape(*args, **kwargs)  # type: ignore[attr-defined]  # Jitted, so its static arguments stay so.
    where, names = f"eval_shape of {name_of(fun)}", lambda: argument_names(fun, args, kwargs)
    leaves, structure = tree_flatten((args, kwargs))

    def with_arrays(*args: Any, **kwargs: Any) -> Any:
        """The function may itself return descriptions of arrays."""
        stand_in = lambda x: Uninitialized(types_of([x], lambda: ["a result"], where)[0])()
        return tree_map(lambda x: stand_in(x) if isinstance(x, _Described) else x, fun(*args, **kwargs))

    flat = Flattened(with_arrays, structure, where)
    function, _ = with_typed_shardings(flat, leaves)
    program, captured = trace_program(function, types_of(leaves, names, where), where, input_names=names)
    return flat.result_structure.unflatten(describe_results(program, mesh_shardings([*captured, *leaves])))
