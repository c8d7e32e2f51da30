"""Data parallelism: where FSDP2's units go."""

from collections import Counter
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from attnpin.distributed.wrappers import unwrap
from attnpin.hf.parallel.plans import decoder_layers, is_layer


def shard_over(model: Any, mesh: DeviceMesh) -> None:
    root = unwrap(model)
    every = list(filter(is_layer, model.modules()))
    # A vision tower stays in the outermost unit, since a replica without images doesn't run it.
    layers = decoder_layers(root)[1] or every[::-1]
    for unit in (*_of_another_dtype(model), *layers, model):
        # By default the outermost would stay whole after a pass, and so miss the optimizer's steps.
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    has_towers = root.config.get_text_config() is not root.config
    if has_towers and hasattr(model, "set_reduce_scatter_unused_params"):  # older torch lacks it
        model.set_reduce_scatter_unused_params(True, recurse=False)
    if hasattr(model, "generate"):  # which encodes images, and under PEFT runs, outside its hooks
        register_fsdp_forward_method(model, "generate")


def _of_another_dtype(model: nn.Module) -> list[nn.Module]:
    """Such as a float32 head. The weights that one unit trains must have one dtype."""
    sizes: Counter[Any] = Counter()
    for parameter in model.parameters():
        sizes[parameter.dtype] += parameter.numel() * parameter.requires_grad
    ((usual, _),) = sizes.most_common(1)
    leaves = (module for module in model.modules() if not module._modules)
    return [m for m in leaves if any(p.requires_grad and p.dtype != usual for p in m.parameters())]
