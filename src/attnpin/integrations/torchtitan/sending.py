"""An update from a torchtitan model, under the names and in the layout that transformers has."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

from attnpin.compat.torchtitan import with_head
from attnpin.distributed.agreement import Peers, peers_of
from attnpin.distributed.fsdp import compute_device, compute_dtype, sharded_afterwards
from attnpin.engine.manifest import Manifest, text_tensors
from attnpin.engine.proof import Proof, proof_tokens
from attnpin.engine.setup import machine_of
from attnpin.hf.language import is_invariant
from attnpin.hf.state import backend_of
from attnpin.integrations.torchtitan.architectures import FAMILIES, settings_of
from attnpin.records import settings

Named = Iterable[tuple[str, Tensor]]


class TitanSource:
    """`parts` is the model, or this rank's stages of it."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts, self.model = parts, parts[0]
        self.device, self.dtype = compute_device(self.model), compute_dtype(self.model)
        self.settings = settings_of(self.model.config, self.model.config.family)
        world = self.model.world
        self.peers = peers_of(self.model) if world is None else Peers(None, world, self.device)

    def manifest(self, adapters_only: bool) -> Manifest:
        with self.peers.together(common=self.settings):
            if adapters_only:
                raise ValueError(
                    "adapters_only is set, but the model has no adapter. Leave it out."
                )
            config = AutoConfig.for_model(**self.settings)
            with torch.device("meta"):
                parameters, buffers = text_tensors(AutoModelForCausalLM.from_config(config))
            # The engine's checkpoint may differ from a default config in what no layer reads.
            stated = settings.from_config(config).items()
            return Manifest(
                dtype=str(self.dtype),
                autocast=None,
                float32_head=False,
                adapters={},
                parameters={k: (str(self.dtype), list(x.shape)) for k, x in parameters.items()},
                buffers={k: (str(x.dtype), list(x.shape)) for k, x in buffers.items()},
                settings={k: x for k, x in stated if k.partition(".")[0] in self.settings},
                setup=self._setup(config) if is_invariant(self.model) else {},
                unsent={},
            )

    @torch.no_grad()
    def proof(self) -> Proof:
        cp, ids_T = self.model.cp, proof_tokens(self.settings["vocab_size"])
        ranks, rank = (1, 0) if cp is None else (cp.size, cp.rank)
        padded = np.pad(ids_T, (0, -len(ids_T) % (ranks * self.model.length_unit)))
        x = torch.from_numpy(padded).to(self.device).chunk(ranks)[rank][None]
        for owner, part in self._stages():
            if part is not None:
                with sharded_afterwards(part), with_head(part):
                    x = part(x)
            ((_, x),) = self._sent_by(owner, [("", x)])
        logits = x if cp is None else cp.gather(x, 1, [x.shape[1]] * ranks)
        return Proof.of(logits[0, : len(ids_T)], ids_T)

    def tensors(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        """Experts come one by one, under a checkpoint's names."""
        for owner, part in self._stages():
            yield from self._sent_by(owner, () if part is None else self._of(part, manifest))

    def _setup(self, config: Any) -> dict[str, Any]:
        return {"backend": backend_of(self.model, self.dtype, config), **machine_of(self.model)}

    def _of(self, part: Any, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        adapter = FAMILIES[part.config.family].adapter(part.config, None)
        if "0" in part.layers:
            for name in manifest.buffers:
                yield name, part.layers["0"].attention.rope.frequencies.float()
        for prefix, piece in _pieces(part).items():
            # A piece at a time, since a fused projection is gathered as it is named.
            for name, held in piece.state_dict(prefix=f"{prefix}.").items():
                cast = held.detach().to(self.device, self.dtype)
                whole = cast.full_tensor() if isinstance(cast, DTensor) else cast
                yield from adapter.to_hf({name: whole}).items()

    def _stages(self) -> list[tuple[int, Any]]:
        """In the model's order: the "pp" rank that holds each, and the stage if it is this one."""
        layers = [f"layers.{n}" for n in range(self.settings["num_hidden_layers"])]
        order, pp = ["tok_embeddings", *layers, "norm", "lm_head"], self.model.pp
        mine = {min(map(order.index, _pieces(part))): part for part in self.parts}
        everyones = [list(mine)] if pp is None else pp.gather_objects(list(mine))
        starts = sorted((start, rank) for rank, held in enumerate(everyones) for start in held)
        return [(rank, mine.get(start)) for start, rank in starts]

    def _sent_by(self, owner: int, named: Named) -> Iterator[tuple[str, Tensor]]:
        """What that "pp" rank has, on all of them."""
        if (pp := self.model.pp) is None:
            yield from named
            return
        source, left = {"group": pp.process_group, "group_src": owner}, iter(named)
        while True:
            name, x = next(left, (None, None)) if pp.rank == owner else (None, None)
            header: list[Any] = [None if x is None else (name, x.shape, x.dtype)]
            distributed.broadcast_object_list(header, **source)
            if header[0] is None:
                return
            name, shape, dtype = header[0]
            x = torch.empty(shape, dtype=dtype, device=self.device) if x is None else x.contiguous()
            distributed.broadcast(x, **source)
            yield name, x


def _pieces(part: Any) -> dict[str, Any]:
    ends = {name: getattr(part, name) for name in ("tok_embeddings", "norm", "lm_head")}
    layers = {f"layers.{n}": layer for n, layer in part.layers.items()}
    return {name: piece for name, piece in (ends | layers).items() if piece is not None}
