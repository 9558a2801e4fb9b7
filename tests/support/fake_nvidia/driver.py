"""cuda/bindings/driver.pyx: the graphs of NVIDIA's driver, with the rules that cuda.h gives them.

As there, each call gives a status and then its results. A graph holds its kernels' arguments as they were, and keeps no
memory alive. A while node runs one turn at a time, so that the host can act between two.
"""

import ctypes as _ctypes
import enum as _enum
import functools as _functools
import threading as _threading
from types import SimpleNamespace as _Fields

from fake_cupy import driver as _cupy
from fake_cupy import machine as _machine

CUDA_VERSION = 13000  # Below that, `cuGraphAddNode` has one parameter less.

_INVALID_VALUE, _INVALID_CONTEXT, _ILLEGAL_STATE, _NOT_SUPPORTED, _UNSUPPORTED_CAPTURE = 1, 201, 401, 801, 900
_OUT_OF_MEMORY, _UNSET = 2, 0xDEAD


class CUgraphNodeType(_enum.IntEnum):
    CU_GRAPH_NODE_TYPE_CONDITIONAL = 13


class CUgraphConditionalNodeType(_enum.IntEnum):
    CU_GRAPH_COND_TYPE_IF = 0
    CU_GRAPH_COND_TYPE_WHILE = 1
    CU_GRAPH_COND_TYPE_SWITCH = 2


class CUstreamCaptureMode(_enum.IntEnum):
    CU_STREAM_CAPTURE_MODE_RELAXED = 2


class CUgraphDependencyType(_enum.IntEnum):
    CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC = 1


class CUkernelNodeAttrID(_enum.IntEnum):
    CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2


CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = 1


class CUstream(int):
    pass


class CUgraph(int):
    pass


class _Structure:
    __slots__ = ()

    def __init__(self):
        for name in self.__slots__:
            setattr(self, name, 0)


class CUDA_KERNEL_NODE_PARAMS(_Structure):
    __slots__ = (
        "blockDimX", "blockDimY", "blockDimZ", "func", "gridDimX", "gridDimY", "gridDimZ", "kernelParams",
        "sharedMemBytes",
    )  # fmt: skip


class CUDA_CONDITIONAL_NODE_PARAMS(_Structure):
    __slots__ = ("ctx", "handle", "phGraph_out", "size", "type")


class CUgraphEdgeData(_Structure):
    __slots__ = ("from_port", "type")


class CUkernelNodeAttrValue(_Structure):
    __slots__ = ("cooperative",)


class CUgraphNodeParams(_Structure):
    __slots__ = ("conditional", "type")

    def __init__(self):
        self.type, self.conditional = 0, CUDA_CONDITIONAL_NODE_PARAMS()


class _Condition:
    """`cudaGraphSetConditional` in `toolchain.py` takes the address of these words, and describes them."""

    def __init__(self, graph):
        self.graph, self.node, self.words = graph, None, (_ctypes.c_uint * 3)(_UNSET, 0, 0)

    def __int__(self):
        return _ctypes.addressof(self.words)

    def take(self):
        """The real one keeps its value. Here each use needs a new one, so that a setter which is skipped shows."""
        value, self.words[0] = self.words[0], _UNSET
        if value == _UNSET:
            raise _machine.Fault("a conditional node runs, and no kernel has set its condition")
        return value


class _Node:
    def __init__(self, kind, capture=None, condition=None, bodies=()):
        self.kind, self.capture, self.condition, self.bodies = kind, capture, condition, bodies
        self.kernel, self.is_ordered, self.is_early, self.is_cooperative = None, True, False, False


class _Graph:
    def __init__(self, machine, is_body=False):
        self.device, self.is_body, self.nodes, self.conditions = machine.device, is_body, [], []
        self.executable, self.number = None, CUgraph(id(self))
        _graphs[self.number] = self

    def graphs(self):
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.graphs()


_graphs = {}  # Not the machine's, since a finaliser may destroy one at any time.


