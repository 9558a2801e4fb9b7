"""Presents a race, and the conditions it ran under, as Markdown or JSON."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from frameworks import FRAMEWORKS
from results import Failure, Outcome, Table, Timing, mean_speedup, speedup


def conditions(frameworks: Sequence[str], rounds: int, seconds: float) -> dict[str, Any]:
    from fjax.backends.cpu.runtime.cores import thread_count  # Here, so that `--help` works without fjax.

    versions = {FRAMEWORKS[name].title: version(name) for name in frameworks}
    versions |= {"NumPy": version("numpy"), "llvmlite": version("llvmlite"), "Python": platform.python_version()}
    return {"cpu": _cpu_model(), "threads": thread_count(), "versions": versions, "rounds": rounds, "seconds": seconds}


def as_markdown(table: Table, frameworks: Sequence[str], conditions: dict[str, Any]) -> str:
    peers = frameworks[1:]
    titles = [FRAMEWORKS[name].title for name in frameworks]
    header = ["Workload", *(f"{title} step" for title in titles), *(f"× {title}" for title in titles[1:])]
    rows = [header + [f"{title} first call" for title in titles]]
    for workload, row in table.items():
        steps = [_time_cell(row.get(name), "step") for name in frameworks]
        first_calls = [_time_cell(row.get(name), "first_call") for name in frameworks]
        rows.append([workload.name, *steps, *(_ratio_cell(speedup(row, peer)) for peer in peers), *first_calls])
    if peers:
        blanks = [""] * len(frameworks)
        rows.append(["Geometric mean", *blanks, *(_ratio_cell(mean_speedup(table, peer)) for peer in peers), *blanks])
    return "\n".join([*_aligned(rows), "", *(f"- {note}" for note in _notes(table, frameworks, conditions))])


def as_json(table: Table, frameworks: Sequence[str], conditions: dict[str, Any]) -> dict[str, Any]:
    def entry(outcome: Outcome) -> dict[str, Any]:
        if isinstance(outcome, Failure):
            return {"error": outcome.reason}
        return {"step_seconds": outcome.step, "first_call_seconds": outcome.first_call}

    workloads = {workload.name: {name: entry(row[name]) for name in row} for workload, row in table.items()}
    means = {peer: mean_speedup(table, peer) for peer in frameworks[1:]}
    return {**conditions, "workloads": workloads, "mean_speedup": means}


def _notes(table: Table, frameworks: Sequence[str], conditions: dict[str, Any]) -> list[str]:
    versions = ", ".join(f"{name} {number}" for name, number in conditions["versions"].items())
    notes = [
        f"{conditions['cpu']}; fjax's threads: {conditions['threads']}. {versions}.",
        f"A step is the best round's median (rounds: {conditions['rounds']}, of {conditions['seconds']:g} s each).",
    ]
    if conditions["gpu"]:
        notes.insert(0, f"All ran on one {conditions['gpu']}, with float32 products in full precision (no TF32).")
    notes += [f"{title} was skipped: {reason}" for title, reason in conditions["skipped"].items()]
    if len(frameworks) > 1:
        notes.append("A ratio above 1 means that fjax is faster.")
        if eager := [workload.name for workload in table if not workload.compiled]:
            notes.append(f"Not compiled, so left out of the means: {', '.join(eager)}.")
    if unchecked := [workload.name for workload, row in table.items() if not isinstance(row.get("jax"), Timing)]:
        notes.append(f"Not checked, for want of JAX's result: {', '.join(unchecked)}.")
    for workload, row in table.items():
        for name, outcome in row.items():
            if isinstance(outcome, Failure):
                notes.append(f"{workload.name} failed on {FRAMEWORKS[name].title}: {outcome.reason}")
    return notes


def _time_cell(outcome: Outcome | None, field: str) -> str:
    if not isinstance(outcome, Timing):
        return "–" if outcome is None else "failed"
    seconds = float(f"{getattr(outcome, field):.3g}")
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:g} {unit}"


def _ratio_cell(ratio: float | None) -> str:
    return "–" if ratio is None else f"{ratio:.2f}"


def _aligned(rows: list[list[str]]) -> list[str]:
    """A Markdown table that also reads well in a terminal: names to the left, numbers to the right."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows))
    rule = ["-" * name_width, *("-" * (width - 1) + ":" for width in widths)]
    return [
        "| " + " | ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) + " |"
        for name, *cells in [rows[0], rule, *rows[1:]]
    ]


def _cpu_model() -> str:
    description = Path("/proc/cpuinfo")
    for line in description.read_text().splitlines() if description.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
