"""What a pinned model carries, and how to find it through the wrappers that training adds."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import PreTrainedModel

from attnpin.dispatch.api import explain
from attnpin.dispatch.environment import Resolved
from attnpin.distributed.wrappers import unwrap
from attnpin.hf import attention, experts, mixers
from attnpin.hf.configs import PrivateConfigs
from attnpin.hf.entries import Audit, Entry
from attnpin.hf.refusals import check_invariance
from attnpin.invariance.forwards import Guard, forward_of
from attnpin.invariance.leaves import forward_for
from attnpin.invariance.refusals import describe
from attnpin.records.errors import BackendError, InvarianceError


class Pin:
    def __init__(self, root: nn.Module, policy: Resolved) -> None:
        self.root = root
        self.policy = policy
        self.name = attention.register(policy)
        self.configs = PrivateConfigs(
            root, self.name, experts.register() if policy.invariant else None
        )
        self.audits: WeakKeyDictionary[Any, Audit] = WeakKeyDictionary()  # by cache

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "audits"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, audits=WeakKeyDictionary())
        # This may be another process.
        attention.register(self.policy)
        experts.register()

    def install(self) -> None:
        self.configs.install(self.root)
        for name, module in self.root.named_modules():
            if module is self.root or isinstance(module, PreTrainedModel):
                Entry(module, name, self).install()
        if self.policy.invariant:
            self.refresh()

    def remove(self) -> None:
        for module in self.root.modules():
            if (forward := forward_of(module)) is not None:
                forward.remove()
        self.configs.remove(self.root)

    def refresh(self) -> None:
        """Catch up with what was done to an invariant model since: adapters, sharding, hooks."""
        check_invariance(self.root)
        for name, module in self.root.named_modules():
            forward = forward_of(module)
            if forward is None and type(module).forward is nn.Module.forward:
                continue  # a container
            if forward is None or not (module._modules or forward.is_outermost()):
                forward = mixers.forward_for(module, name) or forward_for(module, name)
                forward.install()
            forward.label = describe(name, module)
            if isinstance(forward, Guard):
                forward.watch_recomputation()

    def check_in_force(self, module: nn.Module) -> None:
        config = getattr(module, "config", None)
        if not isinstance(module, PreTrainedModel) or config is None:
            return
        if config._attn_implementation_internal != self.name:
            raise (InvarianceError if self.policy.invariant else BackendError)(
                f"This {type(module).__name__} is pinned, but its attn_implementation has since "
                f"been set to {config._attn_implementation_internal!r}. Call attnpin.unpin(model) "
                "to use that, or attnpin.pin again."
            )
        if self.policy.invariant and config._experts_implementation_internal != experts.NAME:
            raise InvarianceError(
                f"This {type(module).__name__} is pinned, but its experts_implementation has since "
                f"been set to {config._experts_implementation_internal!r}, which is not invariant. "
                "Call attnpin.unpin(model) to use that, or attnpin.pin again."
            )


def pins_in(model: nn.Module) -> list[Pin]:
    forwards = map(forward_of, unwrap(model).modules())
    return list(dict.fromkeys(forward.pin for forward in forwards if isinstance(forward, Entry)))


def policy_of(model: nn.Module) -> Resolved | None:
    """The policy that `model` is pinned to, with the environment folded in. None if unpinned."""
    forward = forward_of(unwrap(model))
    return forward.pin.policy if isinstance(forward, Entry) else None


def backend_of(model: nn.Module, dtype: torch.dtype | None = None) -> str:
    """The backend that a pinned model trains with, in its own dtype or this one. Runs no pass."""
    policy, root = policy_of(model), unwrap(model)
    if policy is None:
        raise ValueError(f"This {type(root).__name__} is not pinned. Call attnpin.pin first.")
    inner = next(module for module in root.modules() if isinstance(module, PreTrainedModel))
    config = inner.config.get_text_config()
    heads = config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    width = width or config.hidden_size // heads
    like = {"dtype": dtype or inner.dtype, "device": inner.device}
    window = getattr(config, "sliding_window", None)
    has_sinks = any("sinks" in module._parameters for module in root.modules())
    with torch.inference_mode(False), torch.enable_grad():
        decision = explain(
            torch.zeros(1, 2, heads, width, **like, requires_grad=True),
            torch.zeros(1, 2, groups, width, **like),
            torch.zeros(1, 2, groups, getattr(config, "v_head_dim", None) or width, **like),
            causal=True,
            window_size=(window - 1, 0) if window else None,
            softcap=getattr(config, "attn_logit_softcapping", None),
            sinks=torch.zeros(heads, **like) if has_sinks else None,
            policy=policy,
        )
    if decision.backend is None:
        raise BackendError(
            f"No permitted backend can train this {type(root).__name__}.\n{decision}"
        )
    return decision.backend
