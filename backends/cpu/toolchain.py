"""LLVM IR text to assembly, object code and loaded libraries, through llvmlite."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from fjax.backends.cpu.target import Target
from fjax.compiler.timing import timed

_lock = threading.RLock()  # A target machine serves one compilation at a time.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_library_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 32


@cache
def _target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def _prepare(text: str, target: Target) -> Any:
    """Parses and tidies a module. Code arrives vectorised, hoisted and shared, so it needs almost no middle end."""
    machine = _target_machine(target)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def assembly(text: str, target: Target) -> str:
    with _lock:
        return str(_target_machine(target).emit_assembly(_prepare(text, target)))


def object_code(text: str, target: Target) -> bytes:
    with timed("LLVM"), _lock:
        return bytes(_target_machine(target).emit_object(_prepare(text, target)))


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps 9 kB for each library that it has ever had. So it is replaced, and dies with its last one."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


class Library:
    """Object code linked into this process. Its memory is freed when the last reference goes."""

    def __init__(
        self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None, owners: object = None
    ) -> None:
        """Symbols that `imports` does not give are looked up in the process, which has libc and libm."""
        self._owners = owners  # Of what is imported.
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with timed("link"), _lock:
            number = next(_library_numbers)
            linker = _linker(number // _LIBRARIES_PER_LINKER)
            self._tracker = builder.link(linker, f"fjax{number}")
        # It holds the linker until the library is closed, whatever order a collection finalises things in.
        weakref.finalize(self, lambda tracker, linker: tracker.close(), self._tracker, linker).atexit = False

    def address(self, name: str) -> int:
        return int(self._tracker[name])
