"""What `attnpin.pin` does to a `GPTModel` that was built from `invariant_spec`."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from attnpin.compat.megatron import class_name, spec_of
from attnpin.integrations.megatron.layers import attention, experts, products, vocabulary
from attnpin.integrations.megatron.layers.stand_in import StandIn
from attnpin.integrations.megatron.settings import check_config, check_model
from attnpin.invariance.forwards import Forward, forward_of
from attnpin.invariance.refusals import describe
from attnpin.invariance.state import Entry, Pin
from attnpin.records.marks import PIN_MARK, SOURCE_MARK

_REPLACED: dict[str | None, type[StandIn]] = {
    "VocabParallelEmbedding": vocabulary.Embedding,
    "RotaryEmbedding": attention.Frequencies,
    "SelfAttention": attention.SelfAttention,
    "ColumnParallelLinear": products.Column,
    "RowParallelLinear": products.Row,
    "MLP": experts.MLP,
    "TopKRouter": experts.Router,
    "MoELayer": experts.Mixture,
}
# Their own code runs, under the guard.
_KEPT = (
    "DistributedDataParallel",
    "Float16Module",
    "LanguageModelEmbedding",
    "TransformerBlock",
    "TransformerLayer",
    "SequentialMLP",
    "IdentityOp",
    "IdentityFuncOp",
)


def is_from_spec(module: nn.Module) -> bool:
    return hasattr(spec_of(module), PIN_MARK)


def model_in(wrapper: Any) -> Any:
    """The `GPTModel` that is, or is inside, `wrapper`."""
    modules = wrapper.modules() if isinstance(wrapper, nn.Module) else ()
    found = next((module for module in modules if spec_of(module) is not None), None)
    if found is None:
        raise TypeError(f"model is a {type(wrapper).__name__}; it must be Megatron's GPTModel.")
    return found


def real_vocabulary(model: Any) -> int:
    return getattr(spec_of(model), "vocab_size", None) or model.vocab_size


class MegatronPin(Pin):
    def check(self) -> None:
        if not self.policy.invariant:
            raise self.error(
                "A model from invariant_spec needs Policy(invariant=True). To choose attention's "
                "backend alone, build it from pinned_spec."
            )
        super().check()
        for model in self._models():
            check_config(model.config)
            check_model(model, spec_of(model).vocab_size)

    def check_scripts(self, name: str, module: nn.Module) -> None:
        """Megatron's own layers call no TorchScript, and a search reads most of its code."""
        if class_name(type(module)) is None:
            super().check_scripts(name, module)

    def forward_for(self, module: nn.Module, name: str) -> Forward | None:
        if is_from_spec(module):
            return ModelEntry(module, name, self)
        if type(module) is attention.Core:
            return attention.Attend(module, name)
        kind = class_name(type(module))
        replaced = any(class_name(base) in _REPLACED for base in type(module).__mro__)
        if not replaced and kind not in (*_KEPT, None):
            raise self.error(
                f"{describe(name, module)} is a layer that attnpin can't make invariant. Keep the "
                "one that invariant_spec gives."
            )
        if not replaced or forward_of(module) is not None:  # then something wraps our stand-in
            return super().forward_for(module, name)
        if kind not in _REPLACED or "forward" in vars(module):
            raise self.error(
                f"{describe(name, module)} changes one of Megatron's layers, whose code a pin "
                "replaces. Wrap the layer in a module that calls it."
            )
        for model in self._models():
            head = model._modules.get("output_layer")
            if module is head:
                return vocabulary.Head(module, name, real_vocabulary(model))
            if head is not None and module in head.modules():
                raise self.error(f"{describe(name, module)} is a wrapped head. Leave it bare.")
        return _REPLACED[kind](module, name)

    def _models(self) -> Iterator[Any]:
        if is_from_spec(self.root) and not self.others:
            yield self.root  # without a walk for each of its layers
        else:
            yield from (module for _, module in self.named_modules() if is_from_spec(module))


class ModelEntry(Entry):
    def take_over(self) -> None:
        vars(self.module).update(_ADDED)

    def hand_back(self) -> None:
        for name in _ADDED:
            vars(self.module).pop(name, None)

    def catch_up(self) -> None:
        super().catch_up()
        rotary: Any = self.module.rotary_pos_emb
        # It is no buffer, so it hasn't moved with the weights.
        weight = next(self.module.parameters(), rotary.inv_freq)
        rotary.inv_freq = rotary.inv_freq.to(weight.device)


def _source(parts: list[nn.Module]) -> Any:
    from attnpin.integrations.megatron.sending import MegatronSource  # which needs transformers

    return MegatronSource(parts)


_ADDED = {"compute_language_model_loss": vocabulary.each_loss, SOURCE_MARK: _source}
