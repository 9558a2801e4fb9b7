"""A jitted function for fixed argument types: traced (`Lowered`), and then compiled (`Compiled`)."""

import importlib
from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

from fjax._api.arguments import Names, leaf_names, to_arrays
from fjax._api.config.devices import to_device
from fjax._api.jit.fast_path import execute
from fjax._api.shapes import ShapeDtypeStruct, describe_results, mesh_shardings
from fjax.backends.backend import Backend, Executable, announced, find_backend, stage_text
from fjax.backends.cache import Recent
from fjax.backends.memory import placement
from fjax.backends.memory.devices import Device, Place, defaults
from fjax.compiler.array import Array, committed_place
from fjax.compiler.errors import ArgumentError, PlacementError
from fjax.compiler.ir import ArrayType, Program
from fjax.compiler.primitive import Flags
from fjax.compiler.primitives.calls import Call
from fjax.compiler.symbolic import guards
from fjax.compiler.symbolic.guards import Guards
from fjax.compiler.symbolic.ranges import check_ranges
from fjax.compiler.symbolic.sizing import Sizes, check_solvable, solve, symbols_of
from fjax.compiler.tracebacks import boundary
from fjax.compiler.tracing import EAGER, concrete, state
from fjax.sharding import SingleDeviceSharding
from fjax.tree_util import PyTreeDef, tree_flatten, tree_leaves, tree_map
from fjax.tree_util._structure import check_same_structure

if TYPE_CHECKING:
    from concurrent.futures import Future


class Traced(NamedTuple):
    """One trace of a function. The program takes what the function closed over, and then the arguments' leaves."""

    program: Program
    captured: list[Array]
    result_structure: PyTreeDef
    guards: Guards = ()


class Destination(NamedTuple):
    """What `jit` was told about where to run. A GPU is looked for only when something is to be compiled for it."""

    backend: str | None = None
    device: Device | None = None

    def backend_for(self, device: Device | None = None) -> Backend:
        """The one that was named, or else that of the device."""
        return (
            find_backend(self.backend) if self.backend else (device or self.device or defaults().place.device).backend
        )

    @property
    def is_pinned(self) -> bool:
        return self.device is not None or bool(self.backend and find_backend(self.backend).platform)

    def pinned_device(self) -> Device | None:
        return self.device or (self.backend_for().devices()[0] if self.is_pinned else None)

    def place(self, arguments: Sequence[Array], where: str, names: Names | None = None) -> Place:
        device = self.pinned_device()
        if device is None:
            return placement.common_place(arguments, where, names)
        if placement.spanning_meshes and self.device is None:  # A back end alone leaves arrays on its meshes.
            for place in filter(None, map(committed_place, arguments)):
                if place.is_global and place.device.backend is device.backend:
                    return placement.unsplit(place)
        return Place(device, True)

    def following(self, leaves: Sequence[Any], where: str) -> "Destination":
        """Pinned to the device of the arguments of `lower`, if they name one."""
        if self.is_pinned or any(each and each._spans_ranks for each in mesh_shardings(leaves)):
            return self
        given = [x.sharding for x in leaves if type(x) is ShapeDtypeStruct]
        named = [
            to_device(each, where) for each in given if each and getattr(each, "memory_kind", "device")
        ]  # Not abstract.
        found = list(dict.fromkeys([*named, *(place.device for place in map(committed_place, leaves) if place)]))
        if len(found) > 1:
            raise PlacementError(
                f"{where} received incompatible devices: {' and '.join(map(str, found))}.",
                "Move the arguments to one of them with `fjax.device_put(x, device)`.",
            )
        return self._replace(device=found[0]) if found else self

    def mesh_for(self, traced: Traced, place: Place) -> Any:
        """The mesh of several processes or GPUs that a function runs on, if any, when its arguments lead to `place`."""
        if not placement.spanning_meshes or self.device is not None:
            return None
        from fjax.backends.cluster.partitioned import is_per_process, mesh_in

        places = (place, *filter(None, map(committed_place, traced.captured)))
        mesh = mesh_in(traced.program) or next((each.sharding.mesh for each in places if each.is_global), None)
        if mesh is None or is_per_process(Call(traced.program)):
            return None
        return mesh if self.backend_for(device := mesh._first_device()).is_host is device.backend.is_host else None

    def compile(
        self, traced: Traced, donated: Flags, place: Place, sizes: Sizes = (), shardings: Sequence[Any] = ()
    ) -> tuple[Executable, list[Array]]:
        """The program, and its first arguments: what the function closed over, brought to its device once.

        As in JAX, those have no say in where it runs. `shardings` are those of the other arguments, if there is a mesh.
        """
        if stray := set(symbols_of(traced.program)).difference(dict(sizes)):
            check_solvable(traced.program.input_types, "a jitted function", stray)
        shardings = shardings or [None] * (len(donated) - len(traced.captured))
        if mesh := self.mesh_for(traced, place):
            from fjax.backends.cluster.partitioned import PartitionedExecutable

            given = [*mesh_shardings(traced.captured), *shardings]
            compile = self.backend_for(mesh._first_device()).compile
            spread = PartitionedExecutable(traced.program, donated, mesh, given, sizes, compile)
            return spread, [spread.resident(position, concrete(x)) for position, x in enumerate(traced.captured)]
        place = Place(place.device, False) if place.is_global else place
        backend = announced(self.backend_for(place.device))
        compiled = backend.compile(traced.program, donated, place, self.is_pinned, sizes)
        if placement.meshes:
            from fjax._api.meshes.staging import labelling

            compiled = labelling(compiled, traced.captured, shardings)
        nearby = Place(place.device, False)
        return compiled, [placement.moved(concrete(x), nearby) for x in traced.captured]


