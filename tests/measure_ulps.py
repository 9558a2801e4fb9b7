"""Prints the table of errors in docs/accuracy.md: the worst over every target that this processor runs."""

from test_cpu_maths import BOUNDS, compiled, errors, exact, inputs

from fjax.backends.cpu.target import runnable_targets
from fjax.compiler.dtypes import FLOAT32, FLOAT64


def worst(name, dtype):
    operands = inputs(name, dtype, 100_000)
    wanted = exact(name, operands)
    found = max(errors(name, operands, compiled(name, dtype, x)(*operands), wanted).max() for x in runnable_targets())
    return f"{found:.2f}" + " (libm)" * (BOUNDS[name][dtype == FLOAT64] is None)


if __name__ == "__main__":
    print("| Function | float32 | float64 |\n|---|--:|--:|")
    for name in BOUNDS:
        print(f"| `{name}` | {worst(name, FLOAT32)} | {worst(name, FLOAT64)} |", flush=True)
