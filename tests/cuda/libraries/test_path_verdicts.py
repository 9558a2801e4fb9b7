"""A path is tested in another process before its first use, and turned off if it fails there."""

import warnings

import breakages
import numpy as np
import pytest
from emulation import emulated_gpus
from numpy.testing import assert_array_equal

import fjax
from fjax._command import doctor, probing
from fjax._command.probes import PROBES
from fjax.backends import cache
from fjax.backends.cuda import runtime, verdicts
from fjax.backends.cuda.verdicts import Verdict
from fjax.compiler.config import changed
from fjax.compiler.errors import ArgumentError
from fjax.compiler.schedule.gpu.target import Path

X = np.arange(32 * 32, dtype=np.float32).reshape(32, 32) % 7
CUBLAS = frozenset([Path.CUBLAS])


def multiplies(machine, function=lambda x: x @ x):
    """Whether a product went to cuBLAS. It must be right either way."""
    before = machine.launched.count("gemm")
    assert_array_equal(fjax.jit(function, backend="cuda")(X), function(X))
    return machine.launched.count("gemm") > before


def gpus(count=1, paths=CUBLAS):
    return emulated_gpus(count, probing=True, is_forced=True, paths=paths)


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_IMPORTED_AT", float("inf"))
    with changed(cache_enabled=True, cache_folder=str(tmp_path), cache_bytes=1 << 24):
        yield


@pytest.fixture
def asked(monkeypatch):
    """The probes of each process that would have started. Those of the paths in `failing` fail."""

    class Asked(list):
        failing = ()

    def run(gpu, probes):
        found.append([(x.path, *x.beside) for x in probes])
        failed = [x.path in found.failing for x in probes]
        return [Verdict("no." if x else None) for x in failed[: failed.index(True) + 1 if any(failed) else None]]

    monkeypatch.setattr(verdicts, "_run", run)
    return (found := Asked())


def test_every_path_has_a_probe_and_comes_after_those_beside_it():
    order = list(verdicts._BESIDE)
    assert set(PROBES) == set(order) == set(Path)
    assert all(order.index(other) < order.index(path) for path in order for other in verdicts._BESIDE[path])


@pytest.mark.slow
@pytest.mark.parametrize("path", Path)
def test_each_probe_passes_and_fails_once_its_path_is_broken(path, monkeypatch):
    processors = 4 if path == Path.COOPERATIVE_LOOPS else 132  # Blocks that wait for each other are slow to emulate.
    with emulated_gpus(processors=processors):
        assert probing.judge(runtime.gpus()[0], path, verdicts._BESIDE[path]) == Verdict(None)
    breakages.WRONG[path](monkeypatch.setattr)
    with emulated_gpus(processors=processors):
        assert "is wrong by" in probing.judge(runtime.gpus()[0], path, verdicts._BESIDE[path]).problem


@pytest.mark.gpu
def test_every_path_passes_on_a_real_gpu():
    gpu = runtime.gpus()[0] if runtime.has_gpu() else pytest.skip("there is no GPU")
    found = verdicts.examine(gpu, list(Path), afresh=True)
    assert found and not {path: verdict.problem for path, verdict in found.items() if verdict.problem}


@pytest.mark.slow
def test_a_graph_that_is_refused_fails_its_probe(monkeypatch):
    monkeypatch.setattr("fake_nvidia.driver.cuGraphInstantiate", lambda *_: (1, None))
    with emulated_gpus():
        assert "refused them as a graph" in probing.judge(runtime.gpus()[0], Path.GRAPHS).problem


def test_a_probe_whose_plan_does_not_take_its_path_fails(monkeypatch):
    monkeypatch.setitem(PROBES, Path.CUBLAS, probing._PLAIN)
    with emulated_gpus():
        assert "does not take it" in probing.judge(runtime.gpus()[0], Path.CUBLAS).problem


@pytest.mark.parametrize(
    ("breakage", "finding", "is_kept"),
    [
        ("faulting", "illegal memory access", True),
        pytest.param("wrong", "is wrong by", True, marks=pytest.mark.slow),
        pytest.param("unrepeatable", "two runs", True, marks=pytest.mark.slow),
        pytest.param("refusing", "CUBLAS_STATUS_NOT_SUPPORTED", True, marks=pytest.mark.slow),
        pytest.param("uncompilable", "NVRTC cannot compile", True, marks=pytest.mark.slow),
        pytest.param("crashing", "ended with the status -11", True, marks=pytest.mark.slow),
        pytest.param("hanging", "did not end within", True, marks=pytest.mark.slow),
        pytest.param("killed", "ended with the status -9", False, marks=pytest.mark.slow),
        pytest.param("out_of_memory", "out of memory", False, marks=pytest.mark.slow),
        pytest.param("occupied", "no second process.*fjax doctor", False, marks=pytest.mark.slow),
    ],
)
def test_a_path_that_fails_in_the_other_process_is_turned_off(breakage, finding, is_kept, on_disk, monkeypatch):
    monkeypatch.setattr(verdicts, "_START", f"import breakages; breakages.serve(breakages.{breakage})")
    monkeypatch.setattr(verdicts, "_PATIENCE", 0.2 if breakage == "hanging" else 120)
    with gpus() as machine:
        with pytest.warns(RuntimeWarning, match=f"(?s)turned off cublas on Emulated GPU.*{finding}") as caught:
            assert not multiplies(machine) and not multiplies(machine, lambda x: x @ x + 1)
        assert len(caught) == 1
    monkeypatch.setattr(verdicts, "_run", lambda gpu, probes: [Verdict(None)])
    with gpus() as machine, warnings.catch_warnings(record=True, action="always") as caught:
        assert (multiplies(machine), len(caught)) == (not is_kept, is_kept)


