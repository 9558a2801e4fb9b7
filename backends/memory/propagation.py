"""Which sharding a result reports: each axis stays split as the operands' axes that it comes from are.

None stands for an array that is on no mesh.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from fjax.backends.backend import Executable
from fjax.backends.memory.devices import Place
from fjax.backends.memory.placement import moved, place_of
from fjax.compiler.array import Array, Concrete, Resident
from fjax.compiler.config import settings
from fjax.compiler.ir import ArrayType, Atom, Equation, Program
from fjax.compiler.primitive import Identity, Primitive
from fjax.compiler.primitives import views
from fjax.compiler.primitives.calls import Cond, Inlined
from fjax.compiler.primitives.checkpoint import Barrier
from fjax.compiler.primitives.contractions import Convolve, Dot
from fjax.compiler.primitives.indexing import Gather, Scatter
from fjax.compiler.primitives.loops import Scan, While
from fjax.compiler.primitives.reductions import ArgReduce, Reduce
from fjax.compiler.primitives.transfer import Transfer
from fjax.compiler.symbolic.dims import product
from fjax.compiler.tracing import ProgramTrace, ProgramTracer, concrete
from fjax.compiler.transforms.forward import Dual

Shardings = Sequence[Any]


def _origins(primitive: Primitive, types: Sequence[ArrayType], result: ArrayType) -> list[tuple[int, int, int]]:
    """Triples of an axis of the result, an operand, and the axis of that which it continues. The first ones win."""
    x = types[0]
    in_order = lambda axes, operand=0, start=0: [(at, operand, axis) for at, axis in enumerate(axes, start)]
    but = lambda type, *dropped: [axis for axis in range(type.ndim) if axis not in dropped]
    match primitive:
        case views.Broadcast():
            return in_order(range(x.ndim), start=result.ndim - x.ndim)
        case views.Transpose(order):
            return in_order(order)
        case views.Reshape():
            starts = lambda shape: {product(shape[:axis]): axis for axis in range(len(shape))}
            old, new = starts(x.shape), starts(result.shape)
            return [(new[start], 0, old[start]) for start in new.keys() & old.keys()]
        case Reduce() | ArgReduce():
            return in_order(but(x, *primitive.axes))
        case Dot(contracted, batched):
            left, right = (but(types[side], *contracted[side], *batched[side]) for side in (0, 1))
            rest = in_order(batched[1], 1) + in_order(right, 1, result.ndim - len(right))
            return in_order([*batched[0], *left]) + rest
        case Convolve():
            return [(1, 0, 1), (result.ndim - 1, 1, types[1].ndim - 1)]
        case Gather():
            points = result.ndim - x.ndim
            indices = [each for i in range(1, len(types)) for each in in_order(range(types[i].ndim), i)]
            return indices + [(points + axis, 0, axis) for axis in but(x, *primitive.axes)]
        case Scatter():
            return in_order(range(x.ndim))
    return [each for i, y in enumerate(types) if y.ndim == result.ndim for each in in_order(range(y.ndim), i)]


def _merged(primitive: Primitive, types: Sequence[ArrayType], shardings: Shardings, result: ArrayType) -> Any:
    first = next(filter(None, shardings))
    splits, sizes = [tuple[Hashable, ...]()] * result.ndim, first.mesh.shape
    for at, operand, axis in _origins(primitive, types, result):
        if (sharding := shardings[operand]) and sharding.mesh.shape_tuple == first.mesh.shape_tuple and not splits[at]:
            names = sharding._splits(types[operand].ndim)[axis]
            if set(names).isdisjoint(sum(splits, ())) and result.shape[at] % product(map(sizes.get, names)) == 0:
                splits[at] = names
    return first._with_splits(tuple(splits))


def _shifted(sharding: Any, is_stacked: bool) -> Any:
    """That of a stack of such arrays, or else of one row."""
    if sharding is None:
        return None
    splits = sharding.spec._splits()
    return sharding._with_splits(((), *splits) if is_stacked else splits[1:])


def _on_mesh(sharding: Any) -> Any:
    return sharding if hasattr(sharding, "mesh") else None


def of_results(
    primitive: Primitive, types: Sequence[ArrayType], shardings: Shardings, results: Sequence[ArrayType]
) -> Shardings:
    match primitive:
        case Transfer(Place(sharding=sharding)):
            return [_on_mesh(sharding) and sharding._imposed_on(shardings[0], types[0].ndim)]
        case Identity() | Barrier():
            return shardings
        case Inlined() if len(primitive.program.inputs) == len(types):
            return of_outputs(primitive.program, shardings)
        case Cond(branches):
            choices = zip(*(of_outputs(branch, shardings[1:]) for branch in branches))
            return [next(filter(None, each), None) for each in choices]
        case While():
            return of_outputs(primitive.body, shardings)
        case Scan(body, _, constants, carried):
            rows = [_shifted(each, False) for each in shardings[constants + carried :]]
            found = of_outputs(body, [*shardings[: constants + carried], *rows])
            return [*found[:carried], *(_shifted(each, True) for each in found[carried:])]
    return [_merged(primitive, types, shardings, result) if any(shardings) else None for result in results]


def _advance(known: dict[Atom, Any], equations: Iterable[Equation]) -> None:
    for primitive, inputs, outputs, _ in equations:
        types, results = [atom.type for atom in inputs], [atom.type for atom in outputs]
        known.update(zip(outputs, of_results(primitive, types, list(map(known.get, inputs)), results)))


def of_outputs(program: Program, shardings: Shardings) -> Shardings:
    _advance(known := dict[Atom, Any](zip(program.inputs, shardings)), program.equations)
    return list(map(known.get, program.outputs))


class _Progress:
    """What is known of a trace's variables, from so many of its equations."""

    def __init__(self) -> None:
        self.known, self.count = dict[Atom, Any](), 0


