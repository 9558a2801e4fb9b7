"""The settings that change what a traced program means."""

import os
from dataclasses import dataclass


@dataclass
class Settings:
    x64: bool  # Whether 64-bit types are kept, instead of being narrowed to 32 bits.


settings = Settings(x64=os.environ.get("JAX_ENABLE_X64", "").lower() in ("1", "true", "yes", "on"))
