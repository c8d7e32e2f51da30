"""verl saves a file for each rank, and loads only as many ranks' files as it has ranks."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


@contextmanager
def for_mesh(checkpoint: str, mesh: DeviceMesh) -> Iterator[str]:
    """A folder with this rank's files: the checkpoint itself, unless it needs sharding anew."""
    saved = json.loads(Path(checkpoint, "fsdp_config.json").read_text())["world_size"]
    if saved == mesh.size():
        yield checkpoint
        return
    with tempfile.TemporaryDirectory(prefix="attnpin-") as folder:
        for kind in ("model", "optim", "extra_state"):
            old = [Path(checkpoint, _name(kind, saved, rank)) for rank in range(saved)]
            new = Path(folder, _name(kind, mesh.size(), distributed.get_rank()))
            if not old[0].exists():
                continue
            if kind == "extra_state":
                shutil.copy(old[0], new)
            else:  # verl's own files, which it unpickles too
                states = [torch.load(x, "cpu", weights_only=False, mmap=True) for x in old]
                torch.save(_resharded(states, mesh), new)
        yield folder


def _name(kind: str, ranks: int, rank: int) -> str:
    return f"{kind}_world_size_{ranks}_rank_{rank}.pt"


def _resharded(states: list[Any], mesh: DeviceMesh) -> Any:
    """From what each of the old ranks held in one place."""
    first = states[0]
    if isinstance(first, dict):
        return {key: _resharded([state[key] for state in states], mesh) for key in first}
    if not isinstance(first, DTensor):
        return first
    whole = torch.cat([x.to_local() for x in states[: first.device_mesh.shape[-1]]])
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    return distribute_tensor(whole, mesh, placements, src_data_rank=None).cpu()
