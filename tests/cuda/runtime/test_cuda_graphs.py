"""A call is one launch of a graph, with its loops and branches inside. The double of the driver is like the real."""

import ctypes
import gc
import inspect
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from emulation import as_default, emulated_gpus, run_sanitized
from fake_nvidia import driver as fake_driver
from numpy.testing import assert_allclose, assert_array_equal

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax.backends.cuda import runtime
from fjax.backends.cuda.executor import Loaded
from fjax.backends.cuda.graphs import driver
from fjax.backends.cuda.graphs.conditions import with_conditional_nodes
from fjax.backends.cuda.launches import Capturable, HostCall, HostLoop, Launch, LaunchPlan, Pointer
from fjax.backends.cuda.unit import Unit
from fjax.compiler.config import changed
from fjax.compiler.schedule.gpu.target import GpuTarget, Path

X = np.arange(5003, dtype=np.int32)  # Too large for one block.
PATHS = frozenset({Path.GRAPHS, Path.CONDITIONAL_NODES, Path.DEPENDENT_LAUNCH, Path.CUBLAS})


def mix(x):
    return (jnp.roll(x, 1) * 3 + x) % 1009


def while_(n, x, body=mix):
    return lax.while_loop(lambda c: c[0] + c[1].sum() % 2 < n, lambda c: (c[0] + 1, body(c[1])), (0, x))[1]


def scan(count, x, body=mix):
    x, sums = lax.scan(lambda y, i: (body(y) + i, y.sum()), x, jnp.arange(count))
    return x + sums.sum()


def switch(n, x, body=mix):
    return lax.switch(n - 1, [jnp.negative, lambda y: y, body], x)


PROGRAMS = {
    "while": while_,
    "scan": lambda n, x: scan(37, x + n),
    "short scan": lambda n, x: scan(2, x + n),
    "switch": switch,
    "cond on a sum": lambda n, x: lax.cond((x + n).sum() % 2 == 0, mix, jnp.flip, x),
    "one after another": lambda n, x: while_(n, scan(11, switch(n, while_(n, x)))),
    "while in while": lambda n, x: while_(n, x, lambda y: while_(y[7] % 3, mix(y))),
    "scan in while": lambda n, x: while_(n, x, lambda y: scan(13, y)),
    "switch in scan": lambda n, x: scan(13, x, lambda y: switch(y[7] % 5 + n % 2, y)),
    "while in switch": lambda n, x: switch(n, x, lambda y: while_(n, y)),
    "loop in a test": lambda n, x: lax.while_loop(
        lambda c: c[0] + scan(11, c[1])[0] % 2 < n, lambda c: (c[0] + 1, mix(c[1])), (0, x)
    )[1],
}


def host_launches(machine):
    return machine.counts["launches"] + machine.counts["graph launches"]


def source_of(function, *arguments):
    with changed(cuda_disabled_paths=Path.COOPERATIVE_LOOPS):
        return fjax.jit(function).lower(*arguments).as_text("cuda")


def plan_text(function, *arguments):
    return source_of(function, *arguments).partition("launch plan")[2]


def check(name):
    compiled, reference = (fjax.jit(PROGRAMS[name], backend=backend) for backend in ("cuda", "reference"))
    inputs = [(n, X + n) for n in (0, 1, 2, 3, 6)]
    for got, arguments in zip([compiled(*arguments) for arguments in inputs], inputs):
        assert_array_equal(got, reference(*arguments))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", list(PROGRAMS))
def test_control_flow_is_one_launch_and_no_wait(name):
    with emulated_gpus(paths=PATHS) as machine:
        y = fjax.jit(PROGRAMS[name], backend="cuda")(3, X)
        assert (host_launches(machine), machine.counts["waits"], machine.counts["polls"]) == (1, 0, 0)
        y.block_until_ready()
        check(name)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in ("switch", "cond on a sum", "short scan")])
