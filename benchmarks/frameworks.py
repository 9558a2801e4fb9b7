"""The frameworks that can enter a race."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Framework:
    title: str
    package: str
    module: str  # The file of each suite that it runs.
    install: str
    install_for_gpu: str


_TORCH = "torch", "in_torch", "pip install torch==2.13.0", "pip install torch==2.13.0, in a build for CUDA"
FRAMEWORKS = {
    "fjax": Framework("fjax", "fjax", "in_jax", "pip install -e .", 'pip install -e ".[cuda13]"'),
    "jax": Framework("JAX", "jax", "in_jax", "pip install jax==0.10.2", 'pip install "jax[cuda13]==0.10.2"'),
    "torch": Framework("PyTorch", *_TORCH),
    "torch.compile": Framework("torch.compile", *_TORCH),
    "numpy": Framework("NumPy", "numpy", "in_numpy", "pip install numpy", "--device cpu"),
}
PEERS = [name for name in FRAMEWORKS if name != "fjax"]
