"""Find a model's pin through the wrappers that training adds."""

from torch import nn

from attnpin.dispatch.environment import Resolved
from attnpin.distributed.wrappers import unwrap
from attnpin.invariance.forwards import forward_of
from attnpin.invariance.state import Entry, Pin


def pin_of(model: nn.Module) -> Pin | None:
    """None unless the whole of `model` is pinned."""
    forward = forward_of(unwrap(model))
    return forward.pin if isinstance(forward, Entry) else None


def policy_of(model: nn.Module) -> Resolved | None:
    """The policy that `model` is pinned to, with the environment folded in. None if unpinned."""
    pin = pin_of(model)
    return None if pin is None else pin.policy


def holds_transformers(model: nn.Module) -> bool:
    """Without importing transformers, which may not be installed."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return any(
        kind.__name__ == "PreTrainedModel" and kind.__module__.startswith("transformers.")
        for kind in kinds
    )
