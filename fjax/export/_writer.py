"""Functions as the document and the arrays of a file. `_reader.py` describes the document."""

import operator
import os
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.errors import FjaxError, Source, UnsupportedError
from fjax.compiler.ir import ArrayType, Atom, Literal, Program
from fjax.compiler.primitives.calls import Call
from fjax.compiler.primitives.external import decomposed
from fjax.compiler.primitives.variance import DeviceMap
from fjax.compiler.symbolic import dims, sizing
from fjax.compiler.symbolic.dims import Dim
from fjax.export import _operations as table
from fjax.export._calling import FrozenFunction
from fjax.export._container import Invalid, pack
from fjax.export._reader import MAX_TEXT, UNSAFE_IN_SOURCE, DocumentReader, InvalidEquation
from fjax.export._trees import write_tree


class _Table(dict[Hashable, int]):
    """Numbers its entries in the order in which they come."""

    def number(self, key: Hashable) -> int:
        return self.setdefault(key, len(self))


def _at(error: FjaxError, source: Source | None) -> FjaxError:
    error.source = source or error.source
    return error


class _Writer:
    def __init__(self) -> None:
        self.types, self.sources = _Table(), _Table()
        self.symbolic: set[Dim] = set()
        self.arrays: list[np.ndarray] = []
        self.array_types: list[int] = []
        self.array_numbers: dict[Hashable, int] = {}
        self.programs: list[Any] = []
        self.program_numbers: dict[Hashable, tuple[int, Program]] = {}  # Held, so that each id stays its own.

    def dim(self, dim: Dim) -> int | str:
        if not isinstance(dim, dims.Polynomial):
            return operator.index(dim)
        self.symbolic.add(dim)
        return repr(dim)

    def array(self, key: Hashable, value: np.ndarray, type: ArrayType) -> int:
        if key not in self.array_numbers:
            self.array_numbers[key] = len(self.arrays)
            self.arrays.append(value)
            self.array_types.append(self.types.number(type))
        return self.array_numbers[key]

    def parameter(self, kind: table.Kind, value: Any) -> Any:
        match kind:
            case range():
                return operator.index(value)
            case list():
                return [self.parameter(kind[0], item) for item in value]
            case tuple():
                return [self.parameter(*pair) for pair in zip(kind, value, strict=True)]
            case table.FLAG:
                return bool(value)
            case table.FLOAT:
                return float(value)
            case table.DTYPE_OR_NONE if value is None:
                return None
            case table.DTYPE | table.DTYPE_OR_NONE:
                return dtypes.short_name(np.dtype(value))
            case table.DIM | table.SIZE:
                return self.dim(value)
            case table.SHAPE:
                return list(map(self.dim, value))
            case table.WINDOW:
                return self.parameter(table.WINDOW_FIELDS, value)
            case table.PROGRAM:
                return self.program(value)
        return str(value)

    def program(self, program: Program, sizes: sizing.Sizes = ()) -> int:
        """A call's sizes are put into its program, so that a file has one set of symbols."""
        if (key := (id(program), sizes)) not in self.program_numbers:
            self.programs.append(self.body(sizing.resize(program, dict(sizes)) if sizes else program))
            self.program_numbers[key] = len(self.programs) - 1, program
        return self.program_numbers[key][0]

    def body(self, program: Program) -> Any:
        numbers: dict[Atom, int] = {var: number for number, var in enumerate(program.inputs)}
        use = lambda atoms: [~self.array(x, x.value, x.type) if isinstance(x, Literal) else numbers[x] for x in atoms]
        equations, count = [], len(numbers)
        for primitive, inputs, outputs, source in program.equations:
            if isinstance(primitive, table.IDENTITIES):
                numbers.update(zip(outputs, use(inputs)))
                continue
            primitive = decomposed(primitive, inputs)
            if isinstance(primitive, DeviceMap):
                primitive = Call(primitive.program)
            if (name := table.NAMES.get(type(primitive))) is None:
                what, advice = table.REFUSED.get(primitive.name, (f"the operation {primitive.name}", ""))
                raise _at(UnsupportedError(f"a file cannot hold {what}.", advice), source)
            if isinstance(primitive, Call):
                parameters = {"program": self.program(primitive.program, primitive.sizes)}
            else:
                kinds = table.OPERATIONS[name].parameters
                parameters = {each: self.parameter(kinds[each], getattr(primitive, each)) for each in kinds}
            equations.append([name, parameters, use(inputs), len(outputs), source and self.sources.number(source)])
            numbers.update(zip(outputs, range(count, count := count + len(outputs))))
        inputs_ = list(map(self.types.number, program.input_types))
        return {"inputs": inputs_, "equations": equations, "outputs": use(program.outputs)}

    def function(self, function: FrozenFunction) -> Any:
        model = function.model
        place = lambda x, type: (x.__array_interface__["data"][0], type)  # A derivative shares its function's weights.
        return {
            "name": _printable(model.name),
            "program": self.program(model.program),
            "weights": [
                self.array(place(x, type), x, type) for x, type in zip(model.weights, model.program.input_types)
            ],
            "inputs": list(map(_printable, model.input_names)),
            "outputs": list(map(_printable, model.output_names)),
            "in_tree": write_tree(function.in_tree.root),
            "out_tree": write_tree(function.out_tree.root),
            "x64": function.needs_x64,
            "guards": [
                [self.dim(dim), is_zero, source and self.sources.number(source)]
                for dim, is_zero, source in model.guards
            ],
        }


def _printable(text: str) -> str:
    return (text if text.isprintable() else repr(text)[1:-1])[:MAX_TEXT]


def write(functions: Sequence[FrozenFunction], platforms: Sequence[str], checks: Sequence[str]) -> bytearray:
    """Each function after the first is the VJP of the one before."""
    writer = _Writer()
    written = list(map(writer.function, functions))
    types: Any = list(writer.types)
    sources: Any = list(writer.sources)
    safe = lambda text: re.sub(UNSAFE_IN_SOURCE, "_", text)[:MAX_TEXT]
    document = {
        "platforms": list(map(_printable, platforms)),
        "disabled_checks": list(map(_printable, checks)),
        "types": [[dtypes.short_name(x.dtype), list(map(writer.dim, x.shape)), bool(x.weak)] for x in types],
        "constraints": list(dims.constraints_of(writer.symbolic)),
        "sources": [[safe(os.path.basename(file)), line or 0, safe(name)] for file, line, name in sources],
        "arrays": writer.array_types,
        "programs": writer.programs,
        "functions": written,
    }
    try:  # Better now than when the model's source is gone.
        DocumentReader(document, lambda types: writer.arrays)
        return pack(document, writer.arrays)
    except Invalid as error:
        source = sources[error.source] if isinstance(error, InvalidEquation) and error.source is not None else None
        advice = 'Keep within the limits in docs/limits.md, and declare what sizes rely on, as in "n >= 8".'
        raise _at(
            UnsupportedError(f"the function could not be read back from a file: {error}.", advice), source
        ) from None
