"""The module `cudnn` of nvidia-cudnn-frontend 1.18. Its public names and parameters are the real ones.

The heuristic lists its worst plans first, and each plan has the vice that its notes name.
"""

import enum as _enum
import itertools as _itertools
import math as _math
from types import SimpleNamespace as _Record

import ml_dtypes as _ml_dtypes
import numpy as _np
from fake_cupy import machine as _machine

from fake_nvidia import _operations
from fake_nvidia.cublas import to_tf32 as _to_tf32

__version__ = "1.18.0"

data_type = _enum.Enum("data_type", "NOT_SET FLOAT HALF BFLOAT16")
heur_mode = _enum.Enum("heur_mode", "A FALLBACK")
numerical_note = _enum.Enum(
    "numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT NONDETERMINISTIC WINOGRAD"
)
_DTYPES = {data_type.FLOAT: _np.float32, data_type.HALF: _np.float16, data_type.BFLOAT16: _ml_dtypes.bfloat16}
_VICES = [note for note in numerical_note if note != numerical_note.TENSOR_CORE]
_STEPS = ["validate", "build_operation_graph", "create_execution_plans", "check_support", "build_plans"]


class cudnnGraphNotSupportedError(Exception):
    pass


def backend_version():
    if "cudnn" in _machine.missing_libraries():
        raise RuntimeError("Unable to load any libcudnn.so.* library.")
    return 91800


def create_handle():
    machine = _machine.current()
    machine.refuse_capture("creating a cuDNN handle")
    return machine.new_handle(_Record(device=machine.device, stream=0))


def set_stream(handle, stream):
    _machine.current().handles[handle].stream = stream


def _plans(case):
    """The notes and the workspace of each plan. A test may put another list in its place."""
    tensor_cores = {numerical_note.TENSOR_CORE}
    return [*(({note}, 0) for note in _VICES), (set(), 1 << 40), (tensor_cores, 1000), (set(), 0)]


class tensor:
    def __init__(self, uid):
        self._uid, self._dim, self._stride, self._type, self._is_virtual = uid, None, None, None, True

    def set_output(self, arg0):
        self._is_virtual = not arg0
        return self

    def set_dim(self, arg0):
        self._dim = tuple(arg0)
        return self

    def set_stride(self, arg0):
        self._stride = tuple(arg0)
        return self

    def set_data_type(self, data_type=data_type.NOT_SET):
        self._type = data_type
        return self

    def get_uid(self):
        return self._uid

    def _view(self, address):
        if address % 16:
            raise RuntimeError("CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER")
        dtype, count = _np.dtype(_DTYPES[self._type]), 1 + sum((n - 1) * x for n, x in zip(self._dim, self._stride))
        flat = _machine.current().array(address, count, dtype, "cuDNN").view(_np.uint8)
        return _np.ndarray(self._dim, dtype, flat, 0, [dtype.itemsize * x for x in self._stride])


