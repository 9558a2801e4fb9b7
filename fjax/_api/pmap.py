"""`pmap`, which is SPMD: one slice for each device, along a named axis that spans the processes of a job.

It is a `ShardMap` whose arguments and results are this process's own. Several GPUs hold them as a mesh.
"""

import functools
import threading
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fjax._api.arguments import Arguments, Function, Names, check_callable, name_of, positions
from fjax._api.config.devices import local_device_count, named_devices
from fjax._api.jit import statics
from fjax._api.jit.dispatch import Dispatcher
from fjax._api.jit.fast_path import Entry
from fjax._api.jit.recompiles import trace_key
from fjax._api.jit.stages import Destination
from fjax._api.jit.transform import Jitted, wrap
from fjax._api.vmap import map_axis
from fjax.backends.backend import backend_names, find_backend
from fjax.backends.cluster.topology import topology
from fjax.backends.memory.devices import PLATFORMS, Device, RemoteDevice, defaults, devices_of
from fjax.backends.memory.placement import place_of, platform_of
from fjax.compiler.array import Array
from fjax.compiler.digest import outline
from fjax.compiler.errors import ArgumentError, ShapeError, UnsupportedError, user_source
from fjax.compiler.ir import Equation, Program, all_equations
from fjax.compiler.lists import chosen, merge, others
from fjax.compiler.primitive import Flags
from fjax.compiler.primitives.collectives import AxisIndex
from fjax.compiler.primitives.ranks import RankAgree
from fjax.compiler.symbolic.dims import Dim
from fjax.compiler.tracing import FlatFunction, naming_axes, state, trace_program
from fjax.sharding._context import get_abstract_mesh
from fjax.tree_util import PyTreeDef
from fjax.tree_util._mapping import repeat_prefix

_UNNAMED = "<pmap>"


class _Nesting(threading.local):
    depth = 0  # Only the outermost pmap spans processes.
    job_axis: tuple[Hashable, ...] = ()  # Its name, while it is traced, if it does.
    platform: str | None = None  # That of the arguments of the call that is being traced, if they are on GPUs.
    summed: list[str]  # The Python numbers that are summed over it.


_nesting = _Nesting()


def _is_nested() -> bool:
    return bool(_nesting.depth or get_abstract_mesh().manual_axes)


def spans_processes(axis_names: Iterable[Hashable]) -> bool:
    """Whether one of these axes is shared with other processes, whose constants need not be this one's."""
    return any(name in _nesting.job_axis for name in axis_names)


def require_same_number(number: complex) -> None:
    """Has the processes check that each has this number here, before they run the `pmap` that is being traced."""
    _nesting.summed.append(str(number))


def pmap(
    fun: Function,
    axis_name: Hashable = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: int | Iterable[int] = (),
    devices: Sequence[Device] | None = None,
    backend: str | None = None,
    axis_size: int | None = None,
    donate_argnums: int | Iterable[int] = (),
) -> Jitted:
    """Compiles a function, and runs it on each slice of its arguments, with one device for each.

    The axes and `axis_name` are as in `vmap`, except that None in `out_axes` takes the first slice's result. Static and
    donated arguments are as in `jit`. There may be no more slices than local devices. In a job of several processes,
    each passes its own slices and gets their results, and the named axis runs through all, unless `devices` lists only
    local ones. On GPUs the results are sharded over them, ready for the next call. Inside another transform, it runs
    where that does.
    """
    check_callable(fun, "pmap")
    listed = list(devices or ())
    named = named_devices([x for x in listed if not isinstance(x, RemoteDevice)], "pmap")
    owners = {device.process_index for device in listed}
    if len(owners) not in (0, topology.count) and owners != {topology.rank}:
        raise UnsupportedError(
            f"pmap cannot run on the devices of only the processes {sorted(owners)}.",
            "List those of all processes, or of this one. `axis_index_groups` divides a collective among groups.",
        )
    static = positions(static_broadcasted_argnums, "static_broadcasted_argnums")
    name, is_local = _UNNAMED if axis_name is None else axis_name, len(owners) == 1
    mapping = _PmapOptions(fun, name, in_axes, out_axes, static, named, backend, axis_size, is_local)
    function = functools.wraps(fun, updated=())(lambda *args, **kwargs: mapping.call(args, kwargs))
    is_elsewhere = mapping.platform is not None and PLATFORMS.get(mapping.platform) != defaults().place.device.platform
    if is_elsewhere and mapping.platform not in backend_names():
        raise ArgumentError(f"there is no back end called {backend!r}.", "Choose 'cpu' or 'cuda'.")
    dispatcher = _MultiGpuDispatcher(
        function,
        statics.select(function, "static", static, None),
        statics.select(function, "donate", donate_argnums, None),
        Destination(mapping.platform if is_elsewhere else None),
        transform="pmap",
    )
    dispatcher.mapping = mapping
    return wrap(dispatcher)


