"""Builds CUDA source for the CPU, with g++ and `cuda_host.h`. What it builds is cached, across processes too."""

import ctypes
import hashlib
import os
import platform
import re
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

from fake_cupy.machine import HAS_ASAN

HEADER, SCHEDULER, _ = PARTS = [Path(__file__).with_name(x) for x in ("cuda_host.h", "cuda_host.cpp", "tensor_cores.h")]
FLAGS = ["-std=c++17", "-O1", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-fvisibility=hidden", "-fno-exceptions"]
FLAGS += ["-fno-gnu-unique", "-fno-threadsafe-statics", "-fcf-protection=none", "-pipe", "-w", "-fmax-errors=5"]
FLAGS += ["-march=native"] * (platform.machine() == "x86_64")  # Otherwise each fmaf is a call.

_KERNEL = re.compile(r'extern "C" __global__ void\s+(?:__launch_bounds__\((\d+)[^)]*\)\s*)?(\w+)\(([^)]*)\)')
# A handle is the address of three words: a condition's value, whether its graph is running, and its count.
_SET_CONDITIONAL = """extern "C" void cudaGraphSetConditional(unsigned long long handle, unsigned value) {
  if (!handle || !((unsigned*)handle)[1]) host::fail("a condition is set outside its graph");
  if (((unsigned*)handle)[2]++) host::fail("a condition is set twice in one kernel, which may be a race");
  *(unsigned*)handle = value;
}"""
_running = threading.Lock()  # The scheduler has one set of threads.


class BuildError(Exception):
    pass


class Kernel:
    def __init__(self, library, name, most_threads, types, sets_conditions, body):
        self.awaits_earlier, self.is_cooperative = "await_earlier();" in body, "Grid grid" in body
        self.sets_conditions = sets_conditions
        self.name, self.most_threads, self.takes_pointer = name, most_threads, ["*" in each for each in types]
        self._entry = ctypes.cast(library[f"run_{name}"], ctypes.c_void_p)
        self._shared = (ctypes.c_uint64 * 2).in_dll(library, "shared_memory")

    def run(self, words, blocks, threads, reverse, dynamic_bytes, counts):
        """Gives None, or what went wrong. Adds to `counts` the "mmas", and the "bank_conflicts" of `ldmatrix`."""
        words, events = (ctypes.c_int64 * len(words))(*words), (ctypes.c_uint64 * 2)()
        with _running:
            fault = _launcher()(self._entry, words, blocks, threads, reverse, *self._shared, dynamic_bytes, events)
        counts.update({name: count for name, count in zip(("mmas", "bank_conflicts"), events) if count})
        return fault and fault.decode()


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@cache
def _folder():
    compiler = subprocess.run(["g++", *FLAGS, "-v", "-Q", "--help=target"], capture_output=True, text=True).stdout
    root = Path(tempfile.gettempdir(), f"fjax-cuda-host-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    assert root.stat().st_uid == os.getuid(), f"{root} belongs to another user"
    folder = root / _digest(*map(Path.read_text, PARTS), FLAGS, re.sub(r"/\S+", "", compiler))
    folder.mkdir(exist_ok=True)
    return folder


def _compile(path, arguments, source=None):
    if not path.exists():
        draft = path.with_name(f"{path.name}.{os.getpid()}.{threading.get_ident()}")
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        command = ["g++", *FLAGS, *map(str, arguments), "-o", str(draft)]
        done = subprocess.run(command, input=source, capture_output=True, text=True, env=environment)
        if done.returncode:
            raise BuildError(done.stderr)
        draft.replace(path)
    return path


@cache
def _scheduler():
    return _compile(_folder() / "scheduler.so", ["-O2", "-shared", SCHEDULER])


@cache
def _launcher():
    launch = ctypes.CDLL(str(_scheduler())).host_launch
    pointer, word = ctypes.c_void_p, ctypes.c_uint64
    launch.argtypes = [pointer, pointer, ctypes.c_uint, ctypes.c_uint, ctypes.c_bool, word, word, word, pointer]
    launch.restype = ctypes.c_char_p
    return launch


@cache
def _options(sanitize):
    """The flags of a mode, with the header precompiled under them."""
    flags = ["-fsanitize=alignment,bounds", *["-fsanitize=address", "-g1"] * HAS_ASAN] if sanitize else []
    header = _folder() / f"{_digest(flags)}.h"
    _compile(header.with_suffix(".h.gch"), [*flags, "-x", "c++-header", HEADER])
    return [*flags, "-include", str(header)]


def _type(parameter):
    text = re.sub(r"\b__restrict__\b|\w+\s*$", "", parameter).strip()
    if "*" not in text and text.removeprefix("const ") not in ("i64", "u64", "long long"):
        raise BuildError(f"error: the parameter `{parameter.strip()}` is not passed in 64 bits")
    return text


def build(source, sanitize=False):
    """The kernels of a translation unit, by name."""
    found = [
        (name, int(bound or 1024), [_type(each) for each in parameters.split(",") if each.strip()])
        for bound, name, parameters in _KERNEL.findall(source)
    ]
    lines = [source, 'extern "C" { HOST_EXPORT char* shared_memory[] = {__bss_start, _end}; }']
    lines += [_SET_CONDITIONAL] * ("cudaGraphSetConditional" in source)
    for name, _, types in found:
        arguments = ", ".join(f"({each})host_words[{position}]" for position, each in enumerate(types))
        lines.append(f'extern "C" HOST_EXPORT void run_{name}(const host::Word* host_words) {{ {name}({arguments}); }}')
    text, options = "\n".join(lines), _options(sanitize)
    # Without the start files, the module's only variables are its shared memory.
    linking = ["-x", "none", "-shared", "-nostartfiles", "-Wl,-z,defs", "-Wl,--as-needed", _scheduler()]
    path = _compile(_folder() / f"{_digest(text, options)}.so", [*options, "-x", "c++", "-", *linking], text)
    library = ctypes.CDLL(str(path))
    setters = {name for _, name, parameters in _KERNEL.findall(source) if "u64 handles_" in parameters}
    setters = set() if "#define WITHOUT_GRAPHS" in source else setters
    bodies = {x[2]: source[x.end() : source.find("\n}\n", x.end())] for x in _KERNEL.finditer(source)}
    return {name: Kernel(library, name, bound, types, name in setters, bodies[name]) for name, bound, types in found}
