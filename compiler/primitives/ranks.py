"""Messages between ranks: copies of one program that run side by side, in processes or on GPUs.

They are effects, since every rank must send and receive them in the same order. A message with `groups` is
exchanged within each group, all at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from functools import partial
from typing import ClassVar

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitive import Communication, Flags, Interpreter, Routine, Tangents, primitive, shares_parameters
from fjax.compiler.primitives import elementwise, reductions, views
from fjax.compiler.symbolic.dims import Dim, static

Groups = tuple[tuple[int, ...], ...]  # Equally long, with each rank in one of them. None at all is one of all ranks.

_LONGEST_DESCRIPTION = 400  # Characters, in what ranks that disagree are told.
_FLOAT_DTYPES = {"float16": dtypes.FLOAT32, "bfloat16": dtypes.FLOAT32}  # MPI can add neither.


@shares_parameters
class Message(Communication, Routine):
    """Every one with an operand has one result, and is linear unless it says otherwise."""

    family = "ranks"
    has_effects = can_fail = True
    count: int  # Of the ranks.
    groups: Groups = field(default=(), kw_only=True, repr=False)
    # Sends the message with NumPy arrays. The back ends install it when a job starts.
    transport: ClassVar[Callable[[Message, Sequence[np.ndarray]], list[np.ndarray]]]

    def __post_init__(self) -> None:
        if groups := tuple(sorted(map(tuple, self.groups))):
            assert np.array_equal(np.sort(groups, axis=None), range(self.count)), (groups, self.count)
        object.__setattr__(self, "groups", () if groups == (tuple(range(self.count)),) else groups)

    @property
    def members(self) -> int:
        """How many ranks a group has."""
        return _members(self.count, self.groups)

    def group_of(self, rank: int) -> Sequence[int]:
        return next((group for group in self.groups if rank in group), range(self.count))

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        static(types[0].shape)
        return types

    def describe(self, types: Sequence[ArrayType]) -> str:
        """Equal on the ranks that may exchange it."""
        within = f" within {[list(group) for group in self.groups]}" if self.groups else ""
        return f"{self.verb} {str(types[0]).lstrip('~')}{within}"

    def remark(self, types: Sequence[ArrayType]) -> str:
        """The size of the array that each rank puts in."""
        return "".join(f"{static([type.size])[0] * type.dtype.itemsize:,} bytes" for type in types)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, groups={self.groups}]" if self.groups else super().__repr__()

    @property
    def verb(self) -> str:
        raise NotImplementedError

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return Message.transport(self, operands)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        return self.bind(*operands), mapped


@primitive
class RankIndex(Message):
    """The number of this rank. It sends nothing, and keeps the program the same on all of them."""

    has_effects = can_fail = False

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return [ArrayType((), dtypes.INT32)]


@primitive
class RankAgree(Message):
    """Fails unless every rank is about to run the same program. See `digest.outline` for the two hashes."""

    description: str = field(repr=False)
    structure: int = field(repr=False)
    constants: int = field(repr=False)

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return []

    def describe(self, types: Sequence[ArrayType]) -> str:
        text, half = self.description, _LONGEST_DESCRIPTION // 2
        text = text if len(text) < 2 * half else f"{text[:half]} ... {text[-half:]}"
        return f"runs {text} (program {self.structure % 16**6:06x})"


@primitive
class RankReduce(Message):
    """All-reduce: the "add" or the "max" over the group. See `reduce` for the operands that it takes."""

    operation: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(tuple(sorted(group)) for group in self.groups))
        super().__post_init__()

    @property
    def verb(self) -> str:
        return "sums" if self.operation == "add" else "takes the maximum of"

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        assert self.operation == "add", "a maximum's derivative is its collective's"
        return super().push_forward(primals, tangents)


@primitive
class RankGather(Message):
    """All-gather: the values of the group along a new first axis."""

    verb = "gathers"

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return [type.with_shape((self.members, *type.shape)) for type in super().result_types(types)]

    def transpose(self, cotangent: Array) -> Array:
        return sum_scatter(cotangent, self.count, self.groups)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        return [views.move_axis(self(*operands), 1, 0)], mapped


@primitive
class RankScatter(Message):
    """Reduce-scatter: member `i` of the group gets the sum of everyone's row `i`. It takes what `RankReduce` takes."""

    verb, operation = "sums and scatters", "add"

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        assert types[0].shape[0] == self.members, (types, self.members)
        return [type.with_shape(type.shape[1:]) for type in super().result_types(types)]

    def transpose(self, cotangent: Array) -> Array:
        return gather(cotangent, self.count, self.groups)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        return [self(views.move_axis(operands[0], 0, 1))], mapped


