"""A primitive that writes its own part of each rank's program, as `shard_map` does."""

from collections.abc import Sequence

from fjax.compiler.array import Array
from fjax.compiler.ir import Program
from fjax.compiler.partition.grid import Axes, Constraint, Grid, Split, Wish
from fjax.compiler.primitive import Primitive


class Manual(Primitive):
    """Its operands and results are global arrays."""

    def wishes(self, grid: Grid) -> tuple[Sequence[Wish], Sequence[Wish]]:
        """How it wants its operands split, and how its results will be, as far as it knows."""
        raise NotImplementedError

    def inside(self, grid: Grid) -> tuple[Program, Axes] | None:
        """A program of its arrays' last axes through which splits spread, and the grid's axes that may not enter it."""
        raise NotImplementedError

    def on_pieces(
        self, grid: Grid, pieces: Sequence[Array], splits: Sequence[Split], constraint: Constraint
    ) -> tuple[Sequence[Array], Sequence[Split]]:
        """This rank's pieces of the results, and their splits. The operands are split as it wished."""
        raise NotImplementedError
