"""Each maker takes (builder, the operand's type, an axis), and gives a function of (library, *operands) and the
positions of its further operands. Operands and results are whole numbers within 16 of zero."""

import math
from contextlib import nullcontext

import numpy as np

import fjax

STEPS = []


def kind(dtype):
    return "f" if np.dtype(dtype).name == "bfloat16" else np.dtype(dtype).kind


def step(kinds="biufc", rank=0, weight=1, nests=False, takes_empty=False, is_linear=False, is_final=False):
    """The derivative of one that `is_linear` is whole too. Nothing reads one that `is_final`, so it may be anything."""

    def register(maker):
        vars(maker).update(kinds=kinds, rank=rank, nests=nests, takes_empty=takes_empty)
        vars(maker).update(is_linear=is_linear, is_final=is_final)
        STEPS.extend([maker] * weight)
        return maker

    return register


def tame(m, x):
    """A whole number, brought back into range."""
    match kind(x.dtype):
        case "c":
            return m.lax.complex(tame(m, x.real), tame(m, x.imag))
        case "f":
            return x - 16 * m.numpy.floor(x / 16 + 0.5)
        case "b":
            return x
    return (x & 15) - 8 if kind(x.dtype) == "i" else x & 15


def cast(m, x, dtype):
    x = x.real + x.imag if kind(x.dtype) == "c" and kind(dtype) != "c" else x
    return (abs(x) if kind(dtype) == "u" else x).astype(dtype)


def wide(x):
    """Where sums of products are exact."""
    return x.astype("float32") if kind(x.dtype) == "f" and x.dtype.itemsize == 2 else x


def back(m, y, x):
    """A whole result, in range and in the dtype of x."""
    return cast(m, tame(m, y), x.dtype)


def rounded(m, y):
    return m.lax.complex(rounded(m, y.real), rounded(m, y.imag)) if kind(y.dtype) == "c" else m.numpy.round(y)


@step("iufc", weight=6, takes_empty=True)
def arithmetic(b, x, axis):
    f = b.pick(
        [lambda x, y: x + y, lambda x, y: x - y, lambda x, y: x * y, lambda x, y: x * 3 + y, lambda x, y: -x + y]
    )
    return lambda m, x, y: tame(m, f(x, y)), b.partner(x)


@step("iuf", weight=2, takes_empty=True)
def ordered(b, x, axis):
    nonzero = lambda m, y: m.numpy.where(y == 0, 3, y)
    options = [
        lambda m, x, y: m.numpy.maximum(x, y),
        lambda m, x, y: m.numpy.minimum(abs(x), y) * m.numpy.sign(x),
        lambda m, x, y: x // nonzero(m, y),
        lambda m, x, y: x % nonzero(m, y),
        lambda m, x, y: m.numpy.fmod(x, nonzero(m, y)),
        lambda m, x, y: m.numpy.where(x < y, x, m.numpy.where(x <= y, 1, y)),
        lambda m, x, y: tame(m, wide(x) ** 3).astype(x.dtype),
        lambda m, x, y: m.nn.relu(x) if kind(x.dtype) == "f" else m.numpy.clip(x, 1, 5),
    ]
    return b.pick(options), b.partner(x)


@step(takes_empty=True)
def compare(b, x, axis):
    return b.pick([lambda m, x, y: x == y, lambda m, x, y: m.numpy.where(x != y, y, x)]), b.partner(x)


def _bit_length(m, x):
    """JAX's own `clz` can be wrong for a narrow integer that it has just converted."""
    return sum((m.lax.shift_right_logical(x, x.dtype.type(n)) != 0).astype(x.dtype) for n in range(8 * x.itemsize))


@step("biu", weight=2, takes_empty=True)
def bits(b, x, axis):
    options = [lambda m, x, y: x & ~y, lambda m, x, y: x | y, lambda m, x, y: x ^ y]
    if kind(x.dtype) != "b":
        shift = lambda name: lambda m, x, y: getattr(m.lax, name)(x, m.numpy.broadcast_to(y * 5, x.shape))
        options += map(shift, ["shift_left", "shift_right_logical", "shift_right_arithmetic"])
        zeros = lambda m, y: m.lax.clz(y) if m is fjax else m.numpy.iinfo(y.dtype).bits - _bit_length(m, y)
        options += [lambda m, x, y: m.lax.population_count(x) + zeros(m, y)] * 2
    f = b.pick(options)
    return lambda m, x, y: tame(m, f(m, x, y)), b.partner(x)


