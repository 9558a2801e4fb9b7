"""The convention that all layers follow. One method, `forward`, both declares a layer's arrays and uses them."""

from __future__ import annotations

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, dataclass_transform

import numpy as np

import fjax.numpy as fnp
import fjax.random as random
from fjax._api.shapes import eval_shape
from fjax._base.operands import ArrayLike, DTypeLike, ShapeLike, to_ints
from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError, FjaxError, ShapeError, StructureError
from fjax.compiler.primitives.elementwise import stop_gradient
from fjax.compiler.promotion import to_array
from fjax.layers._weights import Declared, Initializer, Path, Tree, draw, key_for, replaced, to_initializer
from fjax.tree_util import tree_flatten, tree_map

__all__ = ["Layer", "Scope"]


def _frozen(value: Any) -> Any:
    if isinstance(value, np.integer):  # Sizes would wrap round in a narrow or unsigned type.
        return int(value)
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value


def _refuse_assignment(layer: Layer, name: str, value: Any) -> NoReturn:
    raise dataclasses.FrozenInstanceError(
        f"{type(layer).__name__} is immutable, so `{name}` cannot be assigned. Annotate each setting in the class, as "
        "in `features: int`, and make inner layers in `forward`. To change a setting, make another layer."
    )


def _described(value: Any) -> str:
    return "an array" if hasattr(value, "shape") else f"a {type(value).__name__}"


@dataclass_transform(frozen_default=True)
class Layer:
    """An immutable, hashable description of a computation. `init(key, *inputs)` gives `(params, state)`, and
    `apply(params, state, *inputs, training=None, key=None)` gives `(output, state)`.

    To write one, subclass this, annotate its settings as in a dataclass (with no decorator), and define
    `forward(self, scope, x)`, which gets its arrays and runs other layers through the `Scope`.
    """

    _has_written_init = False  # Its own or an inherited one, which a generated one must not hide.

    def __init_subclass__(cls) -> None:
        cls._has_written_init |= "__init__" in vars(cls)
        dataclasses.dataclass(frozen=True, init=not cls._has_written_init)(cls)
        cls.__setattr__ = _refuse_assignment  # type: ignore[method-assign, assignment]
        if "training" in inspect.signature(cls.forward).parameters:  # It would keep its default in either mode.
            raise ArgumentError(
                f"{cls.__name__}.forward has a parameter `training`, which `apply` does not pass on.",
                "Remove it, and read `scope.training`.",
            )

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, _frozen(value))
            try:
                hash(getattr(self, name))
            except TypeError:
                raise ArgumentError(
                    f"the setting `{name}` of {type(self).__name__} is a {type(value).__name__}, which has no hash.",
                    "Settings are numbers, strings, tuples, functions and layers. Pass arrays to `apply`, "
                    "or make them first values with `nn.initializers.constant(array)`.",
                ) from None

    def forward(self, scope: Scope, /, *inputs: Any, **options: Any) -> Any:
        """The layer's output."""
        raise ArgumentError("the layer does not say what it computes.", "Define `forward(self, scope, x)`.")

    def accepts(self, option: str) -> bool:
        """Whether `Sequential` should pass this keyword on to the layer."""
        parameters = list(inspect.signature(self.forward).parameters.values())[2:]
        return any(each.name == option or each.kind is each.VAR_KEYWORD for each in parameters)

    def init(self, key: Any, /, *inputs: Any, **options: Any) -> tuple[Tree, Tree]:
        """The first parameters and state. Only the inputs' shapes and dtypes are read: the layer does not run."""
        if not inputs:
            raise ArgumentError("init needs a key and an example input.", "Write `layer.init(random.key(0), x)`.")
        random.clone(key)  # Refuses what is no key, even if nothing is drawn.
        trees = draw(key, trace_shapes(self, inputs, options).declared)
        return trees["params"], trees["state"]

    def apply(
        self, params: Tree, state: Tree, /, *inputs: Any, training: bool | None = None, key: Any = None, **options: Any
    ) -> tuple[Any, Tree]:
        """The output and the next state. Layers that train differently need `training`, and random ones a `key`."""
        if not (inputs and isinstance(params, Mapping) and isinstance(state, Mapping)):
            raise ArgumentError(
                f"{type(self).__name__}.apply needs a dict of parameters, a dict of state and an input, and got "
                f"{_described(params)}, {_described(state)} and {len(inputs)} more.",
                "Write `params, state = layer.init(key, x)`, and then `y, state = layer.apply(params, state, x)`.",
            )
        if not (training is None or isinstance(training, bool | np.bool_)):
            raise ArgumentError(
                f"`training` must be True or False, and is {training!r:.60}.",
                'Under `jit`, close over it or mark it with `static_argnames="training"`.',
            )
        run = Run({"params": params, "state": state}, training, key)
        return Scope(run, ())._enter(self, inputs, options), run.trees["state"]

    def __call__(self, *inputs: Any, **options: Any) -> NoReturn:
        raise ArgumentError(
            f"{type(self).__name__} holds no parameters, so it cannot be called.",
            'Write `y, state = layer.apply(params, state, x)`, or inside `forward`, `scope.apply("name", layer, x)`.',
        )


