"""`debug_nans` and `debug_infs`: finds the operation that made a NaN or an infinity which reached the user.

One that is masked before anyone sees it, as in `where(x > 0, log(x), 0)`, is no fault. So values are followed from
the operation that made them, and only results are judged.
"""

import itertools
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from fjax.backends.eager import evaluate_primitive
from fjax.backends.executable import Executable
from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete
from fjax.compiler.config import settings
from fjax.compiler.digest import sends_messages
from fjax.compiler.errors import NonFiniteError, Source, entry_frame, user_source
from fjax.compiler.ir import ArrayType, Atom, Literal, Program
from fjax.compiler.primitive import Operation, Primitive
from fjax.compiler.primitives.callbacks import Callback
from fjax.compiler.primitives.calls import Call
from fjax.compiler.primitives.loops import Scan, While
from fjax.compiler.tracing import state
from fjax.compiler.transforms.forward import Dual
from fjax.tree_util import keystr, tree_leaves_with_path

_TESTS = {"nan": np.isnan, "inf": np.isinf}
_order = itertools.count()


class _Origin(NamedTuple):
    order: float
    story: str
    source: Source | None


_Origins = Sequence[_Origin | None]


def _watched() -> list[str]:
    return ["nan"] * settings.modes.debug_nans + ["inf"] * settings.modes.debug_infs


def _holds(value: np.ndarray, kind: str) -> bool:
    return dtypes.is_inexact(value.dtype) and bool(_TESTS[kind](value).any())


def _first(origins: _Origins) -> _Origin | None:
    return min(filter(None, origins), default=None, key=lambda origin: origin.order)


def _given(story: str, source: Source | None = None) -> _Origin:
    """For a value that no operation made. One that did is the likelier fault, so this comes last."""
    return _Origin(np.inf, story, source)


def _shown(operand: np.ndarray, position: tuple[int, ...] | None) -> str:
    type = ArrayType(operand.shape, operand.dtype)
    if not operand.ndim or position is not None:
        return f"{type} = {operand[position if operand.ndim else ()]!s}"
    if not operand.size or dtypes.kind(operand.dtype) not in "fiu":
        return str(type)
    return f"{type} from {operand.min()!s} to {operand.max()!s}"


def _made(
    primitive: Primitive, operands: Sequence[np.ndarray], result: np.ndarray, kind: str, source: Source | None
) -> _Origin:
    position = tuple(map(int, np.argwhere(_TESTS[kind](result))[0]))
    is_elementwise = all(x.shape in ((), result.shape) for x in operands)
    shown = ", ".join(
        _shown(x, position if is_elementwise and isinstance(primitive, Operation) else None) for x in operands
    )
    where = f" at {list(position)}" if position else ""
    return _Origin(next(_order), f"It was made by {primitive.name}({shown}){where}", source)


