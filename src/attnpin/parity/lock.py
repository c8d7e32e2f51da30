"""Record how a pinned model computes, and compare another with that record."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from attnpin.distributed.fsdp import reshard
from attnpin.distributed.modes import evaluating
from attnpin.distributed.wrappers import unwrap, without_ddp
from attnpin.engine.setup import flatten, setup_of, shortened, transformers_model
from attnpin.parity import lock_file
from attnpin.parity.digests import buffers_of
from attnpin.parity.lock_file import Lock, PathLike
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
    """Record a pinned model's policy, kernels, versions, settings and buffers in a JSON file.

    `pin(model, lock=path)` and `attnpin lock --check` compare another model with it. A fingerprint
    covers the weights as they are now. If they are sharded, call this on every rank.
    """
    lock_file.destination(path)
    lock_file.write(lock_of(model), path)


def locked_policy(path: PathLike) -> Policy:
    return lock_file.read(path).policy


def enforce_lock(model: nn.Module, path: PathLike) -> None:
    locked = lock_file.read(path)
    found = differences(locked, lock_of(model, version=locked.version))
    if any(difference.matters for difference in found):
        raise InvarianceError(describe(found, locked, path))


def lock_of(
    model: nn.Module, name: str | None = None, version: int = lock_file.FORMAT_VERSION
) -> Lock:
    subject = _subject(model)
    setup = setup_of(model)
    name = name or subject.name_or_path or None
    if name is not None and os.path.isdir(folder := os.path.expanduser(name)):
        name = str(Path(folder).absolute())  # to be found from any other folder
    made = Lock(name, probe_sha256=_fingerprint(model, subject, version), **setup)
    made = made if version > 2 else made._replace(kernels=None)
    return (
        made._replace(settings=None) if version == 1 else made._replace(buffers=buffers_of(model))
    )


def differences(locked: Lock, found: Lock) -> list[Difference]:
    before, now = flatten(locked.as_json()), flatten(found.as_json())
    pairs = (Difference(k, before.get(k, "absent"), now.get(k, "absent")) for k in before | now)
    return [pair for pair in pairs if pair.locked != pair.found]


def describe(found: list[Difference], locked: Lock, path: PathLike) -> str:
    lines = []
    for difference in found:
        field, before, now = difference
        aside = "" if difference.matters else " (which by itself is fine)"
        lines.append(f"  {field}: {before} in the lock, {now} here{aside}")
    lines = [f"This model doesn't match the lock file {path}:", *shortened(lines)]
    fields = [difference.field for difference in found if difference.matters]
    if fields == ["probe_sha256"]:
        causes = "the weights, adapters or config differ, or torch rounds differently here"
        threads = "" if locked.policy.invariant else ". Without invariant=True, threads count too"
        lines.append(f"The setup is the same but the fingerprint isn't: {causes}{threads}.")
    elif all(field == "probe_sha256" or field.startswith("buffers.") for field in fields):
        lines.append(
            "A buffer such as inv_freq is computed as the model is built. It can differ with the "
            "processor and ATEN_CPU_CAPABILITY, and model.to(dtype) rounds it."
        )
    lines.append("Bring the two into line, or write the lock file again if the change is meant.")
    return "\n".join(lines)


def _subject(model: nn.Module) -> Any:
    subject = transformers_model(unwrap(model))
    if subject is None:
        raise ValueError(
            f"model is a {type(model).__name__}, which holds no transformers model, so a lock file "
            "has no input to run it on. Use attnpin.check_ranks(model, weights=True) instead."
        )
    if subject.main_input_name != "input_ids" or getattr(subject.config, "is_encoder_decoder", 0):
        raise ValueError(
            f"model is a {type(subject).__name__}; a lock file needs a text decoder or encoder."
        )
    return subject


def _fingerprint(model: nn.Module, subject: Any, version: int) -> str:
    """The digest of the model's output for one fixed sequence, which uses no random generator."""
    from attnpin.hf.language import without_router_loss
    from attnpin.hf.precision import float32_head

    config, device = subject.config.get_text_config(), subject.device
    # Half, because some encoders keep their first positions for padding.
    room = (getattr(config, "max_position_embeddings", None) or 2 * _PROBE_LENGTH) // 2
    counts_S = torch.arange(1, max(min(_PROBE_LENGTH, room), 1) + 1, device=device)
    ids_1S = (counts_S * _PROBE_STRIDE % config.vocab_size)[None]
    # A router's loss would be the first output, and in version 1 it was.
    keywords = without_router_loss(subject) if version > 1 else {}
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.no_grad(), evaluating(model), no_autocast, float32_head(subject):
        output = without_ddp(model)(input_ids=ids_1S, **keywords)
    reshard(model)
    values = output[0].float().cpu().contiguous()
    if values.isnan().any():
        raise ValueError(
            f"This {type(subject).__name__} gives NaNs, which would match any other broken model. "
            "Check its weights, or use a wider dtype."
        )
    return hashlib.sha256(values.numpy().astype("<f4", copy=False).data).hexdigest()
