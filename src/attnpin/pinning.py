"""`pin` and `unpin`."""

import os
from collections.abc import Sequence
from typing import TypeVar

from torch import nn

from attnpin.compat.megatron import spec_of
from attnpin.dispatch.environment import PolicyLike, Resolved, resolve
from attnpin.distributed.pins import holds_transformers
from attnpin.distributed.wrappers import unwrap
from attnpin.invariance.state import Pin, pins_in
from attnpin.parity.lock import enforce_lock, locked_policy
from attnpin.records.marks import PIN_MARK

Model = TypeVar("Model", bound=nn.Module)


def pin(
    model: Model, policy: PolicyLike = None, *, lock: str | os.PathLike[str] | None = None
) -> Model:
    """Route a model's attention through `attnpin.attention`, in place.

    With an invariant policy the rest of the forward pass becomes invariant too, and a transformers
    model's missing `position_ids` are derived from the attention mask. Parameters and checkpoints
    don't change. Pinning again replaces the policy. If this raises, the model is as it was.

    Args:
        model: a transformers model, Megatron's `GPTModel` from `invariant_spec`, or any module
            whose attention is `attnpin.Attention` or torch's `scaled_dot_product_attention`.
            Bare, or wrapped by PEFT, DDP or FSDP.
        policy: a `Policy` or a backend's name. The environment is read now.
        lock: a lock file that the pinned model must match, and whose policy is the default.
    """
    root = unwrap(model)
    if lock is not None:
        locked = locked_policy(lock)
        policy = locked if policy is None else policy
    resolved, earlier = resolve(policy), pins_in(root)
    new = _pin_over([*_sharing_with(root, earlier, resolved), root], resolved)
    new.check()
    for old in earlier:
        old.remove()
    try:
        new.install()
        if lock is not None:
            enforce_lock(model, lock)
    except BaseException:
        new.remove()
        for old in earlier:
            _pin_over(old.roots, old.policy).install()
        raise
    return model


def unpin(model: Model) -> Model:
    """Undo `pin`, in place. Layers that another pinned model shares stay pinned."""
    root = unwrap(model)
    for old in pins_in(root):
        inside = set(root.modules())
        kept = [x for x in old.roots if x not in inside and root not in set(x.modules())]
        old.remove()
        if kept:
            _pin_over(kept, old.policy).install()
    return model


def _pin_over(roots: Sequence[nn.Module], policy: Resolved) -> Pin:
    for module in (module for root in roots for module in root.modules()):
        if (kind := getattr(spec_of(module), PIN_MARK, None)) is not None:
            return kind(roots, policy)
    if not any(map(holds_transformers, roots)):
        return Pin(roots, policy)
    from attnpin.hf.state import ModelPin

    return ModelPin(roots, policy)


def _sharing_with(root: nn.Module, earlier: list[Pin], policy: Resolved) -> list[nn.Module]:
    """The pinned models that have layers in common with `root`, and must stay pinned."""
    inside = set(root.modules())
    others = [(old, other) for old in earlier for other in old.roots if other not in inside]
    for old, other in others:
        if old.policy != policy:
            raise old.error(
                f"This {type(root).__name__} shares layers with a {type(other).__name__} that is "
                f"pinned to {old.policy.policy}, and a layer can have one policy. Give both the "
                "same, or unpin that model first."
            )
    return [other for _, other in others]
