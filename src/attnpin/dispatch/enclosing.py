"""How an attention call learns that a pinned module is making it."""

from torch.overrides import TorchFunctionMode

from attnpin.compat.torch import function_modes_enabled, open_mode
from attnpin.dispatch.environment import PolicyLike, Resolved, resolve
from attnpin.records.errors import InvarianceError


class PinnedCode(TorchFunctionMode):
    """Open, on one thread, while a pinned module of the user's own runs."""

    def __init__(self, policy: Resolved) -> None:
        super().__init__()
        self.policy = policy
        self.attended = False

    def policy_for(self, given: PolicyLike) -> Resolved:
        """The pin's, unless the call names its own."""
        policy = self.policy if given is None else resolve(given)
        if self.policy.invariant and not policy.invariant:
            raise InvarianceError(
                f"A module pinned with invariant=True calls attention with {policy.policy}. "
                "Leave the call's policy out, or give it invariant=True."
            )
        return policy


def enclosing_pin() -> PinnedCode | None:
    return open_mode(PinnedCode) if function_modes_enabled() else None
