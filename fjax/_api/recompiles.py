"""Says why a jitted function is compiled again: in the log if asked, and in one warning if it keeps happening."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from fjax._api.arguments import Function, leaf_names, name_of, named_arguments
from fjax._api.statics import Static
from fjax.compiler.errors import RecompilationWarning, user_source
from fjax.compiler.ir import ArrayType
from fjax.tree_util import tree_structure

Signature = dict[str, str]  # What a trace depends on, by the name of each argument.


def signature(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], types: Sequence[ArrayType]
) -> Signature:
    found, remaining = Signature(), iter(types)
    for root, value in named_arguments(function, args, kwargs):
        if isinstance(value, Static):
            found[f"the static argument `{root}`"] = f"{value.value!r:.60}"
        else:
            found[f"the structure of `{root}`"] = f"{tree_structure(value)}"
            found |= {name: str(next(remaining)) for name in leaf_names(value, root)}
    return found


def changes(signatures: Sequence[Signature]) -> dict[str, list[str]]:
    """The values of whatever differs, with what differs most often first."""
    names = {name: None for each in signatures for name in each}
    values = {name: list({each[name]: None for each in signatures if name in each}) for name in names}
    return dict(sorted((pair for pair in values.items() if len(pair[1]) > 1), key=lambda pair: -len(pair[1])))


def log(where: str, types: Sequence[ArrayType], signatures: Sequence[Signature], is_first: bool) -> None:
    nearest = min((changes([each, signatures[-1]]) for each in reversed(signatures[:-1])), key=len, default={})
    found = [f"{name} changed from {old:.80} to {new:.80}" for name, (old, new) in nearest.items()]
    cause = (
        "it is the first call" if is_first else "; ".join(found[:3]) or "the arguments, a setting or the device changed"
    )
    logging.getLogger("jax").warning("Compiling %s for %s, because %s", where, list(types), cause)


def warn(function: Function, count: int, signatures: Sequence[Signature]) -> None:
    is_ours = str(getattr(function, "__module__", "")).startswith("fjax.")
    if is_ours or not (changed := changes(signatures)):
        return
    name, values = next(iter(changed.items()))
    advice = (
        "Pass it as an array, if it need not be static."
        if name.startswith("the static")
        else "Keep the structure the same from call to call."
        if name.startswith("the structure")
        else 'Declare a size that varies as in `jit(f, dynamic={"x": "batch, ..."})`, or pad to a few fixed sizes.'
    )
    others = [other for other, seen in changed.items() if other != name and len(seen) == len(values)]
    message = (
        f"jit of {name_of(function)} has been compiled {count} times, because {name} keeps changing: "
        f"{', '.join(f'{value:.60}' for value in values[-3:])}."
        + f" So does {' and '.join(others[:3])}."
        * bool(others)
    )
    file, line, _ = user_source() or ("<unknown>", 0, "")
    warnings.warn_explicit(f"{message} {advice}", RecompilationWarning, file, line)
