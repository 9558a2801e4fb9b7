"""Times LeNet as a C library and in ONNX Runtime, in turns within one process. It needs fjax[onnx] and a linker."""

import argparse
import ctypes
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fjax
from fjax import export
from fjax.backends.cpu.runtime import thread_count
from fjax.backends.cpu.target import default_target

Call = Callable[[], object]
WARM_UP = 0.2  # The share of a turn that is not timed, while threads wake and caches fill.


def from_library(path: Path, images: np.ndarray, logits: np.ndarray) -> Call:
    run = getattr(ctypes.CDLL(str(path)), f"{path.stem.removeprefix('lib')}_run")
    inputs, outputs = ((ctypes.c_void_p * 1)(x.ctypes.data) for x in (images, logits))
    sizes = (ctypes.c_int64 * 1)(len(images))
    return lambda: run(inputs, outputs, sizes)


def from_onnx(path: Path, images: np.ndarray, logits: np.ndarray) -> Call:
    """With every optimisation, its default threads, and its buffers bound beforehand."""
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_ortvalue_input(session.get_inputs()[0].name, runtime.OrtValue.ortvalue_from_numpy(images))
    binding.bind_ortvalue_output(session.get_outputs()[0].name, runtime.OrtValue.ortvalue_from_numpy(logits))
    return lambda: session.run_with_iobinding(binding)


def await_quiet() -> None:
    """Both thread pools spin for a while after a call, which would take cores from whoever goes next."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return
    sys.exit("error: some thread of this process does not stop spinning.")


def take_turn(call: Call, seconds: float) -> float:
    """The median time of a call."""
    await_quiet()
    durations, end = list[float](), time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or not durations:
        call()
        durations.append(time.perf_counter() - began)
    return statistics.median(durations[int(WARM_UP * len(durations)) :])


def main(options: argparse.Namespace, folder: Path) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    lenet = importlib.import_module("lenet")
    params = lenet.initialize()["params"]
    predict = fjax.jit(lambda images: lenet.predict(params, images))

    def save(size: Any, name: str) -> dict[str, tuple[Callable[..., Call], Path]]:
        exported = export.export(predict)(fjax.ShapeDtypeStruct((size, 28, 28), np.uint8))
        exported.save_onnx(folder / f"{name}.onnx")
        kind = "fixed" if isinstance(size, int) else "symbolic"
        return {
            f"C library, {kind}": (from_library, exported.save_library(folder, name)),
            f"ONNX Runtime, {kind}": (from_onnx, folder / f"{name}.onnx"),
        }

    symbolic = save(*export.symbolic_shape("batch"), "any")
    version = importlib.import_module("onnxruntime").__version__
    print(f"LeNet on {default_target().name}, {thread_count()} threads, against ONNX Runtime {version}.")
    print(f"Microseconds a call: the median of {options.turns} turns, and their range.")
    for batch in options.batches:
        images = np.random.default_rng(0).integers(0, 256, (batch, 28, 28), np.uint8)
        expected, logits = np.asarray(predict(images)), np.empty((batch, 10), np.float32)
        calls = {
            name: load(path, images, logits) for name, (load, path) in (symbolic | save(batch, f"b{batch}")).items()
        }
        for name, call in calls.items():
            logits[:] = np.nan
            call()
            np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4 * np.abs(expected).max(), err_msg=name)
        turns = [
            {name: 1e6 * take_turn(call, options.seconds) for name, call in calls.items()} for _ in range(options.turns)
        ]
        times = {name: [turn[name] for turn in turns] for name in sorted(calls)}
        rival = min(statistics.median(each) for name, each in times.items() if name.startswith("ONNX"))
        print(f"\nBatch {batch}")
        for name, each in times.items():
            median, spread = statistics.median(each), f"({min(each):.0f}-{max(each):.0f})"
            verdict = "" if name.startswith("ONNX") else f"{rival / median:.2f}x as fast as ONNX Runtime's better"
            print(f"  {name:24}{median:9.0f}  {spread:16}{verdict}".rstrip())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16, 128], metavar="N")
    parser.add_argument("--turns", type=int, default=9, help="how often each contender is timed (default: 9)")
    parser.add_argument("--seconds", type=float, default=0.2, help="the length of a turn (default: 0.2)")
    fjax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
