"""Which sharding a result reports: in a type, and after one operation, each axis stays split as the operands' axes
that share its factors are (`compiler/partition/factors.py`).

None stands for an array that is on no mesh.
"""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from fjax.backends.backend import Executable
from fjax.backends.memory.devices import Place
from fjax.backends.memory.placement import moved, place_of
from fjax.compiler.array import Array, Concrete, Resident
from fjax.compiler.config import settings
from fjax.compiler.ir import ArrayType, Atom, Equation, Program, Var, all_equations
from fjax.compiler.partition import Grid, Split, Wish, result_splits, whole
from fjax.compiler.partition.factors import rule_of
from fjax.compiler.primitive import Identity, Primitive
from fjax.compiler.primitives.calls import Cond, Inlined
from fjax.compiler.primitives.checkpoint import Barrier
from fjax.compiler.primitives.loops import Scan, While
from fjax.compiler.primitives.transfer import Transfer
from fjax.compiler.tracing import ProgramTrace, ProgramTracer, concrete
from fjax.compiler.transforms.forward import Dual

Shardings = Sequence[Any]


def device_grid(mesh: Any) -> Grid:
    """With a rank for each device."""
    return Grid(mesh.axis_names, mesh.axis_sizes, tuple(range(mesh.size)))


def is_on(sharding: Any, mesh: Any) -> bool:
    return hasattr(sharding, "mesh") and sharding.mesh.shape_tuple == mesh.shape_tuple


def _merged(
    primitive: Primitive, types: Sequence[ArrayType], shardings: Shardings, results: Sequence[ArrayType]
) -> Any:
    first = next(filter(None, shardings))
    splits = [each._splits(type.ndim) if is_on(each, first.mesh) else () for each, type in zip(shardings, types)]
    rule = rule_of(Equation(primitive, tuple(map(Var, types)), tuple(map(Var, results)), None), {})
    found = [whole(type.ndim) for type in results] if rule is None else rule.forward(splits, device_grid(first.mesh))
    return list(map(first._with_splits, found))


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
            return [_on_mesh(sharding) and sharding._imposed_on(shardings[0], types[0].shape)]
        case Identity() | Barrier():
            return shardings
        case Inlined() if len(primitive.program.inputs) == len(types):
            return _forward(primitive.program, shardings)
        case Cond(branches):
            choices = zip(*(_forward(branch, shardings[1:]) for branch in branches))
            return [next(filter(None, each), None) for each in choices]
        case While():
            return _forward(primitive.body, shardings)
        case Scan(body, _, constants, carried):
            rows = [_shifted(each, False) for each in shardings[constants + carried :]]
            found = _forward(body, [*shardings[: constants + carried], *rows])
            return [*found[:carried], *(_shifted(each, True) for each in found[carried:])]
    return _merged(primitive, types, shardings, results) if any(shardings) else [None] * len(results)


def _advance(known: dict[Atom, Any], equations: Iterable[Equation]) -> None:
    for primitive, inputs, outputs, _ in equations:
        types, results = [atom.type for atom in inputs], [atom.type for atom in outputs]
        known.update(zip(outputs, of_results(primitive, types, list(map(known.get, inputs)), results)))


def _forward(program: Program, shardings: Shardings) -> Shardings:
    _advance(known := dict[Atom, Any](zip(program.inputs, shardings)), program.equations)
    return list(map(known.get, program.outputs))


def of_outputs(program: Program, shardings: Shardings) -> Shardings:
    """Along a mesh's automatic axes the partitioner chooses, with the whole program in view."""
    found = _forward(program, shardings)
    asked = [x.primitive.place.sharding for x in all_equations(program) if isinstance(x.primitive, Transfer)]
    first = next((each for each in (*shardings, *asked) if _on_mesh(each) and any(each.spec._splits())), None)
    if first is None or not (mesh := first.mesh).auto_axes:
        return found

    def wish(sharding: Any, type: ArrayType) -> Wish | None:
        if not is_on(sharding, mesh):
            return None
        return tuple(names if isinstance(n, int) else () for n, names in zip(type.shape, sharding._wish(type.ndim)))

    def chosen(old: Any, split: Split) -> Any:
        if old is not None and not is_on(old, mesh):
            return old
        own = whole(len(split)) if old is None else old._splits(len(split))
        typed = lambda each: [[name for name in names if name in mesh.explicit_axes] for names in each]
        return old if split == own or typed(split) != typed(own) else (old or first)._with_splits(split)

    inputs = [wish(each, type) or whole(type.ndim) for each, type in zip(shardings, program.input_types)]
    splits = result_splits(program, device_grid(mesh), inputs, lambda place, type: wish(place.sharding, type))
    return list(map(chosen, found, splits))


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
        (sharding,) = on_devices([place.sharding._imposed_on(sharding_of(x), x.shape)])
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