@pytest.mark.parametrize("has_graphs", [False, True])
def test_control_flow_inside_a_cooperative_kernel(name, has_graphs, configure):
    configure("fjax_cuda_graphs", has_graphs)
    with emulated_gpus(processors=3, is_forced=True, reverse=has_graphs) as machine:
        check(name)
        assert any(x.startswith("cooperative") for x in machine.launched) and not machine.counts["while nodes"]


def test_short_kernels_overlap_and_fetch_their_weights_early():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal(300, np.float32), rng.standard_normal((300, 300), np.float32)
    layers = lambda x, w: fjax.nn.softmax(fjax.nn.softmax(x) @ w)
    for architecture in (90, 80):
        with emulated_gpus(architecture=architecture) as machine:
            got = fjax.jit(layers, backend="cuda")(x, w)
            assert_allclose(got, fjax.jit(layers, backend="reference")(x, w), rtol=1e-5)
            assert machine.counts["programmatic edges"] == (len(machine.launched) - 1) * (architecture == 90)
            assert ("prefetch<262144>" in machine.sources[0]) == (architecture == 90)
    large = fjax.ShapeDtypeStruct((4096, 4096), np.float32)
    assert "await_earlier" not in source_of(lambda y: jnp.sort(y[0])[0] + y, large).rpartition("__global__")[2]


@pytest.mark.one_in(6)
@pytest.mark.parametrize("name", ["switch", "one after another", "switch in scan"])
@pytest.mark.parametrize("version", [12030, 12040, 12080, "no bindings"])
def test_older_drivers_give_the_same_results(name, version, monkeypatch, configure):
    configure("fjax_cuda_disabled_paths", Path.COOPERATIVE_LOOPS)
    with emulated_gpus() as machine, monkeypatch.context() as patch:
        if version == "no bindings":
            patch.setitem(sys.modules, "cuda.bindings.driver", None)
        else:
            machine.driver_version, machine.runtime_version = version, 12090
            patch.setattr(fake_driver, "CUDA_VERSION", 12090)
            patch.setattr(fake_driver, "cuGraphAddNode", fake_driver._add_node_of_cuda_12)
        check(name)
        assert bool(machine.counts["if nodes"]) == (version == 12040)
        assert bool(machine.counts["switch nodes"]) == (version == 12080)
        assert not (version == "no bindings" and machine.counts["graph launches"])


@pytest.mark.parametrize("how", ["setting", "blocking"])
def test_the_same_kernels_run_under_the_hosts_control(how, configure, monkeypatch):
    configure("fjax_cuda_graphs", False) if how == "setting" else monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    with emulated_gpus(paths=PATHS) as machine:
        check("one after another")
        assert not machine.counts["graph launches"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["one after another", "switch in scan"])