def closed_jaxpr(traced: Traced) -> Any:
    """The trace as a `ClosedJaxpr`. That view lies in a higher layer, which is loaded only now."""
    return importlib.import_module("fjax._extend.jaxprs.core").ClosedJaxpr.of(traced.program, traced.captured)


class Lowered:
    """A function traced for one signature, whose every stage can be read."""

    def __init__(
        self,
        traced: Traced,
        in_tree: PyTreeDef,
        donated: Flags,
        destination: Destination,
        shardings: Sequence[Any] = (),
    ) -> None:
        self._traced, self._donated, self._destination = traced, donated, destination
        self._shardings = shardings  # Of the arguments, if there is a mesh.
        self.in_tree, self.out_tree = in_tree, traced.result_structure

    @property
    def out_info(self) -> Any:
        """The results, as `ShapeDtypeStruct`s."""
        return self.out_tree.unflatten(describe_results(*self._on_mesh(), on_devices=True))

    @property
    def jaxpr(self) -> Any:
        """The program, as `make_jaxpr` gives it."""
        return closed_jaxpr(self._traced)

    def lower(self) -> "Lowered":
        """Itself: `jit(f).trace` and `jit(f).lower` are one stage."""
        return self

    def as_text(self, stage: str = "ir") -> str:
        """The program at one stage of the compiler: "ir", "optimized", "loops", "llvm", "asm" or "cuda".

        "optimized" and "loops" are for the platform that the function would run on. No stage needs a GPU. On a mesh of
        several processes or GPUs, they show what each runs, with its messages. "partitioned" is what each device of any
        mesh would run if it had memory of its own.
        """
        if stage == "partitioned":
            from fjax._api.meshes.staging import device_program

            return stage_text(find_backend("cpu"), device_program(*self._on_mesh()), self._donated, "optimized")
        return stage_text(self._backend(), self._own_program(), self._donated, stage)

    def _spanning_place(self) -> Place | None:
        return next((each._place() for each in self._shardings if each and each._spans_ranks), None)

    def _on_mesh(self) -> tuple[Program, tuple[Any, ...]]:
        shardings = (*mesh_shardings(self._traced.captured), *self._shardings)
        return self._traced.program, shardings or (None,) * len(self._donated)

    def _partitioning(self) -> Any:
        """How it runs on several processes or GPUs, if it does. With symbolic sizes, that depends on the call."""
        if not placement.spanning_meshes:
            return None
        otherwise = defaults().home if self._destination.is_pinned else defaults().place  # No GPU is looked for.
        mesh = self._destination.mesh_for(self._traced, self._spanning_place() or otherwise)
        if not mesh or symbols_of(self._traced.program):
            return None
        from fjax.backends.cluster.partitioned import partitioning

        program, shardings = self._on_mesh()
        return partitioning(program, mesh, shardings, ())

    def _own_program(self) -> Program:
        return plan.program if (plan := self._partitioning()) else self._traced.program

    def _backend(self) -> Backend:
        return self._destination.backend_for((plan := self._partitioning()) and plan.ranks.local[0][1])

    def cost_analysis(self) -> dict[str, float]:
        """Estimates of "flops" and "bytes accessed". A loop's body counts once."""
        from fjax._api.jit import costs

        return costs.estimate_costs(self._own_program())

    def compile(self, compiler_options: Any = None) -> "Compiled":
        """Compiles now, instead of at the first call. `compiler_options` is a hint."""
        return Compiled(self)


