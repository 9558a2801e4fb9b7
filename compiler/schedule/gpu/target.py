"""What the compiler knows about the GPU that it compiles for."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import StrEnum

from fjax.compiler.errors import ArgumentError


class Path(StrEnum):
    """A faster way than plain kernels that the host launches one by one. Each can be turned off by itself."""

    ATTENTION = "attention"
    TENSOR_CORES = "tensor_cores"
    CUBLAS = "cublas"
    CUDNN_CONVOLUTION = "cudnn_convolution"
    CUDNN_ATTENTION = "cudnn_attention"
    GRAPHS = "graphs"
    CONDITIONAL_NODES = "conditional_nodes"
    LOOP_KERNELS = "loop_kernels"
    COOPERATIVE_LOOPS = "cooperative_loops"
    DEPENDENT_LAUNCH = "dependent_launch"


_OLDEST = {Path.TENSOR_CORES: 80, Path.DEPENDENT_LAUNCH: 90}  # The first architecture that has a path.


def paths_named(names: str) -> frozenset[Path]:
    """From a list with commas between them, or "all"."""
    listed = {name.strip().lower() for name in names.split(",")} - {""}
    if unknown := listed - {"all", *Path}:
        raise ArgumentError(
            f"the GPU has no path called {min(unknown)!r} to turn off.", f"Choose from all, {', '.join(Path)}."
        )
    return frozenset(Path if "all" in listed else map(Path, listed))


@dataclass(frozen=True)
class GpuTarget:
    """The defaults describe an H100 without cuDNN. A schedule depends on this and on shapes alone."""

    architecture: int = 90
    processors: int = 132
    shared_bytes: int = 227 * 1024  # The most that a block may ask for. Past 48 KiB, it must do so at launch.
    paths: frozenset[Path] = frozenset(Path) - {Path.CUDNN_CONVOLUTION, Path.CUDNN_ATTENTION}
    is_forced: bool = False  # Whether a path is taken wherever it is right, also for work too small to gain by it.
    is_in_loop: bool = False  # Whether a loop's steps are being scheduled, and could share a cooperative kernel.
    # The bytes that cuDNN's plan for a case needs, or None if it has no plan. Only a real GPU can tell.
    cudnn_workspace: Callable[[Path, Hashable], int | None] = lambda path, case: 0

    @property
    def has_fast_float64(self) -> bool:
        """At half the rate of float32. Other GPUs have a thirty-second of it or less."""
        return self.architecture in (70, 80, 90, 100)

    def allows(self, path: Path) -> bool:
        return path in self.paths and self.architecture >= _OLDEST.get(path, 0)