@step(weight=4, takes_empty=True)
def convert(b, x, axis):
    dtype = b.pick(b.dtypes)
    return [lambda m, x: cast(m, x, dtype)]


MATHS = ["sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "sin", "cos", "tan"]
MATHS += ["erf", "erfc", "erf_inv", "lgamma", "digamma", "atan2", "pow", "nextafter"]


@step("f", weight=4, takes_empty=True)
def maths(b, x, axis):
    """It meets only 17 inputs, at none of which it is within 1e-4 of where the rounding jumps."""
    name = b.pick(MATHS)

    def function(m, x):
        y = abs(wide(x)) / 20 + 0.11
        y = getattr(m.lax, name)(y, *[y * 0 + 0.7] * (name in MATHS[-3:]))
        return tame(m, m.numpy.floor(y * 5 + 0.2718)).astype(x.dtype)

    return [function]


@step("f", takes_empty=True)
def rounding(b, x, axis):
    integers = f"int{8 * x.dtype.itemsize}"
    options = [
        lambda m, x: m.numpy.ceil(x / 4) + m.numpy.round(x / 2),
        lambda m, x: m.lax.round(x / 2),
        lambda m, x: m.lax.reduce_precision(x, 5, 1),
        lambda m, x: (m.lax.bitcast_convert_type(abs(x), integers) % 13).astype(x.dtype),
    ]
    return [b.pick(options)]


@step("c", weight=6, takes_empty=True)
def parts(b, x, axis):
    return [b.pick([lambda m, x: x.conj(), lambda m, x: x.imag, lambda m, x: m.lax.complex(x.imag, -x.real)])]


@step(weight=2, takes_empty=True, is_linear=True)
def transpose(b, x, axis):
    order = tuple(map(int, b.rng.permutation(x.ndim)))
    return [lambda m, x: x.transpose(order)]


@step(weight=3, is_linear=True)
def reshape(b, x, axis):
    rest, sizes = x.size, []
    for _ in range(b.between(0, 3)):
        sizes.append(b.pick([n for n in range(1, 130) if rest % n == 0]))
        rest //= sizes[-1]
    sizes.insert(b.between(0, len(sizes)), -1)
    return [lambda m, x: x.reshape(sizes)]


@step(weight=2, takes_empty=True, is_linear=True)
def broadcast(b, x, axis):
    size = b.size()
    return [lambda m, x: m.numpy.moveaxis(m.numpy.broadcast_to(x, (size, *x.shape)), 0, axis)]


@step(rank=1, weight=3, takes_empty=True, is_linear=True)
def sliced(b, x, axis):
    start = b.between(0, x.shape[axis] // 2 + 1)
    part = b.pick([np.s_[start:], np.s_[: start + 1], np.s_[start :: b.between(2, 5)], np.s_[::-1], np.s_[-2::-2]])
    return [lambda m, x: x[(slice(None),) * axis + (part,)]]


@step(rank=1, weight=2, is_linear=True)
def pad(b, x, axis):
    some = lambda n: (b.between(-(n > 2), 3), b.between(-(n > 2), 2), b.pick([0, 0, 1]))
    widths = [some(n) if b.chance(0.5) else (0, 0, 0) for n in x.shape]
    return [lambda m, x: m.lax.pad(x, m.numpy.ones((), x.dtype), widths)]


@step("iufc", rank=1, is_linear=True)
def stencil(b, x, axis):
    shift = b.pick([1, 2, -3])
    return [lambda m, x: tame(m, m.numpy.roll(x, shift, axis) + m.numpy.roll(x, -1, -1) - x)]


@step(rank=1, weight=2, takes_empty=True, is_linear=True)
def concatenate(b, x, axis):
    count = b.pick([2, 2, 3, 6])
    join = lambda m, x, y: m.numpy.concatenate(
        [x, m.numpy.broadcast_to(y, x.shape)] * (count // 2) + [x] * (count % 2), axis
    )
    return join, b.partner(x)


@step("iuf", rank=1, takes_empty=True)
def positions(b, x, axis):
    return [
        lambda m, x: tame(m, x + ((m.lax.broadcasted_iota("int32", x.shape, axis) + x.shape[0]) % 9).astype(x.dtype))
    ]


@step(rank=1, weight=4)
def reduce(b, x, axis):
    axes, keep = tuple({axis, b.between(0, x.ndim - 1)}), b.chance(0.6)
    name = b.pick(["sum"] if kind(x.dtype) == "c" else ["sum", "sum", "max", "min", "argmax", "argmin", "any", "prod"])
    if name == "prod":
        return [lambda m, x: cast(m, m.numpy.where(x > 5, -1, 1).astype("float32").prod(axes, keepdims=keep), x.dtype)]
    over = axis if name.startswith("arg") else axes
    return [lambda m, x: back(m, getattr(wide(x), name)(over, keepdims=keep), x)]


@step("iuf", rank=1, weight=2)
def running(b, x, axis):
    name, reverse = b.pick(["cumsum", "cumsum", "cummax", "cummin"]), b.chance(0.3)
    return [lambda m, x: back(m, getattr(m.lax, name)(wide(x), axis, reverse), x)]


@step("f", rank=1)
def running_product(b, x, axis):
    """Its derivative is a recurrence."""
    product = lambda m, x: m.numpy.cumprod(m.numpy.where(x > 2, -1, 1) + x - m.lax.stop_gradient(x), axis)
    return [lambda m, x: back(m, m.jvp(lambda y: product(m, y), [wide(x)], [wide(x)])[1], x)]


@step("iufc", rank=1, weight=4, is_linear=True)
def contract(b, x, axis):
    size = b.size()
    options = [
        lambda: (lambda m, x, w: m.numpy.tensordot(x, w, (axis, 0)), b.argument((x.shape[axis], size), x.dtype)),
        lambda: (lambda m, x, w: m.numpy.tensordot(w, x, (1, axis)), b.argument((size, x.shape[axis]), x.dtype)),
        lambda: (lambda m, x: x @ x.swapaxes(-1, -2) if x.ndim > 1 else x @ x,),
    ]
    if max(x.shape) > 30_000:  # The sum would not be exact.
        return [lambda m, x: x]
    f, *others = b.pick(options)()
    return lambda m, *xs: back(m, f(m, *map(wide, xs)), xs[0]), *others


@step("if", rank=1, weight=2)
def contract_narrow(b, x, axis):
    """Operands that tensor cores take, and weights in bytes. Sometimes so many that no GPU stores them wide."""
    depth, dtype = x.shape[axis], b.pick(["bfloat16", "float16", "float32", "int8"])
    if depth > 1000:
        return [lambda m, x: x]
    width = 600 if depth >= 32 and math.prod(x.shape) <= 64 * depth and b.chance(0.5) else b.size()
    total = "int32" if dtype == "int8" else "float32"

    def product(m, x, w, scale):
        operands = tame(m, x).astype(dtype), w.astype(dtype) * scale.astype(dtype)
        return back(m, m.numpy.tensordot(*(y.astype(total) for y in operands), (axis, 0), precision="high"), x)

    return product, b.argument((depth, width), "int8"), b.argument((width,), "int8", -2, 2)


@step("f", rank=3, weight=4, is_linear=True)
def convolve(b, x, axis):
    space = "HWD"[: x.ndim - 2]
    layout = b.pick(["NC" + space, "N" + space + "C"])
    channels = x.shape[layout.index("C")]
    groups = b.pick([1, 1, 1, channels])
    taps, strides, holes, dilation = (
        [b.pick(each) for _ in space] for each in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2], [1, 1, 2])
    )
    padding, numbers = [(n + b.between(0, 1), n) for n in taps], (layout, "OI" + space, layout)
    apply = lambda m, x, w: m.lax.conv_general_dilated(x, w, strides, padding, holes, dilation, numbers, groups)
    kernel = (groups if groups > 1 else b.size(33), channels // groups, *taps)
    return lambda m, x, w: back(m, apply(m, wide(x), wide(w)), x), b.argument(kernel, x.dtype, -2, 2)


@step("f", rank=1, weight=2)
def pool(b, x, axis):
    window = [b.pick([1, 2, 3]) if i in (axis, axis - 1) and n > 1 else 1 for i, n in enumerate(x.shape)]
    strides, choice = [b.pick([1, 2, n]) if n > 1 else 1 for n in window], b.between(0, 2)
    summed = lambda m, y: m.lax.reduce_window(y, 0.0, m.lax.add, window, strides, "SAME")
    options = [
        summed,
        lambda m, y: m.lax.reduce_window(y, -np.inf, m.lax.max, window, strides, "SAME"),
        lambda m, y: m.grad(lambda z: (summed(m, z) ** 2).sum())(y),
    ]
    return [lambda m, x: back(m, options[choice](m, wide(x)), x)]


@step(rank=1, weight=3, is_linear=True)
def gather(b, x, axis):
    narrow = "int8" if x.shape[axis] < 128 else "int32"  # JAX cannot index a longer axis with it.
    reach = min(x.shape[axis] + 2, 99)
    wild = lambda shape: b.argument(shape, b.pick(["int32", narrow, "uint32"]), -reach, reach)
    if b.chance(0.5):
        return lambda m, x, i: x[(slice(None),) * axis + (i,)], wild([b.size(17)] * b.between(0, 1))
    return lambda m, x, i: m.numpy.take_along_axis(x, i, axis, "fill", 1), wild(x.shape)


@step("iuf", rank=1, weight=3)
def scatter(b, x, axis):
    lead, count, name = (slice(None),) * axis, b.between(1, x.shape[axis]), b.pick(["add", "max", "min", "move", "set"])
    indices = lambda shape: b.argument(shape, "int32", -1, x.shape[axis] + 1)

    def move(m, x, i):
        window = m.lax.dynamic_slice_in_dim(x, i + 1, count, axis)
        return m.lax.dynamic_update_slice_in_dim(x, tame(m, window + 1), i, axis)

    if name == "move":
        return move, indices(())
    if name == "set":
        return lambda m, x, i: x.at[(*lead, i)].set(3), indices([count])
    return lambda m, x, i: back(m, getattr(wide(x).at[(*lead, i)], name)(wide(x)[(*lead, slice(count))]), x), indices(
        [count]
    )


@step("iuf", rank=1, weight=2)
def order(b, x, axis):
    count = b.between(1, x.shape[-1])
    options = [
        lambda m, x: m.numpy.sort(x, axis),
        lambda m, x: m.numpy.argsort(x, axis) % 16,
        lambda m, x: m.lax.top_k(x, count)[0],
        lambda m, x: m.numpy.searchsorted(m.numpy.sort(x.ravel()), x) % 16,
    ]
    return [b.pick(options)]


@step("iu")
def random_bits(b, x, axis):
    key = lambda m, x: m.random.fold_in(m.random.key(5), x.astype("int32").sum() % 100)
    return [lambda m, x: (m.random.bits(key(m, x), x.shape, "uint32") % 16).astype(x.dtype)]


@step("fc", rank=1, weight=2)
def fourier(b, x, axis):
    """There and back, with a shift by one place between."""
    n, is_real = x.shape[axis], kind(x.dtype) == "f" and b.chance(0.6)
    turns = np.exp(-2j * np.pi * np.arange(n // 2 + 1 if is_real else n) / n).reshape(-1, *[1] * (x.ndim - 1 - axis))

    def function(m, x):
        fft = m.numpy.fft
        forward, inverse = (fft.rfft, fft.irfft) if is_real else (fft.fft, fft.ifft)
        return back(m, rounded(m, inverse(forward(wide(x), axis=axis) * turns, n, axis)), x)

    return [function]


@step("f", rank=2)
def attention(b, x, axis):
    """The scores are so far apart that each weight is 0 or 1."""
    fill, window, is_added = b.pick([-np.inf, -1e30, -1e9]), b.pick([1, 3, 1000]), b.chance(0.3)
    keys_first = b.chance(0.3)

    def function(m, x):
        np_, q = m.numpy, m.numpy.moveaxis(x, axis, -2)
        product = lambda names, *operands: np_.einsum(names, *operands, preferred_element_type=wide(x).dtype)
        scores = product("...qd,...kd->...qk", q, q[..., ::-1, :]) * 256
        distance = np_.arange(q.shape[-2])[:, None] - np_.arange(q.shape[-2])
        is_seen = (distance >= 0) & (distance < window)
        scores = scores + np_.where(is_seen, 0, fill) if is_added else np_.where(is_seen, scores, fill)
        weights = np_.exp(scores - scores.max(-1, keepdims=True)).astype(x.dtype)
        mixed = product("...qk,...qd->...kd" if keys_first else "...qk,...kd->...qd", weights, q)
        return back(m, np_.moveaxis(rounded(m, mixed), -2, axis), x)

    return [function]


def _factored(m, name, a, b):
    """A whole matrix that the factors of `a`, which is well conditioned, must give back."""
    linalg, np_ = m.lax.linalg, m.numpy
    match name:
        case "cholesky":
            return (lower := np_.linalg.cholesky(a + a.T)) @ lower.T
        case "solve":
            return np_.linalg.solve(a[::-1], a[::-1] @ b)
        case "triangular":
            return m.scipy.linalg.solve_triangular(a, np_.triu(a) @ b)
        case "tridiagonal":
            band, edge = np_.triu(np_.tril(a, 1), -1), np_.zeros(1, a.dtype)
            below, above = np_.concatenate([edge, np_.diag(a, -1)]), np_.concatenate([np_.diag(a, 1), edge])
            return linalg.tridiagonal_solve(below, np_.diag(a), above, band @ b)
        case "lu":
            p, lower, upper = m.scipy.linalg.lu(a[::-1])
            return p @ lower @ upper
        case "qr":
            return np_.matmul(*np_.linalg.qr(a))
        case "eigh":
            values, vectors = np_.linalg.eigh(a + a.T)
            return vectors * values @ vectors.T
        case "svd":
            u, s, vh = np_.linalg.svd(a)
            return u * s @ vh
        case "eig":
            return np_.linalg.eigvals(a).sum().real + b
    form, q = m.scipy.linalg.schur(a) if name == "schur" else m.scipy.linalg.hessenberg(a, calc_q=True)
    return q @ form @ q.T


@step("f", weight=3)
def factorise(b, x, axis):
    names = ["cholesky", "solve", "triangular", "tridiagonal", "lu", "qr", "eigh", "svd", "eig", "schur", "hessenberg"]
    name, n = b.pick(names), b.pick([2, 3, 4, 9, 33])

    def function(m, x):
        square = m.numpy.resize(wide(x), (n, n))
        dominant = square + 20 * n * m.numpy.eye(n, dtype=square.dtype)
        return back(m, rounded(m, _factored(m, name, dominant, square)), x)

    return [function]


@step("if")
def callback(b, x, axis):
    def flipped(m, x):  # In 32 bits, since JAX may call back on a thread where x64 is off.
        narrow = m.ShapeDtypeStruct(x.shape, "int32")
        return m.pure_callback(np.negative, narrow, x.astype("int32"), vmap_method="expand_dims").astype(x.dtype)

    return [b.pick([flipped, lambda m, x: (m.debug.callback(lambda _: None, x), m.device_put(x))[1]])]


@step("i", rank=1)
def checked(b, x, axis):
    def function(m, x, i):
        with m.checked() if hasattr(m, "checked") else nullcontext():
            return m.numpy.take(x, i, axis) // (abs(x).max() + 1)

    return function, b.argument([b.size(17)], "int32", 0, x.shape[axis] - 1)


@step(weight=2, takes_empty=True)
def placed(b, x, axis):
    return [lambda m, x: m.device_put(x, m.local_devices(backend="cpu")[0])]


@step("iuf", rank=1, weight=2)
def pivots(b, x, axis):
    size = x.shape[-1] + b.between(0, 3)
    return [lambda m, x: m.lax.linalg.lu_pivots_to_permutation(abs(x).astype("int32") % size, size) & 15]
