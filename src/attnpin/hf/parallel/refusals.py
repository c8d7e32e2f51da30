"""Models that can't be split as they stand."""

from torch import nn
from torch.distributed.tensor import DTensor

from attnpin.compat import accelerate
from attnpin.distributed.fsdp import is_unit
from attnpin.invariance.refusals import describe
from attnpin.invariance.weights import SPLIT_MARK

_BEFORE_FSDP = 'Call parallelize first, or name a dimension "dp" and leave FSDP2 to it.'
_LOAD_WHOLE = (
    "Load the model without distributed_config or tp_plan, then call "
    "attnpin.parallelize(model, mesh)."
)


def check_model(model: nn.Module, splits: bool) -> None:
    """`splits` is whether there is more to do than FSDP2."""
    for name, module in model.named_modules():
        if reason := _objection(module) or (splits and _objection_to_splitting(module)):
            raise ValueError(f"{describe(name, module)} {reason}")


def _objection(module: nn.Module) -> str | None:
    if SPLIT_MARK in vars(module):
        return "is parallelized already. For another mesh, load its checkpoint into a new model."
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return 'replicates the model. Pass the model inside it, with a mesh that has "dp".'
    if is_unit(module):
        return f"is sharded by FSDP2 already. {_BEFORE_FSDP}"
    if any(isinstance(p, DTensor) for p in module.parameters(recurse=False)):
        return f"is split already, in a way whose partial sums cross ranks. {_LOAD_WHOLE}"
    return None


def _objection_to_splitting(module: nn.Module) -> str | None:
    for name, parameter in module.named_parameters(recurse=False):
        if type(parameter) is not nn.Parameter or not parameter.is_floating_point():
            return f"has a quantised {name}, which can't be split. Load it in floating point."
    if accelerate.is_placed(module):
        return "is placed by a device_map. Load the model without one."
    if "base_layer" not in module._modules:
        return None
    kind = type(module)
    if kind.__name__ == "ParamWrapper":
        return (
            "adapts a stack of experts, whose weights it rebuilds in each pass. Leave the experts "
            'out of target_modules and target_parameters, or use a mesh with only "dp".'
        )
    if kind.__module__ != "peft.tuners.lora.layer" or vars(module).get("lora_variant"):
        return (
            "is an adapter other than plain LoRA, such as DoRA, which may read the whole weight. "
            'Use plain LoRA, or a mesh with only "dp".'
        )
    return None


def check_prompts(model: nn.Module, splits_heads: bool) -> None:
    for name, config in getattr(model, "peft_config", {}).items() if splits_heads else ():
        if config.peft_type in ("PREFIX_TUNING", "CARTRIDGE"):
            raise ValueError(
                f"The adapter {name!r} is prefix tuning, which fills the cache with every head's "
                'keys, while each "tp" rank has only some heads. Use a mesh without "tp".'
            )
