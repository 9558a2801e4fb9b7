"""`pmap`: a compiled `vmap` over at most one slice for each device. The compiler shares the work among the cores."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from fjax._api.arguments import Function, check_callable, name_of, positions
from fjax._api.devices import device_count, named_devices
from fjax._api.jit import Jitted, jit
from fjax._api.vmap import vmap
from fjax._operands import to_axis
from fjax.backends.devices import PLATFORMS, Device, defaults
from fjax.compiler.errors import ShapeError
from fjax.compiler.primitives import views
from fjax.compiler.tracing import state
from fjax.tree_util import tree_flatten
from fjax.tree_util._mapping import repeat_prefix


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
    donated arguments are as in `jit`. There may be no more slices than devices, though all of them run on one.
    """
    check_callable(fun, "pmap")
    named = named_devices(devices, "pmap")
    static = positions(static_broadcasted_argnums, "static_broadcasted_argnums")
    name = object() if axis_name is None else axis_name

    @functools.wraps(fun, updated=())
    def on_one_device(*args: Any, **kwargs: Any) -> Any:
        size, available = state.axes[-1][1], device_count(backend) if devices is None else len(devices)
        if size > available:
            raise ShapeError(
                f"pmap of {name_of(fun)} has {size} slices for {available} device{'s' * (available != 1)}.",
                'Ask for more with `config.update("jax_num_cpu_devices", n)`, or use `vmap` with `axis_name`.',
            )
        return fun(*args, **kwargs)

    @functools.wraps(fun, updated=())
    def on_all_devices(*args: Any, **kwargs: Any) -> Any:
        axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
        axes = [None if {i, i - len(args)} & set(static) else axis for i, axis in enumerate(axes)]
        result = vmap(on_one_device, axes, 0, name, axis_size)(*args, **kwargs)
        leaves, structure = tree_flatten(result)
        places = repeat_prefix(out_axes, result, "`out_axes`", "the result", lambda axis: axis is None)
        placed = lambda x, axis: x[0] if axis is None else views.move_axis(x, 0, to_axis(axis, x.ndim))
        return structure.unflatten(list(map(placed, leaves, places)))

    platform = named[0].platform if named else backend
    is_elsewhere = platform is not None and PLATFORMS.get(platform) != defaults.place.device.platform
    return jit(
        on_all_devices, static_argnums=static, donate_argnums=donate_argnums, backend=platform if is_elsewhere else None
    )
