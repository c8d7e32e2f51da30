"""LoRA in the engine is PEFT's own layers, unmerged, since merging would change the bits."""

import json
from typing import Any

from torch import nn

Configs = dict[str, dict[str, Any]]  # by adapter name, as JSON
# These say how an adapter was made or stored, and nothing of what it computes.
_BOOKKEEPING = {
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "init_lora_weights",
    "lora_dropout",
    "peft_version",
    "revision",
    "task_type",
}


def active_configs(root: nn.Module) -> Configs:
    """Those of the adapters that a pass through `root` applies."""
    configs = getattr(root, "peft_config", None)
    if not configs:
        return {}
    from peft import LoraConfig
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [module for module in root.modules() if isinstance(module, BaseTunerLayer)]
    if any(layer.merged or layer.disable_adapters for layer in layers):
        raise ValueError(
            "The model's adapters are merged or disabled. Unmerge and enable them, or send the "
            "model that merge_and_unload() returns."
        )
    active = {name: configs[name] for layer in layers for name in layer.active_adapters}
    for name, config in active.items():
        if not isinstance(config, LoraConfig) or config.alora_invocation_tokens:
            raise ValueError(
                f"The adapter {name!r} is not plain LoRA, which is all that the engine applies. "
                "Sample with attnpin.rollout."
            )
    return {name: _as_json(config) for name, config in active.items()}


def arithmetic(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _BOOKKEEPING}


def are_alike(first: Configs, second: Configs) -> bool:
    return list(first) == list(second) and all(
        arithmetic(first[name]) == arithmetic(second[name]) for name in first
    )


def replace(root: nn.Module, tuner: Any, configs: Configs) -> Any:
    """Give `root` empty adapters in place of `tuner`'s. Returns what can remove them again."""
    if tuner is not None:
        _remove(root, tuner)
    if not configs:
        return None
    from peft import LoraConfig, LoraModel

    tuner = None
    for name, settings in configs.items():
        # Other ways to initialise one, such as PiSSA, would change the base weights too.
        config = LoraConfig.from_peft_type(**settings | {"init_lora_weights": True})
        if tuner is None:
            tuner = LoraModel(root, {name: config}, name)
        else:
            tuner.peft_config[name] = config
            tuner.inject_adapter(root, name)
    tuner.set_adapter(list(configs))
    root.requires_grad_(False).eval()
    return tuner


def load(root: nn.Module, path: str) -> tuple[Any, Configs]:
    from peft import PeftModel

    tuner = PeftModel.from_pretrained(root, path).base_model
    configs = active_configs(root.eval())
    if not configs:
        raise ValueError(f"{path} is not a LoRA adapter, which is all that the engine applies.")
    return tuner, configs


def _remove(root: nn.Module, tuner: Any) -> None:
    from peft.utils import AuxiliaryTrainingWrapper

    for name, module in list(root.named_modules()):
        if isinstance(module, AuxiliaryTrainingWrapper):  # unloading would keep the adapter's copy
            root.set_submodule(name, module.original_module)
    tuner.unload()
    vars(root).pop("peft_config", None)


def _as_json(config: Any) -> dict[str, Any]:
    return json.loads(json.dumps(config.to_dict(), default=sorted))