@pytest.mark.slow
def test_a_path_that_passes_in_the_other_process_is_used(monkeypatch):
    monkeypatch.setattr(verdicts, "_START", "import breakages; breakages.serve(breakages.chatty)")
    monkeypatch.setenv("FJAX_CUDA_DISABLED_PATHS", "all")  # The other process must not take the user's settings.
    with gpus() as machine, warnings.catch_warnings(action="error"):
        assert multiplies(machine)


def test_only_a_path_that_is_needed_is_probed_and_once_for_each_model(asked):
    with gpus(2) as machine:
        assert not multiplies(machine, lambda x: x + 1) and not asked
        fjax.pmap(lambda x: x @ x, backend="cuda")(np.stack([X, X]))
        assert multiplies(machine) and asked == [[(Path.CUBLAS,)]]


def test_a_verdict_holds_for_one_model_driver_and_library(asked, on_disk, monkeypatch):
    changes = [
        lambda machine: None,
        lambda machine: setattr(machine, "driver_version", 13010),
        lambda machine: setattr(machine.device, "architecture", 80),
        lambda machine: monkeypatch.setattr("fake_nvidia.cublas.VERSION", (13, 2, 0)),
        lambda machine: monkeypatch.setattr(cache, "_fingerprint", lambda: b"other source"),
        lambda machine: monkeypatch.setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "25"),
    ]
    for count, change in enumerate(changes, 1):
        for _ in range(2):
            with gpus() as machine:
                change(machine)
                assert verdicts.admit(runtime.gpus(), CUBLAS) and len(asked) == count


def test_a_path_is_probed_beside_those_that_passed(asked):
    asked.failing = [Path.CONDITIONAL_NODES]
    graphs, nodes = Path.GRAPHS, Path.CONDITIONAL_NODES
    with gpus(paths=frozenset(Path)), pytest.warns(RuntimeWarning, match="turned off conditional_nodes on"):
        assert verdicts.admit(runtime.gpus(), CUBLAS)
        assert verdicts.target_for(runtime.gpus()).paths == frozenset(Path) - {nodes}
    assert asked == [[(graphs,), (nodes, graphs), (Path.CUBLAS, graphs, nodes)], [(Path.CUBLAS, graphs)]]


def test_a_program_with_symbolic_sizes_has_all_that_it_may_take_probed(asked):
    with gpus():
        fjax.jit(lambda x: x + 1, backend="cuda", dynamic=["n, 32"])(X)
    assert asked == [[(Path.CUBLAS,)]]


@pytest.mark.parametrize(("library", "path"), [("cublas", Path.CUBLAS), ("cudnn", Path.CUDNN_CONVOLUTION)])
def test_a_library_that_does_not_load_is_turned_off(asked, library, path):
    function = lambda x: (x @ x, fjax.lax.conv(x[None, None], x[None, None, :2, :2], (1, 1), "SAME"))
    with gpus(paths=frozenset([path])) as machine, pytest.warns(RuntimeWarning, match=f"(?s)off {path}.*pip install"):
        machine.missing_libraries.add(library)
        for got, wanted in zip(*(fjax.jit(function, backend=name)(X) for name in ("cuda", "reference"))):
            assert_array_equal(got, wanted)
    assert not asked


def test_the_user_turns_paths_off(asked):
    with gpus() as machine:
        for names in ("all", "graphs, CUBLAS", [Path.CUBLAS]):
            fjax.config.update("fjax_cuda_disabled_paths", names)
            try:
                assert not multiplies(machine) and not asked
                large = fjax.ShapeDtypeStruct((1024, 1024), np.float32)
                assert "cuBLAS" not in fjax.jit(lambda x: x @ x).lower(large).as_text("cuda")
            finally:
                fjax.config.update("fjax_cuda_disabled_paths", None)
        assert multiplies(machine)
    with pytest.raises(ArgumentError, match=r"(?s)no path called 'cudnn'.*cudnn_attention"):
        fjax.config.update("fjax_cuda_disabled_paths", "cudnn")


def test_the_doctor_probes_every_path_afresh(asked, on_disk, capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_compare", lambda *_: None)
    paths = frozenset(Path) - {Path.CUDNN_CONVOLUTION}
    asked.failing = [Path.GRAPHS, Path.CUBLAS]
    with gpus(paths=paths), changed(cuda_disabled_paths="loop_kernels"):
        assert doctor.main([]) == 1
    text = " ".join(capsys.readouterr().out.split())
    for line in ["graphs PROBLEM: no.", "conditional_nodes needs graphs", "loop_kernels is turned off", "2 problems"]:
        assert line in text
    assert "tensor_cores passed" in text and "cudnn_convolution is not available" in text
    asked.failing = ()
    with gpus(paths=paths):
        assert doctor.main([]) == 0
    asked.clear()
    with gpus(paths=paths) as machine:
        assert multiplies(machine) and not asked