@dataclass(frozen=True)
class _PmapOptions:
    """What `pmap` was given."""

    fun: Function
    name: Hashable
    in_axes: Any
    out_axes: Any
    static: Sequence[int]
    named: list[Device]
    backend: str | None
    axis_size: int | None
    is_local: bool

    @property
    def where(self) -> str:
        return f"pmap of {name_of(self.fun)}"

    @property
    def platform(self) -> str | None:
        return self.named[0].platform if self.named else self.backend

    @property
    def processes(self) -> int:
        return 1 if self.is_local or _is_nested() else topology.count

    def axes_of(self, args: Sequence[Any]) -> tuple[Any, ...]:
        axes = self.in_axes if isinstance(self.in_axes, tuple | list) else [self.in_axes] * len(args)
        return tuple(None if {i, i - len(args)} & set(self.static) else axis for i, axis in enumerate(axes))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        size = self.axis_size and self.axis_size // self.processes
        mapped = map_axis(self.fun, self.axes_of(args), self.out_axes, self.name, size, on_devices=self.on_devices)
        return mapped(*args, **kwargs)

    def check_size(self, size: Dim) -> None:
        if size > (available := len(self.named) or local_device_count(self.backend or _nesting.platform)):
            raise ShapeError(
                f"{self.where} has {size} slices for {available} local device{'s' * (available != 1)}.",
                'Ask for more with `config.update("jax_num_cpu_devices", n)`, or use `vmap` with `axis_name`.',
            )
        if self.axis_size not in (None, total := size * self.processes):
            raise ShapeError(f"{self.where} has {total} slices, and `axis_size` is {self.axis_size}.", "Leave it out.")

    def on_devices(
        self,
        function: FlatFunction,
        arguments: Sequence[Array],
        mapped: Flags,
        size: Dim,
        where: str,
        names: Names,
        name: Hashable,
    ) -> tuple[list[Array], Flags]:
        """As `batch.vmap`."""
        from fjax.compiler.partition.shard_map import ShardMap

        self.check_size(size)
        stacks, processes = chosen(arguments, mapped), self.processes
        layout: Literal["all", "none"] = "none" if _is_nested() else "all"
        of_slices = lambda *slices: function(*merge(mapped, slices, others(arguments, mapped)))
        types, outer = [x.type.with_shape(x.shape[1:]) for x in stacks], _nesting.job_axis
        if processes > 1:
            _nesting.job_axis, _nesting.summed = (name,), []
        _nesting.depth += 1
        try:
            with naming_axes((*state.axes, (name, size * processes))):
                block, captured = trace_program(of_slices, types, where, input_names=names)
        finally:
            _nesting.job_axis, _nesting.depth = outer, _nesting.depth - 1
        if processes > 1:
            block = self.agreeing(block, arguments, _nesting.summed)
        in_axes = ((),) * len(captured) + ((name,),) * len(stacks)
        enclosing = get_abstract_mesh().manual_axes
        each = ShardMap(block, ((name, size),), in_axes, (), False, layout, processes, enclosing).giving_all()
        return each.bind(*captured, *stacks), tuple(map(bool, each.out_axes))

    def agreeing(self, block: Program, arguments: Sequence[Any], summed: Sequence[str]) -> Program:
        """The program, after a check that all processes are about to run it, if it relies on the others."""
        steps = (x.primitive for x in all_equations(block) if not isinstance(x.primitive, AxisIndex))
        if not summed and not any(self.name in step.named_axes() for step in steps):
            return block
        types = ", ".join(str(x.type).lstrip("~") for x in arguments if isinstance(x, Array))
        numbers = f", with `psum` of the Python number {' and '.join(summed)} (make it an array if it may differ)"
        check = RankAgree(self.processes, f"{self.where} on {types}{numbers * bool(summed)}", *outline(block))
        return Program(block.inputs, [Equation(check, (), (), user_source()), *block.equations], block.outputs)


