"""An update from a Megatron model, under the names and in the layout that transformers has."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, distributed, nn

from attnpin.compat.megatron import finish_gathering_weights
from attnpin.distributed import checksums
from attnpin.distributed.agreement import Peers
from attnpin.distributed.groups import Group
from attnpin.distributed.modes import evaluating
from attnpin.distributed.pins import pin_of
from attnpin.engine.manifest import Manifest, adapter_of, dtype_named
from attnpin.engine.proof import Proof, proof_tokens
from attnpin.engine.setup import machine_of, not_pinned
from attnpin.engine.sources import base_weights
from attnpin.hf.state import backend_of
from attnpin.integrations.megatron.layers.stand_in import group_of
from attnpin.integrations.megatron.lora import LoRA
from attnpin.integrations.megatron.names import ADAPTER, HEAD, INV_FREQ, Held, held_by, stated_by
from attnpin.integrations.megatron.pin import model_in, real_vocabulary
from attnpin.records import settings


class MegatronSource:
    """Each tensor is joined by the ranks of its stage, and then passed to the other stages."""

    def __init__(self, parts: list[nn.Module]) -> None:
        self.parts, self.stages = parts, [model_in(part) for part in parts]
        self.model = self.stages[0]
        weight, groups = next(self.model.parameters()), self.model.pg_collection
        self.device, self.dtype, self.pp = weight.device, weight.dtype, Group(groups.pp)
        self.peers = Peers(group_of(groups.pp), group_of(groups.tp_dp_cp), self.device)

    def manifest(self, adapters_only: bool) -> Manifest:
        with self.peers.together(common={"adapters_only": adapters_only}):
            self.held = self._own()
        for part in self.parts:
            finish_gathering_weights(part)
        scales = {
            module.lora_A.weight: module.scale
            for stage in self.stages
            for module in stage.modules()
            if isinstance(module, LoRA)
        }
        own = {name: (_blank(x), scales.get(x.weights[0])) for name, x in self.held.items()}
        stages = self.pp.gather_objects(own)
        self.holders = {name: rank for rank, listed in enumerate(stages) for name in listed}
        blanks = {name: x for listed in stages for name, (x, _) in listed.items()}
        adapted = [
            [name.partition(".lora_A.")[0], None, len(x), scale]
            for listed in stages
            for name, (x, scale) in listed.items()
            if scale is not None
        ]
        manifest = self._manifest(blanks, adapted)
        if adapters_only:
            unsent = [name for name in base_weights(manifest, blanks) if name in self.held]
            sums = checksums.read([checksums.own_checksum(self.held[k].whole()) for k in unsent])
            for found in self.pp.gather_objects(dict(zip(unsent, sums, strict=True))):
                manifest.unsent.update(found)
        return manifest

    @torch.no_grad()
    def proof(self) -> Proof:
        """The tokens are the first run of the first context rank. Any may follow them."""
        groups, vocabulary = self.model.pg_collection, real_vocabulary(self.model)
        ids_T = proof_tokens(vocabulary)
        ids = torch.from_numpy(ids_T).to(self.device).repeat(1, 2 * groups.tp.size())
        passed: Any = None
        for stage in self.stages:
            for rank in range(self.pp.size):
                with self.peers.together():
                    if rank == self.pp.rank:
                        passed = self._run(stage, ids, passed)
                    if rank == self.pp.rank and stage.post_process:
                        passed = Proof.of(passed[0, : len(ids_T), :vocabulary], ids_T)
                passed = self.pp.gather_objects(passed if rank == self.pp.rank else None)[rank]
        return Group(groups.cp).gather_objects(passed)[0]

    def tensors(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        for name, (dtype, shape) in manifest.sent.items():
            if name == INV_FREQ:
                yield name, self.model.rotary_pos_emb.inv_freq
                continue
            if name in self.held:
                x = self.held[name].whole().contiguous()
            else:
                x = torch.empty(shape, dtype=dtype_named(dtype), device=self.device)
            distributed.broadcast(x, group=self.pp.process_group, group_src=self.holders[name])
            yield name, x

    def _own(self) -> dict[str, Held]:
        wanted = self.model.config.virtual_pipeline_model_parallel_size or 1
        if [stage.vp_stage or 0 for stage in self.stages] != list(range(wanted)):
            raise ValueError(
                f"Each rank holds {wanted} of the model's stages. List them, in order."
            )
        for stage in self.stages:
            if pin_of(stage) is None:
                raise not_pinned(stage)
        held = {name: x for stage in self.stages for name, x in held_by(stage).items()}
        if self.model.share_embeddings_and_output_weights:
            held.pop(HEAD, None)
        return held

    def _manifest(self, blanks: dict[str, Tensor], adapted: list[Any]) -> Manifest:
        stated, inv_freq = stated_by(self.model.config), self.model.rotary_pos_emb.inv_freq
        backend = backend_of(self.model, self.dtype, SimpleNamespace(**stated))
        lora = {"options": {"peft_type": "LORA"}, "layers": adapted, "saved": [], "tokens": {}}
        return Manifest(
            dtype=str(self.dtype),
            autocast=None,
            float32_head=False,
            adapters={ADAPTER: lora} if any(map(adapter_of, blanks)) else {},
            parameters={name: (str(x.dtype), list(x.shape)) for name, x in blanks.items()},
            buffers={INV_FREQ: (str(inv_freq.dtype), list(inv_freq.shape))},
            settings=settings.plain(stated),
            setup={"backend": backend, **machine_of(self.model)},
            unsent={},
        )

    def _run(self, stage: Any, ids: Tensor, hidden: Tensor | None) -> Tensor:
        before = stage.decoder.input_tensor
        stage.set_input_tensor(None if hidden is None else hidden.to(self.device))
        try:
            with evaluating(stage):
                return stage(ids, None, None, runtime_gather_output=True).detach().cpu()
        finally:
            stage.set_input_tensor(before)


def _blank(held: Held) -> Tensor:
    weight = held.weights[0]
    return torch.empty(
        held.shape, dtype=weight.dtype, device="meta", requires_grad=weight.requires_grad
    )
