"""Programmatic dependent launch: chooses the kernels that start before the one ahead of them in a graph has ended.

That hides the time of a launch, and lets a kernel fetch its weights while smaller ones leave the memory idle.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from fjax.backends.cuda.launches import Command, HostLoop, Launch, with_blocks
from fjax.compiler.expr import Buffer
from fjax.compiler.schedule.gpu.looping.drafts import work
from fjax.compiler.schedule.gpu.spreading import leading_load
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.schedule.gpu.uses import moved_bytes
from fjax.compiler.schedule.loops import Kernel, Repeat
from fjax.compiler.schedule.stage import volume

# Of a short kernel, for each multiprocessor. The last two are those of a few microseconds.
_MOST_THREADS, _MOST_INSTRUCTIONS, _MOST_PRODUCTS = 1024, 800_000, 2_000_000
_INSTRUCTIONS_PER_BYTE = 4  # With no more, a kernel of any length waits for memory.
_FEWEST_PREFETCHED, _MOST_PREFETCHED = 1 << 18, 8 << 20  # Bytes.


def with_overlaps(commands: Sequence[Command], target: GpuTarget, is_turn: bool = False) -> list[Command]:
    """Marks each short kernel that has a short neighbour. The ends of a loop's turn are neighbours too."""
    if not (target.allows(Path.GRAPHS) and target.allows(Path.DEPENDENT_LAUNCH)):
        return list(commands)
    short = [isinstance(x, Launch) and _is_short(x, target) for x in commands]
    around = [is_turn and any(short[-1:]), *short, is_turn and any(short[:1])]
    return [
        replace(command, overlaps=short[at] and (around[at] or around[at + 2]))
        if isinstance(command, Launch)
        else with_blocks(command, partial(with_overlaps, target=target, is_turn=_is_turn(command)))
        for at, command in enumerate(commands)
    ]


def _is_turn(command: Command) -> bool:
    return isinstance(command, HostLoop) and command.unroll > 1


def _is_short(launch: Launch, target: GpuTarget) -> bool:
    """Early blocks may crowd onto some multiprocessors, which costs little only if they have little arithmetic."""
    if launch.blocks * launch.threads > _MOST_THREADS * target.processors:
        return False
    if (kernel := launch.origin) is None:
        return True
    if kernel.tasks and any(isinstance(each, Repeat) for each in kernel.body):
        return False
    if launch.has_tensor_cores:
        return launch.multiply_adds <= _MOST_PRODUCTS * target.processors
    most = max(_MOST_INSTRUCTIONS * target.processors, _INSTRUCTIONS_PER_BYTE * moved_bytes([kernel]))
    return max(sum(map(work, kernel.stages)), launch.multiply_adds) <= most


def streamed(kernel: Kernel) -> Iterator[tuple[Buffer, int]]:
    """Large buffers that a kernel sums over whole, as a matrix-vector product does, and the bytes to prefetch."""
    for stage in kernel.stages:
        spans = stage.spans + stage.reduced
        if stage.reduced and (read := leading_load(stage.loads, spans)) and isinstance(size := read.buffer.bytes, int):
            is_whole = volume(span for span in spans if span.axis in read.axes) * read.dtype.itemsize >= size
            if is_whole and size >= _FEWEST_PREFETCHED:
                yield read.buffer, min(size, _MOST_PREFETCHED) // _FEWEST_PREFETCHED * _FEWEST_PREFETCHED
