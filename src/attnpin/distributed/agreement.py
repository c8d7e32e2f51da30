"""Ranks that disagree get an error, before a collective can hang or mix up their batches."""

import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed, nn

if TYPE_CHECKING:
    from attnpin.distributed.mesh import Ranks

_SAME_BATCH = (
    'Ranks that differ only along "tp", "cp" or "ep" must make the same calls with the same '
    'arguments. Deal out the data by mesh.get_local_rank("dp"), and not by the global rank.'
)


def check_same_call(model: nn.Module, function: str, /, **arguments: Any) -> None:
    """Raise on every rank unless a replica's ranks agree. Does nothing if it has only one."""
    if (ranks := _ranks_of(model)) is not None:
        check_same(ranks, {"the function called": function, **arguments}, _SAME_BATCH)


def from_first_rank(model: nn.Module, x: Tensor) -> Tensor:
    """The `x` of the replica's first rank: for random numbers that its ranks must share."""
    ranks = _ranks_of(model)
    if ranks is None or ranks.replica is None:
        return x
    shared = x.to(ranks.device, copy=True)
    ranks.replica.broadcast(shared)
    return shared.to(x.device)


def check_same(
    ranks: "Ranks", values: dict[str, Any], remedy: str, problem: str | None = None
) -> None:
    """A `problem` that any rank has found counts as a disagreement."""
    if ranks.replica is None:
        return
    mine = {name: _described(value) for name, value in sorted(values.items()) if value is not None}
    digest = int(_digest(repr(mine).encode()), 16)
    digests = ranks.replica.collect(-1 if problem else digest, ranks.device)
    odd = len(set(digests)) > 1 or -1 in digests
    # The other replicas would wait for this one in FSDP2's next collective.
    odd_replicas = [int(odd)] if ranks.dp is None else ranks.dp.collect(odd, ranks.device)
    if odd:
        everyone: list[Any] = [None] * ranks.replica.size
        group = ranks.replica.process_group
        distributed.all_gather_object(
            everyone, (distributed.get_rank(), mine, problem), group=group
        )
        lines = list(dict.fromkeys(f"  {found}" for _, _, found in everyone if found))
        lines = lines or _differences({rank: report for rank, report, _ in everyone})
        raise ValueError("\n".join(["The ranks disagree.", *lines, remedy]))
    if any(odd_replicas):
        raise ValueError(f'The ranks of "dp" replica {odd_replicas.index(1)} disagree. {remedy}')


def _ranks_of(model: nn.Module) -> "Ranks | None":
    if not (isinstance(model, nn.Module) and distributed.is_available()):
        return None
    if not distributed.is_initialized():
        return None
    from attnpin.distributed.mesh import ranks_of  # a build of torch may have no collectives

    return ranks_of(model)


def _differences(reports: dict[int, dict[str, str]]) -> list[str]:
    lines = []
    for name in dict.fromkeys(name for report in reports.values() for name in report):
        holders: dict[str, list[int]] = {}
        for rank, report in reports.items():
            holders.setdefault(report.get(name, "None"), []).append(rank)
        if len(holders) > 1:
            found = (f"{v} on rank {', '.join(map(str, r))}" for v, r in holders.items())
            lines.append(f"  {name}: {'; '.join(found)}")
    return lines[:8]


def _described(value: Any) -> str:
    """Equal for equal arguments. An object that isn't plain data counts only by its type."""
    if isinstance(value, Tensor) and not value.is_meta and not hasattr(value, "to_local"):
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        dtype = str(value.dtype).removeprefix("torch.")
        return f"{dtype}{list(value.shape)} with digest {_digest(flat.view(torch.uint8).numpy())}"
    if hasattr(value, "tolist") and not isinstance(value, Tensor):  # NumPy's
        value = value.tolist()
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, (list, tuple)):
        text = f"[{', '.join(map(_described, value))}]"
        return text if len(text) < 80 else f"a list with digest {_digest(text.encode())}"
    plain = isinstance(value, (bool, int, float, str, range, slice, torch.dtype, type(None)))
    return repr(value) if plain else f"a {type(value).__name__}"


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:15]  # fits in an int64
