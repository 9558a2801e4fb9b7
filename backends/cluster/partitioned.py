"""Runs a program of whole arrays on the ranks of a mesh, each of which computes with its own pieces."""

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from fjax.backends.backend import Executable, announced, find_backend
from fjax.backends.cluster.global_arrays import Global, check_same_everywhere, pieces_of, recut
from fjax.backends.cluster.grids import Ranks, ranks_of
from fjax.backends.cluster.topology import topology
from fjax.backends.memory.devices import Place
from fjax.backends.memory.placement import hold, is_borrowed, put
from fjax.backends.memory.propagation import Shardings, of_outputs, on_devices
from fjax.compiler.array import Array, Concrete, committed_place
from fjax.compiler.digest import outline, short_hash
from fjax.compiler.ir import ArrayType, Atom, Equation, Program, Var, all_equations, memoized
from fjax.compiler.partition import Split, Wish, partition
from fjax.compiler.primitive import Flags, Primitive, sends_messages
from fjax.compiler.primitives.ranks import RankAgree
from fjax.compiler.primitives.transfer import Transfer
from fjax.compiler.symbolic.sizing import Sizes, resize
from fjax.compiler.tracing import concrete

Pieces = Sequence[Sequence[Concrete]]  # For each array, those of this process's ranks.
Runner = Callable[[Pieces], Pieces]


def spanning(sharding: Any) -> Any:
    """The sharding if it is over several ranks, and otherwise None."""
    return sharding if getattr(sharding, "_spans_ranks", False) else None


def _mesh_among(primitives: Sequence[Primitive]) -> Any:
    """That of a manual region comes first, since it needs the axes."""
    named = [getattr(each, "mesh", None) for each in primitives]
    named += [getattr(each.place.sharding, "mesh", None) for each in primitives if isinstance(each, Transfer)]
    return next(filter(spanning, named), None)


@memoized
def mesh_in(program: Program) -> Any:
    """The mesh of several ranks that it names, if any."""
    return _mesh_among([equation.primitive for equation in all_equations(program)])


def mesh_of(primitive: Primitive) -> Any:
    return _mesh_among([primitive]) or next(filter(None, (mesh_in(each) for _, each in primitive.programs())), None)


def is_per_process(primitive: Primitive) -> bool:
    """Whether it holds a `pmap` over a job. That takes each process's own arrays, so no mesh has a say in it."""
    inner = (x.primitive for _, program in primitive.programs() for x in all_equations(program))
    return any(getattr(each, "processes", 1) > 1 for each in (primitive, *inner))


def asked_of_inputs(program: Program) -> Shardings:
    """For each input that is only read through constraints to one sharding over several ranks, that sharding."""
    asked: dict[Atom, set[Any]] = {var: set() for var in program.inputs}
    for primitive, inputs, _, _ in program.equations:
        for atom in asked.keys() & inputs:
            asked[atom].add(primitive.place.sharding if isinstance(primitive, Transfer) else None)
    found = [spanning(each.pop()) if len(each) == 1 else None for each in asked.values()]
    return [each and each._imposed_on(None, var.type.shape) for each, var in zip(found, asked)]


def _described(types: Sequence[ArrayType], splits: Sequence[Split]) -> str:
    over = lambda split: f" over {' and '.join(map(str, sum(split, ())))}" if any(split) else ""
    return ", ".join(str(type).lstrip("~") + over(split) for type, split in zip(types, splits))


def rank_program(program: Program, ranks: Ranks, inputs: Sequence[Split], outputs: Sequence[Split]) -> Program:
    """What each rank runs. Processes first check that they agree on it, if they rely on each other."""

    def constraint(place: Place, type: ArrayType) -> Wish | None:
        sharding = place.sharding
        if hasattr(sharding, "mesh"):
            (sharding,) = on_devices([sharding], [ranks.mesh._place().sharding])
        if not ranks.has(sharding):
            return None
        split = ranks.split(sharding, type.ndim)
        return tuple(None if names is None else axes for names, axes in zip(sharding._wish(type.ndim), split))

    own, _ = partition(program, ranks.grid, inputs, outputs, constraint)
    if not ranks.is_shared or not any(sends_messages(equation.primitive) for equation in own.equations):
        return own
    structure, constants = outline(own)
    structure ^= short_hash(repr((ranks.grid.sizes, ranks.grid.ranks)))
    description = f"a program on {_described(program.input_types, inputs) or 'no arrays'}"
    check = Equation(RankAgree(ranks.grid.rank_count, description, structure, constants), (), (), None)
    return Program(own.inputs, [check, *own.equations], own.outputs)


def runner(program: Program, donated: Flags, ranks: Ranks, compile: Callable[..., Executable]) -> Runner:
    """Runs one rank's program on those of this process, and deletes the donated pieces. `compile` is for the CPU."""
    places = [Place(device, True) for _, device in ranks.local]
    if not ranks.is_host:
        from fjax.backends.cluster.multi_gpu import GpuRunner

        return GpuRunner(program, donated, places, ranks.is_shared)
    if ranks.is_shared:
        call = compile(program, donated, places[0]).call
        return lambda inputs: [(x,) for x in call([pieces[0] for pieces in inputs])]  # type: ignore[misc]
    simulate: Any = topology.simulator

    def simulated(inputs: Pieces) -> Pieces:
        outputs = simulate(program, [[pieces[rank].known_value() for pieces in inputs] for rank in range(len(places))])
        for piece in (piece for pieces, is_donated in zip(inputs, donated) if is_donated for piece in pieces):
            piece.data = None
        types = program.output_types
        return [[hold(x, type, place) for x, place in zip(own, places)] for own, type in zip(zip(*outputs), types)]

    return simulated


