"""`pmap`: a compiled `vmap` over at most one slice for each device. Its named axis spans the processes of a job."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from fjax._api.arguments import Flattened, Function, check_callable, name_of, positions
from fjax._api.devices import local_device_count, named_devices
from fjax._api.jit import Jitted, jit
from fjax._api.vmap import vmap
from fjax._operands import to_axis
from fjax.backends.devices import PLATFORMS, Device, RemoteDevice, defaults
from fjax.backends.seat import seat
from fjax.compiler.array import Array
from fjax.compiler.digest import outline, sends_messages
from fjax.compiler.errors import ShapeError, UnsupportedError
from fjax.compiler.primitives import views
from fjax.compiler.primitives.ranks import RankAgree
from fjax.compiler.tracing import evaluate, naming_axes, stage, state
from fjax.tree_util import tree_flatten, tree_leaves
from fjax.tree_util._mapping import repeat_prefix

_LONGEST_TYPES = 200  # Characters, in what ranks that disagree are told.


class _Nesting(threading.local):
    depth = 0  # Only the outermost pmap spans processes.


_nesting = _Nesting()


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
    """Compiles a function, and runs it on each slice of its arguments as if on a device of its own.

    The axes and `axis_name` are as in `vmap`, except that None in `out_axes` takes the first slice's result. Static and
    donated arguments are as in `jit`. There may be no more slices than local devices. In a job of several processes,
    each passes its own slices and gets their results, and the named axis runs through all, unless `devices` lists only
    local ones.
    """
    check_callable(fun, "pmap")
    listed = list(devices or ())
    named = named_devices([x for x in listed if not isinstance(x, RemoteDevice)], "pmap")
    owners = {device.process_index for device in listed}
    if len(owners) not in (0, seat.count) and owners != {seat.rank}:
        raise UnsupportedError(
            f"pmap cannot run on the devices of only the processes {sorted(owners)}.",
            "List those of all processes, or of this one. `axis_index_groups` divides a collective among groups.",
        )
    static = positions(static_broadcasted_argnums, "static_broadcasted_argnums")
    name, where = object() if axis_name is None else axis_name, f"pmap of {name_of(fun)}"

    def on_all_devices(*args: Any, **kwargs: Any) -> Any:
        ranks = 1 if len(owners) == 1 or _nesting.depth else seat.count

        @functools.wraps(fun, updated=())
        def on_one_device(*args: Any, **kwargs: Any) -> Any:
            size, available = state.axes[-1][1], len(named) or local_device_count(backend)
            if size > available:
                raise ShapeError(
                    f"{where} has {size} slices for {available} local device{'s' * (available != 1)}.",
                    'Ask for more with `config.update("jax_num_cpu_devices", n)`, or use `vmap` with `axis_name`.',
                )
            if axis_size not in (None, size * ranks):
                raise ShapeError(f"{where} has {size * ranks} slices, and `axis_size` is {axis_size}.", "Leave it out.")
            _nesting.depth += 1
            try:
                with naming_axes((*state.axes[:-1], (name, size * ranks))):
                    return fun(*args, **kwargs)
            finally:
                _nesting.depth -= 1

        axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
        axes = [None if {i, i - len(args)} & set(static) else axis for i, axis in enumerate(axes)]
        mapped = vmap(on_one_device, axes, 0, name, axis_size and axis_size // ranks)
        described = lambda: ", ".join(str(x.type) for x in tree_leaves((args, kwargs)) if isinstance(x, Array))
        run = functools.partial(mapped, *args, **kwargs)
        result = run() if ranks == 1 else _in_step(run, ranks, where, described())
        leaves, structure = tree_flatten(result)
        places = repeat_prefix(out_axes, result, "`out_axes`", "the result", lambda axis: axis is None)
        placed = lambda x, axis: x[0] if axis is None else views.move_axis(x, 0, to_axis(axis, x.ndim))
        return structure.unflatten(list(map(placed, leaves, places)))

    platform = named[0].platform if named else backend
    is_elsewhere = platform is not None and PLATFORMS.get(platform) != defaults.place.device.platform
    return jit(
        functools.wraps(fun, updated=())(on_all_devices),
        static_argnums=static,
        donate_argnums=donate_argnums,
        backend=platform if is_elsewhere else None,
    )


def _in_step(run: Callable[[], Any], ranks: int, where: str, types: str) -> Any:
    """Runs a function, after checking that all ranks are about to run the same one, if it sends any message."""
    flat = Flattened(run, tree_flatten(((), {}))[1], where)
    program, captured = stage(flat, [], where)
    if any(sends_messages(equation.primitive) for equation in program.equations):
        shown = (
            types
            if len(types) < _LONGEST_TYPES
            else f"{types[: _LONGEST_TYPES // 2]} ... {types[-_LONGEST_TYPES // 2 :]}"
        )
        RankAgree(ranks, f"{where} on {shown.replace('~', '')}", *outline(program)).bind()
    return flat.result_structure.unflatten(evaluate(program, captured))