class _Search:
    """Runs a program again on the reference back end. It prints nothing, but calls callbacks that have results."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def apply(
        self, primitive: Primitive, operands: Sequence[np.ndarray], origins: _Origins, source: Source | None
    ) -> tuple[list[np.ndarray], _Origins]:
        if isinstance(primitive, Callback) and not primitive.types:
            return [], []
        if isinstance(primitive, Call):
            return self.run(primitive.body, operands, origins)
        inherited, runs = _first(origins), Counter[int]()

        def run_inner(program: Program, values: Sequence[np.ndarray]) -> list[np.ndarray]:
            nonlocal inherited
            start, step = next(_order), runs[id(program)]
            runs[id(program)] += 1
            results, found = self.run(program, values, [inherited if _holds(x, self._kind) else None for x in values])
            new = _first([each for each in found if each and each is not inherited])
            if new and start < new.order < np.inf and isinstance(primitive, Scan | While):
                if isinstance(primitive, Scan) and primitive.reverse:
                    step = primitive.length - 1 - step
                new = new._replace(story=f"{new.story}, in step {step} of the loop at {source}")
            inherited = _first([inherited, new])
            return results

        results = primitive.interpret(run_inner, operands)
        blame = lambda result: inherited or _made(primitive, operands, result, self._kind, source)
        return results, [blame(result) if _holds(result, self._kind) else None for result in results]

    def run(
        self, program: Program, arguments: Sequence[np.ndarray], origins: _Origins
    ) -> tuple[list[np.ndarray], _Origins]:
        values: dict[Atom, np.ndarray] = dict(zip(program.inputs, arguments))
        known: dict[Atom, _Origin | None] = dict(zip(program.inputs, origins))
        read = lambda atom: atom.value if isinstance(atom, Literal) else values[atom]

        def origin(atom: Atom, source: Source | None) -> _Origin | None:
            is_constant = isinstance(atom, Literal) and _holds(atom.value, self._kind)
            return _given("It is a constant", source) if is_constant else known.get(atom)

        for primitive, inputs, outputs, source in program.equations:
            results, found = self.apply(primitive, list(map(read, inputs)), [origin(x, source) for x in inputs], source)
            values.update(zip(outputs, results))
            known.update(zip(outputs, found))
        return list(map(read, program.outputs)), [origin(atom, None) for atom in program.outputs]


def _search(primitive: Primitive, operands: Sequence[Array], origins: _Origins, kind: str) -> _Origins:
    """Nothing, if the operands are gone, or if other ranks would have to run it again too."""
    if sends_messages(primitive) or any(type(x) is not Concrete or x.data is None for x in operands):
        return ()
    with np.errstate(all="ignore"):
        values = [x.known_value("array") for x in operands]
        return _Search(kind).apply(primitive, values, origins, state.source or user_source())[1]


def _error(kind: str, what: str, origin: _Origin | None) -> NonFiniteError:
    story = origin.story if origin else "Running it again operation by operation did not show where it was made"
    error = NonFiniteError(
        f"invalid value ({kind}) in {what}. {story}.",
        "To look at the values before it, use `debug.print`, or step through under `disable_jit`.",
    )
    error.source = (origin and origin.source) or error.source
    return error


def check_call(
    executable: Executable, operands: Sequence[Array], names: Callable[[], Sequence[str]], result: Any, where: str
) -> None:
    """`names` are those of the last operands. The others were closed over."""
    for kind, (position, (path, leaf)) in itertools.product(_watched(), enumerate(tree_leaves_with_path(result))):
        if _holds(leaf.known_value(), kind):
            labels = ["an array that the function closes over"] * (len(operands) - len(names())) + list(names())
            origins = [
                _given(f"It was already in {label}") if x.data is not None and _holds(x.known_value(), kind) else None  # type: ignore[call-arg]
                for x, label in zip(operands, labels)
            ]
            found = _search(Call(executable.program, executable.sizes), operands, origins, kind)
            raise _error(kind, f"`result{keystr(path)}`, from {where}", found[position] if found else None)


class _Suspects(threading.local):
    """The latest arrays that eager operations gave with such a value."""

    def __init__(self) -> None:
        self.recent: deque[tuple[Array, str, _Origin]] = deque(maxlen=256)
        self.is_waiting = False

    def origin(self, x: Array, kind: str) -> _Origin | None:
        return next((origin for array, its, origin in self.recent if array is x and its == kind), None)


_suspects = _Suspects()


def evaluate_watched(primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
    """The eager evaluator while a setting is on."""
    results = evaluate_primitive(primitive, operands)
    for kind in _watched():
        if any(are_bad := [_holds(x.known_value("array"), kind) for x in results]):
            carried = _given(f"It was already in an operand of {primitive.name}", state.source or user_source())
            holds = lambda x: _holds(x.known_value("array"), kind)  # noqa: B023
            origins = [_suspects.origin(x, kind) or carried if holds(x) else None for x in operands]
            found = _search(primitive, operands, origins, kind) or [None] * len(results)
            for result, is_bad, origin in zip(results, are_bad, found):
                if is_bad:
                    _suspects.recent.append((result, kind, origin or _given(f"It was made by {primitive.name}")))
            _judge_on_return()
    return results


def _judge_on_return() -> None:
    """Functions of fjax are compositions, whose inner values the user never sees. Python's profiling hook tells when
    the one that the user called returns, and with what. It is set only from the first suspect until then."""
    entry, previous = entry_frame(), sys.getprofile()
    if _suspects.is_waiting or entry is None:
        return
    if previous is not None:  # A profiler's own cannot be put back, so there is no waiting.
        _, kind, origin = _suspects.recent[-1]
        raise _error(kind, "an intermediate result", origin)

    def on_event(frame: FrameType, event: str, returned: Any) -> None:
        if frame is entry and event == "return":
            sys.setprofile(None)
            _suspects.is_waiting = False
            for kind, (_, leaf) in itertools.product(_watched(), tree_leaves_with_path(returned)):
                while type(leaf) is Dual:
                    leaf = leaf.primal
                if origin := _suspects.origin(leaf, kind):
                    raise _error(kind, "a result", origin)

    _suspects.is_waiting = True
    sys.setprofile(on_event)
