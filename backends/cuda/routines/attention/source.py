"""The text of one kernel, with the arguments that it has come to need."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from fjax.backends.cuda.launches import Launch, Pointer
from fjax.backends.cuda.routines import Site
from fjax.backends.cuda.unit import memory_type
from fjax.compiler.dtypes import DType
from fjax.compiler.ir import ArrayType
from fjax.compiler.schedule.gpu.attention import WARPS
from fjax.compiler.schedule.gpu.target import Path
from fjax.compiler.schedule.loops import View
from fjax.compiler.symbolic.dims import static

THREADS = 32 * WARPS  # ATTENDING in attention.cuh.


class Tensor(NamedTuple):
    """An operand or a result. Without a pointer, each element is its own offset, as in a mask made of positions."""

    pointer: Pointer | None
    dtype: DType
    shape: tuple[int, ...]
    start: int
    strides: tuple[int, ...]
    shift: Pointer | None = None  # To what the start adds at run time, which is whole packs.

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def is_packed(self) -> bool:
        """Whether each line of a matrix is whole aligned packs of 16 bytes."""
        return all(n * self.dtype.itemsize % 16 == 0 for n in (self.start, self.width, *self.strides[:-1]))


def tensors(site: Site) -> tuple[list[Tensor], list[Tensor]]:
    """The operands and the results."""

    def tensor(pointers: Sequence[Pointer], type: ArrayType, view: View) -> Tensor:
        pointer, shift = (None if number is None else pointers[number] for number in (view.number, view.shift))
        return Tensor(pointer, type.dtype, static(type.shape), static([view.start])[0], static(view.strides), shift)

    results = zip(site.routine.result_types(site.types), site.views[len(site.types) :])
    return [tensor(site.operands, *x) for x in zip(site.types, site.views)], [tensor(site.results, *x) for x in results]


class Source:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._lines: list[str] = []
        self._depth = 0
        self._parameters: list[str] = []
        self._arguments: list[Pointer | int] = []
        self._names: dict[Pointer, str] = {}
        if flags := site.condition:
            self(
                "int is_needed = 0;",
                f"for (u32 n = threadIdx.x; n < {flags.count}; n += {THREADS}) is_needed |= {self.pointer(flags)}[n];",
                "if (!__syncthreads_or(is_needed)) return;",
            )

    def __call__(self, *lines: str) -> None:
        self._lines += ["  " * self._depth + line for line in lines]

    @contextmanager
    def scope(self, header: str, unroll: str | None = None) -> Iterator[None]:
        self(*[f"#pragma unroll {unroll}".rstrip()] * (unroll is not None), f"{header} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self("}")

    def number(self, value: int, type: str = "int") -> str:
        """A size or a stride. In a program with symbolic sizes it is an argument, so that the source serves others."""
        if not self.site.is_symbolic:
            return f"({value})" if value < 0 else str(value)
        self._parameters.append(f"i64 {(name := f'size{len(self._arguments)}')}")
        self._arguments.append(value)
        return f"({type}){name}"

    def pointer(self, pointer: Pointer, is_written: bool = False) -> str:
        if pointer not in self._names:
            name = self._names[pointer] = f"{'out' if is_written else 'in'}{len(self._names)}"
            self._parameters.append(f"{'const ' * (not is_written)}{memory_type(pointer.dtype)}* __restrict__ {name}")
            self._arguments.append(pointer)
        return self._names[pointer]

    def name_heads(self, head: str, sizes: Sequence[int]) -> None:
        """Names the position along each axis of heads, given their row-major number."""
        for axis in reversed(range(len(sizes))):
            size = self.number(sizes[axis], "u32")
            self(f"const i64 head{axis} = {head} % {size};")
            head = f"{head} / {size}"

    def at_head(self, tensor: Tensor, axes: int, is_written: bool = False) -> str:
        """The address or position of the first element of the head that has been named."""
        parts = [self.pointer(tensor.pointer, is_written)] if tensor.pointer else []
        parts += [self.number(tensor.start, "i64")] if tensor.start else []
        parts += [f"*{self.pointer(tensor.shift)}"] if tensor.shift else []
        parts += [f"head{n} * {self.number(stride, 'i64')}" for n, stride in enumerate(tensor.strides[:axes]) if stride]
        return " + ".join(parts) or "0"

    def launch(self, stem: str, blocks: int, dynamic_bytes: int = 0, has_cores: bool = False) -> None:
        site, paths = self.site, frozenset([Path.ATTENTION, *[Path.TENSOR_CORES] * has_cores])
        # Left to itself, ptxas would spill a few registers of a tile's loop, to make room for one more block.
        kernel = site.unit.kernel(stem, self._parameters, self._lines, THREADS, site.sources, dynamic_bytes > 0)
        launch = Launch(
            kernel,
            blocks,
            THREADS,
            0,
            tuple(self._arguments),
            64,
            site.sources,
            paths=paths,
            dynamic_bytes=dynamic_bytes,
        )
        site.commands += [launch] if blocks else []
