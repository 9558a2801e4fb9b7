"""Loops and branches that are traced once, and become part of the compiled program."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fjax._api.arguments import (
    Function,
    as_traced,
    check_callable,
    flatten_arrays,
    leaf_names,
    parameter_name,
    to_arrays,
)
from fjax._api.bodies import share_captured, trace_body, trace_branches
from fjax._api.shapes import with_typed_shardings
from fjax._api.vmap import vmap
from fjax.backends.memory.devices import defaults
from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete, as_array, scalar
from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError, DTypeError, ShapeError
from fjax.compiler.lists import cut
from fjax.compiler.primitives import elementwise, views
from fjax.compiler.primitives.calls import Cond
from fjax.compiler.primitives.loops import Scan, While
from fjax.compiler.promotion import cast, cast_start, promote_dtypes, to_array
from fjax.compiler.symbolic.dims import Dim, Polynomial, maximum, static
from fjax.compiler.tracebacks import boundary
from fjax.compiler.tracing import trace_program
from fjax.lax.elementwise import check_fits
from fjax.tree_util import PyTreeDef, tree_map

__all__ = ["cond", "fori_loop", "map", "platform_dependent", "scan", "switch", "while_loop"]

_NO_OPERAND: Any = object()


def _scalar(value: Any, name: str, operation: str, kinds: str, wanted: str) -> Array:
    (array,) = to_arrays([value], lambda: [name], operation, f"It must be {wanted}.")
    if array.shape:
        raise ShapeError(
            f"{operation} needs a scalar for {name}, and got {array.type}.",
            "Reduce it, as in `.any()`; to choose element by element, use `fjax.numpy.where` or `vmap`.",
        )
    if dtypes.kind(array.dtype) not in kinds:
        raise DTypeError(f"{operation} needs {wanted} for {name}, and got {array.type}.", "Convert it with `.astype`.")
    return array


def _step_count(xs: Any, arrays: Sequence[Array], length: Any, operation: str) -> Dim:
    sizes: list[Dim | None] = [x.shape[0] if x.shape else None for x in arrays]
    if length is not None:
        length = int(length) if isinstance(length, float | np.floating) else length  # Such as `duration / dt`.
        sizes.append(length if isinstance(length, Polynomial) else operator.index(length))
    if not sizes:
        raise ArgumentError(f"{operation} cannot tell how many steps to take.", "Pass arrays as `xs`, or `length`.")
    if sizes[0] is None or len(set(sizes)) > 1 or sizes[0] < 0:
        listed = [f"{name} is {x.type}" for name, x in zip(leaf_names(xs, "xs"), arrays)]
        listed += [f"`length` is {length}"] * (length is not None)
        raise ShapeError(
            f"{operation} has no one number of steps: {', '.join(listed)}.",
            "Each array in `xs` needs a row for every step. Close over a value that all steps share.",
        )
    return sizes[0]


@boundary
def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each row `x` of `xs`, and returns the last carry and the stacked `y`s.

    All three may be pytrees, and the carry keeps its types. `length` is needed if `xs` has no arrays. With `reverse`,
    the rows are visited from last to first, and each `y` stays in its row's place. The last two are hints.
    """
    check_callable(f, "scan")
    arrays, structure = flatten_arrays(xs, "xs", "scan")
    steps = _step_count(xs, arrays, length, "scan")
    if settings().disable_jit and steps:
        return _scan_in_python(f, init, structure.unflatten(arrays), range(*static([steps])), reverse)
    row_structures: list[PyTreeDef] = []

    def step(carry: Any, *rows: Array) -> tuple[Any, list[Array]]:
        pair = f(carry, structure.unflatten(rows))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ArgumentError(
                f"the body of scan returned {pair!r:.80}.", "Return a pair `carry, y`, with None if there is no `y`."
            )
        ys, found = flatten_arrays(pair[1], "y", "the body of scan")
        row_structures.append(found)
        return pair[0], ys

    rows = [x.type.with_shape(x.shape[1:]) for x in arrays]
    body = trace_body(step, init, rows, lambda: leaf_names(xs, "x"), "scan", arrays)
    program, captured = body.closure
    loop = Scan(program, steps, len(captured), len(body.carry), bool(reverse))
    carry, ys = cut(loop.bind(*captured, *body.carry, *arrays), len(body.carry))
    return body.structure.unflatten(carry), row_structures[-1].unflatten(ys)


