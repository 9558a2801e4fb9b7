"""What a race measures, and how its outcomes are checked, merged and compared."""

import statistics
from dataclasses import dataclass, replace

import numpy as np
from suites import Workload

TOLERANCE = 5e-4  # Relative to the norm of JAX's result. Frameworks add float32 numbers in different orders.


@dataclass(frozen=True)
class Timing:
    step: float  # Seconds, like `first_call`, which includes tracing and compiling.
    first_call: float
    result: np.ndarray


@dataclass(frozen=True)
class Failure:
    reason: str


Outcome = Timing | Failure
Row = dict[str, Outcome]  # By framework.
Table = dict[Workload, Row]


def check_against_jax(workload: Workload, row: Row) -> Row:
    """Turns each timing whose result is not JAX's into a failure: a wrong answer has no speed."""
    reference = row.get("jax")
    if not isinstance(reference, Timing):
        return row
    checked = dict(row)
    for framework, outcome in row.items():
        if isinstance(outcome, Failure) or framework in workload.unchecked_on:
            continue
        if outcome.result.shape != reference.result.shape:
            checked[framework] = Failure(f"its result has shape {outcome.result.shape}, JAX's {reference.result.shape}")
            continue
        expected = reference.result.astype(np.float64)
        distance, size = np.linalg.norm(outcome.result - expected), np.linalg.norm(expected)
        if not distance <= TOLERANCE * size:  # Written so that a NaN fails.
            checked[framework] = Failure(f"its result is {distance:.3g} away from JAX's, whose norm is {size:.3g}")
    return checked


def keep_best(earlier: Outcome, later: Outcome) -> Outcome:
    """The shorter times of two rounds. A failure in any round stands."""
    if isinstance(earlier, Failure):
        return earlier
    if isinstance(later, Failure):
        return later
    return replace(earlier, step=min(earlier.step, later.step), first_call=min(earlier.first_call, later.first_call))


def speedup(row: Row, peer: str) -> float | None:
    """How many times as fast as the peer's fjax's step is, if both ran."""
    ours, theirs = row["fjax"], row.get(peer)
    return theirs.step / ours.step if isinstance(ours, Timing) and isinstance(theirs, Timing) else None


def mean_speedup(table: Table, peer: str) -> float | None:
    """The geometric mean over the compiled workloads that both have. None if any failed, as it would flatter."""
    ratios = [speedup(row, peer) for workload, row in table.items() if workload.compiled and peer in row]
    return statistics.geometric_mean(ratios) if ratios and None not in ratios else None
