"""A jitted function for fixed argument types: traced (`Lowered`), and then compiled (`Compiled`)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fjax._api import costs
from fjax._api.arguments import Names, leaf_names, to_arrays
from fjax._api.shapes import ShapedArray, describe, typeof
from fjax.backends import executable
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError
from fjax.compiler.ir import Equation, Program
from fjax.compiler.primitive import Flags
from fjax.compiler.tracing import EAGER, state
from fjax.tree_util import PyTreeDef, tree_flatten
from fjax.tree_util._structure import check_same_structure


class Traced(NamedTuple):
    """One trace of a function. The program takes what the function closed over, and then the arguments' leaves."""

    program: Program
    captured: list[Array]
    result_structure: PyTreeDef


@dataclass(frozen=True, repr=False)
class ClosedProgram:
    """What `make_jaxpr` gives: a program in fjax's IR, and the values of its first inputs, which were closed over."""

    jaxpr: Program
    consts: list[Array]

    @property
    def eqns(self) -> Sequence[Equation]:
        return self.jaxpr.equations

    @property
    def in_avals(self) -> list[ShapedArray]:
        return list(map(typeof, describe(self.jaxpr.input_types[len(self.consts) :])))

    @property
    def out_avals(self) -> list[ShapedArray]:
        return list(map(typeof, describe(self.jaxpr.output_types)))

    def pretty_print(self, **style: Any) -> str:
        """The program as text. The options are hints."""
        return repr(self)

    def __repr__(self) -> str:
        return repr(self.jaxpr)


class Lowered:
    """A function traced for one signature, whose every stage can be read."""

    def __init__(self, traced: Traced, in_tree: PyTreeDef, donated: Flags, backend: str) -> None:
        self._traced, self._donated, self._backend = traced, donated, backend
        self.in_tree, self.out_tree = in_tree, traced.result_structure

    @property
    def out_info(self) -> Any:
        """The results, as `ShapeDtypeStruct`s."""
        return self.out_tree.unflatten(describe(self._traced.program.output_types))

    @property
    def jaxpr(self) -> ClosedProgram:
        """The program, as `make_jaxpr` gives it."""
        return ClosedProgram(self._traced.program, list(self._traced.captured))

    def lower(self) -> "Lowered":
        """Itself: `jit(f).trace` and `jit(f).lower` are one stage."""
        return self

    def as_text(self, stage: str = "ir") -> str:
        """The program at one stage of the compiler: "ir", "optimized", "loops", "llvm" or "asm"."""
        return executable.as_text(self._traced.program, self._donated, stage)

    def cost_analysis(self) -> dict[str, float]:
        """Estimates of "flops" and "bytes accessed". A loop's body counts once."""
        return costs.estimate_costs(self._traced.program)

    def compile(self, compiler_options: Any = None) -> "Compiled":
        """Compiles now, instead of at the first call. `compiler_options` is a hint."""
        return Compiled(self)


class Compiled:
    """A compiled function. It takes arguments of the types that it was lowered for, without the static ones."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered, self._traced = lowered, lowered._traced
        self._executable = executable.compile_program(self._traced.program, lowered._donated, lowered._backend)
        self._types = self._traced.program.input_types[len(self._traced.captured) :]
        self.in_tree, self.out_tree = lowered.in_tree, lowered.out_tree

    def as_text(self, stage: str = "optimized") -> str:
        """As `Lowered.as_text`."""
        return self._lowered.as_text(stage)

    def cost_analysis(self) -> dict[str, float]:
        """As `Lowered.cost_analysis`."""
        return self._lowered.cost_analysis()

    def memory_analysis(self) -> costs.MemoryUse:
        """The bytes of the arguments, the results and the temporaries of a call on the CPU."""
        return costs.measure_memory(self._traced.program, self._lowered._donated)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if state.trace is not EAGER:
            raise ArgumentError("a compiled function cannot be called inside a transform.", "Call the jitted function.")
        advice = "Pass arguments like those given to `lower`, without the static ones, or lower it again."
        leaves, structure = tree_flatten((args, kwargs))
        if structure != self.in_tree:
            expected = self.in_tree.unflatten(self._types)
            check_same_structure(expected, (args, kwargs), "the compiled (args, kwargs)", "this call", advice)
        names: Names = lambda: leaf_names(args, "args") + leaf_names(kwargs, "kwargs")
        arrays = to_arrays(leaves, names, "a compiled function")
        for position, (array, type) in enumerate(zip(arrays, self._types)):
            if not array.type.matches(type):
                raise ArgumentError(f"{names()[position]} is {array.type}, and was compiled as {type}.", advice)
        return self.out_tree.unflatten(self._executable.call([*self._traced.captured, *arrays]))
