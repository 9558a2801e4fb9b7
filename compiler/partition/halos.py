"""Halo exchange: a convolution over an image that is split in space gets the edges of its neighbours' pieces."""

from collections.abc import Sequence
from dataclasses import replace

from fjax.compiler.array import Array
from fjax.compiler.partition.grid import Axes, Grid, Split
from fjax.compiler.primitive import replaced
from fjax.compiler.primitives import views
from fjax.compiler.primitives.contractions import Convolve
from fjax.compiler.primitives.ranks import RankSend
from fjax.compiler.symbolic.dims import Shape, static


def _halo(x: Array, axis: int, width: int, direction: int, grid: Grid, axes: Axes) -> list[Array]:
    """The elements just before (-1) or after (1) the piece, nearest first. Beyond the image they are zeros."""
    (extent,), parts = static([x.shape[axis]]), []
    for distance, done in enumerate(range(0, width, extent), 1):
        size, step = min(width - done, extent), direction * distance
        edge = views.slice_along(x, axis, 0 if direction > 0 else extent - size, size)
        groups = grid.groups(axes)
        pairs = [
            (group[i + step], rank) for group in groups for i, rank in enumerate(group) if 0 <= i + step < len(group)
        ]
        parts.append(RankSend(grid.rank_count, tuple(sorted(pairs)))(edge) if pairs else views.zeros(edge.type))
    return parts


def with_halos(
    convolve: Convolve, operands: Sequence[Array], result: Shape, split: Split, grid: Grid
) -> tuple[Convolve, list[Array]]:
    """The convolution that gives a piece of the shape `result`, and its operands. `split` is the image's."""
    (image, kernel), padding = operands, convolve.padding
    for i, axis in enumerate(range(2, image.ndim - 1)):
        if split[axis]:
            low, extent, taps, count = static([padding[i][0], image.shape[axis], kernel.shape[axis - 1], result[axis]])
            gap = convolve.image_dilation[i]
            reach = (count - 1) * convolve.strides[i] + (taps - 1) * convolve.kernel_dilation[i] + 1
            widths = max(low // gap, 0), max((reach - 1 - low) // gap - (extent - 1), 0)
            before, after = (_halo(image, axis, width, way, grid, split[axis]) for width, way in zip(widths, (-1, 1)))
            image = views.Concatenate(axis)(*before[::-1], image, *after) if any(widths) else image
            low -= widths[0] * gap
            padding = replaced(padding, [i], [(low, reach - low - views.spanned(image.shape[axis], gap))])
    return replace(convolve, padding=padding), [image, kernel]
