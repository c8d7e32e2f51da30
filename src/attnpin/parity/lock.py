"""Record how a pinned model computes, and compare another with that record."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from attnpin.parity import lock_file
from attnpin.parity.lock_file import Lock, PathLike
from attnpin.parity.setup import flatten, setup_of
from attnpin.records.errors import InvarianceError
from attnpin.records.policy import Policy

# Part of the format. Long enough to cross a tile of keys in every kernel.
_PROBE_LENGTH = 136
_PROBE_STRIDE = 7919


class Difference(NamedTuple):
    field: str
    locked: str
    found: str

    @property
    def matters(self) -> bool:
        return self.field != "model"


def write_lock(model: nn.Module, path: PathLike) -> None:
    """Record a pinned model's policy, kernels, versions and a probe's digest in a JSON file.

    `pin(model, lock=path)` and `attnpin lock --check` compare another model with it. The digest
    covers the weights as they are now. If they are sharded, call this on every rank.
    """
    lock_file.destination(path)
    lock_file.write(lock_of(model), path)


def locked_policy(path: PathLike) -> Policy:
    return lock_file.read(path).policy


def enforce_lock(model: nn.Module, path: PathLike) -> None:
    locked = lock_file.read(path)
    found = differences(locked, lock_of(model))
    if any(difference.matters for difference in found):
        raise InvarianceError(describe(found, locked, path))


def lock_of(model: nn.Module, name: str | None = None) -> Lock:
    setup = setup_of(model)
    subject = _transformers_model(model)
    name = name or subject.name_or_path or None
    if name is not None and Path(name).expanduser().is_dir():
        name = str(Path(name).expanduser().absolute())  # to be found from any other folder
    return Lock(model=name, probe_sha256=_probe(model, subject), **setup)


def differences(locked: Lock, found: Lock) -> list[Difference]:
    before, now = flatten(locked.as_json()), flatten(found.as_json())
    return [Difference(key, before[key], now[key]) for key in before if before[key] != now[key]]


def describe(found: list[Difference], locked: Lock, path: PathLike) -> str:
    lines = [f"This model doesn't match the lock file {path}:"]
    for difference in found:
        field, before, now = difference
        aside = "" if difference.matters else " (which by itself is fine)"
        lines.append(f"  {field}: {before} in the lock, {now} here{aside}")
    if [difference.field for difference in found if difference.matters] == ["probe_sha256"]:
        causes = "the weights, adapters or config differ, or torch rounds differently here"
        threads = "" if locked.policy.invariant else ". Without invariant=True, threads count too"
        lines.append(f"The setup is the same but the probe's output isn't: {causes}{threads}.")
    lines.append("Bring the two into line, or write the lock file again if the change is meant.")
    return "\n".join(lines)


def _transformers_model(model: nn.Module) -> Any:
    from transformers import PreTrainedModel

    subject: Any = next(m for m in model.modules() if isinstance(m, PreTrainedModel))
    if subject.main_input_name != "input_ids" or getattr(subject.config, "is_encoder_decoder", 0):
        raise ValueError(
            f"model is a {type(subject).__name__}; a lock file needs a text decoder or encoder."
        )
    return subject


def _probe(model: nn.Module, subject: Any) -> str:
    """The digest of the model's output for one fixed sequence, which uses no random generator."""
    from attnpin.distributed.wrappers import evaluating, reshard, without_ddp

    config, device = subject.config.get_text_config(), subject.device
    # Half, because some encoders keep their first positions for padding.
    room = (getattr(config, "max_position_embeddings", None) or 2 * _PROBE_LENGTH) // 2
    counts_S = torch.arange(1, max(min(_PROBE_LENGTH, room), 1) + 1, device=device)
    with torch.no_grad(), evaluating(model), torch.autocast(device.type, enabled=False):
        output = without_ddp(model)(input_ids=(counts_S * _PROBE_STRIDE % config.vocab_size)[None])
    reshard(model)
    values = output[0].float().cpu().contiguous()
    if values.isnan().any():
        raise ValueError(
            f"This {type(subject).__name__} gives NaNs, which would match any other broken model. "
            "Check its weights, or use a wider dtype."
        )
    return hashlib.sha256(values.numpy().astype("<f4", copy=False).data).hexdigest()