def _refuse(status, reason):
    raise _cupy.CUDADriverError(status)._because(reason)


def _graph(number):
    if number not in _graphs:
        raise _machine.Misuse("a graph is used after it was destroyed")
    return _graphs[number]


def _call(results):
    """Turns a refusal into a status. `machine.refusals` gets its reason, and `machine.refused_calls` makes one."""

    def decorate(function):
        @_functools.wraps(function)
        def call(*arguments):
            machine = _machine.current()
            try:
                if not machine.thread.has_context:
                    _refuse(_INVALID_CONTEXT, "this thread has no context")
                if function.__name__ != "cuStreamEndCapture":
                    machine.check(_cupy.CUDADriverError)
                if function.__name__ in machine.refused_calls:
                    machine.captures.clear()
                    _refuse(machine.refused_calls[function.__name__], "the test says so")
                return (0, function(*arguments))[: 1 + results]
            except _cupy.CUDADriverError as error:
                machine.refusals.append(str(error))
                return (error.status, None)[: 1 + results]

        return call

    return decorate


def _add(hGraph, dependencies, numDependencies, node):
    graph = _graph(hGraph)
    if numDependencies > len(dependencies):
        raise RuntimeError("List is too small")
    if any(each not in graph.nodes[-1:] for each in dependencies):
        _refuse(_INVALID_VALUE, "a dependency is not the last node of this graph")
    node.is_ordered = bool(numDependencies) or not graph.nodes
    graph.nodes.append(node)
    return node


def _kernel(p):
    grid = p.gridDimX, p.gridDimY, p.gridDimZ, p.blockDimX, p.blockDimY, p.blockDimZ
    machine = _machine.current()
    stream = machine.new_handle(None)
    capture = machine.captures[stream] = _machine.Capture(_threading.get_ident())
    try:
        _cupy.launchKernel(p.func, *grid, p.sharedMemBytes, stream, p.kernelParams, 0)
    finally:
        del machine.captures[stream]
    return capture


def _child(childGraph):
    graph = _graph(childGraph)
    if any(node.condition for node in graph.nodes):
        _refuse(_NOT_SUPPORTED, "a child graph has a conditional node")
    (node,) = graph.nodes
    return node.capture


@_call(1)
def cuCtxGetCurrent():
    return _machine.current().device


@_call(1)
def cuGraphCreate(flags):
    if flags:
        _refuse(_INVALID_VALUE, "the flags must be 0")
    return _Graph(_machine.current()).number


def cuGraphDestroy(hGraph):
    if _graph(hGraph).is_body:
        return (_INVALID_VALUE,)
    for graph in list(_graph(hGraph).graphs()):
        del _graphs[graph.number]
    return (0,)


@_call(1)
def cuGraphAddEmptyNode(hGraph, dependencies, numDependencies):
    return _add(hGraph, dependencies, numDependencies, _Node("empty", _machine.Capture(0)))


@_call(1)
def cuGraphAddKernelNode(hGraph, dependencies, numDependencies, nodeParams):
    node = _Node("kernel", _kernel(nodeParams))
    _, node.kernel = _machine.current().handles[nodeParams.func]
    return _add(hGraph, dependencies, numDependencies, node)


@_call(0)
def cuGraphAddDependencies(hGraph, from_, to, edgeData, numDependencies):
    (edge,), ends = edgeData, [*from_, *to]
    assert (edge.from_port, edge.type, numDependencies) == (1, 1, 1), "the double has only programmatic edges"
    if ends != _graph(hGraph).nodes[-2:] or ends[1].is_ordered or not all(node.kernel for node in ends):
        _refuse(_INVALID_VALUE, "a programmatic edge joins two kernels, which have no other between them")
    ends[1].is_ordered = ends[1].is_early = True
    _machine.current().counts["programmatic edges"] += 1


cuGraphAddDependencies_v2 = cuGraphAddDependencies  # Its name in CUDA 12.


