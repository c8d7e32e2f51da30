"""Where an update comes from: a trainer's model, as a transformers model would hold it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from attnpin.distributed import checksums
from attnpin.distributed.agreement import Peers, peers_of
from attnpin.distributed.fsdp import compute_device, gathered_dtype, reshard
from attnpin.distributed.wrappers import as_prepared, path_to, unwrap
from attnpin.engine import adapters, setup
from attnpin.engine.manifest import Manifest, adapter_of, dtype_named, text_tensors
from attnpin.engine.proof import Proof, trainers_proof
from attnpin.hf import precision, stamps
from attnpin.hf.language import is_invariant
from attnpin.records import settings
from attnpin.records.marks import SOURCE_MARK


class Source(Protocol):
    """All of `peers` call each method, in this order, and get the same result."""

    peers: Peers

    def manifest(self, adapters_only: bool) -> Manifest:
        """If it raises on one rank, it must on all."""

    def proof(self) -> Proof:
        """Of `proof_tokens`. Not asked for if the manifest has no setup."""

    def tensors(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        """Each of `manifest.sent`, whole and in the dtype that is listed, gathered as it is due."""


def source_of(model: Any) -> Source:
    """`model` may be a list, of the stages of a pipeline that this rank holds."""
    parts = list(model) if isinstance(model, (list, tuple)) else [model]
    for module in (x for part in parts if isinstance(part, nn.Module) for x in part.modules()):
        if (make := getattr(module, SOURCE_MARK, None)) is not None:
            return make(parts)
    if not hasattr(root := unwrap(model), "get_output_embeddings"):
        raise TypeError(
            f"model is a {type(root).__name__}, whose weights an engine has no names for. Pass a "
            "transformers model, or pin another trainer's as its page of the manual says."
        )
    return TransformersSource(model)


class TransformersSource:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.peers = model, peers_of(model)

    def manifest(self, adapters_only: bool) -> Manifest:
        with self.peers.together(common=stamps.switches(self.model)):
            manifest, self.held = manifest_of(self.model)
            unsent = base_weights(manifest, self.held) if adapters_only else []
        sums = [checksums.whole_checksum(self._cast(manifest, name)) for name in unsent]
        manifest.unsent.update(zip(unsent, checksums.read(sums), strict=True))
        return manifest

    def proof(self) -> Proof:
        return trainers_proof(self.model)

    def tensors(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        for name in manifest.sent:
            cast: Any = self._cast(manifest, name)
            is_split = isinstance(cast, DTensor)
            yield name, cast.to(cast.device_mesh.device_type).full_tensor() if is_split else cast

    def _cast(self, manifest: Manifest, name: str) -> Tensor:
        dtype, _ = manifest.parameters.get(name) or manifest.buffers[name]
        return self.held[name].detach().to(dtype_named(dtype))


def manifest_of(model: nn.Module) -> tuple[Manifest, dict[str, Tensor]]:
    """That of a whole update, and its tensors. Talks to no other rank."""
    reshard(model)
    root = unwrap(model)
    configs = [x for m in path_to(model, root) for x in getattr(m, "peft_config", {}).values()]
    if any(config.is_prompt_learning for config in configs):
        raise ValueError(
            "The model has a learned prompt, and the engine applies only LoRA. Sample with "
            "attnpin.rollout."
        )
    active = adapters.described(root)
    parameters, buffers = (
        {name: x for name, x in found.items() if adapter_of(name) in (None, *active)}
        for found in text_tensors(root)
    )
    cast, head = gathered_dtype(model), next(root.get_output_embeddings().parameters())
    body, device = cast or _commonest_dtype(parameters, head), compute_device(model).type
    with as_prepared(model):
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    wide_head = (cast or head.dtype) == torch.float32 != body or precision.is_kept_in_float32(root)
    narrowed = _only_multiplied(root, wide_head) if autocast not in (None, body) else set()
    dtypes = {k: autocast if id(x) in narrowed else cast or x.dtype for k, x in parameters.items()}
    manifest = Manifest(
        dtype=str(body),
        autocast=None if autocast is None else str(autocast),
        float32_head=wide_head,
        adapters=active,
        parameters={k: (str(dtypes[k]), list(x.shape)) for k, x in parameters.items()},
        buffers={k: (str(x.dtype), list(x.shape)) for k, x in buffers.items()},
        settings=settings.from_config(root.config.get_text_config(), with_unset=True),
        setup=setup.computed_with(model, autocast or body) if is_invariant(root) else {},
        unsent={},
    )
    return manifest, buffers | parameters


def _only_multiplied(root: Any, wide_head: bool) -> set[int]:
    """The float32 master weights that autocast rounds at each use, so an engine may do it once."""
    other = set(root.get_output_embeddings().modules()) if wide_head else set()
    for name, module in root.named_modules():
        if (
            adapter_of(f"{name}.")
            or vars(module).get("lora_variant")
            or "parameter_name" in vars(module)
        ):
            other.update(module.modules())  # as DoRA does, it may read a weight as it is
        elif "experts" in module._modules:  # a router may turn autocast off
            other.update(x for key, x in module.named_children() if key != "experts")
        elif type(module).forward is not nn.Linear.forward and "has_gate" not in vars(module):
            other.add(module)
    kept = {id(x) for module in other for x in module.parameters(recurse=False)}
    return set(map(id, root.parameters())) - kept


def _commonest_dtype(parameters: dict[str, Tensor], head: Tensor) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for name, x in parameters.items():
        if x is not head and not adapter_of(name):
            sizes[x.dtype] += x.numel()
    return sizes.most_common(1)[0][0]


def base_weights(manifest: Manifest, tensors: dict[str, Tensor]) -> list[str]:
    base = [name for name in manifest.parameters if not adapter_of(name)]
    trained = [name for name in base if tensors[name].requires_grad]
    if trained or not manifest.adapters:
        cause = f"{trained[0]} is trained too" if manifest.adapters else "the model has no adapter"
        raise ValueError(f"adapters_only is set, but {cause}. Leave it out.")
    return base
