"""What an engine compares with its trainer before it takes an update.

The proof that follows the update is short, so it reaches neither every expert nor a late position.
"""

import re
from typing import Any

import torch

from attnpin.distributed import checksums
from attnpin.distributed.groups import Group, summed
from attnpin.engine.manifest import Manifest, dtype_named
from attnpin.engine.receiving import Weights, some
from attnpin.engine.setup import flatten, shortened

# These reach a pass only through buffers, which are sent, or through what any token would show.
_HARMLESS = re.compile(
    r"(.*\.)?(rope_(theta|type)|type|factor|(low|high)_freq_factor|beta_(fast|slow))|"
    r"max_position_embeddings|.*_version(?<!numerics_version)"
)

_SEND_ALL = "Leave out adapters_only this once, or already_loaded."


def differences(trainers: dict[str, Any], engines: dict[str, Any]) -> dict[str, str]:
    """A line for each. A setting that only one side has means nothing to the model."""
    theirs, ours = flatten(trainers), flatten(engines)
    names = [name for name in theirs if ours.get(name, theirs[name]) != theirs[name]]
    return {k: f"  {k}: {theirs[k]} in the trainer, {ours[k]} in the engine" for k in names}


def check_setup(found: dict[str, str]) -> None:
    if lines := [line for name, line in found.items() if not _HARMLESS.fullmatch(name)]:
        remedy = "Give both the same config, device and backend. Nothing was updated."
        raise ValueError(
            "\n".join(["The engine isn't the trainer's model:", *shortened(lines), remedy])
        )


def check_unsent(manifest: Manifest, held: Weights, new: Weights, group: Group | None) -> None:
    """That the engine has the weights which an update of adapters leaves out."""
    firsts = {name: new.first_names[id(new.tensors[name])] for name in manifest.unsent}
    missing = [
        name
        for name, first in firsts.items()
        if held.dummy or first in held.awaited or not held.holds_as(name, new)
    ]
    if missing:
        raise ValueError(f"The engine lacks {some(missing)}. {_SEND_ALL}")
    dtypes = {name: dtype_named(manifest.parameters[name][0]) for name in firsts}
    known = {name: held.checksums.setdefault(first, {}) for name, first in firsts.items()}
    unknown = [name for name in firsts if dtypes[name] not in known[name]]
    totals = [_checksum(held, name, dtypes[name], group) for name in unknown]
    for name, total in zip(unknown, checksums.read(totals), strict=True):
        known[name][dtypes[name]] = total
    gaps = {name: known[name][dtypes[name]] - total for name, total in manifest.unsent.items()}
    if changed := [name for name, gap in gaps.items() if gap % 256 ** dtypes[name].itemsize]:
        raise ValueError(
            f"The trainer's {some(changed)} differ from the engine's, as after PiSSA or a merge. "
            f"{_SEND_ALL}"
        )


def _checksum(held: Weights, name: str, dtype: torch.dtype, group: Group | None) -> torch.Tensor:
    total = checksums.own_checksum(held.tensors[name].to(dtype))
    return summed(total, [group]) if group is not None and name in held.parts else total