def _scan_in_python(f: Function, carry: Any, xs: Any, steps: range, reverse: bool) -> tuple[Any, Any]:
    ys = {}
    for step in reversed(steps) if reverse else steps:
        carry, ys[step] = f(as_traced(carry), tree_map(operator.itemgetter(step), xs))
    stack = lambda *rows: views.Concatenate(0)(*(row[None] for row in promote_dtypes(*rows)))
    return carry, tree_map(stack, *(ys[step] for step in steps))


def _is_stepped_through(test: Array) -> bool:
    """Whether Python is to follow a branch or a loop itself, so that its body sees values."""
    return settings().disable_jit and isinstance(test, Concrete)


@boundary
def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    """Runs `value = body_fun(value)` while `cond_fun(value)`. It has forward-mode derivatives only."""
    check_callable(cond_fun, "while_loop")
    check_callable(body_fun, "while_loop")
    while settings().disable_jit and _is_stepped_through(goes_on := to_array(cond_fun(init_val))):
        if not goes_on:
            return init_val
        init_val = body_fun(tree_map(to_array, init_val))
    body = trace_body(lambda carry: (body_fun(carry), ()), init_val, (), tuple, "while_loop")

    def test(*carry: Array) -> list[Array]:
        result = cond_fun(body.structure.unflatten(carry))
        return [_scalar(result, "the result of `cond_fun`", "while_loop", "b", "a boolean")]

    types, names = [x.type for x in body.carry], lambda: leaf_names(init_val, "carry")
    typed, _ = with_typed_shardings(test, body.carry)
    condition = trace_program(typed, types, "the condition of while_loop", input_names=names)
    programs, captured = share_captured([condition, body.closure])
    return body.structure.unflatten(While(*programs).bind(*captured, *body.carry))


@boundary
def fori_loop(lower: Any, upper: Any, body_fun: Function, init_val: Any, *, unroll: int | bool | None = None) -> Any:
    """Runs `value = body_fun(i, value)` for `i` in `range(lower, upper)`. `unroll` is only a hint.

    With bounds that are not traced it is a `scan`, and has reverse-mode derivatives; otherwise it is a `while_loop`.
    """
    check_callable(body_fun, "fori_loop")
    first = _scalar(lower, "`lower`", "fori_loop", "iuf", "an integer")
    last = _scalar(upper, "`upper`", "fori_loop", "iuf", "an integer")
    dtype = dtypes.promote((first.dtype, first.weak_type), (last.dtype, last.weak_type))[0]
    if any(bound.dtype != dtype and not bound.weak_type for bound in (first, last)):
        raise DTypeError(f"fori_loop has bounds of two dtypes: {first.type} and {last.type}.", "Convert one of them.")
    known = [
        x if isinstance(x, Polynomial) else int(y) if isinstance(y, Concrete) else None
        for x, y in ((lower, first), (upper, last))
    ]
    steps = None if known[0] is None or known[1] is None else maximum(known[1] - known[0], 0)
    if isinstance(first, Concrete) and isinstance(last, Concrete) and settings().disable_jit:
        for number in range(int(first), int(last)):
            init_val = body_fun(as_array(number), tree_map(to_array, init_val))
        return init_val
    counter = cast(lower, dtype, first.weak_type and first.dtype == last.dtype) if steps is None else to_array(known[0])
    if isinstance(steps, Polynomial) and known[0] is not None:
        counter = cast_start(known[0], known[0] + steps, counter.dtype, weak=True)
    step = lambda carry, i: (body_fun(i, carry), [i + 1])
    body = trace_body(step, init_val, [counter.type], lambda: [f"`{parameter_name(body_fun, 0)}`"], "fori_loop")
    carry = [*body.carry, counter]
    if steps is not None:
        program, captured = body.closure
        results = Scan(program, steps, len(captured), len(carry)).bind(*captured, *carry)
    else:
        for bound in known:
            check_fits("fori_loop", bound, dtype)
        end = cast(upper, dtype)
        condition = trace_program(lambda *values: [values[-1] < end], [x.type for x in carry], "fori_loop")
        programs, captured = share_captured([condition, body.closure])
        results = While(*programs).bind(*captured, *carry)
    return body.structure.unflatten(results[:-1])


