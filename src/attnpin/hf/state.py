"""What a pinned module carries if it is a transformers model, or holds one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import PreTrainedModel

from attnpin.compat import transformers as internals
from attnpin.dispatch.api import explain
from attnpin.dispatch.environment import Resolved
from attnpin.distributed.fsdp import compute_device
from attnpin.distributed.pins import policy_of
from attnpin.distributed.wrappers import unwrap
from attnpin.hf import attention, experts, fusion, layers, mixers
from attnpin.hf.audits import Audit
from attnpin.hf.configs import PrivateConfigs
from attnpin.hf.entries import ModelEntry
from attnpin.hf.refusals import check_attention, check_settings
from attnpin.hf.traits import check_mixers, is_mixer
from attnpin.invariance import leaves
from attnpin.invariance.forwards import Forward, forward_of
from attnpin.invariance.settled import Settled, settled
from attnpin.invariance.state import Pin
from attnpin.records.errors import BackendError, InvarianceError


class ModelPin(Pin):
    configs: PrivateConfigs
    settled: Settled | None = None  # the model as the last `refresh` left it

    def __init__(self, roots: Sequence[nn.Module], policy: Resolved) -> None:
        super().__init__(roots, policy)
        self.name = attention.register(policy)
        self.audits: WeakKeyDictionary[Any, Audit] = WeakKeyDictionary()  # by cache or engine
        self.kept: dict[nn.Module, Any] = {}  # each model's cache and graphs, between rollouts

    def __getstate__(self) -> dict[str, Any]:
        passing = ("audits", "kept", "settled")
        return {key: value for key, value in vars(self).items() if key not in passing}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, audits=WeakKeyDictionary(), kept={})
        # This may be another process.
        attention.register(self.policy)
        experts.register()

    def check(self) -> None:
        theirs = self._of_transformers()
        named = [x for x in self.named_modules() if x[1] in theirs and not is_mixer(x[1])]
        check_attention(named, self.policy.invariant)
        super().check()
        for name, module in self.named_modules() if self.policy.invariant else ():
            if isinstance(module, PreTrainedModel):
                check_mixers(name, module)

    def check_invariance(self) -> None:
        super().check_invariance()
        for name, module in self.named_modules():
            check_settings(name, module)

    def install(self) -> None:
        for_experts = experts.register() if self.policy.invariant else None
        self.configs = PrivateConfigs(nn.ModuleList(self.roots), self.name, for_experts)
        self.configs.install(nn.ModuleList(self.roots))
        super().install()

    def remove(self) -> None:
        super().remove()
        self.kept.clear()
        self.settled = None
        if "configs" in vars(self):
            self.configs.remove(nn.ModuleList(self.roots))

    def refresh(self) -> bool:
        if (before := self.settled) is not None and before.holds():
            return False
        changed = super().refresh()
        for _, module in self.named_modules() if changed else ():
            entry = forward_of(module)
            if isinstance(entry, ModelEntry) and isinstance(module, PreTrainedModel):
                entry.examine()
        self.settled = settled(nn.ModuleList(self.roots))
        return changed

    def forward_for(self, module: nn.Module, name: str) -> Forward | None:
        if isinstance(module, PreTrainedModel):
            return ModelEntry(module, name, self)
        if type(module).forward is nn.Module.forward or not self._is_inside_a_model(module, name):
            return super().forward_for(module, name)
        if isinstance(module, nn.MultiheadAttention):  # as in SigLIP's pooling head
            forward: Any = super().forward_for(module, name)
            forward.weights_are_unused = True
            return forward
        special = layers.forward_for(module, name, self.policy.invariant)
        if special is not None or not self.policy.invariant:
            return special
        known = mixers.forward_for(module, name) or fusion.forward_for(module, name)
        return known or leaves.forward_for(module, name)

    def hides_attention(self) -> bool:
        return True

    @contextmanager
    def suspended(self) -> Iterator[None]:
        with super().suspended(), self.configs.eager():
            yield

    def check_in_force(self, model: Any) -> None:
        found = internals.attention_name(model.config)
        if found != self.name:
            raise self.error(
                f"This {type(model).__name__} is pinned, but its attn_implementation has since "
                f"been set to {found!r}. Call attnpin.unpin(model) to use that, or attnpin.pin "
                "again."
            )
        if (
            self.policy.invariant
            and (found := internals.experts_name(model.config)) != experts.NAME
        ):
            raise InvarianceError(
                f"This {type(model).__name__} is pinned, but its experts_implementation has since "
                f"been set to {found!r}, which is not invariant. Call attnpin.unpin(model) to use "
                "that, or attnpin.pin again."
            )

    def _is_inside_a_model(self, module: nn.Module, name: str) -> bool:
        for root in self.roots:
            path = list(accumulate(name.split("."), _child, initial=root)) if name else [root]
            if path[-1] is module:
                return any(isinstance(each, PreTrainedModel) for each in path)
        return False

    def _of_transformers(self) -> set[nn.Module]:
        return {m for name, m in self.named_modules() if self._is_inside_a_model(m, name)}


def _child(parent: Any, key: str) -> Any:
    return None if parent is None else parent._modules.get(key)


def backend_of(model: nn.Module, dtype: torch.dtype | None = None, config: Any = None) -> str:
    """The backend that a pinned model trains with, in its own dtype or this one. Runs no pass.

    Another trainer's model needs a dtype, and the config of the transformers model that it equals.
    """
    policy, root = policy_of(model), unwrap(model)
    if policy is None:
        raise ValueError(f"This {type(root).__name__} is not pinned. Call attnpin.pin first.")
    if config is None:
        inner = next(module for module in root.modules() if isinstance(module, PreTrainedModel))
        config, dtype = inner.config.get_text_config(), dtype or inner.dtype
    if getattr(config, "is_heterogeneous", False):  # as Gemma 4's is
        config = config.per_layer_config[0]
    heads = config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    width = width or config.hidden_size // heads
    like: dict[str, Any] = {"dtype": dtype, "device": compute_device(model)}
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
