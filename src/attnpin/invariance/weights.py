"""Weights for which no operator is invariant, as far as can be told by looking at a model."""

from collections.abc import Iterator

from torch import Tensor, nn

from attnpin.invariance.refusals import FLOATS, WITHOUT_GUARANTEE, describe
from attnpin.records.errors import InvarianceError

# The attribute under which a model that `parallelize` has split keeps its ranks.
SPLIT_MARK = "_attnpin_mesh"
SPLIT = (
    "is split across ranks by tensor or expert parallelism whose partial sums can't be made "
    f"invariant. Load it without distributed_config and call attnpin.parallelize(model, mesh), "
    f"or {WITHOUT_GUARANTEE}."
)
_QUANTISED = f"Use float32, bfloat16 or float16 weights, or {WITHOUT_GUARANTEE}."
_TRANSFORMER_ENGINE = (
    "is TransformerEngine's, whose kernels no guard can see. In Megatron, build the model from "
    "attnpin.integrations.megatron.invariant_spec(config)."
)


def check_weights(root: nn.Module) -> None:
    for name, module, reason in _objections(root, "", gathered=False, ours=False):
        raise InvarianceError(f"{describe(name, module)} {reason}")


def _objections(
    module: nn.Module, name: str, gathered: bool, ours: bool
) -> Iterator[tuple[str, nn.Module, str]]:
    # FSDP gathers whole weights before it computes, so its shards are harmless.
    gathered = gathered or hasattr(type(module), "unshard")
    ours = ours or SPLIT_MARK in vars(module)  # `parallelize` sums nothing across ranks
    for key, parameter in module._parameters.items():
        if parameter is not None and (reason := _objection(key, parameter, gathered, ours)):
            yield name, module, reason
    if ".quantized" in type(module).__module__:
        yield name, module, f"is a quantised layer. {_QUANTISED}"
    if any(kind.__module__.startswith("transformer_engine.") for kind in type(module).__mro__):
        yield name, module, _TRANSFORMER_ENGINE
    for key, child in module._modules.items():
        if child is not None:
            yield from _objections(child, f"{name}.{key}" if name else key, gathered, ours)


def _objection(key: str, parameter: Tensor, gathered: bool, ours: bool) -> str | None:
    kind = type(parameter)
    if kind.__name__ == "DTensor":
        axes = parameter.device_mesh.mesh_dim_names or ()  # type: ignore[attr-defined]
        if not ours and (not gathered or "tp" in axes or "ep" in axes):
            return SPLIT
    elif kind not in (nn.Parameter, Tensor) and not kind.__module__.startswith("torch."):
        return f"holds its {key} as a {kind.__name__}, as quantised layers do. {_QUANTISED}"
    if parameter.dtype not in FLOATS:
        return f"has a {parameter.dtype} {key}, for which no operator is invariant. {_QUANTISED}"
    return None
