"""Which convolutions go to cuDNN, and as which of its three operations.

Differentiation leaves both gradients as convolutions. One over a dilated image is cuDNN's `dgrad`. One whose kernel is
larger than its result is cuDNN's `wgrad`, in which the batch is summed over. Any other is `fprop`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fjax.backends.cuda.cudnn.calls import call_for, is_addressable, tensor
from fjax.backends.cuda.cudnn.frontend import DATA_TYPES, Case
from fjax.compiler import dtypes
from fjax.compiler.array import Array, scalar
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitives import elementwise, views
from fjax.compiler.primitives.contractions import Convolve
from fjax.compiler.primitives.windows import Unfold, Window
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.symbolic.dims import Shape, static

# These follow from NVIDIA's published rates, and are not measured.
_FEWEST_PRODUCTS = 2**30  # With fewer, the passes that copy the weights and apply the epilogue cost what cuDNN gains.
_FEWEST_FEATURES = 32  # Of a group, on its wider side. With fewer, memory bounds it, and our kernels fuse more.
_DEPTH = 32  # The bytes of features that one instruction of the tensor cores sums over.


class _Layout(NamedTuple):
    """How an array of `Convolve` becomes cuDNN's: its axes are put in order, and the groups' is joined to the next."""

    order: tuple[int, ...]

    def type(self, type: ArrayType) -> ArrayType:
        shape, at = [type.shape[axis] for axis in self.order], self.order.index(0)
        shape[at : at + 2] = [shape[at] * shape[at + 1]]
        return ArrayType((shape[0], *[1] * (len(shape) == 3), *shape[1:]), type.dtype)  # cuDNN has no lines.

    def enter(self, x: Array) -> Array:
        return views.reshape(views.transpose(x, self.order), self.type(x.type).shape)

    def leave(self, x: Array, shape: Shape) -> Array:
        return views.transpose(views.reshape(x, tuple(shape[axis] for axis in self.order)), views.inverse(self.order))


def _padding_after(image: int, taps: int, result: int, before: int, stride: int, dilation: int) -> int | None:
    """One with which the forward convolution has this result. Equal sides have the most plans."""
    least = (result - 1) * stride + (taps - 1) * dilation + 1 - image - before
    return next((x for x in (before, max(least, 0)) if least <= x < least + stride and before >= 0), None)


class _Folding(NamedTuple):
    """An image of a few features, as a network's first is, gets the taps along its last axis as features instead.

    cuDNN's quick kernels read whole packs of features. This copy has those, and is no larger than the result.
    """

    taps: int
    features: int
    stride: int
    padding: tuple[int, int]
    width: int  # The features of the copy, of which the last are zeros.

    def image(self, x: Array) -> Array:
        (before, after), used = (n * self.features for n in self.padding), self.taps * self.features
        lines = views.reshape(x, (*x.shape[:-2], x.shape[-2] * self.features))
        lines = views.pad(lines, [*[(0, 0, 0)] * (x.ndim - 2), (before, after + self.width - used, 0)])
        windows = Unfold((Window(x.ndim - 2, self.width, self.stride * self.features),))(lines)
        is_used = views.iota(windows.shape, x.ndim - 1, dtypes.INT32) < used
        return elementwise.select(is_used, windows, scalar(0, x.dtype))

    def weights(self, w: Array) -> Array:
        lines = views.reshape(w, (*w.shape[:-2], 1, used := self.taps * self.features))
        return views.pad(lines, [*[(0, 0, 0)] * (w.ndim - 1), (0, self.width - used, 0)])

    def unfolded_weights(self, w: Array) -> Array:
        lines = views.slice_along(w, w.ndim - 1, 0, self.taps * self.features)
        return views.reshape(lines, (*w.shape[:-2], self.taps, self.features))


def _in_packs(x: ArrayType, w: ArrayType, stride: int, dilation: int, padding: tuple[int, int]) -> _Folding | None:
    """For the image and the weights of a forward convolution, with their features last."""
    (results, *_, taps, features), step = static(w.shape), _DEPTH // w.dtype.itemsize
    width = -(-taps * features // step) * step
    is_narrow = features * w.dtype.itemsize < _DEPTH // 2 and features == x.shape[-1]
    is_worthwhile = is_narrow and taps > 1 and dilation == 1 and width <= results
    return _Folding(taps, features, stride, padding, width) if is_worthwhile else None


def by_cudnn(convolve: Convolve, operands: Sequence[Array], target: GpuTarget) -> Sequence[Array] | None:
    image, kernel = operands
    result, rank = convolve.infer(image.type, kernel.type), len(convolve.strides)
    dtype = convolve.rounding or image.dtype
    is_known = image.dtype == kernel.dtype and dtype.name in DATA_TYPES and result.dtype in (dtype, dtypes.FLOAT32)
    if not (is_known and 1 <= rank <= 3 and is_addressable(image.type, kernel.type, result)):
        return None
    last, space, taps = rank + 2, tuple(range(2, rank + 2)), tuple(range(1, rank + 1))
    window, cells = (math.prod(static(shape)) for shape in (kernel.shape[1:-2], result.shape[2:-1]))
    strides, dilations, before = convolve.strides, convolve.kernel_dilation, static(x for x, _ in convolve.padding)
    by_batch, by_features = _Layout((1, *space, 0, last)), _Layout((last, *space, 0, 1))
    if convolve.has_holes:
        if set(strides) != {1}:
            return None
        operation, roles, strides = "conv_dgrad", (2, 1, 0), convolve.image_dilation
        layouts = by_batch, _Layout((0, last - 1, *taps, last)), by_batch
        before = tuple(
            (size - 1) * step - low for size, step, low in zip(static(kernel.shape[1:-2]), dilations, before)
        )
    elif window > cells:
        operation, roles, strides, dilations = "conv_wgrad", (0, 2, 1), dilations, strides
        layouts = by_features, _Layout((last - 1, *taps, 0, last)), _Layout((0, last, *space, 1))
    else:
        operation, roles = "conv_fprop", (0, 1, 2)
        layouts = by_batch, _Layout((0, last, *taps, last - 1)), by_batch

    types = [ArrayType(image.shape, dtype), ArrayType(kernel.shape, dtype), result]
    types = [layout.type(type) for layout, type in zip(layouts, types)]
    described = lambda type: tensor(type, (0, type.ndim - 1, *range(1, type.ndim - 1)))
    x, w, y = (described(types[role]).shape for role in roles)  # Of the forward convolution.
    if rank == 1:
        strides, dilations, before = (1, *strides), (1, *dilations), (0, *before)
    ends = list(map(_padding_after, x[2:], w[2:], y[2:], before, strides, dilations))
    products, features = math.prod(y) * math.prod(w[1:]), max(w[1], w[0] * w[1] // x[1])
    is_product = max(*w[2:], *strides) == 1  # cuBLAS takes those.
    is_faster = products >= _FEWEST_PRODUCTS and features >= _FEWEST_FEATURES and not is_product
    if None in ends or not (is_faster or target.is_forced):
        return None
    after, folding = tuple(end or 0 for end in ends), None
    if not convolve.has_holes:
        folding = _in_packs(types[0], types[roles[1]], strides[-1], dilations[-1], (before[-1], after[-1]))
    if folding:
        types[0] = ArrayType((x[0], *x[2:-1], y[-1], folding.width), dtype)
        types[roles[1]] = types[roles[1]].with_shape((w[0], *w[2:-1], 1, folding.width))
        strides, before, after = (*strides[:-1], 1), (*before[:-1], 0), (*after[:-1], 0)

    options = ("pre_padding", before), ("post_padding", after), ("stride", strides), ("dilation", dilations)
    may_round = dtype.itemsize == 2 or convolve.precision == "tensorfloat32"
    case = Case(operation, (described(types[0]), described(types[1])), (described(types[2]),), options, may_round)
    if (call := call_for(Path.CUDNN_CONVOLUTION, case, types[2:], products, target)) is None:
        return None
    if convolve.has_holes:
        kernel = views.Flip(taps)(kernel)
    first, second = (layout.enter(elementwise.convert(each, dtype)) for layout, each in zip(layouts, (image, kernel)))
    if not folding:
        made = call(first, second)
    elif operation == "conv_fprop":
        made = call(folding.image(first), folding.weights(second))
    else:
        made = folding.unfolded_weights(call(folding.image(first), second))
    return [elementwise.convert(layouts[2].leave(made, result.shape), result.dtype, result.weak)]
