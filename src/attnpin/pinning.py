"""`pin` and `unpin`."""

import os
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from attnpin.dispatch.environment import PolicyLike, resolve
from attnpin.distributed.wrappers import unwrap
from attnpin.hf.refusals import check_attention, check_invariance
from attnpin.hf.state import Pin, pins_in
from attnpin.parity.lock import enforce_lock, locked_policy

Model = TypeVar("Model", bound=nn.Module)


def pin(
    model: Model, policy: PolicyLike = None, *, lock: str | os.PathLike[str] | None = None
) -> Model:
    """Route a transformers model's attention through `attnpin.attention`, in place.

    With an invariant policy the rest of the forward pass becomes invariant too, and missing
    `position_ids` are derived from the attention mask. Parameters and checkpoints don't change.
    Pinning again replaces the policy. If this raises, the model is as it was.

    Args:
        model: the model, bare or wrapped by PEFT, DDP or FSDP.
        policy: a `Policy` or a backend's name. The environment is read now.
        lock: a lock file that the pinned model must match, and whose policy is the default.
    """
    root = unwrap(model)
    if not any(isinstance(module, PreTrainedModel) for module in root.modules()):
        raise TypeError(
            f"model is a {type(root).__name__}, which holds no transformers model. "
            "In a model of your own, use attnpin.Attention(policy)."
        )
    if lock is not None:
        locked = locked_policy(lock)
        policy = locked if policy is None else policy
    resolved = resolve(policy)
    check_attention(root, resolved.invariant)
    if resolved.invariant:
        check_invariance(root)
    earlier = [(old.root, old.policy) for old in pins_in(root)]
    unpin(root)
    try:
        Pin(root, resolved).install()
        if lock is not None:
            enforce_lock(model, lock)
    except BaseException:
        unpin(root)
        for old_root, old_policy in earlier:
            Pin(old_root, old_policy).install()
        raise
    return model


def unpin(model: Model) -> Model:
    """Undo `pin`, in place. A model that isn't pinned is left alone."""
    for old in pins_in(model):
        old.remove()
    return model
