"""torchtitan's decoder, pinned, with the bits of the transformers model on the same weights.

Its parameters have the names, shapes and layout of the stock model's, so the two share checkpoints.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchtitan.config.override import derive
from torchtitan.models.common.attention import VarlenMetadata
from torchtitan.models.common.decoder import Decoder
from torchtitan.models.common.rope import ComplexRoPE
from torchtitan.models.utils import get_moe_model_nparams_and_flops

from attnpin.compat.torch import DisableTorchFunction
from attnpin.distributed.groups import Group
from attnpin.engine.sources import SOURCE_MARK
from attnpin.hf import documents
from attnpin.integrations.torchtitan.architectures import settings_of
from attnpin.integrations.torchtitan.attention import PinnedAttention
from attnpin.integrations.torchtitan.layers import Experts, Mixture, Rotary
from attnpin.integrations.torchtitan.parallel import make_copies_agree
from attnpin.integrations.torchtitan.sending import TitanSource
from attnpin.pinning import pin
from attnpin.records.errors import InvarianceError
from attnpin.records.policy import Policy


class InvariantDecoder(Decoder):
    @dataclass(kw_only=True, slots=True)
    class Config(Decoder.Config):
        """Holds the stock layers' configs until it is built, so that overrides are checked too."""

        family: str
        policy: Policy

        def get_nparams_and_flops(self, model: Any, seq_len: int) -> tuple[int, int]:
            settings = settings_of(self, self.family)
            heads, width = settings["num_attention_heads"], settings["head_dim"]
            return get_moe_model_nparams_and_flops(self, model, heads, 2 * width, seq_len)

    # Set as it is split.
    world: Group | None = None
    cp: Group | None = None
    pp: Group | None = None
    length_unit = 1  # the ranks of sequence parallelism

    def __init__(self, config: Config) -> None:
        super().__init__(_with_our_layers(config))
        self.config = config
        setattr(self, SOURCE_MARK, TitanSource)
        pin(self, config.policy)

    def init_states(self, *, buffer_device: torch.device | None = None) -> None:
        super().init_states(buffer_device=buffer_device)
        make_copies_agree(self)

    def get_attention_masks(self, positions: Tensor) -> None:
        """Documents are found in `forward`, since torchtitan can't deal them out over "cp"."""

    def forward(
        self, tokens: Tensor, positions: Tensor | None = None, attention_masks: Any = None
    ) -> Tensor:
        if attention_masks is not None:
            raise TypeError(
                f"attention_masks is a {type(attention_masks).__name__}, but this model finds its "
                "documents from positions, as transformers does. Leave it out."
            )
        if torch.is_autocast_enabled(tokens.device.type):
            raise InvarianceError(
                "Under autocast this model would round elsewhere than transformers' does. Turn "
                "it off, and set training.mixed_precision_param."
            )
        with DisableTorchFunction():
            positions = self._checked(tokens, positions)
            masks = self._documents(positions)
        return super().forward(tokens, positions, masks)

    def _checked(self, tokens: Tensor, positions: Tensor | None) -> Tensor:
        batch, length = tokens.shape[:2]
        if self.tok_embeddings is None:  # a later stage, which gets its own part of each row
            length *= self.length_unit
        if length % self.length_unit:
            raise ValueError(
                f"Rows have {length} tokens here, which sequence parallelism can't deal out over "
                f"{self.length_unit} ranks. Pad them, or turn off enable_sequence_parallel."
            )
        if positions is None:
            start = 0 if self.cp is None else self.cp.rank * length
            positions = torch.arange(start, start + length, device=tokens.device)[None]
        if positions.shape not in ((batch, length), (1, length)):
            raise ValueError(
                f"positions is {tuple(positions.shape)}; it must be {(batch, length)}, as the "
                "tokens are."
            )
        return positions.expand(batch, length)

    def _documents(self, positions_BL: Tensor) -> VarlenMetadata:
        if self.cp is not None:
            positions_BL = self.cp.gather(positions_BL, 1, [positions_BL.shape[1]] * self.cp.size)
        starts_BL = documents.starts_from_positions(positions_BL, None, jumps=True)
        _, bounds, longest = documents.documents(starts_BL, None, starts_BL.numel()).packing
        return VarlenMetadata(cu_seq_q=bounds, cu_seq_k=bounds, max_q=longest, max_k=longest)


def _with_our_layers(stock: Any) -> Any:
    settings, config = settings_of(stock, stock.family), copy.deepcopy(stock)
    for layer in config.layers:
        attention = layer.attention
        attention.head_dim = settings["head_dim"]  # so that it works out the scale as they do
        attention.inner_attention = PinnedAttention.Config()
        attention.rope = Rotary.Config(
            head_dim=settings["head_dim"],
            interleaved=isinstance(attention.rope, ComplexRoPE.Config),
            rope_parameters=settings["rope_parameters"],
        )
        if layer.moe is not None:
            layer.moe = derive(layer.moe, Mixture.Config)
            routed = layer.moe.routed_experts
            routed.inner_experts = derive(routed.inner_experts, Experts.Config)
    return config