@primitive
class RankExchange(Message):
    """All-to-all: row `i` of the operand goes to member `i` of the group, and row `i` of the result comes from it."""

    verb = "exchanges"

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        assert types[0].shape[0] == self.members, (types, self.members)
        return super().result_types(types)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        return [views.move_axis(self(views.move_axis(operands[0], 0, 1)), 1, 0)], mapped


@primitive
class RankSend(Message):
    """Sends the value along (source, destination) pairs of ranks. One that is sent nothing gets zeros."""

    pairs: tuple[tuple[int, int], ...]

    @property
    def verb(self) -> str:
        return f"sends along {list(self.pairs)}"

    def peers(self, rank: int) -> tuple[int, int]:
        """Where the rank's result comes from, and where its operand goes; -1 for nowhere."""
        return {to: source for source, to in self.pairs}.get(rank, -1), dict(self.pairs).get(rank, -1)

    def transpose(self, cotangent: Array) -> Array:
        return RankSend(self.count, tuple(sorted((to, source) for source, to in self.pairs)))(cotangent)


def _members(count: int, groups: Groups) -> int:
    return len(groups[0]) if groups else count


def _widened(message: Callable[[Array], Array], x: Array) -> Array:
    """Applies it in a dtype that MPI and NCCL both compute with."""
    if x.dtype in dtypes.EMULATED:
        return elementwise.convert(_widened(message, elementwise.widen(x)), x.dtype, x.type.weak)
    wide = _FLOAT_DTYPES.get(x.dtype.name, dtypes.INT32 if x.dtype.itemsize < 4 else x.dtype)
    if wide == x.dtype:
        return message(x)
    return elementwise.convert(message(elementwise.convert(x, wide)), x.dtype, x.type.weak)


def gather(x: Array, count: int, groups: Groups = ()) -> Array:
    """All-gather: the group's values along a new first axis."""
    return views.reshape(x, (1, *x.shape)) if _members(count, groups) == 1 else RankGather(count, groups=groups)(x)


def exchange(x: Array, count: int, groups: Groups = ()) -> Array:
    """All-to-all along the first axis, which has a row for each member of the group."""
    return x if _members(count, groups) == 1 else RankExchange(count, groups=groups)(x)


def sum_scatter(x: Array, count: int, groups: Groups = ()) -> Array:
    """Reduce-scatter: the sum over the group of this rank's row, for any dtype."""
    if _members(count, groups) == 1:
        return views.reshape(x, x.shape[1:])
    return _widened(RankScatter(count, groups=groups), x)


def reduce(operation: str, x: Array, count: int, groups: Groups = ()) -> Array:
    """The "add", "max" or "min" over the group, for any dtype."""
    if _members(count, groups) == 1:
        return x
    if operation == "add":
        return _widened(RankReduce(count, "add", groups=groups), x)
    if dtypes.kind(x.dtype) == "c":
        return reductions.reduce(operation, gather(x, count, groups), [0])
    return _widened(partial(_extreme, operation, RankReduce(count, "max", groups=groups)), x)


def _extreme(operation: str, maximum: RankReduce, x: Array) -> Array:
    """What MPI and NCCL do with a NaN is not defined, so they see none."""
    is_float = dtypes.kind(x.dtype) == "f"
    if operation == "min":
        return -_extreme("max", maximum, -x) if is_float else ~maximum(~x)
    if not is_float:
        return maximum(x)
    is_nan, constant = x != x, lambda value: views.full(x.shape, value, x.dtype, x.type.weak)
    largest = maximum(elementwise.select(is_nan, constant(-np.inf), x))
    return elementwise.select(maximum(elementwise.convert(is_nan, x.dtype)) > 0, constant(np.nan), largest)
