"""The driver's calls for graphs, through NVIDIA's package cuda-bindings. CuPy has no conditional nodes or updates."""

from __future__ import annotations

import ctypes
import importlib
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fjax.backends.cuda.launches import Launch
from fjax.backends.cuda.libraries import cupy
from fjax.compiler.schedule.gpu.target import Path

_CONDITIONALS, _SWITCHES = 12_040, 12_080  # The versions of CUDA from which graphs have these nodes.
PATHS = frozenset({Path.GRAPHS, Path.CONDITIONAL_NODES, Path.DEPENDENT_LAUNCH})  # Those that need these bindings.
_LEGACY_STREAM = 1  # By this number, whatever the bindings are set to take for the default.


def bindings() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def _version() -> int:
    return int(min(cupy().cuda.runtime.driverGetVersion(), bindings().CUDA_VERSION))


def usable_paths() -> set[Path]:
    try:
        return set(PATHS) if _version() >= _CONDITIONALS else {Path.GRAPHS}
    except ImportError:
        return set()


def has_switches() -> bool:
    return _version() >= _SWITCHES


def checked(results: tuple[Any, ...]) -> Any:
    """Each call gives a status and then its results. A failure is raised as CuPy raises the driver's."""
    if results[0]:
        raise cupy().cuda.driver.CUDADriverError(int(results[0]))
    return results[-1]


def _destroy_with(owner: object, destroy: Callable[[Any], object], handle: Any) -> None:
    weakref.finalize(owner, destroy, handle).atexit = False


class Chain:
    """A graph, or the body of a conditional node, in which each node runs after the one added before it."""

    def __init__(self, graph: Any) -> None:
        self.graph, self._driver, self._last = graph, bindings(), list[Any]()
        self._overlaps = False  # The last node's.

    def _add(self, add: Callable[..., tuple[Any, ...]], *rest: Any) -> Any:
        self._last = [checked(add(self.graph, self._last, len(self._last), *rest))]
        self._overlaps = False
        return self._last[0]

    def add_kernel(self, launch: Launch, parameters: Any) -> Any:
        driver, overlapped = self._driver, self._last if launch.overlaps and self._overlaps else []
        self._last = [] if overlapped else self._last
        node, self._overlaps = self._add(driver.cuGraphAddKernelNode, parameters), launch.overlaps
        if overlapped:
            edge = driver.CUgraphEdgeData()
            edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
            add = driver.cuGraphAddDependencies if driver.CUDA_VERSION >= 13_000 else driver.cuGraphAddDependencies_v2
            checked(add(self.graph, overlapped, [node], [edge], 1))
        if launch.is_cooperative:
            value, attribute = driver.CUkernelNodeAttrValue(), driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            value.cooperative = 1
            checked(driver.cuGraphKernelNodeSetAttribute(node, attribute, value))
        return node

    def add_child(self, child: Captured) -> Any:
        return self._add(self._driver.cuGraphAddChildGraphNode, child.graph)

    def end(self) -> None:
        if not self._last:
            self._add(self._driver.cuGraphAddEmptyNode)

    def new_handle(self) -> Any:
        """The condition of a node that is yet to be added here. A kernel must set it before each use."""
        context = checked(self._driver.cuCtxGetCurrent())
        return checked(self._driver.cuGraphConditionalHandleCreate(self.graph, context, 0, 0))

    def add_conditional(self, kind: str, handle: Any, bodies: int = 1) -> list[Chain]:
        """`kind` is "IF", "WHILE" or "SWITCH"."""
        driver = self._driver
        node = driver.CUgraphNodeParams()
        node.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.type = getattr(driver.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}")
        node.conditional.handle, node.conditional.size = handle, bodies
        node.conditional.ctx = checked(driver.cuCtxGetCurrent())
        edge_data = [None] * (driver.CUDA_VERSION >= 13_000)
        self._add(lambda graph, before, count: driver.cuGraphAddNode(graph, before, *edge_data, count, node))
        return [Chain(driver.CUgraph(int(body))) for body in node.conditional.phGraph_out]


class Graph(Chain):
    """A whole graph. Destroying it does not disturb the launches that are queued."""

    def __init__(self) -> None:
        super().__init__(checked(bindings().cuGraphCreate(0)))
        _destroy_with(self, self._driver.cuGraphDestroy, self.graph)

    def instantiate(self) -> None:
        self._executable = checked(self._driver.cuGraphInstantiate(self.graph, 0))
        self._stream = self._driver.CUstream(_LEGACY_STREAM)
        _destroy_with(self, self._driver.cuGraphExecDestroy, self._executable)

    def launch(self) -> Any:
        """Gives the status, for `checked`."""
        return self._driver.cuGraphLaunch(self._executable, self._stream)

    def update_kernel(self, node: Any, parameters: Any) -> bool:
        """Whether the driver took the change. Like `update_child`, it affects only later launches."""
        return not self._driver.cuGraphExecKernelNodeSetParams(self._executable, node, parameters)[0]

    def update_child(self, node: Any, child: Captured) -> bool:
        return not self._driver.cuGraphExecChildGraphNodeSetParams(self._executable, node, child.graph)[0]


class Captured:
    """What `enqueue(stream)` queues. The stream must be non-blocking, so that other threads may use the default one."""

    def __init__(self, stream: int, enqueue: Callable[[int], None]) -> None:
        driver = bindings()
        # In the other modes, a library that sets itself up or a finaliser that frees memory would spoil the capture.
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        try:
            checked(driver.cuStreamBeginCapture(stream, relaxed))
            enqueue(stream)
        except BaseException:
            with suppress(RuntimeError):  # Ending a capture that has failed is an error too.
                driver.cuGraphDestroy(checked(driver.cuStreamEndCapture(stream)))
            raise
        self.graph = checked(driver.cuStreamEndCapture(stream))
        _destroy_with(self, driver.cuGraphDestroy, self.graph)


def kernel_parameters(kernel: int, launch: Launch, table: ctypes.Array[ctypes.c_void_p]) -> Any:
    """The driver copies the arguments, from the addresses in `table`, each time that it is given these."""
    node = bindings().CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams, node.sharedMemBytes = kernel, ctypes.addressof(table), launch.dynamic_bytes
    node.gridDimX, node.gridDimY, node.gridDimZ = launch.blocks, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
    return node
