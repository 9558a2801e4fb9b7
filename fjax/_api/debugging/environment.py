"""What this process runs on, and which arrays it holds."""

import gc
import platform as host
import sys
from importlib import metadata
from typing import Any

from fjax._api.config.devices import device_count, local_devices, process_count
from fjax._base import JAX_VERSION
from fjax.backends.memory.placement import OnHost, place_of
from fjax.compiler.array import Array, Concrete


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def print_environment_info(return_string: bool = False) -> str | None:
    """Prints, or returns, the versions and devices that a bug report needs. `fjax doctor` also tests them."""
    devices = local_devices()
    facts = {
        "fjax": f"{_version('fjax')}, with the API of JAX {JAX_VERSION}",
        **{package: _version(package) for package in ("numpy", "scipy", "llvmlite")},
        "python": sys.version.replace("\n", " "),
        "device info": f"{device_count()} of {devices[0].device_kind}, {len(devices)} local",
        "process_count": process_count(),
        "platform": host.platform(),
    }
    text = "\n".join(f"{name}: {fact}" for name, fact in facts.items())
    if return_string:
        return text
    print(text)
    return None


def live_arrays(platform: str | None = None) -> list[Array]:
    """The arrays on a platform, or on the default one, that are neither freed nor deleted. Some are fjax's own."""
    devices = local_devices(backend=platform)
    found: list[Any] = [x for x in gc.get_objects() if type(x) is Concrete and x.data is not None]
    inner = {id(x.data.array) for x in found if isinstance(x.data, OnHost)}
    inner.update(id(piece) for x in found if place_of(x).is_global for piece in x.data.pieces)
    return [x for x in found if id(x) not in inner and place_of(x).device in devices]
