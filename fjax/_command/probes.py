"""For each path of the GPU, a small program that takes it. The reference back end knows the answer.

Their inputs are whole numbers from -2 to 2, so that sums are exact in any order. Sizes are ragged, to reach the edges.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fjax import lax, nn
from fjax import numpy as jnp
from fjax._api.autodiff.gradients import vjp
from fjax.compiler.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32
from fjax.compiler.ir import ArrayType
from fjax.compiler.schedule.gpu.target import Path

_FINE = 4097  # TF32 cannot hold a multiple of it.


class Probe(NamedTuple):
    function: Callable[..., Sequence[Any]]
    shapes: Sequence[tuple[int, ...]]
    tolerance: float = 0  # As a share of a result's largest element.

    @property
    def types(self) -> list[ArrayType]:
        return [ArrayType(shape, FLOAT32) for shape in self.shapes]


def _repeated(step: Callable[[Any], Any], x: Any) -> Any:
    """Two to four turns, as the data decide. Where the GPU has conditional nodes, the step is in one's body."""
    turns = 2 + abs(x.ravel()[0]).astype(INT32)
    return lax.while_loop(lambda carry: carry[0] < turns, lambda carry: (carry[0] + 1, step(carry[1])), (0, x))[1]


def _kernels(x: Any, y: Any) -> Sequence[Any]:
    centred = x * 2 - x.sum(0)
    peaks = (centred + y).max(1)
    return centred - peaks[::-1, None], peaks.sum()


def _control(x: Any, y: Any) -> Sequence[Any]:
    def turn(carry: Any) -> Any:
        count, z = carry
        branches = [lambda z: z[::-1] + y, lambda z: z - z.max(), lambda z: jnp.roll(z, 7) * y]
        z = lax.fori_loop(0, 40, lambda i, z: (jnp.roll(z, 1) + i) % 5, lax.switch(count % 3, branches, z))
        return count + 1, lax.cond(z.sum() % 2 == 0, lambda: z[::-1], lambda: z + 1)

    counted = lax.while_loop(lambda carry: carry[0] < 4 + carry[1].max() % 3, turn, (0, x))
    return *counted, lax.while_loop(lambda z: z.max() > 9, lambda z: z[::-1] - 1, x)  # The latter has no turn.


def _overlapping(x: Any, y: Any) -> Sequence[Any]:
    """Short kernels in a row, in loops and in a branch, and a matrix that is large enough to prefetch.

    The last block of one kernel advances a counter that all have read. The next, which has started, must see that.
    """
    step = lambda z: (jnp.roll(z, 1, 0) + z.sum(0) + z.sum()) % 5
    z = lax.fori_loop(0, 7, lambda i, z: step(z + i) + i, _repeated(step, x * y))
    return *_kernels(lax.cond(z.sum() % 2 == 0, step, lambda z: step(z[::-1]), z), y), z[:, 0] @ x


def _solver(x: Any, w: Any, wide: Any) -> Sequence[Any]:
    """`wide` takes two blocks on each multiprocessor, which a GPU that is shared may not have room for."""

    def turn(carry: Any) -> Any:
        count, z = carry
        z = (jnp.roll(z, 1000) + z.sum() % 3) % 5
        return count + 1, lax.cond(z.max() > count + 1, lambda: z[::-1], lambda: z + 1)

    solve = lambda z: lax.while_loop(lambda carry: carry[0] < 4 + carry[1].max() % 3, turn, (0, z))
    recurrent = _repeated(lambda z: (z @ w.astype(BFLOAT16)) % 3, w.astype(BFLOAT16))
    filling = _repeated(lambda z: (z[::-1] + z.sum() % 3) % 5, wide)
    # A sort keeps the outer loop a conditional node, with the kernel in its body.
    return *solve(x), recurrent, filling, _repeated(lambda z: (y := solve(z)[1]) + jnp.sort(y[:9])[4], x)