@lru_cache(maxsize=256)
def resharding(type: ArrayType, ranks: Ranks, old: Split, new: Split) -> Runner:
    program = rank_program(Program([var := Var(type)], [], [var]), ranks, [old], [new])
    return runner(program, (False,), ranks, find_backend("reference").compile)  # It only moves elements.


class Partitioning:
    """How a program runs on a mesh, for arguments with these shardings. None stands for one that is on no mesh."""

    def __init__(self, program: Program, mesh: Any, shardings: Shardings) -> None:
        self.ranks = ranks = ranks_of(mesh)
        given = [spanning(each) or asked for each, asked in zip(shardings, asked_of_inputs(program))]
        replicated = lambda type: mesh._place().sharding._with_splits(((),) * type.ndim)
        self.arguments = [each or mesh._place().sharding for each in given]
        found = on_devices(of_outputs(program, given), [mesh._place().sharding])
        self.results = [spanning(each) or replicated(type) for each, type in zip(found, program.output_types)]
        self.inputs = [ranks.split(each, type.ndim) for each, type in zip(given, program.input_types)]
        self.outputs = [ranks.split(each, type.ndim) for each, type in zip(self.results, program.output_types)]
        self.program = rank_program(program, ranks, self.inputs, self.outputs)


@memoized
def partitioning(program: Program, mesh: Any, shardings: tuple[Any, ...], sizes: Sizes = ()) -> Partitioning:
    return Partitioning(resize(program, dict(sizes)), mesh, shardings)


class PartitionedExecutable(Executable):
    """Takes arrays from anywhere, though it is made for these `shardings`, and gives global ones."""

    def __init__(
        self,
        program: Program,
        donated: Flags,
        mesh: Any,
        shardings: Shardings,
        sizes: Sizes,
        compile: Callable[..., Executable],
    ) -> None:
        super().__init__(program, donated, mesh._place(), False, sizes)
        self.shardings, self.plan = list(shardings), partitioning(program, mesh, tuple(shardings), sizes)
        announced(self.place.device.backend)
        self.run = runner(self.plan.program, donated, self.plan.ranks, compile)
        self.places = [each._place() for each in self.plan.results]
        # Those whose pieces are already cut as this grid needs them, or as their own does.
        self._fitting = [each if spanning(each) and each.mesh == mesh else None for each in self.plan.arguments]
        self._foreign = [position for position, each in enumerate(self.plan.results) if each.mesh != mesh]
        self._copies: dict[int, tuple[weakref.ref[Concrete], Sequence[Concrete]]] = {}

    def try_call(self, *arguments: Any) -> list[Array] | None:
        for x, expected, sharding in zip(arguments, self.inputs, self.shardings):
            if type(x) is not Concrete or x.type is not expected or x.data is None:
                return None
            found = (place := committed_place(x)) and (place.sharding or place)
            if found is not sharding and found != sharding:
                return None
        return self.call(arguments)

    def _pieces(self, position: int, x: Concrete) -> Sequence[Concrete]:
        ranks, split = self.plan.ranks, self.plan.inputs[position]
        if type(x.data) is Global:
            return pieces_of(x, ranks, split)
        if ranks.is_host:
            return [x] if ranks.is_shared and not any(split) else pieces_of(x, ranks, split)
        if (kept := self._copies.get(position)) and kept[0]() is x:
            return kept[1]
        pieces, copies = pieces_of(x, ranks, split), self._copies
        if x.ndim and not self.flags[position] and not is_borrowed(x):  # It is likely to be passed again.
            copies[position] = weakref.ref(x, lambda _: copies.pop(position, None)), pieces
        return pieces

    def resident(self, position: int, x: Concrete) -> Concrete:
        """An equal array that fits, for an input that is the same at every call."""
        self.shardings[position] = sharding = self.plan.arguments[position]
        return put(x, sharding._place())

    def call(self, arguments: Sequence[Any]) -> list[Array]:
        plan, inputs, sliced = self.plan, [], []
        for position, (x, fitting) in enumerate(zip(map(concrete, arguments), self._fitting)):
            data = x.live_data()
            if type(data) is Global and ((found := data.place.sharding) is fitting or found == fitting):
                inputs.append(data.pieces)
                continue
            inputs.append(self._pieces(position, x))
            if plan.ranks.is_shared and type(data) is not Global and any(plan.inputs[position]):
                sliced.append(x)
        if sliced:
            check_same_everywhere(sliced, "a jitted function")
        try:
            outputs = list(self.run(inputs))
        finally:
            for position in self.donated:
                if any(piece.data is None for piece in inputs[position]):
                    arguments[position].data = None
        for position in self._foreign:
            sharding, result = plan.results[position], self.outputs[position]
            old, ranks = (plan.ranks, plan.outputs[position]), ranks_of(sharding.mesh)
            outputs[position] = recut(outputs[position], result, *old, ranks, ranks.split(sharding, result.ndim))
        return list(map(Concrete, map(Global, self.places, outputs), self.outputs))