@_call(0)
def cuGraphKernelNodeSetAttribute(hNode, attr, value):
    assert attr is CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE and hNode.kernel
    hNode.is_cooperative = bool(value.cooperative)


@_call(1)
def cuGraphAddChildGraphNode(hGraph, dependencies, numDependencies, childGraph):
    return _add(hGraph, dependencies, numDependencies, _Node("child", _child(childGraph)))


@_call(1)
def cuGraphConditionalHandleCreate(hGraph, ctx, defaultLaunchValue, flags):
    graph = _graph(hGraph)
    if _machine.current().driver_version < 12040:
        _refuse(_NOT_SUPPORTED, "this driver has no conditional nodes")
    if ctx is not graph.device:
        _refuse(_INVALID_VALUE, "the context is another device's")
    assert not flags, "the double has no default values"
    graph.conditions.append(_Condition(graph))
    return graph.conditions[-1]


@_call(1)
def cuGraphAddNode(hGraph, dependencies, dependencyData, numDependencies, nodeParams):
    machine, p, kinds = _machine.current(), nodeParams.conditional, CUgraphConditionalNodeType
    assert nodeParams.type == CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL and dependencyData is None
    is_new = machine.driver_version >= 12080
    most = {kinds.CU_GRAPH_COND_TYPE_IF: 1 + is_new, kinds.CU_GRAPH_COND_TYPE_WHILE: 1}.get(p.type, 2**32 * is_new)
    if not 1 <= p.size <= most:
        _refuse(_INVALID_VALUE, f"{p.type.name} cannot have {p.size} bodies")
    if p.handle.graph is not _graph(hGraph) or p.handle.node or p.ctx is not p.handle.graph.device:
        _refuse(_INVALID_VALUE, "the handle belongs to another graph, node or context")
    bodies = [_Graph(machine, is_body=True) for _ in range(p.size)]
    p.handle.node, p.phGraph_out = _Node(p.type, None, p.handle, bodies), [body.number for body in bodies]
    machine.counts[f"{p.type.name.rpartition('_')[2].lower()} nodes"] += 1
    return _add(hGraph, dependencies, numDependencies, p.handle.node)


def _add_node_of_cuda_12(hGraph, dependencies, numDependencies, nodeParams, add=cuGraphAddNode):
    return add(hGraph, dependencies, None, numDependencies, nodeParams)


@_call(0)
def cuStreamBeginCapture(hStream, mode):
    machine = _machine.current()
    if hStream in (0, 1):
        _refuse(_UNSUPPORTED_CAPTURE, "the legacy stream cannot be captured")
    if hStream in machine.captures:
        _refuse(_ILLEGAL_STATE, "the stream is being captured already")
    if not machine.handles[hStream]._non_blocking:
        raise _machine.Misuse("while a blocking stream captures, no thread may use the default stream")
    if machine.handles[hStream].device_id != machine.device.number:
        raise _machine.Misuse("a stream of another device is captured")
    assert isinstance(mode, CUstreamCaptureMode)
    machine.captures[hStream] = _machine.Capture(_threading.get_ident())


@_call(1)
def cuStreamEndCapture(hStream):
    machine = _machine.current()
    if hStream not in machine.captures:
        _refuse(_ILLEGAL_STATE, "the stream is not being captured")
    machine.counts["captures"] += 1
    graph = _Graph(machine)
    graph.nodes.append(_Node("captured", machine.captures.pop(hStream)))
    return graph.number