def _rollout(x: Any, first: Any, second: Any) -> Sequence[Any]:
    def step(state: Any, _: None) -> Any:
        state = (state + nn.relu(state @ first) @ second) % 5 - 2
        return state, state.sum(1)

    def relax(state: Any) -> Any:  # Its rows are not independent, and its last block to finish adds up their sums.
        return (jnp.roll(state, 1, 0) + state.sum()) % 5

    return *lax.scan(step, x, length=12), _repeated(relax, jnp.tile(x, (8, 1)))


def _products(x: Any, y: Any) -> Sequence[Any]:
    def product(dtype: Any, summed: Any, x: Any = x, y: Any = y) -> Any:
        return jnp.matmul(x.astype(dtype), y.astype(dtype), preferred_element_type=summed)

    return (
        product(BFLOAT16, BFLOAT16),
        product(FLOAT16, FLOAT32, x.T, x),
        product(INT8, INT32, x * 50, y * 50),
        product(BFLOAT16, FLOAT32, x.reshape(2, 35, 96), y.reshape(2, 40, 96).mT),
        jnp.matmul(y, y.T, precision="tensorfloat32"),
    )


def _library_products(x: Any, y: Any) -> Sequence[Any]:
    narrow = y.astype(BFLOAT16)
    return *_products(x, y), (x * _FINE) @ y, _repeated(lambda z: (z @ narrow[:80]) % 3, narrow)


def _convolutions(x: Any, w: Any) -> Sequence[Any]:
    def convolve(x: Any, w: Any, stride: int = 1) -> Any:
        return lax.conv_general_dilated(x, w, (stride,) * 2, ((1, 1),) * 2, dimension_numbers=("NHWC", "HWIO", "NHWC"))

    results = [convolve(x * _FINE, w), _repeated(lambda z: convolve(z, w.astype(FLOAT16)) % 3, x.astype(FLOAT16))]
    y, pull_back = vjp(lambda x, w: convolve(x, w, 2), x.astype(BFLOAT16), w.astype(BFLOAT16))
    return *results, y, *pull_back(y % 3)


def _attend(*operands: Any) -> Any:
    return nn.dot_product_attention(*operands, scale=0.125, is_causal=True)


def _attention(*operands: Any) -> Sequence[Any]:
    query, key, value, cotangent = (x.astype(BFLOAT16) for x in operands)
    result, pull_back = vjp(_attend, query, key, value)
    decoded = nn.dot_product_attention(query[:, :1], key, value, scale=0.125)
    return result, *pull_back(cotangent), decoded


def _library_attention(*operands: Any) -> Sequence[Any]:
    query, key, value, cotangent = (x.astype(BFLOAT16) for x in operands)
    result, pull_back = vjp(_attend, query, key, value)
    return result, *pull_back(cotangent), _repeated(lambda z: nn.dot_product_attention(query, key, z), cotangent)


PROBES = {
    Path.GRAPHS: Probe(_kernels, [(70, 301), (301,)]),
    Path.CONDITIONAL_NODES: Probe(_control, [(5003,)] * 2),
    Path.DEPENDENT_LAUNCH: Probe(_overlapping, [(230, 301), (301,)]),
    Path.COOPERATIVE_LOOPS: Probe(_solver, [(6007,), (72, 72), (500_000,)]),
    Path.LOOP_KERNELS: Probe(_rollout, [(601, 8), (8, 32), (32, 8)]),
    Path.TENSOR_CORES: Probe(_products, [(70, 96), (96, 80)]),
    Path.ATTENTION: Probe(_attention, [(1, 130, 2, 32)] * 4, 0.04),
    Path.CUBLAS: Probe(_library_products, [(70, 96), (96, 80)]),
    Path.CUDNN_CONVOLUTION: Probe(_convolutions, [(4, 14, 13, 32), (3, 3, 32, 32)]),
    Path.CUDNN_ATTENTION: Probe(_library_attention, [(2, 130, 2, 64)] * 4, 0.04),
}
