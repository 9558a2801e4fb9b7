"""The emulated GPUs. Their memory is the host's, and their work stays queued until something waits for it.

A call that CUDA would refuse raises CuPy's error. One that CUDA would let corrupt memory raises `Misuse`.
"""

import ctypes
import threading
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

GARBAGE = 0xFF  # A NaN in every float type.
QUEUE_LENGTH = 1024  # Beyond it, a real launch waits too.
ILLEGAL_ADDRESS, LAUNCH_FAILED = 700, 719

libc = ctypes.CDLL(None)
libc.posix_memalign.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
libc.free.argtypes = [ctypes.c_void_p]
HAS_ASAN = hasattr(libc, "__asan_init")

installed = []


class Misuse(AssertionError):
    pass


class Fault(Exception):
    """Raised by queued work. Its device then fails every call, as a real one does."""

    def __init__(self, message, status=LAUNCH_FAILED):
        super().__init__(message)
        self.status = status


def current():
    if not installed:
        raise Misuse("an emulated GPU was used after its `emulated_gpus` block")
    return installed[-1]


def missing_libraries():
    return installed[-1].missing_libraries if installed else ()


def poison(address, size, poisoned=True):
    """Has AddressSanitizer, if it is there, stop any access to these bytes."""
    if HAS_ASAN:
        name = "__asan_poison_memory_region" if poisoned else "__asan_unpoison_memory_region"
        getattr(libc, name)(ctypes.c_void_p(address), ctypes.c_size_t(size))


@dataclass
class Block:
    address: int
    size: int
    device: "Device"
    live: bool = True  # Otherwise it is back in the pool.


@dataclass(eq=False)
class Device:
    number: int
    slot: int  # Its place in the host, which another process may know by another number.
    architecture: int = 90
    memory_bytes: int = 16 << 30
    shared_bytes: int = 227 * 1024  # The most that a block may ask for.
    used_bytes: int = 0
    pooled_bytes: int = 0
    pool: dict = field(default_factory=lambda: defaultdict(list))  # Free blocks, by their size.
    queues: dict = field(default_factory=lambda: defaultdict(deque))  # By stream.
    fault: Fault | None = None
    fault_was_seen: bool = False
    is_stuck: bool = False  # In a message, which a device with a fault will never join.

    @property
    def is_full(self):
        """For the driver, to which the pool's free blocks are in use."""
        return self.used_bytes + self.pooled_bytes >= self.memory_bytes


@dataclass
class Capture:
    """What a stream has been given since its capture began. A graph keeps no memory alive, so each launch checks it."""

    thread: int
    work: list = field(default_factory=list)  # Each with its name.
    memory: list = field(default_factory=list)  # The arguments of `require`.


class _Thread(threading.local):
    device = 0
    has_context = False
    launches_cooperatively = False

    def __init__(self):
        self.streams = {}  # The current one of each device.


