"""Meshes whose CPU devices are ranks of their own, so that one process runs partitioned programs."""

from unittest import mock

from simulator import simulate

from fjax.backends.cluster.topology import topology


def simulated_ranks():
    """A block in which each new mesh is such a one. Its programs run on the reference back end."""
    return mock.patch.object(topology, "simulator", simulate)