def _choose(
    index: Array, branches: dict[str, Function], operands: tuple[Any, ...], operand: Any, operation: str
) -> Any:
    if operand is not _NO_OPERAND:
        if operands:
            raise ArgumentError(f"{operation} got `operand` and positional operands.", "Pass them all by position.")
        operands = (operand,)
    for branch in branches.values():
        check_callable(branch, operation)
    if _is_stepped_through(index):
        return list(branches.values())[min(max(int(index), 0), len(branches) - 1)](*as_traced(operands))
    closures, arrays, structure = trace_branches(branches, operands, operation)
    programs, captured = share_captured(closures)
    choice, inputs = Cond(tuple(programs)), [cast(index, dtypes.INT32), *captured, *arrays]
    # Outside `jit` the results come straight from one branch, and their weak types must not tell which.
    types = choice.result_types([x.type for x in inputs])
    return structure.unflatten([cast(x, type.dtype, type.weak) for x, type in zip(choice.bind(*inputs), types)])


@boundary
def cond(pred: Any, true_fun: Function, false_fun: Function, *operands: Any, operand: Any = _NO_OPERAND) -> Any:
    """`true_fun(*operands)` if `pred`, else `false_fun(*operands)`. Both are traced, and must return the same types."""
    if not callable(true_fun) and len(operands) == 2 and callable(false_fun) and callable(operands[1]):
        # The older form, with an operand before each function: (pred, x, true_fun, y, false_fun).
        return cond(pred, lambda x, _: false_fun(x), lambda _, y: operands[1](y), true_fun, operands[0])
    test = _scalar(pred, "`pred`", "cond", "biuf", "a boolean or a real number")
    index = test if test.dtype == dtypes.BOOL else test != 0
    return _choose(index, {"`false_fun`": false_fun, "`true_fun`": true_fun}, operands, operand, "cond")


@boundary
def switch(index: Any, branches: Sequence[Function], *operands: Any, operand: Any = _NO_OPERAND) -> Any:
    """`branches[index](*operands)`, with the index clamped. All are traced, and must return the same types."""
    number = _scalar(index, "`index`", "switch", "iu", "an integer")
    named = {f"branch {position}": branch for position, branch in enumerate(branches)}
    if not named:
        raise ArgumentError("switch has no branches.", "Pass at least one function.")
    if dtypes.limits(number.dtype)[1] > dtypes.limits(dtypes.INT32)[1]:  # Narrowing it first could wrap it round.
        low, high = scalar(0, number.dtype), scalar(len(named) - 1, number.dtype)
        number = elementwise.minimum(elementwise.maximum(number, low), high)
    return _choose(number, named, operands, operand, "switch")


def platform_dependent(*args: Any, default: Function | None = None, **per_platform: Function) -> Any:
    """Calls the function given for the default device's platform, `cpu` or `cuda`, or else `default`."""
    platform = defaults().place.device.backend.name
    chosen = per_platform.get(platform, default)
    if chosen is None:
        raise ArgumentError(f"platform_dependent has no function for {platform}.", f"Pass `{platform}` or `default`.")
    return chosen(*tree_map(as_array, args))


@boundary
def map(f: Function, xs: Any, *, batch_size: int | None = None) -> Any:
    """Stacks `f(x)` for each row `x` of `xs`. It is a loop, whose steps each take `batch_size` rows through `vmap`."""
    check_callable(f, "map")
    arrays, structure = flatten_arrays(xs, "xs", "map")
    length = _step_count(xs, arrays, None, "map")
    if batch_size is None:
        return scan(lambda _, x: (None, f(x)), None, structure.unflatten(arrays))[1]
    if batch_size < 0:
        raise ArgumentError(f"map cannot take batches of {batch_size} rows.", "Pass a positive `batch_size`.")
    steps = length // batch_size if batch_size else 0
    if steps == 0:
        return vmap(f)(xs)
    covered = steps * batch_size
    batches = [views.reshape(views.slice_along(x, 0, 0, covered), (steps, batch_size, *x.shape[1:])) for x in arrays]
    ys = tree_map(lambda y: views.reshape(y, (covered, *y.shape[2:])), map(vmap(f), structure.unflatten(batches)))
    if covered == length:
        return ys
    rest = vmap(f)(structure.unflatten([views.slice_along(x, 0, covered, length - covered) for x in arrays]))
    return tree_map(views.Concatenate(0), ys, rest)