@_call(1)
def cuGraphInstantiate(hGraph, flags):
    graph = _graph(hGraph)
    conditions = [condition for each in graph.graphs() for condition in each.conditions]
    if graph.is_body or flags or not all(condition.node for condition in conditions):
        _refuse(_INVALID_VALUE, "this is a body, or one of its handles has no node")
    if conditions and graph.executable:
        _refuse(_NOT_SUPPORTED, "a graph with conditional nodes has one executable at a time")
    assert all(each.nodes for each in graph.graphs()), "nothing says that a body may be empty"
    for node in (node for each in graph.graphs() for node in each.nodes):
        if not node.is_ordered:
            raise _machine.Misuse("a node would run at the same time as the others")
        if node.kernel and node.kernel.is_cooperative and not node.is_cooperative:
            raise _machine.Misuse(f"the blocks of {node.kernel.name} wait for each other, and it is not cooperative")
    is_idle = lambda each: each.is_body and all(node.kind == "empty" for node in each.nodes)
    if _machine.current().driver_version < 12080 and any(map(is_idle, graph.graphs())):
        raise _machine.Misuse("before CUDA 12.8, a conditional node hangs if its body has no work")
    if _machine.current().device.is_full:
        _refuse(_OUT_OF_MEMORY, "an executable graph needs memory")
    _machine.current().counts["instantiations"] += 1
    captures = {node: node.capture for each in graph.graphs() for node in each.nodes if node.capture}
    graph.executable = _Fields(graph=graph, captures=captures, conditions=conditions, is_live=True)
    return graph.executable


def cuGraphExecDestroy(hGraphExec):
    hGraphExec.is_live, hGraphExec.graph.executable = False, None
    return (0,)


def _update(executable, node, kind, capture):
    _graph(executable.graph.number)  # A node lasts only as long as its graph.
    if node not in executable.captures or node.kind != kind:
        _refuse(_INVALID_VALUE, f"this is no {kind} node of the graph")
    if len(capture.work) != len(executable.captures[node].work):
        _refuse(_INVALID_VALUE, "the child graph has another topology")
    _machine.current().counts["patches"] += 1
    executable.captures = executable.captures | {node: capture}  # Queued launches keep the old.


@_call(0)
def cuGraphExecKernelNodeSetParams(hGraphExec, hNode, nodeParams):
    _update(hGraphExec, hNode, "kernel", _kernel(nodeParams))


@_call(0)
def cuGraphExecChildGraphNodeSetParams(hGraphExec, hNode, childGraph):
    _update(hGraphExec, hNode, "child", _child(childGraph))


@_call(0)
def cuGraphLaunch(hGraphExec, hStream):
    machine, captures = _machine.current(), hGraphExec.captures
    if not hGraphExec.is_live or machine.device is not hGraphExec.graph.device:
        raise _machine.Misuse("a graph is launched after it was destroyed, or on another device than its own")
    machine.refuse_capture("a graph's launch")
    queue = machine.device.queues[0 if hStream == 1 else hStream]

    def work_of(graph):
        nodes = []
        for node in graph.nodes:  # A kernel that starts early and does not wait overtakes the one before it.
            nodes.insert(len(nodes) - (node.is_early and not node.kernel.awaits_earlier), node)
        for node in nodes:
            yield from (
                [lambda node=node: decide(node)]
                if node.condition
                else (_functools.partial(alone, x) for x, _ in captures[node].work)
            )

    def alone(work):
        for condition in hGraphExec.conditions:
            condition.words[2] = 0
        work()

    def decide(node):
        value, kinds = node.condition.take(), CUgraphConditionalNodeType
        chosen = value if node.kind == kinds.CU_GRAPH_COND_TYPE_SWITCH else int(not value)
        if chosen < len(node.bodies):
            again = [lambda: decide(node)] * (node.kind == kinds.CU_GRAPH_COND_TYPE_WHILE)
            queue.extendleft(reversed([*work_of(node.bodies[chosen]), *again]))

    def allow(may_set):
        for condition in hGraphExec.conditions:
            condition.words[:] = _UNSET, may_set, 0

    with machine.lock:
        for capture in captures.values():
            for needed in capture.memory:
                machine.require(*needed)
            machine.launched += [name for _, name in capture.work if name]
        machine.counts["graph launches"] += 1
        for work in (lambda: allow(1), *work_of(hGraphExec.graph), lambda: allow(0)):
            machine.enqueue(work, 0 if hStream == 1 else hStream)
