"""cupy_backends/cuda/api/driver.pyx"""

import ctypes as _ctypes

from fake_cupy import machine as _machine

CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class CUDADriverError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA_ERROR {status}" + ": an illegal memory access" * (status == _machine.ILLEGAL_ADDRESS))
        self.status = status

    def _because(self, reason):
        self.args = (f"{self.args[0]}: {reason}",)
        return self


def funcSetAttribute(f, attribute, value):
    machine = _machine.current()
    module, kernel = machine.handles[f]
    assert attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if not 0 <= value <= module()._device.shared_bytes:
        raise CUDADriverError(1)._because(f"a block cannot have {value} bytes of shared memory")
    module()._most_dynamic_bytes[kernel.name] = value


def launchKernel(
    f,
    grid_dim_x,
    grid_dim_y,
    grid_dim_z,
    block_dim_x,
    block_dim_y,
    block_dim_z,
    shared_mem_bytes,
    stream,
    kernel_params,
    extra,
):
    machine = _machine.current()
    module, kernel = machine.handles[f]
    if not machine.thread.has_context:
        raise CUDADriverError(201)._because("this thread has no context")
    machine.check(CUDADriverError)
    if module() is None or module()._device is not machine.device:
        raise CUDADriverError(400)._because("the kernel's module is not loaded on this device")
    if not (0 < grid_dim_x < 2**31 and 0 < block_dim_x <= kernel.most_threads):
        raise CUDADriverError(1)._because(f"{grid_dim_x} blocks of {block_dim_x} threads")
    if shared_mem_bytes > module()._most_dynamic_bytes.get(kernel.name, 48 * 1024):
        raise CUDADriverError(1)._because(f"{kernel.name} was not allowed {shared_mem_bytes} bytes of shared memory")
    if kernel.sets_conditions and stream not in machine.captures:
        raise _machine.Misuse(f"{kernel.name} can set a condition, and nothing says that it may run outside a graph")
    if kernel.is_cooperative and stream not in machine.captures and not machine.thread.launches_cooperatively:
        raise _machine.Misuse(f"the blocks of {kernel.name} wait for each other, and its launch is not cooperative")
    if kernel.name in machine.refused_kernels:
        raise CUDADriverError(machine.refused_kernels[kernel.name])
    assert (grid_dim_y, grid_dim_z, block_dim_y, block_dim_z, extra) == (1, 1, 1, 1, 0)
    table = (_ctypes.c_void_p * len(kernel.takes_pointer)).from_address(kernel_params)
    words = [_ctypes.c_int64.from_address(address).value for address in table]

    def run():
        if module() is None:
            raise _machine.Fault(f"{kernel.name} was unloaded while it was queued")
        if kernel.name in machine.faulting_kernels:
            raise _machine.Fault("an illegal memory access was encountered", _machine.ILLEGAL_ADDRESS)
        if fault := kernel.run(words, grid_dim_x, block_dim_x, machine.reverse, shared_mem_bytes, machine.counts):
            raise _machine.Fault(f"{kernel.name}: {fault}")

    for position, word in enumerate(words):
        if kernel.takes_pointer[position]:
            machine.require(word, 0, f"parameter {position} of {kernel.name}")
    machine.enqueue(run, stream, kernel.name)


def launchCooperativeKernel(
    f, grid_dim_x, grid_dim_y, grid_dim_z, block_dim_x, block_dim_y, block_dim_z, shared_mem_bytes, stream,
    kernel_params,
):  # fmt: skip
    grid = grid_dim_x, grid_dim_y, grid_dim_z, block_dim_x, block_dim_y, block_dim_z
    thread = _machine.current().thread
    thread.launches_cooperatively = True
    try:
        launchKernel(f, *grid, shared_mem_bytes, stream, kernel_params, 0)
    finally:
        thread.launches_cooperatively = False
