"""The operations that a file may hold. Files outlive the compiler, so a row is never changed or removed.

If a primitive changes, keep its row and give that a function that builds the new form. Add a row for what is new.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, get_args

from fjax.compiler import dtypes
from fjax.compiler.errors import DifferentiationError
from fjax.compiler.primitive import Primitive
from fjax.compiler.primitives import (
    bits,
    calls,
    checkpoint,
    complex_parts,
    contractions,
    cumulative,
    custom,
    elementwise,
    factorizations,
    fourier,
    gamma,
    indexing,
    linear_solve,
    loops,
    maths,
    ordering,
    reductions,
    spectra,
    threefry,
    views,
    windows,
)
from fjax.compiler.primitives.checkpoint import Label
from fjax.compiler.primitives.transfer import Transfer
from fjax.export import _checks as checks
from fjax.export._container import require

# A parameter's kind is one of these names, a `range` of integers, a set of words, [kind] for any number of that kind,
# or a tuple of kinds. A DIM is an integer or a formula, and a SIZE is one that is provably not negative.
Kind = Any
FLAG, FLOAT, DTYPE, DIM, SIZE, SHAPE, WINDOW, PROGRAM = "flag float dtype dim size shape window program".split()  # noqa: SIM905
DTYPE_OR_NONE = "dtype or none"
AXIS, COUNT, STEP = range(checks.MAX_RANK), range(2**31), range(1, 2**31)
WINDOW_FIELDS = (AXIS, SIZE, STEP, STEP)
_COMBINATIONS = {"add", "mul", "max", "min"}
_ANY, _SOME = range(2**31), range(1, 2**31)


class Row(NamedTuple):
    primitive: Callable[..., Primitive]  # Takes the parameters by name.
    operands: range  # How many.
    check: Callable[..., None] | None  # (primitive, *operand types): whatever its type rule takes for granted.
    parameters: dict[str, Kind]


def _row(primitive: Callable[..., Primitive], operands: int | range, check: Any = None, /, **parameters: Kind) -> Row:
    return Row(primitive, range(operands, operands + 1) if isinstance(operands, int) else operands, check, parameters)


def _plain(module: Any, operands: int, names: str) -> dict[str, Row]:
    """Operations without parameters, whose type rules check everything."""
    class_of = lambda name: getattr(module, "".join(map(str.capitalize, name.split("_"))))
    return {name: _row(class_of(name), operands) for name in names.split()}


def _lost_rule(*_: Any) -> Any:
    raise DifferentiationError(
        "No VJP is available: this function of a deserialized model had a derivative rule of its own (custom_jvp or "
        "custom_vjp, as `relu` has), which is Python code, and so is not in the file.",
        "Write the file with `serialize(vjp_order=1)`, or with a higher order for higher derivatives.",
    )


def _rounding(contraction: Callable[..., Primitive]) -> Callable[..., Primitive]:
    """Builds a contraction from a row that gives its precision as a dtype."""

    def build(rounding: dtypes.DType, **parameters: Any) -> Primitive:
        is_float = dtypes.kind(rounding) == "f" and rounding.itemsize in (2, 4)
        require(is_float, "it must round float32 to a float that is no wider")
        return contraction(**parameters, precision="highest" if rounding == dtypes.FLOAT32 else rounding.name)

    return build


_TYPES = {"precision": set(get_args(contractions.Precision)), "accumulator": DTYPE_OR_NONE}
_DOT = {"contracted": ([AXIS], [AXIS]), "batched": ([AXIS], [AXIS])}
_CONVOLVE = {"strides": [STEP], "padding": [(DIM, DIM)], "image_dilation": [STEP], "kernel_dilation": [STEP]}
_INDEXED = {"axes": [AXIS], "sizes": SHAPE, "unique": FLAG}

OPERATIONS: dict[str, Row] = {
    **_plain(elementwise, 1, "neg abs sign floor ceil round_even round_away not stop_gradient dont_care"),
    **_plain(elementwise, 2, "add sub mul div rem max min nextafter and or xor eq ne lt le"),
    **_plain(elementwise, 2, "shift_left shift_right_logical shift_right_arithmetic"),
    **_plain(elementwise, 3, "select"),
    **_plain(maths, 1, "sqrt rsqrt cbrt exp exp2 expm1 log log1p tanh logistic logistic_slope"),
    **_plain(maths, 1, "sin cos tan erf erfc erf_inv"),
    **_plain(maths, 2, "atan2 pow"),
    **_plain(gamma, 1, "lgamma digamma"),
    **_plain(bits, 1, "population_count clz"),
    **_plain(complex_parts, 1, "real imag conj"),
    **_plain(complex_parts, 2, "complex"),
    "convert": _row(elementwise.Convert, 1, dtype=DTYPE, weak=FLAG),
    "bitcast": _row(elementwise.Bitcast, 1, checks.has_bits, dtype=DTYPE),
    "integer_pow": _row(maths.IntegerPow, 1, checks.integer_pow, exponent=range(-(2**63), 2**63)),
    "reduce_precision": _row(bits.ReducePrecision, 1, exponent_bits=STEP, mantissa_bits=COUNT),
    "threefry": _row(threefry.Threefry, 4, checks.threefry, word={"first", "second", "both"}),
    "broadcast": _row(views.Broadcast, 1, shape=SHAPE),
    "reshape": _row(views.Reshape, 1, shape=SHAPE),
    "transpose": _row(views.Transpose, 1, order=[AXIS]),
    "slice": _row(views.Slice, 1, checks.slice, starts=[SIZE], sizes=SHAPE, steps=[STEP]),
    "flip": _row(views.Flip, 1, axes=[AXIS]),
    "pad": _row(views.Pad, 2, checks.pad, widths=[(SIZE, SIZE, COUNT)]),
    "concatenate": _row(views.Concatenate, _SOME, axis=AXIS),
    "iota": _row(views.Iota, 0, checks.gives_integers, length=SIZE, dtype=DTYPE),
    "dim_value": _row(views.DimValue, 0, checks.dim_value, dim=DIM, dtype=DTYPE),
    "reduce": _row(reductions.Reduce, 1, checks.reduce, operation=_COMBINATIONS, axes=[AXIS], first_wins=FLAG),
    "arg_reduce": _row(reductions.ArgReduce, 1, checks.arg_reduce, operation={"max", "min"}, axes=[AXIS], dtype=DTYPE),
    "gather": _row(indexing.Gather, _SOME, checks.gather, **_INDEXED, drops=FLAG),
    "scatter": _row(
        indexing.Scatter, range(2, 2**31), checks.scatter, operation={"set", *_COMBINATIONS}, **_INDEXED, clamps=FLAG
    ),
    "unfold": _row(windows.Unfold, 1, checks.unfold, windows=[WINDOW]),
    "fold": _row(windows.Fold, 1, checks.fold, windows=[WINDOW], shape=SHAPE),
    "dot": _row(contractions.Dot, 2, **_DOT),
    "convolve": _row(contractions.Convolve, 2, checks.convolve, **_CONVOLVE),
    "rounding_dot": _row(_rounding(contractions.Dot), 2, checks.rounding, **_DOT, rounding=DTYPE),
    "rounding_convolve": _row(_rounding(contractions.Convolve), 2, checks.convolve, **_CONVOLVE, rounding=DTYPE),
    "precise_dot": _row(contractions.Dot, 2, checks.rounding, **_DOT, **_TYPES),
    "precise_convolve": _row(contractions.Convolve, 2, checks.convolve, **_CONVOLVE, **_TYPES),
    "sort": _row(ordering.Sort, _SOME, checks.sort, count=SIZE, descending=FLAG, by_bits=FLAG),
    "search": _row(ordering.Search, 2, checks.search, right=FLAG),
    "cumulative": _row(cumulative.Cumulative, 1, operation=_COMBINATIONS, axis=AXIS, reverse=FLAG),
    "recurrence": _row(cumulative.Recurrence, 2, checks.recurrence, axis=AXIS, reverse=FLAG),
    "fft": _row(fourier.Fft, 1, checks.fft, axis=AXIS, scale=FLOAT, inverse=FLAG),
    "real_fft": _row(fourier.RealFft, 1, checks.real_fft, axis=AXIS, scale=FLOAT),
    "inverse_real_fft": _row(fourier.InverseRealFft, 1, checks.inverse_real_fft, axis=AXIS, scale=FLOAT, length=STEP),
    "triangular_solve": _row(
        factorizations.TriangularSolve, 2, checks.solve, lower=FLAG, transposed=FLAG, unit_diagonal=FLAG
    ),
    "tridiagonal_solve": _row(factorizations.TridiagonalSolve, 2, checks.tridiagonal_solve),
    "pivot_order": _row(factorizations.PivotOrder, 1, checks.pivot_order, size=COUNT),
    "cholesky": _row(factorizations.Cholesky, 1, checks.matrix),
    "lu": _row(factorizations.Lu, 1, checks.matrix),
    "qr": _row(factorizations.Qr, 1, checks.matrix, mode={"reduced", "complete", "raw"}, pivoting=FLAG),
    "hessenberg": _row(factorizations.Hessenberg, 1, checks.matrix),
    "eigh": _row(spectra.Eigh, 1, checks.matrix, lower=FLAG, vectors=FLAG),
    "svd": _row(spectra.Svd, 1, checks.matrix, mode={"values", "reduced", "complete"}),
    "eig": _row(spectra.Eig, 1, checks.matrix, left=FLAG, right=FLAG),
    "schur": _row(spectra.Schur, 1, checks.matrix),
    "barrier": _row(checkpoint.Barrier, _ANY),
    "call": _row(calls.Call, _ANY, checks.call, program=PROGRAM),
    # A policy changes what is kept for the backward pass, and not what that computes.
    "checkpoint": _row(
        partial(checkpoint.Checkpoint, policy=None), _ANY, checks.call, program=PROGRAM, guarded=FLAG, recomputes=FLAG
    ),
    "custom_jvp": _row(partial(custom.CustomJvp, rule=_lost_rule), _ANY, checks.call, program=PROGRAM),
    "implicit_solve": _row(
        linear_solve.ImplicitSolve, _ANY, checks.implicit_solve, program=PROGRAM, product=PROGRAM, transposed=[PROGRAM]
    ),
    "cond": _row(calls.Cond, _SOME, checks.cond, branches=[PROGRAM]),
    "while": _row(loops.While, _ANY, checks.while_loop, condition=PROGRAM, body=PROGRAM),
    "scan": _row(
        loops.Scan, _ANY, checks.scan, body=PROGRAM, length=SIZE, constant_count=COUNT, carry_count=COUNT, reverse=FLAG
    ),
}
# The row that each primitive is written as: its last one.
NAMES: dict[type, str] = {
    kind: name
    for name, row in OPERATIONS.items()
    if isinstance(kind := getattr(row.primitive, "func", row.primitive), type)
}

IDENTITIES = (Label, Transfer)  # What they say means nothing in another process, so a file leaves them out.

_CALLBACK = (
    "a callback, which is Python code",
    "Remove it, or call it outside the exported function. A sum of integers that could overflow has one for its error: "
    'give it `dtype="float32"`, or `dtype="int32"` to let it wrap round.',
)
_COLLECTIVE = "a collective over an axis that is named outside it", "Export the `vmap` or `pmap` that names the axis."
_MESSAGE = "a collective between processes", "Export the function without its `pmap`."
_INTERNAL = "an operation that only the optimiser may make", "Export the function as it was traced."
REFUSED = {  # What each is, and what to try.
    **dict.fromkeys(("callback", "effectful_callback"), _CALLBACK),
    **dict.fromkeys(("axis_index", "all_reduce", "all_gather", "sum_scatter", "all_to_all", "permute"), _COLLECTIVE),
    **dict.fromkeys(("vary", "follow"), _COLLECTIVE),
    **dict.fromkeys(("rank_index", "rank_agree", "rank_send"), _MESSAGE),
    **dict.fromkeys(("rank_reduce", "rank_gather", "rank_scatter", "rank_exchange"), _MESSAGE),
    **dict.fromkeys(("uninitialized", "butterflies", "materialize", "fma"), _INTERNAL),
    **dict.fromkeys(("attention", "attention_gradient"), _INTERNAL),
    "check": ("a check of the checked mode", "Export the function outside `fjax.checked()`."),
    "opaque_linear": ("a forward-mode derivative of a custom_vjp function", "Use reverse mode, or `custom_jvp`."),
}
