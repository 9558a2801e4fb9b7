"""The frameworks that can enter a race, by the name they are imported under."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Framework:
    title: str
    module: str  # The file of each suite that it runs.
    install: str
    asynchronous: bool  # Whether a call may return before its result is ready.


FRAMEWORKS = {
    "fjax": Framework("fjax", "in_jax", "pip install -e .", asynchronous=True),
    "jax": Framework("JAX", "in_jax", "pip install jax==0.10.2", asynchronous=True),
    "torch": Framework("PyTorch", "in_torch", "pip install torch==2.13.0", asynchronous=False),
}
PEERS = [name for name in FRAMEWORKS if name != "fjax"]
