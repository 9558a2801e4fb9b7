"""`debug_nans` and `debug_infs`: raises when a NaN or an infinity reaches the user, and says where it was made.

One that is masked before anyone sees it, as in `where(x > 0, log(x), 0)`, is no fault. So only results are judged.
"""

import itertools
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, cast

import numpy as np

from fjax._api.arguments import Names
from fjax._api.debugging.blame import Origin, TaintTracker, holds
from fjax.backends.backend import Executable
from fjax.backends.eager.evaluation import evaluate_primitive
from fjax.backends.memory.placement import place_of
from fjax.compiler.array import Array
from fjax.compiler.config import settings
from fjax.compiler.errors import NonFiniteError, entry_frame, user_source
from fjax.compiler.primitive import Primitive, sends_messages
from fjax.compiler.primitives.calls import Call
from fjax.compiler.tracing import concrete, state
from fjax.compiler.transforms.forward import Dual
from fjax.tree_util import keystr, tree_leaves, tree_leaves_with_path

_UNKNOWN = Origin("Running it again operation by operation did not show where it was made", None)


def _watched() -> list[str]:
    return ["nan"] * settings().debug_nans + ["inf"] * settings().debug_infs


def _holds(x: Array, kind: str) -> bool:
    """Of an array that processes share, each judges its own pieces."""
    pieces = cast(Any, x).data.pieces if place_of(x).is_global else [x]
    return any(holds(piece.known_value("array"), kind) for piece in pieces)


def _error(kind: str, what: str, origin: Origin) -> NonFiniteError:
    error = NonFiniteError(
        f"invalid value ({kind}) in {what}. {origin.story}.",
        "To look at the values before it, use `debug.print`, or step through under `disable_jit`.",
    )
    error.source = origin.source or error.source
    return error


def _origins(
    primitive: Primitive, operands: Sequence[Array], given: Sequence[Origin], results: Sequence[Array], kind: str
) -> list[Origin]:
    """For each result. A primitive that holds programs is run again, unless other ranks would have to do so too."""
    is_shared = any(not x.is_fully_addressable for x in (*operands, *results))
    if is_shared or sends_messages(primitive) or any(concrete(x).data is None for x in operands):
        return [Origin("The call cannot be run again to find where it was made", None)] * len(results)
    tracker, source = TaintTracker(kind), state.source or user_source()
    with np.errstate(all="ignore"):
        values = [tracker.given(x.known_value("array"), origin) for x, origin in zip(operands, given)]
        if any(primitive.programs()):
            found = tracker.apply(primitive, values, source)
        else:
            found = [tracker.result(primitive, values, x.known_value("array"), source) for x in results]
    return [tracker.origin(value) or _UNKNOWN for value in found]


def check_call(executable: Executable, operands: Sequence[Array], names: Names, result: Any, where: str) -> None:
    """`names` are those of the last operands. The others were closed over."""
    for kind, (position, (path, leaf)) in itertools.product(_watched(), enumerate(tree_leaves_with_path(result))):
        if _holds(leaf, kind):
            labels = ["an array that the function closes over"] * (len(operands) - len(names())) + list(names())
            given = [Origin(f"It was already in {label}", None) for label in labels]
            call, origin = Call(executable.program, executable.sizes), Origin("It was made on one of the GPUs", None)
            if [x.shape for x in operands] == [type.shape for type in call.body.input_types]:  # And not a slice's.
                origin = _origins(call, operands, given, tree_leaves(result), kind)[position]
            raise _error(kind, f"`result{keystr(path)}`, from {where}", origin)


class _HookState(threading.local):
    is_waiting = False


_thread = _HookState()
_suspects: dict[tuple[int, str], Origin] = {}  # By id and kind: the live arrays to which eager operations gave one.


def evaluate_watched(primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
    """An eager operation while a setting is on."""
    results = evaluate_primitive(primitive, operands)
    for kind in _watched():
        are_new = [(id(x), kind) not in _suspects and _holds(x, kind) for x in results]
        if any(are_new):
            carried = Origin(f"It was already in an operand of {primitive.name}", state.source or user_source())
            given = [_suspects.get((id(x), kind), carried) for x in operands]
            found = list(itertools.compress(zip(results, _origins(primitive, operands, given, results, kind)), are_new))
            for result, origin in found:
                _suspects[id(result), kind] = origin
                weakref.finalize(result, _suspects.pop, (id(result), kind), None)
            if sys.getprofile() is not None and not _thread.is_waiting:  # A profiler's hook could not be put back.
                raise _error(kind, "an intermediate result", found[0][1])
            _judge_on_return()
    return results


def _parts(leaf: Any) -> Iterator[Any]:
    if type(leaf) is Dual:
        yield from (*_parts(leaf.primal), *_parts(leaf.tangent))
    else:
        yield leaf


def _judge_on_return() -> None:
    """Functions of fjax are compositions, whose inner values the user never sees. Python's profiling hook tells when
    the one that the user called returns, and with what. It is set only from the first suspect until then."""
    if _thread.is_waiting or (entry := entry_frame()) is None:
        return

    def on_event(frame: FrameType, event: str, returned: Any) -> None:
        if frame is entry and event == "return":
            sys.setprofile(None)
            _thread.is_waiting = False
            for kind, leaf in itertools.product(_watched(), tree_leaves(returned)):
                for part in _parts(leaf):
                    if origin := _suspects.get((id(part), kind)):
                        raise _error(kind, "a result", origin)

    _thread.is_waiting = True
    sys.setprofile(on_event)
