"""LoRA in the engine is PEFT's own layers, unmerged, since merging would change the bits."""

import json
import re
from typing import Any

from torch import nn

from attnpin.engine.manifest import plain_name, text_modules

Described = dict[str, dict[str, Any]]  # by adapter name, as JSON

# The first say how an adapter was made or stored. The rest choose layers, and size them, by names
# that may be the trainer's alone, so the layers themselves are listed instead.
_LEFT_OUT = re.compile(
    r"auto_mapping|base_model_name_or_path|inference_mode|init_lora_weights|lora_dropout|"
    r"peft_version|revision|task_type|(loftq|eva|corda|lora_ga)_config|"
    r"r|lora_alpha|use_rslora|\w+_pattern|target_\w+|exclude_modules|layers_to_transform|"
    r"modules_to_(save|tie)|trainable_token_indices"
)


def described(root: nn.Module) -> Described:
    """The adapters that a pass of text through `root` applies, as they are now."""
    configs = getattr(root, "peft_config", None)
    if not configs:
        return {}
    from peft.tuners.tuners_utils import BaseTunerLayer

    used = text_modules(root)
    named = [(plain_name(f"{k}.")[:-1], x) for k, x in root.named_modules() if x in used]
    layers = [module for _, module in named if isinstance(module, BaseTunerLayer)]
    if any(layer.merged or layer.disable_adapters for layer in layers):
        raise ValueError(
            "The model's adapters are merged or disabled. Unmerge and enable them, or send the "
            "model that merge_and_unload() returns."
        )
    active = dict.fromkeys(name for layer in layers for name in layer.active_adapters)
    found = {name: _one(name, configs[name], named) for name in active}
    return json.loads(json.dumps(found, default=sorted))


def _one(adapter: str, config: Any, named: list[tuple[str, Any]]) -> dict[str, Any]:
    from peft import LoraConfig
    from peft.tuners.lora import LoraLayer
    from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper

    if not isinstance(config, LoraConfig) or config.alora_invocation_tokens:
        raise ValueError(
            f"The adapter {adapter!r} is not plain LoRA, which is all that the engine applies. "
            "Sample with attnpin.rollout."
        )
    layers, saved, tokens = [], [], {}
    for name, module in named:
        if isinstance(module, LoraLayer) and adapter in module.r:
            stack = getattr(module, "parameter_name", None)
            layers.append([name, stack, module.r[adapter], module.scaling[adapter]])
        elif isinstance(module, ModulesToSaveWrapper) and adapter in module.modules_to_save:
            saved.append(name)
        elif isinstance(module, TrainableTokensWrapper):
            layer = module.token_adapter
            if adapter in layer.token_indices and not layer.tied_adapter:
                tokens[name] = layer.token_indices[adapter]
    options = {key: x for key, x in config.to_dict().items() if not _LEFT_OUT.fullmatch(key)}
    return {"options": options, "layers": layers, "saved": saved, "tokens": tokens}


def add(root: nn.Module, adapters: Described) -> None:
    """Give a model that has none such adapters, with weights still to be filled in."""
    if not adapters:
        return
    from peft import LoraModel

    names = {plain_name(f"{name}.")[:-1]: name for name, _ in root.named_modules()}
    (first, config), *others = ((name, _config(x, names)) for name, x in adapters.items())
    tuner = LoraModel(root, {first: config}, first)
    for name, config in others:
        tuner.peft_config[name] = config
        tuner.inject_adapter(root, name)
    tuner.set_adapter(list(adapters))
    for adapter, each in adapters.items():
        for name, stack, _, scale in each["layers"]:
            layer: Any = root.get_submodule(names[name])
            while getattr(layer, "parameter_name", None) != stack:
                layer = layer.base_layer
            layer.scaling[adapter] = scale


def _config(adapter: dict[str, Any], names: dict[str, str]) -> Any:
    from peft import LoraConfig

    for name in (*(x[0] for x in adapter["layers"]), *adapter["saved"], *adapter["tokens"]):
        if name not in names:
            raise ValueError(
                f"The trainer adapts {name}, which the engine's model lacks. Start the engine "
                "from the trainer's checkpoint."
            )
    modules = {names[name]: r for name, stack, r, _ in adapter["layers"] if not stack}
    stacks = {f"{names[name]}.{stack}": r for name, stack, r, _ in adapter["layers"] if stack}
    return LoraConfig.from_peft_type(
        **adapter["options"],
        target_modules=list(modules),
        target_parameters=list(stacks) or None,
        rank_pattern=modules | stacks,
        modules_to_save=[names[name] for name in adapter["saved"]] or None,
        trainable_token_indices={names[k]: x for k, x in adapter["tokens"].items()} or None,
    )


def was_trained_with_images(path: str) -> bool:
    """If so, its names are those of a model that has its image encoder."""
    from peft import load_peft_weights

    return any(".language_model." in name for name in load_peft_weights(path, device="cpu"))


def load(root: nn.Module, path: str) -> None:
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(path)
    report = PeftModel(root, config).load_adapter(path, "default", torch_device="cpu")
    for name in (*report.missing_keys, *report.unexpected_keys):
        raise ValueError(
            f"The adapter {path} doesn't fit this {type(root).__name__}: only one of the two has "
            f"{name}. Start the engine from the checkpoint that the adapter was trained on."
        )
    if not described(root.eval()):
        raise ValueError(f"{path} is not a LoRA adapter, which is all that the engine applies.")