class Compiled:
    """A compiled function. It takes arguments of the types that it was lowered for, without the static ones."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered, self._traced = lowered, lowered._traced
        self._types = self._traced.program.input_types[len(self._traced.captured) :]
        self._place = lowered._spanning_place() or lowered._destination.place([], "a compiled function")
        self._backend = lowered._destination.backend_for(self._place.device)
        self._by_types = Recent[tuple[Executable, list[Array]]](256)
        if symbols := symbols_of(self._traced.program):
            check_solvable(self._types, "a compiled function", symbols)
            if not lowered._destination.mesh_for(self._traced, self._place):
                self._backend.prepare(self._traced.program, lowered._donated, self._place)
        self._fixed = None if symbols else self._compile(())
        self.in_tree, self.out_tree = lowered.in_tree, lowered.out_tree

    def _compile(self, sizes: Sizes) -> tuple[Executable, list[Array]]:
        lowered = self._lowered
        return lowered._destination.compile(self._traced, lowered._donated, self._place, sizes, lowered._shardings)

    @property
    def input_shardings(self) -> Any:
        """Those of (args, kwargs)."""
        given = self._lowered._shardings or [None] * len(self._types)
        if plan := self._lowered._partitioning():
            given = plan.arguments[len(self._traced.captured) :]
        return self.in_tree.unflatten([each or SingleDeviceSharding(self._place.device) for each in given])

    @property
    def output_shardings(self) -> Any:
        """Those of the results."""
        return tree_map(lambda x: x.sharding or SingleDeviceSharding(self._place.device), self._lowered.out_info)

    def _compile_for(self, types: Sequence[ArrayType], names: Names) -> tuple[Executable, list[Array]]:
        found = solve(self._types, types, names, where := "a compiled function")
        guards.check(self._traced.guards, found, where)
        check_ranges(self._traced.program, sizes := tuple(sorted(found.items())), where)
        return self._compile(sizes)

    def as_text(self, stage: str = "optimized") -> str:
        """As `Lowered.as_text`."""
        return self._lowered.as_text(stage)

    def cost_analysis(self) -> dict[str, float]:
        """As `Lowered.cost_analysis`."""
        return self._lowered.cost_analysis()

    def memory_analysis(self) -> Any:
        """The bytes of the arguments, the results and the temporaries of a call, in its device's memory."""
        from fjax._api.jit import costs

        return costs.measure_memory(self._backend.lower(self._lowered._own_program(), self._lowered._donated))

    def submit(self, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        """As `Jitted.submit`."""
        from fjax._api.jit.futures import Ready, submit

        flags = self._lowered._donated[len(self._traced.captured) :]
        return submit(Ready(self), lambda: ((args, kwargs), [*compress(tree_leaves((args, kwargs)), flags)]))

    @boundary
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if state.trace is not EAGER:
            raise ArgumentError("a compiled function cannot be called inside a transform.", "Call the jitted function.")
        advice = "Pass arguments like those given to `lower`, without the static ones, or lower it again."
        leaves, structure = tree_flatten((args, kwargs))
        if structure != self.in_tree:
            expected = self.in_tree.unflatten(self._types)
            check_same_structure(expected, (args, kwargs), "the compiled (args, kwargs)", "this call", advice)
        names: Names = lambda: leaf_names(args, "args") + leaf_names(kwargs, "kwargs")
        arrays = to_arrays(leaves, names, "a compiled function")
        types = tuple(array.type for array in arrays)
        compiled, captured = self._fixed or self._by_types.get(types, lambda: self._compile_for(types, names))
        for position, (array, type) in enumerate(zip(arrays, compiled.inputs[len(captured) :])):
            if not array.type.matches(type):
                raise ArgumentError(f"{names()[position]} is {array.type}, and was compiled as {type}.", advice)
            if (place := committed_place(array)) and place.device is not (device := compiled.place.device):
                raise PlacementError(
                    f"{names()[position]} is committed to {place.device}, and the function was compiled for {device}.",
                    "Move it with `fjax.device_put(x, device)`, or lower the function again with this argument.",
                )
        return execute(compiled, [*captured, *arrays], self.out_tree, names, "a compiled function")
