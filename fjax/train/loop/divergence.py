"""Ends a run at the step that makes its model NaN or infinite, before anything is saved or pruned for it."""

import functools
import operator
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import fjax.numpy as fnp
import fjax.tree as tree
from fjax._kit.conventions import path_text
from fjax.backends.cluster.topology import topology
from fjax.compiler.array import Array
from fjax.train.checkpoints import finite
from fjax.train.checkpoints.boxes import is_split
from fjax.train.checkpoints.collective import on_all
from fjax.train.checkpoints.directory import current_steps, file_of
from fjax.train.checkpoints.finite import Counts
from fjax.train.loop import coordination


def _counts(model: Any) -> dict[str, Counts]:
    """Over all ranks: the sum for a split array, and otherwise the most. Only leaves that have some are listed."""
    leaves = {path_text(path): x for path, x in tree.leaves_with_path(model)}
    own = lambda: {name: counts for name, x in leaves.items() if any(counts := finite.count(x))}
    tables, joined = on_all(own, "looks for NaNs"), {}
    for name in dict.fromkeys(name for table in tables for name in table):
        join: Callable[[Iterable[int]], int] = sum if is_split(leaves.get(name)) else max
        joined[name] = Counts(*map(join, zip(*(table.get(name, Counts()) for table in tables))))
    return joined


class NanGuard:
    """A parameter may keep as many NaNs and infinities as `init` gave it, and any other leaf the kinds that it had.

    So a mask, or a best loss that starts at infinity, is no fault.
    """

    def __init__(self, initial: Any, directory: Path | None) -> None:
        self.directory, self.allowed = directory, _counts(initial)

    def _excess(self, name: str, counts: Any) -> Any:
        is_parameter = name.partition("/")[0] == "params"
        pairs = zip(counts, self.allowed.get(name, Counts()))
        return functools.reduce(operator.or_, [n > most for n, most in pairs if is_parameter or not most], False)

    def suspects(self, model: Any) -> Array:
        """Traced into each step, so that `check` need only be called if it is true."""
        flags = [fnp.asarray(False)]
        for path, leaf in tree.leaves_with_path(model):
            if not finite.is_inexact((x := fnp.asarray(leaf)).dtype):
                continue
            if (name := path_text(path)) in self.allowed:
                flags.append(self._excess(name, [fnp.sum(test(x), dtype="uint32") for test in (fnp.isnan, fnp.isinf)]))
            else:
                flags.append(~fnp.isfinite(x).all())
        return functools.reduce(operator.or_, flags)

    def _faults(self, model: Any) -> str:
        names = [name for name, counts in _counts(model).items() if self._excess(name, counts)]
        return ", ".join(f"`{name}`" for name in names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)

    def check(self, model: Any, step: int, loss: float | None) -> None:
        """Every rank calls it at the same step, and all raise or none does."""
        if not (faults := self._faults(model)):
            return
        problem = f"after step {step}, there is a NaN or an infinity in {faults}."
        problem += "" if loss is None else f" That step's loss was {loss:.4g}."
        if self.directory is not None:
            steps = current_steps(self.directory) if topology.rank == 0 else []
            problem += " Nothing was saved or pruned for it"
            if steps := coordination.broadcast(steps, "stops at a NaN"):
                problem += f", and the latest checkpoint in {self.directory} is of step {steps[-1]}"
            problem += "."
        raise FloatingPointError(
            f"{problem}\nLook for a NaN in that step's batch, lower the learning rate, or clip the gradients. "
            "`jax_debug_nans` finds the operation."
        )

    def check_restored(self, model: Any, step: int) -> None:
        if faults := self._faults(model):
            assert self.directory is not None
            raise FloatingPointError(
                f"the checkpoint of step {step} has a NaN or an infinity in {faults}.\n"
                f"To resume from an earlier one, move {file_of(self.directory, step)} away."
            )
