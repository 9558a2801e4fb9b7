"""Makes kernels: of a node's stages, or of a routine."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fjax.compiler import dtypes
from fjax.compiler.errors import Source
from fjax.compiler.expr import Buffer, whole
from fjax.compiler.index import Axis
from fjax.compiler.primitive import Routine
from fjax.compiler.schedule.borders import peel_borders
from fjax.compiler.schedule.graph import Node
from fjax.compiler.schedule.loops import Invocation, Kernel
from fjax.compiler.schedule.lower import Stored
from fjax.compiler.schedule.machine import Machine
from fjax.compiler.schedule.rows import by_rows
from fjax.compiler.schedule.stage import Stage, coalesce_axes, volume
from fjax.compiler.schedule.tiling import choose_tiling, schedule_tiles
from fjax.compiler.schedule.vectorize import Schedule, schedule_loops


def _schedule(stage: Stage, machine: Machine, parallel: bool) -> Schedule:
    stage = coalesce_axes(stage)
    if tiling := choose_tiling(stage, machine):
        return schedule_tiles(stage, tiling, machine, parallel)
    return schedule_loops(stage, machine, parallel)


def _kernel(stages: Sequence[Stage], schedule: Schedule) -> Kernel:
    buffers = {buffer: None for stage in stages for buffer in stage.buffers if buffer not in schedule.scratch}
    sources = {source: None for stage in stages for source in stage.sources}
    return Kernel(schedule.tasks, schedule.body, tuple(buffers), schedule.scratch, schedule.cycles, tuple(sources))


def make_kernels(node: Node, private: Collection[Buffer], machine: Machine) -> list[Kernel]:
    """`private` are the buffers that nothing outside the node uses."""
    if len(node.stages) == 1:
        return [_kernel([part], _schedule(part, machine, parallel=True)) for part in peel_borders(node.stages[0])]
    row, stages, rows = by_rows(node, private)
    parts = [_schedule(part, machine, parallel=False) for stage in stages for part in peel_borders(stage)]
    tasks, body = (whole(row),), tuple(statement for part in parts for statement in part.body)
    scratch = (*rows, *(buffer for part in parts for buffer in part.scratch))
    return [_kernel(stages, Schedule(tasks, body, scratch, volume(tasks) * sum(part.cycles for part in parts)))]


def routine_kernel(
    routine: Routine, operands: Sequence[Stored], results: Sequence[Stored], source: Source | None
) -> Kernel:
    types, item = tuple(x.type for x in operands), Axis(routine.items([x.type for x in operands]))
    workspace = Buffer(dtypes.UINT8, routine.workspace_bytes(types))
    status = Buffer(dtypes.INT32, 1) if routine.can_fail else None
    read, written = tuple(x.buffer for x in operands), tuple(x.buffer for x in results)
    body = (Invocation(routine, types, read, written, item, workspace, status),)
    buffers = tuple(dict.fromkeys([*([status] if status else []), *read, *written]))
    return Kernel(
        (whole(item),), body, buffers, (workspace,), routine.cycles(types), (source,) if source else (), status
    )
