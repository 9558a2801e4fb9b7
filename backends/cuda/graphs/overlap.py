"""Programmatic dependent launch: chooses the kernels that start before the one ahead of them in a graph has ended.

That hides the time of a launch, and lets a kernel fetch its weights while smaller ones leave the memory idle.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fjax.backends.cuda.launches import Command, HostLoop, Launch, with_blocks
from fjax.compiler.expr import Buffer
from fjax.compiler.schedule.gpu.spreading import leading_load
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.schedule.loops import Kernel, Repeat
from fjax.compiler.schedule.stage import volume

# On each multiprocessor. Behind a fuller GPU, early blocks would crowd onto the multiprocessors that empty first.
_MOST_THREADS = 1024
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
        else with_blocks(command, lambda x, outer=command: with_overlaps(x, target, _is_turn(outer)))  # type: ignore[misc]
        for at, command in enumerate(commands)
    ]


def _is_turn(command: Command) -> bool:
    return isinstance(command, HostLoop) and command.unroll > 1


def _is_short(launch: Launch, target: GpuTarget) -> bool:
    loops = launch.origin and launch.origin.tasks and any(isinstance(x, Repeat) for x in launch.origin.body)
    return not loops and launch.blocks * launch.threads <= _MOST_THREADS * target.processors


def streamed(kernel: Kernel) -> Iterator[tuple[Buffer, int]]:
    """Large buffers that a kernel sums over whole, as a matrix-vector product does, and the bytes to prefetch."""
    for stage in kernel.stages:
        spans = stage.spans + stage.reduced
        if stage.reduced and (read := leading_load(stage.loads, spans)) and isinstance(size := read.buffer.bytes, int):
            is_whole = volume(span for span in spans if span.axis in read.axes) * read.dtype.itemsize >= size
            if is_whole and size >= _FEWEST_PREFETCHED:
                yield read.buffer, min(size, _MOST_PREFETCHED) // _FEWEST_PREFETCHED * _FEWEST_PREFETCHED