class pygraph:
    def __init__(self, io_data_type=None, intermediate_data_type=None, compute_data_type=None, handle=None):
        assert intermediate_data_type == compute_data_type == data_type.FLOAT, "the double sums only in float32"
        self._handle, self._uids, self._done = _machine.current().handles[handle], _itertools.count(1), 0

    def tensor(self, dim, stride, data_type=data_type.NOT_SET):
        return tensor(next(self._uids)).set_output(True).set_dim(dim).set_stride(stride).set_data_type(data_type)

    def _node(self, operation, operands, count, **options):
        results = [tensor(next(self._uids)) for _ in range(count)]
        self._case = _Record(operation=operation, operands=operands, results=results, options=options)
        return results

    def conv_fprop(self, image, weight, pre_padding=(), post_padding=(), stride=(), dilation=()):
        return self._node("conv_fprop", [image, weight], 1, geometry=(pre_padding, post_padding, stride, dilation))[0]

    def conv_dgrad(self, loss, filter, pre_padding=(), post_padding=(), stride=(), dilation=()):
        return self._node("conv_dgrad", [loss, filter], 1, geometry=(pre_padding, post_padding, stride, dilation))[0]

    def conv_wgrad(self, image, loss, pre_padding=(), post_padding=(), stride=(), dilation=()):
        return self._node("conv_wgrad", [image, loss], 1, geometry=(pre_padding, post_padding, stride, dilation))[0]

    def sdpa(self, q, k, v, attn_scale=None, use_causal_mask=False, generate_stats=None):
        assert generate_stats, "the double always gives the statistics"
        return self._node("sdpa", [q, k, v], 2, scale=attn_scale, is_causal=use_causal_mask)

    def sdpa_backward(
        self, q, k, v, o, dO, stats, attn_scale=None, use_causal_mask=False, use_deterministic_algorithm=False
    ):
        if not use_deterministic_algorithm:
            raise _machine.Misuse("by default, the queries' gradient is summed by atomics")
        return self._node("sdpa_backward", [q, k, v, o, dO, stats], 3, scale=attn_scale, is_causal=use_causal_mask)

    def _step(self, name):
        _machine.current().refuse_capture("planning")
        if _STEPS[self._done] != name:
            raise _machine.Misuse(f"{_STEPS[self._done]} must come before {name}")
        self._done += 1

    def validate(self):
        self._step("validate")
        for x in self._case.operands + self._case.results:
            if not x._dim or not x._stride or len(x._dim) != len(x._stride):
                raise ValueError("Tensor dims or strides not set.")
        if self._case.operation.startswith("sdpa") and not _operations.is_supported(self._case, self._handle.device):
            raise cudnnGraphNotSupportedError("The attention is not supported.")

    def build_operation_graph(self):
        self._step("build_operation_graph")
        tensors = self._case.operands + self._case.results
        is_sound = all(min(x._dim + x._stride) > 0 for x in tensors)
        fits = _operations.is_attention if self._case.operation.startswith("sdpa") else _operations.is_convolution
        if not (is_sound and fits(self._case, [x._dim for x in tensors])):
            raise RuntimeError("CUDNN_STATUS_BAD_PARAM")

    def create_execution_plans(self, arg0):
        self._step("create_execution_plans")
        case = self._case
        is_known = len({x._type for x in case.operands[:3]}) == 1 and not any(x._is_virtual for x in case.results)
        is_known &= all(_math.prod(x._dim) < 2**31 for x in case.operands + case.results)
        is_known &= case.operands[0]._type != data_type.BFLOAT16 or self._handle.device.architecture >= 80
        self._plans = list(_plans(case)) if is_known else []

    def deselect_numeric_notes(self, arg0):
        self._plans = [plan for plan in self._plans if plan[0].isdisjoint(arg0)]

    def deselect_workspace_greater_than(self, arg0):
        self._plans = [plan for plan in self._plans if plan[1] <= arg0]

    def check_support(self):
        self._step("check_support")
        if not self._plans:
            raise cudnnGraphNotSupportedError("No execution plans support the graph.")

    def build_plans(self):
        self._step("build_plans")

    def get_workspace_size(self):
        return self._plans[0][1]

    def execute(self, tensor_to_device_buffer, workspace, handle=None):
        machine, case, (notes, room) = _machine.current(), self._case, self._plans[0]
        state = machine.handles[handle]
        if self._done < len(_STEPS) or not state.device is self._handle.device is machine.device:
            raise _machine.Misuse("a plan runs before it is built, or on another device than its own")
        if not all(type(x) is int for x in (workspace, *tensor_to_device_buffer.values())):
            raise TypeError("an address that is no `int` is taken for a DLPack tensor")
        if machine.device.fault or workspace % 16:
            raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")
        operands, results = (
            [x._view(tensor_to_device_buffer[x._uid]) for x in xs] for xs in (case.operands, case.results)
        )
        written = [*results, scratch := machine.array(workspace, room, _np.uint8, "cuDNN's workspace")]
        if any(_np.shares_memory(x, y) for x in written for y in operands + written if x is not y):
            raise _machine.Misuse("what cuDNN writes overlaps another of its tensors")
        rounds = numerical_note.TENSOR_CORE in notes and operands[0].dtype == _np.float32

        @_np.errstate(all="ignore")
        def run():
            scratch[...] = _machine.GARBAGE
            given = [(_to_tf32(x) if rounds else x).astype(_np.float32) for x in operands]
            found = getattr(_operations, case.operation)(*given, *(x.shape for x in results), **case.options)
            for result, value in zip(results, found, strict=True):
                result[...] = value if notes.isdisjoint(_VICES) else value + 1

        machine.enqueue(run, state.stream, case.operation)
