"""This process's rank in its job, and what share of its host's cores and GPUs it has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fjax.compiler.errors import BackendError

_Gpu = TypeVar("_Gpu")


@dataclass
class Topology:
    rank: int = 0
    count: int = 1
    sharing_cores: int = 1  # The ranks on this host, this one included, that may run on its cores.
    sharing_quota: int = 1  # Those in its control group.
    sharing_gpus: int = 1  # Those that see the same GPUs,
    gpu_place: int = 0  # and its local rank among them.
    gpu_order: tuple[int, ...] = ()  # Where it lists each GPU of the first of them.
    chosen_gpus: tuple[int, ...] | None = None
    # From a program and each rank's arguments to each one's results. If tests set it, every CPU device is a rank.
    simulator: Callable[..., Any] | None = field(default=None, compare=False)

    def own_gpus(self, visible: Sequence[_Gpu]) -> Sequence[_Gpu]:
        """An equal run of them, or if there are too few, one that it shares."""
        if self.chosen_gpus is not None:
            if not set(self.chosen_gpus) <= set(range(len(visible))):
                raise BackendError(
                    f"`local_device_ids` is {list(self.chosen_gpus)}, and there are {len(visible)} GPUs.",
                    "Count from 0.",
                )
            return [visible[number] for number in self.chosen_gpus]
        if len(self.gpu_order) == len(visible):
            visible = [visible[position] for position in self.gpu_order]
        each = max(len(visible) // self.sharing_gpus, 1)
        start = self.gpu_place * each % max(len(visible), 1)
        return visible[start : start + each]


topology = Topology()
