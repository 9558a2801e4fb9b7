"""Finds the system's linker, and has it make a shared library."""

import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from fjax.backends.cpu.target import Target
from fjax.compiler.errors import LinkError

_OPTIONS = ("-z", "defs", "-z", "noexecstack", "-z", "relro", "-z", "now", "-z", "text", "--as-needed")
_LIBRARIES = ("libm.so.6", "libc.so.6", "libpthread.so.0")  # By these names, they need no development package.
_QUOTED_CHARACTERS = 1500


def _architecture(target: Target) -> str:
    return target.triple.partition("-")[0]


def find_linkers(target: Target) -> list[list[str]]:
    """The commands to try, in order: `CC` alone if it is set."""
    architecture, chosen = _architecture(target), os.environ.get("CC", "").strip()
    is_native, prefix = architecture == platform.machine(), f"{architecture}-linux-gnu"
    crossing = [f"{prefix}-gcc", f"{prefix}-ld", f"clang --target={prefix}", "ld.lld"]
    commands = [chosen] if chosen else ["cc", "gcc", "clang", "ld", "ld.lld"] if is_native else crossing
    try:
        found = [words for words in map(shlex.split, commands) if shutil.which(words[0])]
    except ValueError as error:
        raise LinkError(f"CC is {chosen!r}, which is not a command: {error}.", "Correct it, or unset it.") from None
    if not found:
        tried = f"CC is {chosen!r}, which is not a program" if chosen else f"none of {', '.join(commands)} is on PATH"
        package = "gcc" if is_native else f"gcc-{prefix.replace('_', '-')}"
        raise LinkError(
            f"a library needs a linker for {architecture}, and there is none: {tried}.",
            f"Install one (on Debian or Ubuntu, `apt install {package}`), or set CC to a C compiler for it.",
        )
    return found


def _arguments(command: Sequence[str], options: Sequence[str], target: Target) -> list[str]:
    if not re.fullmatch(r"(.*-)?(ld(\.\w+)?|mold)", Path(command[0]).name):  # A compiler, which knows its libraries.
        return [f"-Wl,{','.join(options)}", "-static-libgcc", "-lm", "-lpthread"]
    prefix = f"{_architecture(target)}-linux-gnu"
    folders = [f"/usr/{prefix}/lib", f"/usr/lib/{prefix}", f"/lib/{prefix}", "/usr/lib64", "/lib64", "/usr/lib"]
    return [*options, *(f"-L{folder}" for folder in folders), *(f"-l:{library}" for library in _LIBRARIES)]


def link(linkers: Sequence[Sequence[str]], objects: Sequence[Path], library: Path, symbol: str, target: Target) -> None:
    """Makes `library`, which exports `symbol` alone, with the first linker that can. Its folder is for scratch."""
    script = library.with_name("exports.map")
    script.write_text(f"{{ global: {symbol}; local: *; }};\n")
    options, failures = [*_OPTIONS, "-soname", library.name, "--version-script", script.name], []
    for command in linkers:
        # Commas part a compiler's linker options, so those name files from within the folder, whatever its path holds.
        program = os.path.abspath(shutil.which(command[0]) or command[0])
        files = ["-o", library.name, *(path.name for path in objects)]
        try:
            words = [program, *command[1:], "-shared", *files, *_arguments(command, options, target)]
            result = subprocess.run(words, cwd=library.parent, stdin=subprocess.DEVNULL, capture_output=True)
            if result.returncode == 0 and library.is_file():
                return
            said = (result.stderr or result.stdout).decode(errors="replace").strip() or "it wrote no library"
        except OSError as error:
            said = str(error)
        failures.append(f"`{shlex.join(command)}` failed: {said[:_QUOTED_CHARACTERS]}")
    raise LinkError(
        "\n".join([f"could not link {library.name} for {_architecture(target)}.", *failures]),
        "Set CC to a C compiler for that processor, with its C library installed.",
    )
