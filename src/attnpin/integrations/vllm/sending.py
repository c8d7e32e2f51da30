"""A trainer's side of a weight update."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from attnpin.distributed.wrappers import as_prepared, gathered_dtype, path_to, reshard, unwrap
from attnpin.integrations.vllm import adapters
from attnpin.integrations.vllm.clients import Client, client_for
from attnpin.integrations.vllm.manifest import Manifest, adapter_of, dtype_named, text_tensors

_FILE_BYTES = 2**30


def update_weights(engine: Any, model: nn.Module, *, adapters_only: bool = False) -> None:
    """Make a vLLM engine compute what `model` does now, and empty its prefix cache.

    LoRA adapters stay unmerged. A float32 head comes along, and so does the autocast that this is
    called under. A tensor that is missing, unknown or misshapen raises `ValueError` before any is
    sent.

    Args:
        engine: a `vllm.LLM`, or a server's URL, started with ATTNPIN_VLLM=1. If the weights are
            sharded, call this on every rank, with `None` on those that have no engine to update.
        model: the trainer's model, bare or wrapped by PEFT, DDP, FSDP2 or `attnpin.compile`.
        adapters_only: send no base weights, because the engine has them already.
    """
    update = Update(model, adapters_only)
    try:
        if engine is not None:
            client = client_for(engine)
            update.announce(client)
            update.send(client)
    finally:
        update.skip_rest()


class Update:
    def __init__(self, model: nn.Module, adapters_only: bool) -> None:
        reshard(model)
        root = unwrap(model)
        if any(getattr(config, "is_prompt_learning", 0) for config in _peft_configs(model, root)):
            raise ValueError(
                "The model has a learned prompt, and the engine applies only LoRA. Sample with "
                "attnpin.rollout."
            )
        active = adapters.active_configs(root)
        parameters, buffers = (
            {name: x for name, x in found.items() if adapter_of(name) in (None, *active)}
            for found in text_tensors(root)
        )
        cast = gathered_dtype(model)
        head = next(root.get_output_embeddings().parameters())
        body = cast or _commonest_dtype(parameters, head)
        if adapters_only:
            parameters, buffers = _adapters_alone(parameters), {}
        device = head.device.type
        with as_prepared(model):
            autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        self.manifest = Manifest(
            dtype=str(body),
            autocast=str(autocast) if autocast else None,
            float32_head=(cast or head.dtype) == torch.float32 != body,
            adapters=active,
            parameters={k: (str(cast or x.dtype), list(x.shape)) for k, x in parameters.items()},
            buffers={k: (str(x.dtype), list(x.shape)) for k, x in buffers.items()},
            adapters_only=adapters_only,
        )
        self.listed = self.manifest.buffers | self.manifest.parameters
        self.tensors = self._whole(buffers | parameters)

    def announce(self, client: Client) -> None:
        client.describe()
        client.reset_prefix_cache()  # which fails if requests are running
        client.ask("attnpin_expect", json.dumps(self.manifest._asdict()))

    def send(self, client: Client) -> None:
        if client.shares_process:
            for name, tensor in self.tensors:
                client.ask("attnpin_load", {name: tensor})
        else:
            with tempfile.TemporaryDirectory(prefix="attnpin-") as folder:
                for index, tensors in enumerate(self._files()):
                    path = Path(folder, f"{index}.safetensors")
                    save_file(tensors, path)
                    client.ask("attnpin_load", str(path))
                    path.unlink()
        client.reset_prefix_cache()

    def skip_rest(self) -> None:
        """Gathering takes every rank, so one that has nothing more to send must still join in."""
        for _ in self.tensors:
            pass

    def _whole(self, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors.items():
            cast = tensor.detach().to(dtype_named(self.listed[name][0]))
            yield name, cast.full_tensor() if isinstance(cast, DTensor) else cast

    def _files(self) -> Iterator[dict[str, Tensor]]:
        held: dict[str, Tensor] = {}
        for name, tensor in self.tensors:
            held[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            if sum(x.nbytes for x in held.values()) >= _FILE_BYTES:
                yield held
                held = {}
        if held:
            yield held


def _peft_configs(model: nn.Module, root: nn.Module) -> list[Any]:
    wrappers = path_to(model, root)
    return [x for module in wrappers for x in getattr(module, "peft_config", {}).values()]


def _commonest_dtype(parameters: dict[str, Tensor], head: Tensor) -> torch.dtype:
    sizes: dict[torch.dtype, int] = {}
    for name, x in parameters.items():
        if x is not head and not adapter_of(name):
            sizes[x.dtype] = sizes.get(x.dtype, 0) + x.numel()
    return max(sizes, key=sizes.__getitem__)


def _adapters_alone(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    kept = {name: x for name, x in parameters.items() if adapter_of(name)}
    trained = [name for name, x in parameters.items() if x.requires_grad and name not in kept]
    if trained or not kept:
        cause = f"{trained[0]} is trained too" if kept else "the model has no adapter"
        raise ValueError(f"adapters_only is set, but {cause}. Leave it out.")
    return kept
