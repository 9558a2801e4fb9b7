"""The words for a name that fjax lacks: whether JAX has it, and the nearest thing that fjax has."""

import difflib
import importlib
import opcode
import sys
from functools import cache
from pathlib import Path
from types import FrameType

_ONE_DEVICE = "Arrays live in the memory of one CPU, so there is nothing to shard: use `jit`, `vmap` or `pmap`."
_INTERNALS = "JAX's internals are out of scope: use `custom_jvp`, `custom_vjp` or `pure_callback` for a new operation."

# Where spelling is no guide to what to use instead. Each entry also covers the names below it.
_ADVICE = {
    **dict.fromkeys(["P", "NamedSharding", "make_mesh", "set_mesh", "shard_map", "smap", "reshard"], _ONE_DEVICE),
    **dict.fromkeys(["sharding", "lax.with_sharding_constraint", "debug.visualize_array_sharding"], _ONE_DEVICE),
    **{f"experimental.{name}": _ONE_DEVICE for name in ("mesh_utils", "multihost_utils", "pjit", "shard_map")},
    **dict.fromkeys(["_src", "api_util", "core", "extend", "interpreters", "lib"], _INTERNALS),
    "example_libraries": "Optax runs on fjax, and has these optimisers.",
    "experimental.pallas": "Write the kernel with `fjax.numpy` under `jit`, which fuses and tiles it.",
    "experimental.sparse": "Keep the indices in arrays, and use `ops.segment_sum` or `x.at[i].add`.",
    "profiler": 'Calls are synchronous, so `cProfile` times them. `jit(f).lower(x).as_text("loops")` shows kernels.',
}
_NEIGHBOURS = ("fjax", "fjax.numpy", "fjax.lax", "fjax.nn", "fjax.random", "fjax.tree", "fjax.tree_util")


@cache
def left_out() -> frozenset[str]:
    """The dotted names, from `jax` down, that JAX has and fjax lacks. `docs/generate.py` writes the file."""
    return frozenset(Path(__file__).with_name("left_out.txt").read_text().split())


def explanation(module_name: str, name: str) -> str:
    path = f"{module_name}.{name}".removeprefix("fjax.")
    if f"jax.{path}" not in left_out() and path != "_src":
        return (
            f"{module_name} has no {name!r}, and it is not a public name in JAX 0.10.2. {_nearest(module_name, name)}"
        )
    advice = _ADVICE.get(path) or _ADVICE.get(path.partition(".")[0]) or _nearest(module_name, name)
    if name.endswith("_p"):  # A primitive.
        advice = _INTERNALS
    return f"JAX has jax.{path}, and fjax does not. {advice}"


def _public_names(module_name: str) -> list[str]:
    namespace = vars(sys.modules.get(module_name) or importlib.import_module(module_name))
    return list(namespace.get("__all__") or (name for name in namespace if not name.startswith("_")))


def _nearest(module_name: str, name: str) -> str:
    """The same name in another module, or else the most similar spelling."""
    candidates = {each: module for module in (*reversed(_NEIGHBOURS), module_name) for each in _public_names(module)}
    for names, cutoff in ((candidates, 1.0), (_public_names(module_name), 0.6), (candidates, 0.6)):
        for match in difflib.get_close_matches(name, names, 1, cutoff):
            return f"The nearest that fjax has is {candidates[match]}.{match}."
    return f"Nothing in fjax is spelled like it: `dir({module_name})` lists what there is."


def is_importing_a_name(frame: FrameType) -> bool:
    """Whether a frame is in the middle of `from module import name`."""
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_FROM"
