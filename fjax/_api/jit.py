"""`jit`, and the cache of traces behind it."""

import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Protocol, cast, runtime_checkable
from weakref import WeakKeyDictionary, WeakSet

from fjax._api import shortcut, statics
from fjax._api.arguments import (
    Flattened,
    Function,
    Names,
    argument_names,
    check_callable,
    check_not_deleted,
    name_of,
    parameter_name,
    to_arrays,
)
from fjax._api.devices import one_device, placed
from fjax._api.shapes import types_of
from fjax._api.shortcut import MISS, Shortcut
from fjax._api.stages import BACKENDS, Destination, Lowered, Traced
from fjax._api.statics import Selection, Static
from fjax.backends.devices import PLATFORMS
from fjax.backends.eager import forget_operations
from fjax.backends.executable import Executable, forget_gpu_programs, recordings
from fjax.compiler.array import Array
from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitive import Flags
from fjax.compiler.primitives.calls import Call
from fjax.compiler.sizing import Sizes, check_one_scope
from fjax.compiler.timing import timed
from fjax.compiler.tracebacks import hide_frames
from fjax.compiler.tracing import EAGER, Tracer, has_live_symbols, stage, state
from fjax.tree_util import PyTreeDef, tree_flatten, tree_leaves, tree_structure

if TYPE_CHECKING:
    from concurrent.futures import Future

    from fjax._api.dynamic import Dynamic
    from fjax.export._calling import Caller

_MOST_COMPILES = 8  # Before a warning. Training, evaluation and their last short batches make four to six.
_MAX_SIGNATURES = 2048  # Per function. Bounds the memory of one whose static argument is new at every call.
_ANYWHERE = Destination()

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Entry = tuple[Traced, Executable, list[Array], Shortcut]
_traces: WeakKeyDictionary[Function, dict[Hashable, Traced]] = WeakKeyDictionary()
_dispatchers: WeakSet["Dispatcher | Caller"] = WeakSet()


def _traces_of(function: Function) -> dict[Hashable, Traced]:
    """The traces that all wrappers of a function share, for as long as the function lives."""
    try:
        return _traces.setdefault(function, {})
    except TypeError:  # It has no hash or no weak references.
        return {}


def _checked(function: Function) -> Function:
    """Until `fjax.typing` has been imported, no function can declare a signature."""
    if "fjax.typing" not in sys.modules:
        return function
    from fjax._api.signatures import checked

    return checked(function)


def remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= _MAX_SIGNATURES:
        cache.pop(next(iter(cache)), None)
    cache[key] = value


@runtime_checkable
class Jitted(Protocol):
    """What `jit` returns."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def submit(self, *args: Any, **kwargs: Any) -> "Future[Any]":
        """Starts the call on another thread, and returns a future of its result or its error, which can be awaited.

        It sees the arguments and the settings as they are now, so NumPy arrays may be overwritten at once.
        """

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        """Traces the function for these arguments, which may be `ShapeDtypeStruct`s."""

    def trace(self, *args: Any, **kwargs: Any) -> Lowered:
        """The same as `lower`."""

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The results for these arguments, as `ShapeDtypeStruct`s."""

    def clear_cache(self) -> None:
        """Forgets every trace, so that the next call runs the Python function again."""


