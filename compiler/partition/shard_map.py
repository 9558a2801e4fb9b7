"""A region of a program that is written for one device, as the bodies of `shard_map` and `pmap` are."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import field, replace
from typing import Any, Literal

from fjax.compiler.array import Array
from fjax.compiler.errors import UnsupportedError
from fjax.compiler.ir import ArrayType, Atom, Program
from fjax.compiler.lazy import cached_property
from fjax.compiler.lists import chosen, cut, merge, others, present, spread
from fjax.compiler.partition import Manual, partition, reshard
from fjax.compiler.partition.blocks import Sizes, between_ranks, on_blocks
from fjax.compiler.partition.grid import Axes, Constraint, Grid, Split, Wish
from fjax.compiler.primitive import Flags, Primitive, Recorder, Tangents, Unknown, primitive
from fjax.compiler.primitives import reductions, views
from fjax.compiler.primitives.calls import Call, check_operands, nonzero
from fjax.compiler.primitives.variance import DeviceMap, Variance, settled, variance_of_outputs
from fjax.compiler.symbolic.dims import Dim, product
from fjax.compiler.tracing import state, trace_closed
from fjax.compiler.transforms.batch import batch_program, uses_axis
from fjax.compiler.transforms.forward import jvp_program
from fjax.compiler.transforms.linear import known_operands, linear_flags, split_linear, transpose_program
from fjax.compiler.transforms.prune import drop_dead_code, has_effects, prune

_ONE_RANK = Grid((), (), (0,))


@primitive
class ShardMap(Manual, DeviceMap):
    """Runs `block` at each position along the named `axes`.

    An operand or a result is a stack of blocks, with a leading axis for each name in its entry of `in_axes` or
    `out_axes`, in the order of `axes`. Along the other names, all devices get the same operand, and any of them gives
    the result. If it is `checked`, a value that does not vary is relied on to be the same on all ranks.

    Its axes are those of a mesh, unless it has a `layout`, as for `pmap`. Its one axis then lies over "all" ranks, or
    "none" but this one. With several `processes`, that is only this process's run of a longer axis.
    """

    block: Program = field(repr=False)
    axes: Sizes
    in_axes: tuple[Axes, ...]
    out_axes: tuple[Axes, ...]
    checked: bool = field(default=False, repr=False)
    layout: Literal["all", "none"] | None = field(default=None, repr=False)
    processes: int = field(default=1, repr=False)
    enclosing: Axes = field(default=(), repr=False)  # The axes of the maps around it.
    mesh: Any = field(default=None, repr=False)  # Whose devices it is meant for.
    is_batched: bool = field(default=False, repr=False)  # By `vmap`, whose axis may be split over those that are idle.

    @cached_property
    def program(self) -> Program:
        """What one rank runs that holds all blocks."""
        run = lambda *operands: self._on_rank(_ONE_RANK, self._settled_block, operands)
        return trace_closed(run, self._stacked(self.block.input_types, self.in_axes))

    def around(self, program: Program) -> Primitive:
        return Call(program)

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        check_operands(self._stacked(self.block.input_types, self.in_axes), types)
        return self._stacked(self.block.output_types, self.out_axes)

    def _stacked(self, types: Sequence[ArrayType], axes: Sequence[Axes]) -> list[ArrayType]:
        sizes = dict(self.axes)
        return [
            x.with_shape((*(sizes[name] for name in names), *x.shape)) for x, names in zip(types, axes, strict=True)
        ]

    def _ordered(self, names: Iterable[Hashable]) -> Axes:
        names = set(names)
        return tuple(name for name, _ in self.axes if name in names)

    def _copies(self, names: Axes) -> Dim:
        """How many devices have each block of a stack with these leading axes."""
        return product([size for name, size in self.axes if name not in names])

    @property
    def _variance(self) -> tuple[Variance, ...]:
        return tuple(map(frozenset, self.in_axes))

    def giving_all(self) -> ShardMap:
        """The map whose results have a leading axis for each name that they vary along."""
        return replace(self, out_axes=tuple(map(self._ordered, variance_of_outputs(self.block, self._variance))))

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        block, flags = jvp_program(self.block, given := present(tangents))
        in_axes, out_axes = (
            (*self.in_axes, *chosen(self.in_axes, given)),
            (*self.out_axes, *chosen(self.out_axes, flags)),
        )
        both = replace(self, block=block, in_axes=in_axes, out_axes=out_axes)
        results, result_tangents = cut(both.bind(*primals, *nonzero(tangents)), len(flags))
        return results, spread(result_tangents, flags)

    def separate(self, operands: Sequence[Array], unknown: Flags, record: Recorder) -> list[Array]:
        split = split_linear(self.block, unknown)
        known, residuals = split.known, split.known.outputs[split.known_count :]
        arguments, in_axes = others(operands, unknown), tuple(others(self.in_axes, unknown))
        saved = dict[Atom, tuple[Array, Axes]](zip(known.inputs, zip(arguments, in_axes)))
        computed = [atom for atom in residuals if atom not in saved]  # The others need no copy.
        block = Program(known.inputs, known.equations, [*known.outputs[: split.known_count], *computed])
        first = replace(self, block=block, in_axes=in_axes).giving_all()
        computed_axes = first.out_axes[split.known_count :]
        first = replace(first, out_axes=(*others(self.out_axes, split.unknown), *computed_axes))
        results, stacks = cut(first.bind(*arguments), split.known_count)
        saved.update(zip(computed, zip(stacks, computed_axes)))

        in_axes = (*(saved[atom][1] for atom in residuals), *chosen(self.in_axes, unknown))
        second = replace(
            self, block=split.linear, in_axes=in_axes, out_axes=tuple(chosen(self.out_axes, split.unknown))
        )
        linear = record(second, [*(saved[atom][0] for atom in residuals), *chosen(operands, unknown)])
        return merge(split.unknown, linear, results)

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        """The devices that give one result share its cotangent, and those that got one operand sum theirs."""
        linear, given = linear_flags(operands), present(cotangents)
        block, flags = transpose_program(self.block, linear, given)
        out_axes, wanted = chosen(self.out_axes, given), chosen(chosen(self.in_axes, linear), flags)
        shares = [x if (n := self._copies(names)) == 1 else x / n for x, names in zip(nonzero(cotangents), out_axes)]
        backward = replace(self, block=block, in_axes=(*others(self.in_axes, linear), *out_axes)).giving_all()
        found = tuple(self._ordered([*a, *b]) for a, b in zip(backward.out_axes, wanted))
        stacks = replace(backward, out_axes=found).bind(*known_operands(operands), *shares)

        def total(x: Array, names: Axes, kept: Axes) -> Array:
            if summed := [axis for axis, name in enumerate(names) if name not in kept]:
                x = reductions.reduce("add", x, summed)
            return x if (n := self._copies(names)) == 1 else x * n

        return spread(spread(map(total, stacks, found, wanted), flags), linear)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        outer = state.batched_axis
        state.batched_axis = None if outer in self.names else outer  # Inside, the name means its own axis.
        try:
            block, flags = batch_program(self.block, mapped, size)
        finally:
            state.batched_axis = outer
        inside = [
            views.move_axis(x, 0, len(names)) if on else x for x, names, on in zip(operands, self.in_axes, mapped)
        ]
        results = zip(replace(self, block=block, is_batched=True).bind(*inside), self.out_axes, flags)
        return [views.move_axis(x, len(names), 0) if on else x for x, names, on in results], flags

    def prune(self, used: Flags, operand_count: int) -> tuple[Primitive, Flags, Flags]:
        if self.processes > 1:  # A collective may be read on another process alone, as by a print there.
            return self, (True,) * operand_count, (True,) * len(used)
        block, needed = prune(self.block, used)
        in_axes, out_axes = tuple(chosen(self.in_axes, needed)), tuple(chosen(self.out_axes, used))
        return replace(self, block=block, in_axes=in_axes, out_axes=out_axes), needed, used

    @cached_property
    def _idle(self) -> Variance:
        """The axes that it leaves to the partitioner, since all positions along them would do the same."""
        if not self.is_batched or self.layout:
            return Variance()
        steps = [equation.primitive for equation in self._settled_block.equations]
        unnamed = self.names.difference(*self.in_axes, *self.out_axes)
        return Variance(name for name in unnamed if not any(has_effects(x) or uses_axis(x, name) for x in steps))

    def _spanning(self, grid: Grid) -> dict[Hashable, Axes]:
        """The grid's axes that each of its own lies along. Those of a grid for another mesh may not fit."""
        several = tuple(name for name, size in zip(grid.names, grid.sizes) if size > 1)
        named = set(several) - self._idle
        wanted = lambda name: several if self.layout == "all" else (name,) * (name in named and not self.layout)
        return {name: wanted(name) if size % grid.size(wanted(name)) == 0 else () for name, size in self.axes}

    def _leading(self, grid: Grid, names: Axes) -> Split:
        return tuple(map(self._spanning(grid).__getitem__, names))

    def _free_part(self, grid: Grid) -> Axes:
        """The grid's other axes, over which the partitioner may split the blocks."""
        own = sum(self._spanning(grid).values(), self.enclosing)
        return tuple(name for name, size in zip(grid.names, grid.sizes) if size > 1 and name not in own)

    def wishes(self, grid: Grid) -> tuple[Sequence[Wish], Sequence[Wish]]:
        rest = None if self._free_part(grid) else ()
        wish = lambda names, type: (*self._leading(grid, names), *[rest] * type.ndim)
        block = self.block
        return list(map(wish, self.in_axes, block.input_types)), list(map(wish, self.out_axes, block.output_types))

    def inside(self, grid: Grid) -> tuple[Program, Axes] | None:
        free = self._free_part(grid)
        return (self._settled_block, tuple(name for name in grid.names if name not in free)) if free else None

    def on_pieces(
        self, grid: Grid, pieces: Sequence[Array], splits: Sequence[Split], constraint: Constraint
    ) -> tuple[Sequence[Array], Sequence[Split]]:
        block, manual = (inside := self.inside(grid)) or (self._settled_block, grid.names)
        usable = lambda axes: axes if set(axes).isdisjoint(manual) else ()
        inner = [tuple(map(usable, split[len(names) :])) for split, names in zip(splits, self.in_axes)]
        wanted = [(*self._leading(grid, names), *split) for names, split in zip(self.in_axes, inner)]
        operands = [reshard(x, grid, old, new) for x, old, new in zip(pieces, splits, wanted)]
        found: Sequence[Split] = [((),) * type.ndim for type in block.output_types]
        if inside:
            block, found = partition(block, grid, inner, None, constraint, manual)
        results = self._on_rank(grid, block, operands)
        return results, [(*self._leading(grid, names), *split) for names, split in zip(self.out_axes, found)]

    @cached_property
    def _settled_block(self) -> Program:
        block = settled(self.block, self._variance, self.names) if self.checked else self.block
        return drop_dead_code(block) if self.processes == 1 else block  # Nothing drops a message.

    def _on_rank(self, grid: Grid, block: Program, operands: Sequence[Array]) -> list[Array]:
        spanning = self._spanning(grid)
        local = tuple((name, size // grid.size(spanning[name])) for name, size in self.axes)
        if self.processes > 1:
            if self._free_part(grid):
                raise UnsupportedError(
                    f"a pmap of {self.axes[0][1]} slices in each process cannot run on {grid.rank_count} devices.",
                    "Call it outside `jit`, or use `shard_map`.",
                )
            (order,) = grid.groups(grid.names)
            job = tuple(process * len(order) + rank for process in range(self.processes) for rank in order)
            grid, spanning = Grid(("job",), (len(job),), job), dict.fromkeys(spanning, ("job",))
        block = between_ranks(block, self._variance, grid, spanning, local)
        return on_blocks(block, local, self.in_axes, self.out_axes, operands)
