"""The settings that change what a traced program means."""

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Modes(NamedTuple):
    """The rarer switches. They are one value, so that a jitted call sees at a glance that none has changed."""

    rank_promotion: str = "allow"
    dtype_promotion: str = "standard"
    disable_jit: bool = False
    debug_nans: bool = False
    debug_infs: bool = False
    platforms: str | None = None  # Those that the default device is chosen from, in order, as in "cuda,cpu".
    default_device: Any = None  # A device or a platform, which takes that one's place for new computations.


@dataclass
class Settings:
    x64: bool  # Whether 64-bit types are kept, instead of being narrowed to 32 bits.
    modes: Modes = field(default_factory=Modes)
    log_compiles: bool = False
    device_count: int = -1  # Unless it is positive, the environment decides.


settings = Settings(x64=os.environ.get("JAX_ENABLE_X64", "").lower() in ("1", "true", "yes", "on"))