_progress = WeakKeyDictionary[ProgramTrace, _Progress]()


def declare(inputs: Sequence[Any], shardings: Shardings) -> None:
    """Gives the inputs of a function that is being traced the shardings of its arguments."""
    for x, sharding in zip(inputs, shardings):
        if sharding and type(x) is ProgramTracer:
            _progress.setdefault(x.owner, _Progress()).known[x.variable] = sharding


def sharding_of(x: Array) -> Any:
    if isinstance(x, Dual):
        return sharding_of(x.primal)
    if type(x) is not ProgramTracer:
        return _on_mesh(place.sharding) if (place := place_of(x)).committed else None
    trace, progress = x.owner, _progress.setdefault(x.owner, _Progress())
    if x.variable not in progress.known:
        progress.known |= {var: sharding_of(y) for y, var in trace.captured.values() if var not in progress.known}
        _advance(progress.known, trace.equations[progress.count :])
        progress.count = len(trace.equations)
    return progress.known.get(x.variable)


def on_devices(shardings: Shardings, known: Shardings = ()) -> Shardings:
    """Each on a mesh with devices: its own, or one of its shape that is known or current. If there is none, None."""
    has_devices = lambda mesh: hasattr(mesh, "_flat")
    meshes = [*(each.mesh for each in (*known, *shardings) if each), settings().mesh]
    real = {mesh.shape_tuple: mesh for mesh in reversed(meshes) if has_devices(mesh)}
    completed = lambda each: each.update(mesh=mesh) if (mesh := real.get(each.mesh.shape_tuple)) else None
    return [each if each is None or has_devices(each.mesh) else completed(each) for each in shardings]


def transferred(x: Concrete, place: Place) -> Concrete:
    """What a `Transfer` gives outside `jit`."""
    if _on_mesh(place.sharding):
        (sharding,) = on_devices([place.sharding._imposed_on(sharding_of(x), x.ndim)])
        place = sharding._place() if sharding else place_of(x)
    return moved(x, place)


def _labelled(x: Array, sharding: Any) -> Array:
    """A result that nothing else holds yet, on a mesh."""
    if sharding is None:
        return x
    place, data = sharding._place(), concrete(x).data
    if (
        isinstance(data, Resident)
        and data.place.device is place.device
        and not (place.is_global or data.place.is_global)
    ):
        data.place = place
        return x
    return moved(concrete(x), place)


def label_results(primitive: Primitive, operands: Sequence[Array], results: Sequence[Array]) -> list[Array]:
    """The results of a primitive that has just been run, with their shardings."""
    types, shardings = [x.type for x in operands], list(map(sharding_of, operands))
    found = on_devices(of_results(primitive, types, shardings, [x.type for x in results]), shardings)
    whole = lambda x: (own := sharding_of(x)) and own._with_splits(((),) * x.ndim)  # It ran on the current mesh.
    return [_labelled(x, sharding or whole(x)) for x, sharding in zip(results, found)]


class Labelling(Executable):
    """Gives the results of another executable the shardings that follow from those of its arguments."""

    def __init__(self, inner: Executable, arguments: Shardings, results: Shardings) -> None:
        vars(self).update({name: getattr(inner, name) for name in vars(inner).keys() - {"try_call"}})
        self.inner, self.arguments, self.results = inner, arguments, results

    def try_call(self, *arguments: Any) -> list[Array] | None:
        for x, expected, sharding in zip(arguments, self.inputs, self.arguments):
            if type(x) is not Concrete or x.type is not expected or x.data is None:
                return None
            device, is_committed, found = place_of(x)
            if (found is not sharding and found != sharding) or (is_committed and device is not self.place.device):
                return None
        return self.call(arguments)

    def call(self, arguments: Sequence[Array]) -> list[Array]:
        return list(map(_labelled, self.inner.call(arguments), self.results))