class Visit(NamedTuple):
    layer: Callable[..., Any]
    output: Any = None  # With types in place of arrays, under `trace_shapes`.


@dataclasses.dataclass
class Run:
    """What the scopes of one `init` or `apply` share. It does not outlast that call."""

    trees: dict[str, Tree]
    training: bool | None
    key: Any
    initializing: bool = False
    declared: dict[str, dict[Path, Declared]] = dataclasses.field(default_factory=lambda: {"params": {}, "state": {}})
    visits: dict[Path, Visit] = dataclasses.field(default_factory=dict)
    keys_drawn: Counter[Path] = dataclasses.field(default_factory=Counter)
    located: Exception | None = None  # The error that already names its innermost layer.


def trace_shapes(layer: Layer, inputs: tuple[Any, ...], options: dict[str, Any]) -> Run:
    """Abstract evaluation of a training pass, on types alone, to learn which arrays and layers it uses."""
    if type(inputs[0]) in (tuple, list) and all(type(size) is int or size is None for size in inputs[0]):
        raise ArgumentError(
            f"the example input {inputs[0]} is not an array.",
            "Pass a batch, or `fjax.ShapeDtypeStruct(shape, dtype)` with the batch axis in its shape.",
        )
    run = Run({}, training=True, key=None, initializing=True)
    # These two are for `apply` itself and never reach `forward`, so the same keywords serve both calls.
    options = {name: value for name, value in options.items() if name not in ("training", "key")}
    leaves, structure = tree_flatten((inputs, options))

    def forward(arrays: dict[int, Array]) -> None:
        run.key = random.key(0)
        Scope(run, ())._enter(layer, *structure.unflatten([arrays.get(*each) for each in enumerate(leaves)]))

    eval_shape(forward, {position: leaf for position, leaf in enumerate(leaves) if hasattr(leaf, "shape")})
    return run


def title(layer: Callable[..., Any]) -> str:
    function = getattr(layer, "func", layer)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def check_layer(layer: Any) -> None:
    if inspect.isclass(layer) and issubclass(layer, Layer):
        raise ArgumentError(f"{layer.__name__} is a class, and not yet a layer.", f"Write `{layer.__name__}(...)`.")
    if not callable(layer):
        raise ArgumentError(f"{layer!r:.60} is not a layer.", "Pass a layer, or a function such as `nn.relu`.")


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not name or "/" in name:
        raise ArgumentError(f"{name!r:.60} cannot be a name in a path.", 'Use a string with no "/" in it.')


