"""The one core workload on which plain NumPy, through its BLAS, can be the fastest peer."""

from . import inputs


def matmul_1024():
    left, right = inputs.normal_arrays((1024, 1024), (1024, 1024))
    return lambda: left @ right
