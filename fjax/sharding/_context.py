"""The current mesh. It is a setting, so a jitted function is traced again under another one."""

from contextlib import AbstractContextManager
from typing import Any

from fjax.compiler.config import assign, changed, restore, settings
from fjax.compiler.errors import ArgumentError
from fjax.compiler.tracing import EAGER, state
from fjax.sharding._mesh import NO_MESH, AbstractMesh, Mesh

__all__ = ["get_abstract_mesh", "get_mesh", "set_mesh", "use_abstract_mesh"]


class set_mesh:
    """Makes a mesh the current one of this thread: from now on, or as a context manager until the block ends.

    What is computed from arrays that are committed to no device is then on the mesh, whole on each of its devices.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        if not isinstance(mesh, Mesh | None):
            raise ArgumentError(f"set_mesh needs a Mesh, and got {mesh!r:.80}.", "Make one with `fjax.make_mesh`.")
        if state.trace is not EAGER:
            raise ArgumentError(
                "set_mesh cannot be used inside a transform.", "Call it outside, or use `sharding.use_abstract_mesh`."
            )
        mesh = None if mesh is None or mesh.empty else mesh
        if mesh is not None:
            mesh._first_device()
        self._before = assign(mesh=mesh, abstract_mesh=mesh and mesh.abstract_mesh)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        restore(self._before)


def get_mesh() -> Mesh:
    """The mesh that `set_mesh` was given, or an empty one."""
    return settings().mesh or NO_MESH


def get_abstract_mesh() -> AbstractMesh:
    """The axes of the current mesh, with the types that they have here. It is empty if there is no such mesh."""
    return settings().abstract_mesh or NO_MESH.abstract_mesh


def use_abstract_mesh(mesh: AbstractMesh) -> AbstractContextManager[None]:
    """A `with` block in which `get_abstract_mesh` gives `mesh`. It may be used inside transforms."""
    if not isinstance(mesh, AbstractMesh):
        raise ArgumentError(
            f"use_abstract_mesh needs an AbstractMesh, and got {mesh!r:.80}.", "Pass `mesh.abstract_mesh`."
        )
    return changed(abstract_mesh=None if mesh.empty else mesh)
