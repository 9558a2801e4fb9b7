"""The export file: its table of operations, its older versions, and what the reader does with bad ones."""

import dataclasses
import importlib
import json
import pkgutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from export_fuzzing import attempts, opened, sample
from paths import SUPPORT

import fjax
import fjax.numpy as jnp
from fjax import errors, export
from fjax._command import inspect as inspect_command
from fjax.compiler import primitives
from fjax.compiler.primitive import Primitive
from fjax.compiler.primitives.external import External
from fjax.compiler.primitives.variance import DeviceMap
from fjax.export import ExportFileError, _container, _reader
from fjax.export._operations import IDENTITIES, NAMES, OPERATIONS, REFUSED

TESTS = Path(__file__).parent
SAMPLE = TESTS / "samples/version-1/sample.fjax"


def subclasses(cls):
    return {cls}.union(*map(subclasses, cls.__subclasses__()))


def test_every_primitive_has_a_row_with_its_fields_or_is_refused():
    for module in pkgutil.iter_modules(primitives.__path__):
        importlib.import_module(f"{primitives.__name__}.{module.name}")
    classes = {x for x in subclasses(Primitive) if "name" in vars(x) and x.__module__.startswith("fjax.")}
    late = ("fjax.backends.", "fjax.compiler.passes.gpu.")  # Theirs are made only as a back end compiles.
    classes = {x for x in classes if not x.__module__.startswith(late)}
    classes -= subclasses(External) | subclasses(DeviceMap)  # A file holds their decompositions.
    assert {x.name for x in classes - NAMES.keys()} == {*REFUSED, *(x.name for x in IDENTITIES)}
    left_out = {"call": {"sizes", "title"}, "checkpoint": {"policy"}, "custom_jvp": {"rule", "kind", "title"}}
    left_out["while"] = {"carries_mask"}  # Only the optimiser sets it.
    for cls, name in NAMES.items():
        fields = {x.name for x in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
        assert fields == OPERATIONS[name].parameters.keys() | left_out.get(name, set()), name


def described_rows():
    def described(kind):
        if isinstance(kind, list | tuple):
            return ("[{}]" if isinstance(kind, list) else "({})").format(" ".join(map(described, kind)))
        return "|".join(sorted(kind)) if isinstance(kind, set) else str(kind)

    return {
        name: {"operands": str(row.operands)} | {key: described(kind) for key, kind in row.parameters.items()}
        for name, row in OPERATIONS.items()
    }


def test_no_row_of_an_earlier_version_has_changed():
    recorded = json.loads((SAMPLE.parent / "operations.json").read_text())
    assert {name: described_rows().get(name) for name in recorded} == recorded


@pytest.mark.parametrize("version", range(1, _container.VERSION + 1))
def test_the_sample_of_each_version_gives_what_jax_gave(version):
    folder = TESTS / f"samples/version-{version}"
    model, expected = export.deserialize((folder / "sample.fjax").read_bytes()), np.load(folder / "expected.npz")
    run = lambda images: model.call({"images": images, "tokens": expected["tokens"][: len(images)]}, temperature=0.5)
    for count in (1, 3):
        result = run(expected["images"][:count])
        np.testing.assert_allclose(result["scores"], expected["scores"][:count], atol=1e-5)
        np.testing.assert_array_equal(result["order"], expected["order"][:count])
    gradient = fjax.grad(lambda images: run(images)["scores"][:, 0].sum())(expected["images"])
    np.testing.assert_allclose(gradient, expected["gradient"], atol=1e-5)


def test_any_kind_of_bytes_is_read():
    blob = SAMPLE.read_bytes()
    spaced = np.repeat(np.frombuffer(blob, np.uint8), 2)[::2]
    for given in (bytearray(blob), memoryview(b"x" + blob)[1:], memoryview(blob).cast("I"), memoryview(spaced)):
        assert export.deserialize(given).in_names == ("batch['images']", "batch['tokens']", "temperature")
    with pytest.raises(errors.ArgumentError, match="read_bytes"):
        export.deserialize(str(SAMPLE))


def test_weights_lie_in_the_file_as_aligned_raw_bytes():
    weights = [np.arange(size, dtype=np.float32) + 0.5 for size in (3, 21)]
    blob = export.export(fjax.jit(lambda x: [x * w for w in weights]))(1.0).serialize()
    assert [blob.index(w.tobytes()) % 64 for w in weights] == [0, 0]


def test_every_truncation_and_every_damaged_byte_is_reported():
    blob = sample("scan")
    for end in range(len(blob)):
        with pytest.raises(ExportFileError, match="truncated"):
            export.deserialize(blob[:end])
        damaged = bytearray(blob)
        damaged[end] ^= 1 << end % 8
        message = "not an fjax export" if end < 8 else "truncated|damaged" if 24 <= end < 32 else "damaged"
        with pytest.raises(ExportFileError, match=message):
            export.deserialize(damaged)
    with pytest.raises(ExportFileError, match="damaged"):
        export.deserialize(blob + b"\0")


def framed(text, version=1):
    size = _container.aligned(64 + len(text))
    blob = bytearray((_container.MAGIC + struct.pack("<3Q32x", version, len(text), size) + text).ljust(size, b"\0"))
    blob[32:64] = _container._checksum(memoryview(blob))
    return blob


@pytest.mark.parametrize(
    ("blob", "message"),
    [
        (framed(b"anything", version=99), r"(?s)format version 99, which is newer.*Upgrade"),
        (framed(b"{}", version=0), "no format version 0"),
        (framed(b"[" * 1_000_000), "nested deeper"),
        (framed(b'["]]]]\\"]]\\\\",' * 100_000), "nested deeper"),
        (framed(b"1" * 100_000), "not JSON"),
        (framed(b"\xff"), "not JSON"),
        (framed(b"[]"), "the tables"),
        (b"\x80\x04\x95 a pickle", "not an fjax export"),
    ],
    ids=range(8),
)
def test_a_foreign_file_is_explained(blob, message):
    with pytest.raises(ExportFileError, match=message):
        export.deserialize(blob)


def document_of(types, programs, count=1):
    """Its function is the last program, which takes one array of each type."""
    leaves = lambda count: ["tuple", None, [None] * count]
    function = {"name": "f", "program": len(programs) - 1, "weights": [], "inputs": ["x"] * len(types), "x64": False}
    function |= {"outputs": ["y"] * count, "out_tree": leaves(count)}
    function["in_tree"] = ["tuple", None, [leaves(len(types)), ["dict", [], []]]]
    written = [[type.partition("[")[0], json.loads(f"[{type.partition('[')[2]}"), False] for type in types]
    empty = {name: [] for name in ("platforms", "disabled_checks", "constraints", "sources", "arrays")}
    return empty | {"types": written, "programs": programs, "functions": [function]}


def applying(name, types, parameters, count=1):
    inputs = list(range(len(types)))
    program = {"inputs": inputs, "equations": [[name, parameters, inputs, count, None]], "outputs": [len(types)]}
    return _container.pack(document_of(types, [program]), [])


GATHER = {"axes": [0], "unique": False, "drops": False}
SOLVE = {"lower": True, "transposed": False, "unit_diagonal": False}
CONVOLVE = {"strides": [1], "image_dilation": [1], "kernel_dilation": [1]}


@pytest.mark.parametrize(
    ("name", "types", "parameters", "message"),
    [
        *((name, ["f32[3]"], {}, "does not accept from a file") for name in (*REFUSED, "os.system")),
        ("add", ["f32[3]"], {}, "cannot be 1 operands"),
        ("add", ["f32[3]", "f32[4]"], {}, "one shape"),
        ("sin", ["f32[3]"], {"x": 1}, "its parameters"),
        ("flip", ["f32[3]"], {"axes": [-1]}, "from 0 to 31"),
        ("flip", ["f32[3]"], {"axes": [True]}, "of type int"),
        ("transpose", ["f32[3,4]"], {"order": [0, 0]}, "not an order"),
        ("slice", ["f32[4]"], {"starts": [2], "sizes": [2], "steps": [2]}, "outside its operand"),
        ("slice", ['f32["n"]'], {"starts": [0], "sizes": [2], "steps": [1]}, "unless n-2 >= 0"),
        ("gather", ['f32["n"]', "i32[]"], GATHER | {"sizes": [2]}, "does not fit"),
        ("gather", ["f32[0]", "i32[2]"], GATHER | {"sizes": [1]}, "does not fit"),
        ("broadcast", ["f32[]"], {"shape": [2**30, 0, 2**30]}, "limit of 1,099,511,627,776 elements"),
        ("broadcast", ["f32[]"], {"shape": [1] * 33}, "33 axes"),
        ("broadcast", ['f32["n"]'], {"shape": ["n^8", "n"]}, "degree 8"),
        ("broadcast", ['f32["n"]'], {"shape": ["n-2", "n"]}, "negative"),
        ("broadcast", ['f32["n"]'], {"shape": ["m", "n"]}, "cannot find the size m"),
        ("broadcast", ["f32[]"], {"shape": ["__import__('os')"]}, "cannot read the size"),
        ("sort", ["f32[3]"], {"count": 4, "descending": False, "by_bits": False}, "more positions"),
        ("reduce", ["f32[3,3]"], {"operation": "add", "axes": [1, 0], "first_wins": False}, "in order"),
        ("convert", ["f32[3]"], {"dtype": "object", "weak": False}, "no dtype"),
        ("triangular_solve", ["f32[2,2]", "f32[50,1]"], SOLVE, "do not fit"),
        ("pivot_order", ["i32[5]"], {"size": 2}, "more pivots"),
        ("inverse_real_fft", ["c64[3]"], {"axis": 0, "scale": 1.0, "length": 64}, "does not fit"),
        ("convolve", ["f32[1,9,4,1]", "f32[1,1,1,1]"], CONVOLVE | {"padding": [[2**40, -(2**40)]]}, "limit"),
        ("call", ["f32[3]"], {"program": 0}, "no earlier program"),
    ],
)
def test_an_unsound_equation_is_refused(name, types, parameters, message):
    with pytest.raises(ExportFileError, match=message):
        export.deserialize(applying(name, types, parameters))


@pytest.mark.parametrize(("levels", "calls", "message"), [(40, 1, "nested deeper"), (30, 2, "1,000,000 equations")])
def test_a_small_file_cannot_stand_for_a_huge_program(levels, calls, message):
    level = lambda below: [["call", {"program": below}, [at], 1, None] for at in range(calls)]
    programs = [{"inputs": [0], "equations": [], "outputs": [0]}]
    programs += [{"inputs": [0], "equations": level(below), "outputs": [calls]} for below in range(levels)]
    with pytest.raises(ExportFileError, match=message):
        export.deserialize(_container.pack(document_of(["f32[3]"], programs), []))


def test_the_deepest_nesting_that_is_allowed_runs_and_no_deeper_is_written():
    def nested(depth):
        return fjax.jit(
            lambda x: x + 1 if depth == 0 else fjax.lax.scan(lambda c, _: (nested(depth - 2)(c), None), x, length=1)[0]
        )

    assert export.deserialize(export.export(nested(32))(1.0).serialize()).call(1.0) == 2
    with pytest.raises(errors.UnsupportedError, match=r"(?s)nested deeper.*test_export_files.py:\d+"):
        export.export(nested(34))(1.0).serialize()


def test_a_boolean_weight_must_be_0_or_1():
    document, (mask,) = opened(
        export.export(fjax.jit(lambda x: x & np.array([True, False])))(np.ones(2, bool)).serialize()
    )
    blob = _container.pack(document, [mask.view(np.uint8) * 7])
    with pytest.raises(ExportFileError, match="not 0 or 1"):
        export.deserialize(blob)


def test_a_source_line_reaches_neither_local_files_nor_generated_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("private\n")
    document, arrays = opened(export.export(fjax.jit(lambda x: fjax.nn.relu(jnp.sin(x))))(1.0).serialize())
    naming = lambda file: _container.pack(document | {"sources": [[file, 1, "f"]] * len(document["sources"])}, arrays)
    with pytest.raises(errors.DifferentiationError, match=r"notes\.txt:1") as caught:
        fjax.grad(export.deserialize(naming("notes.txt")).call)(1.0)
    assert "private" not in str(caught.value)
    for file in (str(tmp_path / "notes.txt"), "a\nb", "*/", "a\\"):
        with pytest.raises(ExportFileError, match=r"source line|not printable"):
            export.deserialize(naming(file))


def test_altered_files_are_read_or_refused_with_no_other_error():
    outcomes = []
    for blob in (blob for seed in range(10_000, 10_008) for blob in attempts(seed)):
        try:
            outcomes.append(_reader.read(blob))
        except ExportFileError:
            outcomes.append(None)
    assert 0.05 < outcomes.count(None) / len(outcomes) < 0.95


SLOW_SEEDS = [(), *(range(first, first + 100) for first in range(100, 1100, 100))]


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(6), *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW_SEEDS)], ids=str)
def test_altered_files_that_are_accepted_run_as_the_reference_does(seeds):
    command = [sys.executable, str(SUPPORT / "export_fuzzing.py"), *map(str, seeds)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, check=False)
    assert done.returncode == 0, done.stdout[-20:] + done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["run"] > len(seeds)


def test_inspect_describes_an_export_and_reports_damage(tmp_path, capsys):
    assert inspect_command.main([str(SAMPLE)]) == 0
    words = " ".join(capsys.readouterr().out.split())
    for fact in (
        "function sample, format version 1",
        "input batch['tokens'] i32[b,n]",
        "output result['scores'] f32[b,8]",
    ):
        assert fact in words
    assert "3 arrays, 122 elements, 488 bytes" in words and "vjp_order: 1" in words and "1 convolve" in words
    (cut := tmp_path / "cut").write_bytes(SAMPLE.read_bytes()[:-1])
    assert inspect_command.main([str(cut)]) == 1
    assert "truncated" in capsys.readouterr().err