def test_nodes_keep_to_their_buffers(name):
    run_sanitized(check, name, reverse=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", list(PROGRAMS))
@pytest.mark.parametrize("disabled", [None, Path.COOPERATIVE_LOOPS])
def test_control_flow_on_a_real_gpu(name, disabled, configure):
    configure("fjax_cuda_disabled_paths", disabled)
    check(name) if runtime.has_gpu() else pytest.skip("there is no GPU")


@pytest.mark.parametrize("name", ["while", "scan", "cond on a sum", "switch in scan", "scan in while"])
def test_no_kernel_only_sets_a_condition(name):
    text = plan_text(PROGRAMS[name], 3, X)
    assert text.count("graph:") == 1 and "as node" in text and "waiting" not in text and "condition_" not in text


def test_nvrtc_compiles_the_kernels_that_set_conditions():
    pytest.importorskip("cupy")
    source = source_of(PROGRAMS["one after another"], 3, X)
    assert b"cudaGraphSetConditional" in runtime.compile_source(source, 75)


def test_a_callback_splits_the_graph_and_keeps_its_loop_on_the_host():
    seen = []

    def noting(y):
        fjax.debug.callback(lambda total: seen.append(int(total)), y.sum())
        return scan(37, y)

    program = lambda n, x: while_(n, while_(n, x), noting)
    want = fjax.jit(program, backend="reference")(3, X)
    wanted, seen[:] = list(seen), []
    with emulated_gpus(paths=PATHS) as machine:
        assert_array_equal(fjax.jit(program, backend="cuda")(3, X), want)
        assert seen == wanted and machine.counts["while nodes"] >= 2
    assert plan_text(program, 3, X).count("waiting for each test") == 1


def descend(weights, x):
    def loss(weights):
        y = x
        for w in weights:
            y = jnp.tanh(y @ w)
        return (y**2).mean()

    value, gradients = fjax.value_and_grad(loss)(weights)
    return [w - 0.5 * g for w, g in zip(weights, gradients)], value


@pytest.mark.parametrize("donates", [False, True])
def test_a_training_step_settles_into_patching_only_what_is_new(donates):
    rng = np.random.default_rng(0)
    start, x = [*rng.standard_normal((4, 48, 48), np.float32) / 7], rng.standard_normal((128, 48), np.float32)
    with emulated_gpus(paths=PATHS, is_forced=True) as machine, as_default():
        step, weights, losses = fjax.jit(descend, donate_argnums=(0,) * donates), fjax.device_put(start), []
        batch = fjax.device_put(x)
        for turn in range(9):
            if turn == 4:
                before = machine.counts.copy()
            weights, loss = step(weights, batch)
            losses.append(loss)
        assert machine.counts - before == {"graph launches": 5, "patches": 5} and "gemm" in machine.launched
        for loss in losses:
            start, want = fjax.jit(descend, backend="reference")(start, x)
            assert_allclose(loss, want, rtol=1e-4)


def test_results_that_are_kept_are_never_given_out_again():
    with emulated_gpus(paths=PATHS):
        step = fjax.jit(lambda x: (mix(mix(x) + x.sum()), x + 1), backend="cuda")
        kept = [(n, step(X + n)[n % 2]) for n in range(12)]
        with ThreadPoolExecutor(3) as pool:
            kept += pool.map(lambda n: (n, step(X + n)[n % 2]), range(40))
        for n, got in kept:
            assert_array_equal(got, X + n + 1 if n % 2 else fjax.jit(step, backend="cpu")(X + n)[0])


def test_spare_memory_goes_back_when_it_is_needed_and_graphs_go_with_their_program():
    with emulated_gpus(paths=PATHS) as machine:
        gc.collect()
        machine.device.memory_bytes, graphs = 1 << 20, len(fake_driver._graphs)
        step, (gpu,) = fjax.jit(PROGRAMS["while"], backend="cuda"), runtime.gpus()
        step(3, X).block_until_ready()
        assert machine.device.used_bytes > X.nbytes
        gpu.allocate((1 << 20) - 1000)
        assert_array_equal(step(3, X), fjax.jit(while_, backend="reference")(3, X))
        del step
        fjax.clear_caches()
        gc.collect()
        assert machine.device.used_bytes == 0 and len(fake_driver._graphs) == graphs


def test_the_double_refuses_what_the_driver_refuses():
    with emulated_gpus() as machine, runtime.gpus()[0].current():
        refused = lambda: pytest.raises(runtime.gpus()[0].cuda.driver.CUDADriverError)
        graph, other = driver.Graph(), driver.Graph()
        handle = graph.new_handle()
        for attempt in (
            graph.instantiate,
            lambda: other.add_conditional("IF", handle),
            lambda: graph.add_conditional("WHILE", handle, 2),
            lambda: driver.Captured(0, print),
        ):
            with refused():
                attempt()
        machine.driver_version = 12040
        with refused():
            graph.add_conditional("SWITCH", handle, 3)
        graph.add_conditional("IF", handle)
        with refused():
            other.add_child(graph)


def test_the_double_has_only_the_bindings_names_with_their_parameters():
    real = pytest.importorskip("cuda.bindings.driver")
    for name, ours in vars(fake_driver).items():
        if name.startswith("cu"):
            if name == "cuGraphAddDependencies" + "_v2" * (real.CUDA_VERSION >= 13000):
                continue
            if name == "cuGraphAddNode" and real.CUDA_VERSION < 13000:
                ours = fake_driver._add_node_of_cuda_12
            listed = re.sub(r":[^,]*", "", re.match(r"\w+\((.*)\)", getattr(real, name).__doc__)[1])
            required = [x.name for x in inspect.signature(ours).parameters.values() if x.default is x.empty]
            assert [each.split()[-1] for each in listed.split(",") if each] == required
        elif name.startswith("CU") and inspect.isclass(ours):
            theirs = getattr(real, name)
            assert all(hasattr(theirs, field) for field in getattr(ours, "__slots__", ()))
            assert all(int(getattr(theirs, key)) == x for key, x in getattr(ours, "__members__", {}).items())


def test_the_real_bindings_take_the_structures_that_we_fill(monkeypatch):
    real, given = pytest.importorskip("cuda.bindings.driver"), []

    def add(*arguments):
        node = arguments[-1].conditional
        given.append((int(arguments[-1].type), int(node.type), int(node.handle), node.size, int(node.ctx)))
        return (real.CUresult.CUDA_ERROR_INVALID_VALUE, None)

    monkeypatch.setattr(real, "cuCtxGetCurrent", lambda: (real.CUresult.CUDA_SUCCESS, real.CUcontext(64)))
    monkeypatch.setattr(real, "cuGraphAddNode", add)
    with pytest.raises(Exception):  # noqa: B017  # CuPy's error needs a driver to describe itself.
        driver.Chain(real.CUgraph(8)).add_conditional("SWITCH", real.CUgraphConditionalHandle(5), 3)
    assert given == [(13, 2, 5, 3, 64)]
    table = (ctypes.c_void_p * 1)()
    node = driver.kernel_parameters(16, Launch("k", 7, 64, 0, (), 32, (), dynamic_bytes=128), table)
    assert (int(node.func), node.gridDimX, node.blockDimX, node.sharedMemBytes) == (16, 7, 64, 128)
    assert node.kernelParams == ctypes.addressof(table)


def test_a_kernel_is_added_only_where_none_can_set_the_condition():
    class Nothing(Capturable):
        def enqueue(self, gpu, addresses, stream):
            machine.enqueue(lambda: turns.append(1), stream)

    turns, unit, flag = [], Unit(), Pointer(None, 0, np.dtype(bool), 1)
    loop = HostLoop([], flag, [HostCall("a library", Nothing(), (), ())], 21)
    commands, arena_bytes = with_conditional_nodes([loop], unit, 1, GpuTarget(), bool)
    with emulated_gpus() as machine:
        (gpu,) = runtime.gpus()
        Loaded(LaunchPlan(unit.text(), commands, arena_bytes), gpu, [], [], []).run([])
        gpu.synchronize()
        assert len(turns) == 21 and len(set(machine.launched)) == 2 and machine.counts["while nodes"] == 1


def test_one_source_serves_every_size_of_a_program_with_nodes():
    program = lambda x: while_(x[0] + 2, x, lambda y: switch(y[1] % 4, y * 3 % 11, jnp.flip))
    with emulated_gpus(paths=PATHS) as machine, as_default():
        shape = fjax.ShapeDtypeStruct(fjax.export.symbolic_shape("n + 2"), np.int32)
        compiled = fjax.jit(program).lower(shape).compile()
        for size in (3, 300, 5003):
            assert_array_equal(compiled(X[:size]), fjax.jit(program, backend="reference")(X[:size]))
        assert len(machine.sources) == 1 and machine.counts["while nodes"]
