"""Splits the borders off a stencil, so that its interior runs without the conditions that pads and rolls leave."""

from __future__ import annotations

from fjax.compiler.expr import NotNegative
from fjax.compiler.index import Axis
from fjax.compiler.schedule.stage import Stage
from fjax.compiler.schedule.storing import INTERIOR_SHARE

_SMALLEST_ITERATIONS = 16_384  # Each border is another loop to compile.
_MOST_AXES = 3


def _interior(stage: Stage, axis: Axis) -> range | None:
    """The longest run of an axis over which no condition on that axis alone changes, if it is most of it."""
    if not isinstance(axis.extent, int) or axis not in stage.whole_axes():
        return None
    cuts = {0, axis.extent}
    for node in stage.nodes:
        if isinstance(node, NotNegative) and node.index.children == (axis,):
            scale, base = node.index.stride(axis), node.index.constant
            if isinstance(scale, int) and isinstance(base, int):
                cuts.add(-(base // scale) if scale > 0 else base // -scale + 1)
    ordered = sorted(cuts)
    longest = max(map(range, ordered, ordered[1:]), key=len)
    return longest if INTERIOR_SHARE * axis.extent <= len(longest) < axis.extent else None


def peel_borders(stage: Stage) -> list[Stage]:
    """Stages that together cover the same positions: the borders, and last the interior."""
    borders: list[Stage] = []
    if stage.iterations >= _SMALLEST_ITERATIONS and not stage.ordered and sum(read.checked for read in stage.loads) > 1:
        for axis in stage.axes:
            if len(borders) < 2 * _MOST_AXES and (inside := _interior(stage, axis)):
                sides = range(inside.start), range(inside.stop, axis.extent)  # type: ignore[arg-type]
                borders += [stage.restricted(axis, side) for side in sides if side]
                stage = stage.restricted(axis, inside)
    return [*borders, stage]