class _MultiGpuDispatcher(Dispatcher):
    """Gives each slice of a call to a GPU of its own, where there are several."""

    mapping: _PmapOptions

    def entry(
        self, arguments: Arguments, structure: PyTreeDef, arrays: Sequence[Array], classes: tuple[type, ...]
    ) -> Entry:
        for x in arrays if topology.count > 1 else ():
            if place_of(x).is_global and not (x.is_fully_addressable or x.is_fully_replicated):
                raise ArgumentError(
                    f"{self.mapping.where} takes this process's own arrays, and got a {x.type} that is split over all.",
                    "Call `jit` or `shard_map` on it, in place of `pmap`.",
                )
        axes, gpus = self.layout(arguments[0], arrays)
        if not gpus:
            return super().entry(arguments, structure, arrays, classes)
        from fjax._api.meshes.slices import compile_for_slices

        _nesting.platform = "gpu"
        try:
            traced = self.trace(arguments, structure, types := [array.type for array in arrays])
        finally:
            _nesting.platform = None
        if (entry := self.entries.get(variant := (id(traced.program), gpus, classes))) is None:
            self.note_compilation(trace_key(structure, types), gpus, arguments)
            result = traced.result_structure.unflatten(range(traced.result_structure.num_leaves))
            out_axes = repeat_prefix(self.mapping.out_axes, result, "`out_axes`", "the result")
            donated, is_pinned = self.donation(traced, *arguments), self.mapping.platform is not None
            executable, captured = compile_for_slices(traced, donated, gpus, axes, out_axes, is_pinned)
            entry = self.keep(variant, executable, captured, structure, arrays, classes, traced.result_structure)
        return entry

    def layout(self, args: Sequence[Any], arrays: Sequence[Array]) -> tuple[Sequence[int | None], tuple[Device, ...]]:
        """Each leaf's mapped axis, and the GPUs. There are none if the default device will do, or for a mistake."""
        mapping = self.mapping
        if find_backend(mapping.platform or platform_of(arrays)).is_host:
            return (), ()
        axes = repeat_prefix(mapping.axes_of(args), args, "`in_axes`", "the tuple of positional arguments")
        axes += [0] * (len(arrays) - len(axes))
        sizes = {mapping.axis_size // mapping.processes} if mapping.axis_size else set()
        for position, (x, axis) in enumerate(zip(arrays, axes)):
            if axis is not None:
                if isinstance(axis, bool) or axis not in range(-x.ndim, x.ndim) or not hasattr(axis, "__index__"):
                    return (), ()
                axes[position] = int(axis) % x.ndim
                sizes.add(x.shape[axis])
        available = mapping.named or devices_of("gpu")
        if len(sizes) != 1 or (size := sizes.pop()) > len(available) or not all(x.gpu for x in available):
            return (), ()
        return axes, tuple(available[:size]) if size > 1 or available[0] is not devices_of("gpu")[0] else ()
