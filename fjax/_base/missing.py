"""The words for a name that fjax lacks: whether JAX has it, and the nearest thing that fjax has."""

import difflib
import importlib
import pkgutil
import sys
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from fjax._base import JAX_VERSION

# What to use instead of JAX's names, where spelling is no guide. The first pattern that fits a dotted name applies.
_ADVICE = {
    "lax.psend lax.precv lax.ragged_all_to_all": "Use `lax.ppermute` or `lax.all_to_all`.",
    "interpreters.mlir.* extend.mlir extend.lowering": (
        "fjax has no MLIR: lower a primitive with `mlir.register_lowering(p, mlir.lower_fun(f))`."
    ),
    "*_p ad extend.* interpreters.*": "It is a working part of JAX's own. docs/libraries.md says what can be extended.",
    "*.mosaic": "Write the kernel with `fjax.numpy` under `jit`, which fuses and tiles it.",
    "*profile*": '`profiler.profile()` times each kernel, and `jit(f).lower(x).as_text("loops")` shows the kernels.',
    "errors.*": "Catch `fjax.errors.FjaxError`, the base of all of fjax's errors.",
    "experimental.sparse.[cC][oOsS][oOrRcC]*": "Use `BCOO` or `BCSR`.",
    "*.jax2tf *.serialize_executable": "`fjax.export` writes a function to a file, as a C library, or as ONNX.",
    "export.*_version": "fjax has a file format of its own, and reads every earlier version of it.",
    "fwd_and_bwd": "Use `vjp`.",
    "host_*": "Use `process_index` and `process_count`.",
    "lax.rng_* lax.RandomAlgorithm": "Use `fjax.random`.",
}
# What to use instead of names that fjax once had.
_REPLACED = {
    "distributed.Sharded": "`shard` gives ordinary arrays, whose parts are in `addressable_shards`.",
    "distributed.axes_of": "Pass what `shard` gives to `jit` in place of `pmap`, with the whole batch.",
    "distributed.average_gradients": "Under `jit` in place of `pmap`, gradients are already those of the whole batch.",
}
_NEIGHBOURS = ("fjax", "fjax.numpy", "fjax.lax", "fjax.nn", "fjax.random", "fjax.tree", "fjax.tree_util")


@cache
def left_out() -> frozenset[str]:
    """The dotted names, from `jax` down, that JAX has and fjax lacks. `docs/generate.py` writes the file."""
    return frozenset(Path(__file__).with_name("left_out.txt").read_text().split())


def explanation(module_name: str, name: str) -> str:
    path = f"{module_name}.{name}".removeprefix("fjax.")
    if path in _REPLACED:
        return f"{module_name} no longer has {name!r}. {_REPLACED[path]} See docs/distributed.md."
    if path.startswith("_src."):
        return f"jax.{path} is private to JAX. fjax has only the private names that well-known libraries need."
    if f"jax.{path}" not in left_out():
        problem = f"{module_name} has no {name!r}, and it is not a public name in JAX {JAX_VERSION}."
        return f"{problem} {_nearest(module_name, name, likeness=0.7)}"
    fitting = (text for patterns, text in _ADVICE.items() if any(fnmatchcase(path, each) for each in patterns.split()))
    advice = next(fitting, None) or _nearest(module_name, name, likeness=0.8)  # This one is no misspelling.
    return f"JAX has jax.{path}, and fjax does not. {advice}"


def _public_names(module_name: str) -> list[str]:
    namespace = vars(sys.modules.get(module_name) or importlib.import_module(module_name))
    if "__all__" in namespace:
        return list(namespace["__all__"])
    return [each.name for each in pkgutil.iter_modules(namespace.get("__path__", [])) if each.name[0] != "_"]


def _nearest(module_name: str, name: str, likeness: float) -> str:
    """The same name in another module, or else the most similar spelling."""
    candidates = {each: module for module in (*reversed(_NEIGHBOURS), module_name) for each in _public_names(module)}
    for names, cutoff in ((candidates, 1.0), (_public_names(module_name), likeness - 0.1), (candidates, likeness)):
        for match in difflib.get_close_matches(name, names, 1, cutoff):
            return f"The nearest that fjax has is {candidates[match]}.{match}."
    return f"Nothing in fjax is spelled like it: `help({module_name})` lists what there is."
