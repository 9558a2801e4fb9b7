"""`fjax run`: becomes a new Python in which `import jax` yields fjax.

Python itself runs the script, so its arguments, path, tracebacks, signals and exit status need no imitating. The alias
travels in the environment, and so reaches every Python that the script starts.
"""

import os
import sys

_USAGE = """\
usage: fjax run SCRIPT [ARGS...]
       fjax run -m MODULE [ARGS...]
       fjax run -c CODE [ARGS...]

Runs it as `python` would, except that `import jax` yields fjax, in the libraries that it imports and in the processes
that it starts as well. Give Python's other options as environment variables, such as PYTHONUNBUFFERED=1."""


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    # Some of Python's options, such as -I and -E, would drop the alias and run JAX without a word.
    if not arguments or (arguments[0].startswith("-") and arguments[0][:2] not in ("-m", "-c", "-")):
        problem = f"unknown option {arguments[0]}" if arguments else "give a script to run"
        print(f"{_USAGE}\n\nfjax run: error: {problem}", file=sys.stderr)
        return 2
    startup = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
    path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | {"PYTHONPATH": path})