class Scope:
    """A layer's view of one pass, which `forward` receives.

    `param(name, shape, init, dtype)` and `state(name, shape, init, dtype)` give its arrays, `update(name, value)` sets
    its next state, and `apply(name, layer, *inputs)` runs another layer; using a name again shares the parameters.
    `training` is the mode, `next_key()` gives a fresh key, and `initializing` is true during `init`. Call `update` and
    `next_key` outside the bodies of `scan` and `cond`, which are traced only once.
    """

    def __init__(self, run: Run, path: Path) -> None:
        self._run, self._path = run, path

    @property
    def initializing(self) -> bool:
        return self._run.initializing

    @property
    def training(self) -> bool:
        if self._run.training is None:
            raise ArgumentError(
                "it works differently in training and in evaluation, and was not told which this is.",
                "Pass `training=True` or `training=False` to `apply`.",
            )
        return bool(self._run.training)

    def next_key(self) -> Array:
        if self._run.key is None:
            raise ArgumentError(
                "it needs random numbers, and was given no key.",
                "Pass `key=` to `apply`, a new one for each step, such as `random.fold_in(key, step)`.",
            )
        self._run.keys_drawn[self._path] += 1
        return key_for(self._run.key, (*self._path, str(self._run.keys_drawn[self._path])))

    def param(
        self, name: str, shape: ShapeLike, init: Initializer = "glorot_uniform", dtype: DTypeLike = "float32"
    ) -> Array:
        return self._array("params", name, shape, init, dtype)

    def state(self, name: str, shape: ShapeLike, init: Initializer = "zeros", dtype: DTypeLike = "float32") -> Array:
        return self._array("state", name, shape, init, dtype)

    def update(self, name: str, value: ArrayLike) -> None:
        """Replaces a state that was declared. It keeps its dtype, so that a loop can carry it, and has no gradient."""
        path, new = (*self._path, name), to_array(value)
        if (declared := self._run.declared["state"].get(path)) is None:
            raise StructureError(f"it updates {name!r}, which it has not declared.", "Call `scope.state` first.")
        if new.shape != declared.shape:
            raise ShapeError(f"its state {name!r} of shape {declared.shape} cannot become {new.type}.", "Keep a shape.")
        if not self.initializing:
            new = stop_gradient(fnp.asarray(new, self._stored("state", path).dtype))
            self._run.trees["state"] = replaced(self._run.trees["state"], path, new)

    def apply(self, name: str, layer: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
        check_name(name)
        check_layer(layer)
        path = (*self._path, name)
        is_array = any(path in declared for declared in self._run.declared.values())
        if is_array or self._run.visits.get(path, Visit(layer)).layer != layer:
            raise _name_clash(name)
        return Scope(self._run, path)._enter(layer, inputs, options)

    def _enter(self, layer: Callable[..., Any], inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        run = self._run
        run.visits[self._path] = Visit(layer)
        try:
            output = layer.forward(self, *inputs, **options) if isinstance(layer, Layer) else layer(*inputs, **options)
        except Exception as error:
            if error is not run.located:
                run.located = error
                place = f"{'/'.join(self._path)} ({title(layer)})" if self._path else title(layer)
                if isinstance(error, FjaxError):
                    error.problem = f"in layer {place}: {error.problem}"
                else:
                    error.add_note(f"in layer {place}")
            raise
        if run.initializing:
            run.visits[self._path] = Visit(layer, tree_map(lambda leaf: getattr(leaf, "type", leaf), output))
        return output

    def _array(self, collection: str, name: str, shape: ShapeLike, init: Initializer, dtype: DTypeLike) -> Array:
        check_name(name)
        path = (*self._path, name)
        wanted = Declared(to_ints(shape, "a size"), dtypes.canonical(dtype), to_initializer(init))
        if path in self._run.visits:
            raise _name_clash(name)
        first = self._run.declared[collection].setdefault(path, wanted)
        array = fnp.zeros(first.shape, first.dtype) if self.initializing else self._stored(collection, path)
        if array.shape != wanted.shape:
            raise ShapeError(
                f"{'/'.join((collection, *path))} has the shape {array.shape}, and this input needs {wanted.shape}.",
                "An input needs the features of the example that `init` saw, and the arrays must be this model's.",
            )
        return array

    def _stored(self, collection: str, path: Path) -> Array:
        node: Any = self._run.trees[collection]
        for depth, name in enumerate(path):
            if not isinstance(node, Mapping) or name not in node:
                held = ", ".join(map(str, node)) if isinstance(node, Mapping) else _described(node)
                raise StructureError(
                    f"{'/'.join((collection, *path))} is missing: "
                    f"{'/'.join((collection, *path[:depth]))} holds {held or 'nothing'}.",
                    "Pass the parameters and then the state, as this model's `init` returned them.",
                )
            node = node[name]
        return to_array(node)


def _name_clash(name: str) -> StructureError:
    return StructureError(
        f"it gives the name {name!r} to two different things.",
        "Name each part differently. To share parameters, apply the same layer under the same name.",
    )