class Machine:
    """A test may change the attributes of the first group, and those of a device, before it uses the GPUs."""

    def __init__(self, count, reverse, sanitize):
        self.devices = [Device(number, number) for number in range(count)]
        self.reverse, self.sanitize = reverse, sanitize
        self.driver_version = 13000  # 0 if there is no driver.
        self.nvrtc_architectures = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
        self.missing_libraries = set()
        self.can_pin = True
        self.nccl_status = 0  # What the end of a group gives.
        self.refused_kernels = {}  # By name, the status that its launch gives.
        self.faulting_kernels = set()
        self.refused_calls = {}  # By the name of a function for graphs, the status that it gives.
        self.runtime_version = 13000

        self.sources = []  # All that was compiled.
        self.launched = []  # The names of the kernels and library routines that were queued.
        self.refusals = []  # Why functions for graphs failed.
        # "launches" are those of kernels and routines outside graphs, and "polls" ask after an event with work left.
        self.counts = Counter()  # Of "waits", "uploads", "downloads", "copies", "messages", "modules" and the like.

        self.lock, self.thread = threading.RLock(), _Thread()
        self.blocks, self._addresses = {}, []
        self.pinned, self.free_pinned = {}, defaultdict(list)
        self.mapped = {}  # The host's memory that kernels may read, by its address.
        self.handles = {}  # Of kernels, streams, programs and libraries.
        self.captures = {}  # By stream.
        self.closed = False

    @property
    def device(self):
        return self.devices[self.thread.device]

    @property
    def stream(self):
        stream = self.thread.streams.get(self.thread.device)
        return stream.ptr if stream else 0

    @property
    def queued(self):
        return sum(len(queue) for device in self.devices for queue in device.queues.values())

    def new_handle(self, value):
        with self.lock:
            handle = 0x1000 + len(self.handles)
            self.handles[handle] = value
        return handle

    def check(self, error=None):
        """Raises the current device's fault, if it has one."""
        from fake_cupy.runtime import CUDARuntimeError

        if fault := self.device.fault:
            self.device.fault_was_seen = True
            raise (error or CUDARuntimeError)(fault.status)._because(str(fault))

    @property
    def capture(self):
        """This thread's, if it has begun one."""
        return next((each for each in list(self.captures.values()) if each.thread == threading.get_ident()), None)

    def refuse_capture(self, what):
        if self.capture:
            raise Misuse(f"{what} during a capture is not part of the graph")

    def enqueue(self, work, stream=None, name=None):
        """Has `work()` run in its turn on a stream of the current device, by default the current one.

        If that stream is being captured, it runs at each launch of the graph instead.
        """
        if capture := self.captures.get(self.stream if stream is None else stream):
            capture.work.append((work, name))
            return
        self.refuse_capture(name or "work on another stream")
        with self.lock:
            queue = self.device.queues[self.stream if stream is None else stream]
            queue.append(work)
            if name:
                self.launched.append(name)
                self.counts["launches"] += 1
            while len(queue) > QUEUE_LENGTH:
                self._run_next(self.device, queue)

    def wait(self, stream=0, until=lambda: False, device=None):
        self.refuse_capture("a wait")
        with self.lock:
            self.counts["waits"] += 1
            self.advance(device or self.device, until, stream)
        if (device or self.device).is_stuck:
            raise Misuse("this wait would never end: the device waits for one that has failed")
        self.check()

    def advance(self, device, until, stream=0):
        queue = device.queues[stream]
        while queue and not until():
            self._run_next(device, queue)

    def _run_next(self, device, queue):
        work = queue.popleft()
        try:
            if not device.fault:
                work()
        except Fault as fault:
            device.fault = fault

    def finish(self, device):
        with self.lock:
            for queue in list(device.queues.values()):
                while queue:
                    self._run_next(device, queue)

    def new_block(self, size, device):
        """Exactly `size` bytes, so that AddressSanitizer sees the first one past them."""
        address = ctypes.c_void_p()
        if libc.posix_memalign(ctypes.byref(address), 256, size):
            raise MemoryError
        ctypes.memset(address, GARBAGE, size)
        with self.lock:
            insort(self._addresses, address.value)
            block = self.blocks[address.value] = Block(address.value, size, device)
        return block

    def free_block(self, block):
        with self.lock:
            del self.blocks[block.address], self._addresses[bisect_left(self._addresses, block.address)]
        poison(block.address, block.size, False)
        libc.free(block.address)

    def block_at(self, address):
        with self.lock:
            position = bisect_right(self._addresses, address)
            block = self.blocks[self._addresses[position - 1]] if position else None
        return block if block and address <= block.address + block.size else None

    def require(self, address, size, what):
        """These bytes must be allocated, and on the current device."""
        if address in self.mapped:
            return
        if self.captures and self.capture:
            self.capture.memory.append((address, size, what))
        block = self.block_at(address)
        if not block or address + size > block.address + block.size:
            raise Misuse(f"{what} uses {size} bytes at {address:#x}, which are not within one allocation")
        if not block.live:
            raise Misuse(f"{what} uses memory that has gone back to the pool")
        if block.device is not self.device:
            raise Misuse(f"{what} uses memory of device {block.device.number} on device {self.device.number}")

    def array(self, address, count, dtype, what="a library"):
        """A checked view of device memory. Make it at the call, and touch it only in queued work."""
        size = count * np.dtype(dtype).itemsize
        if not size:
            return np.empty(0, dtype)
        self.require(address, size, what)
        return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)

    def close(self):
        """Runs what is still queued, and gives the faults that no call has reported."""
        with self.lock:
            for device in self.devices:
                self.finish(device)
            self.closed = True
            for block in list(self.blocks.values()):
                if not block.live:
                    self.free_block(block)
        return [str(device.fault) for device in self.devices if device.fault and not device.fault_was_seen]