class Dispatcher:
    """Everything about a jitted call but its fast path, which is `recent`."""

    def __init__(
        self,
        function: Function,
        static: Selection,
        donated: Selection,
        destination: Destination = _ANYWHERE,
        dynamic: "Dynamic | None" = None,
    ) -> None:
        if both := [*(static.names & donated.names), *(static.numbers & donated.numbers)]:
            raise ArgumentError(f"the argument {both[0]!r} is both static and donated.", "Only arrays can be donated.")
        self.function, self.static, self.donated, self.destination = function, static, donated, destination
        self.where = f"jit of {name_of(function)}"
        self.traces = _traces_of(function)
        self.compiled: dict[Hashable, Entry] = {}
        self.recent: Shortcut = shortcut.always_miss
        self.dynamic, self.generalized = dynamic, dict[Hashable, tuple[Sequence[ArrayType], Sizes]]()
        self.compilations: set[Hashable] = set()  # The first few: see `note_compilation`.
        self.signatures: list[dict[str, str]] = []
        _dispatchers.add(self)

    def clear_cache(self) -> None:
        self.traces.clear()
        self.compiled.clear()
        self.compilations.clear()
        self.signatures.clear()
        self.recent = shortcut.always_miss

    def count_compilations(self) -> int:
        return len({key[:-1] for key in self.compiled})  # type: ignore[index]

    def mark_statics(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not self.static.numbers and not self.static.names:
            return args, kwargs
        return (
            tuple([self.mark(x, i) if self.static.has_position(i, len(args)) else x for i, x in enumerate(args)]),
            {name: self.mark(x, name) if name in self.static.names else x for name, x in kwargs.items()},
        )

    def mark(self, value: Any, place: int | str) -> Static:
        static = Static(value)
        if static.key is None:
            name = place if isinstance(place, str) else parameter_name(self.function, place)
            kind = "an array" if isinstance(value, Array) else f"a {type(value).__name__}"
            raise ArgumentError(
                f"the static argument `{name}` of {name_of(self.function)} must be hashable, and is {kind}.",
                "Pass a hashable value, such as a number or a tuple of them, or do not make this argument static.",
            )
        return static

    def trace(self, arguments: Arguments, structure: PyTreeDef, types: Sequence[ArrayType]) -> Traced:
        key = (structure, settings.x64, settings.modes, state.axes, *types)
        traced = self.traces.get(key)
        if traced is not None:
            return traced
        flat = Flattened(_checked(self.function), structure, self.where)
        names: Names = lambda: argument_names(self.function, *arguments)
        with timed("trace") if state.trace is EAGER else nullcontext():
            traced = Traced(*stage(flat, types, self.where, input_names=names), flat.result_structure)
        owners = {value.owner for value in traced.captured if isinstance(value, Tracer)}
        if all(owner.active for owner in owners):
            remember(self.traces, key, traced)
            for owner in owners:
                owner.cleanups += (functools.partial(self.traces.pop, key, None),)
        return traced

    def generalize(
        self, arguments: Arguments, structure: PyTreeDef, types: Sequence[ArrayType]
    ) -> tuple[Sequence[ArrayType], Sizes]:
        """The types to trace with, and the sizes of their symbols."""
        if self.dynamic is None:
            return types, ()
        if (found := self.generalized.get(key := (structure, *types))) is None:
            remember(self.generalized, key, found := self.dynamic.generalize(*arguments, types))
        return (types, ()) if has_live_symbols() else found  # Its own names could capture the caller's.

    def note_compilation(self, key: Hashable, arguments: Arguments, types: Sequence[ArrayType]) -> None:
        """Describing the arguments takes a while, so the first compile and those after the warning go without."""
        if key in self.compilations or (len(self.compilations) > _MOST_COMPILES and not settings.log_compiles):
            return
        self.compilations.add(key)
        if len(self.compilations) == 1 and not settings.log_compiles:
            return
        from fjax._api import recompiles

        self.signatures = [*self.signatures[-_MOST_COMPILES:], recompiles.signature(self.function, *arguments, types)]
        if settings.log_compiles:
            recompiles.log(self.where, types, self.signatures, is_first=len(self.compilations) == 1)
        if len(self.compilations) == _MOST_COMPILES:
            recompiles.warn(self.function, _MOST_COMPILES, self.signatures)

    def donation(self, traced: Traced, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flags:
        flags = [self.donated.has_position(i, len(args)) for i, x in enumerate(args) for _ in tree_leaves(x)]
        flags += [name in self.donated.names for name in sorted(kwargs) for _ in tree_leaves(kwargs[name])]
        # As in JAX, an argument whose memory no result could take stays usable.
        takers = Counter((type.size, type.dtype.itemsize) for type in traced.program.output_types)
        for position, type in enumerate(traced.program.input_types[len(traced.captured) :]):
            if flags[position]:  # To find where a NaN was made, the call may have to be run again.
                flags[position] = takers[type.size, type.dtype.itemsize] > 0 and not settings.modes.is_watching
                takers[type.size, type.dtype.itemsize] -= 1
        return (False,) * len(traced.captured) + tuple(flags)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], on_compiled: Callable[[], None] | None = None) -> Any:
        if settings.modes.disable_jit:
            return _checked(self.function)(*args, **kwargs)
        arguments = self.mark_statics(args, kwargs)
        leaves, structure = tree_flatten(arguments)
        names: Names = lambda: argument_names(self.function, *arguments)
        advice = "List the argument in `static_argnums` or `static_argnames`, or close over it."
        arrays = to_arrays(leaves, names, self.where, advice)
        check_not_deleted(arrays, names, self.where)
        if state.trace is not EAGER:
            types, sizes = self.generalize(arguments, structure, [array.type for array in arrays])
            traced, device = self.trace(arguments, structure, types), self.destination.pinned_device()
            operands = [*traced.captured, *(placed(x, device, self.where) for x in arrays)]
            return traced.result_structure.unflatten(Call(traced.program, sizes).bind(*operands))
        traced, executable, captured, fast = self.entry(arguments, structure, arrays, tuple(map(type, leaves)))
        is_watched = settings.modes.is_watching or recordings
        self.recent = shortcut.always_miss if is_watched else fast
        if on_compiled:
            on_compiled()
        result = traced.result_structure.unflatten(executable.call([*captured, *arrays]))
        if settings.modes.is_watching:
            from fjax._api.nonfinite import check_call

            check_call(executable, [*captured, *arrays], names, result, self.where)
        return result

    def entry(
        self, arguments: Arguments, structure: PyTreeDef, arrays: Sequence[Array], classes: tuple[type, ...]
    ) -> Entry:
        """All that a call outside any transform needs, which is made once. `classes` are those of the leaves."""
        types, sizes = self.generalize(arguments, structure, [array.type for array in arrays])
        traced = self.trace(arguments, structure, types)
        place = self.destination.place(arrays, self.where, lambda: argument_names(self.function, *arguments))
        key = (id(traced), classes, place, sizes)  # The entry holds `traced`, so no other trace can have its id.
        entry = self.compiled.get(key)
        if entry is None:
            self.note_compilation((id(traced), place), arguments, types)
            executable, captured = self.destination.compile(traced, self.donation(traced, *arguments), place, sizes)
            fast = shortcut.generate(executable, captured, structure, classes, traced.result_structure)
            remember(self.compiled, key, entry := (traced, executable, captured, fast))
        return entry

    def submit(self, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        from fjax._api.futures import submit

        def split() -> tuple[Arguments, list[Any]]:
            donated = [x for i, x in enumerate(args) if self.donated.has_position(i, len(args))]
            donated += [x for name, x in kwargs.items() if name in self.donated.names]
            return self.mark_statics(args, kwargs), tree_leaves(donated)

        return submit(self, split)

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        return self._lower(args, kwargs, keeps_sizes=False)

    def _lower(self, args: tuple[Any, ...], kwargs: dict[str, Any], keeps_sizes: bool) -> Lowered:
        args, kwargs = arguments = self.mark_statics(args, kwargs)
        leaves, structure = tree_flatten(arguments)
        types = types_of(leaves, lambda: argument_names(self.function, *arguments), self.where)
        check_one_scope(types, self.where)
        general, _ = self.generalize(arguments, structure, types)
        traced = self.trace(arguments, structure, types if keeps_sizes else general)
        dynamic_args = tuple(x for x in args if not isinstance(x, Static))
        dynamic = tree_structure((dynamic_args, {name: x for name, x in kwargs.items() if not isinstance(x, Static)}))
        destination = self.destination.following(leaves, self.where)
        return Lowered(traced, dynamic, self.donation(traced, *arguments), destination)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._lower(args, kwargs, keeps_sizes=True).out_info


def jit(
    fun: Function = MISS,
    /,
    *,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Iterable[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    device: Any = None,
    backend: str | None = None,
    inline: bool = False,
    keep_unused: bool = False,
    compiler_options: Any = None,
    dynamic: Any = None,
    constraints: Sequence[str] = (),
) -> Jitted:
    """Compiles a function of pytrees, once for each combination of argument types and static values.

    A static argument reaches the function as the Python value that it is, and must be hashable. A donated argument is
    deleted by the call, so that a result can take over its memory. It runs on the device that its arguments are
    committed to, or else on the default one. A `device`, a sharding, or the `backend` "cpu" or "cuda" overrides that:
    the arguments are copied there, and the results are committed. The `backend` "reference" computes with NumPy.
    Inside another `jit` the function becomes part of the outer computation, which decides on donation and placement.
    Annotations from `fjax.typing`, such as `Float[Array, "batch 784"]`, are checked.
    With `dynamic={"x": "batch, ..."}`, or a tuple of such shapes by position, it compiles once for every `batch`.
    `dynamic=True` does so for all the names in the annotations, and a set for some. `constraints` such as "batch <= 64"
    decide comparisons of those sizes, and are checked at each call.
    `inline`, `keep_unused` and `compiler_options` are hints. Without `fun`, this returns a decorator.
    """
    device = one_device((in_shardings, out_shardings, device), "jit")
    if backend is not None and backend not in BACKENDS:
        raise ArgumentError(f"there is no back end called {backend!r}.", f"Choose from {', '.join(BACKENDS)}.")
    if device is not None and PLATFORMS.get(backend or "", device.platform) != device.platform:
        raise ArgumentError(f"the back end {backend!r} cannot run on {device}.", "Pass only one of the two.")

    def decorate(function: Function) -> Jitted:
        check_callable(function, "jit")
        static = statics.select(function, "static", static_argnums, static_argnames)
        donated = statics.select(function, "donate", donate_argnums, donate_argnames)
        sizes = None
        if dynamic not in (None, False):
            from fjax._api.dynamic import Dynamic

            sizes = Dynamic(function, dynamic, constraints)
        elif constraints:
            raise ArgumentError("`constraints` are about symbolic sizes, and there are none.", "Pass `dynamic` too.")
        return wrap(Dispatcher(function, static, donated, Destination(backend, device), sizes))

    return cast(Jitted, decorate) if fun is MISS else decorate(fun)


def wrap(dispatcher: Dispatcher) -> Jitted:
    """A plain function, which Python calls faster than an object, and which binds as a method."""

    @functools.wraps(dispatcher.function, updated=["__dict__"] * inspect.isfunction(dispatcher.function))
    def jitted(*args: Any, **kwargs: Any) -> Any:
        try:
            result = dispatcher.recent(args, kwargs)
            return dispatcher.call(args, kwargs) if result is MISS else result
        except Exception as error:
            hide_frames(error)
            raise

    vars(jitted).update(lower=dispatcher.lower, eval_shape=dispatcher.eval_shape, clear_cache=dispatcher.clear_cache)
    vars(jitted).update(trace=dispatcher.lower, submit=dispatcher.submit, _cache_size=dispatcher.count_compilations)
    return cast(Jitted, jitted)


def forget_shortcuts() -> None:
    """Sends the next call of every jitted function the long way."""
    for dispatcher in list(_dispatchers):
        dispatcher.recent = shortcut.always_miss


def clear_caches() -> None:
    """Forgets the traces of every jitted function, so that each runs its Python code again at its next call."""
    for dispatcher in list(_dispatchers):
        dispatcher.clear_cache()
    _traces.clear()
    forget_operations()
    forget_gpu_programs()


def block_until_ready(x: Any) -> Any:
    """Waits for every array in a pytree, and returns the pytree."""
    for leaf in tree_leaves(x):
        if not isinstance(leaf, Tracer) and hasattr(leaf, "block_until_ready"):
            leaf.block_until_ready()
    return x
