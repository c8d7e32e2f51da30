"""What each dimension of a device mesh does."""

from collections.abc import Collection
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from attnpin.compat.distributed import flattened
from attnpin.distributed.groups import Group

_DIMENSIONS = ("dp", "tp", "cp", "ep")


class Ranks:
    """A mesh's groups, each None if it would have one rank. All ranks must make this at once."""

    def __init__(self, mesh: DeviceMesh) -> None:
        _check(mesh)
        self.mesh = mesh
        self.local: dict[int, torch.Tensor] = {}  # see `local_parameters`
        self.agreed = False  # within a call whose arguments have been compared
        self.device = torch.device(mesh.device_type)
        self.names = tuple(n for n in mesh.mesh_dim_names or () if mesh[n].size() > 1)
        self.dp, self.tp, self.cp = (self._group([name]) for name in ("dp", "tp", "cp"))
        self.experts = self._group(["ep", "tp"])
        self.replica = self._group(["ep", "tp", "cp"])
        # The dimensions of one replica.
        self.along = {n: Group(mesh.get_group(n)) for n in self.names if n != "dp"}
        # Every parameter lives on one mesh, as optimizers and clipping need. FSDP2 takes at most
        # two dimensions, and "cp" splits no weight.
        names = tuple(n for n in self.along if n != "cp") or tuple(self.along)
        self.weights = mesh[names] if names else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    @property
    def completes(self) -> bool:
        """See `Group.completing`."""
        return (self.experts or self.cp).completes  # type: ignore[union-attr]

    def _group(self, wanted: Collection[str]) -> Group | None:
        names = tuple(name for name in self.names if name in wanted)
        if not names:
            return None
        return Group(flattened(self.mesh[names]).get_group())


def _check(mesh: DeviceMesh) -> None:
    example = 'init_device_mesh("cuda", (2, 4), mesh_dim_names=("dp", "tp"))'
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}; it must be a DeviceMesh, as {example}.")
    names = mesh.mesh_dim_names
    if not names or any(name not in _DIMENSIONS for name in names):
        raise ValueError(
            f"The mesh's dimensions are named {names}. Name each one 'dp', 'tp', 'cp' or 'ep', as "
            f"in {example}, or pass a slice of the mesh that has only those."
        )
    if mesh.get_coordinate() is None:
        raise ValueError("This rank is not in the mesh. Call parallelize only on those that are.")
    # A process group numbers its ranks in ascending order, whatever their order in the mesh.
    if (order := mesh.mesh.flatten().tolist()) != sorted(order):
        raise ValueError(
            f"The mesh's ranks are {mesh.mesh.tolist()}, which don't ascend. Order its dimensions "
            f"from the outermost to the innermost, as {example} does."
        )
