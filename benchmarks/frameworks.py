"""The frameworks that can enter a race, by the name they are imported under."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Framework:
    title: str
    module: str  # The file of each suite that it runs.
    install: str
    install_for_gpu: str


FRAMEWORKS = {
    "fjax": Framework("fjax", "in_jax", "pip install -e .", 'pip install -e ".[cuda13]"'),
    "jax": Framework("JAX", "in_jax", "pip install jax==0.10.2", 'pip install "jax[cuda13]==0.10.2"'),
    "torch": Framework(
        "PyTorch", "in_torch", "pip install torch==2.13.0", "pip install torch==2.13.0, in a build for CUDA"
    ),
}
PEERS = [name for name in FRAMEWORKS if name != "fjax"]
