"""PPO's value model."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForTokenClassification

from attnpin.distributed.wrappers import unwrap
from attnpin.engine import flat
from attnpin.integrations.verl.engine import PinnedEngine


class CriticEngine(PinnedEngine):
    def auto_class(self) -> Any:
        self.model_config.hf_config.update({"num_labels": 1, "classifier_dropout": 0.0})
        return AutoModelForTokenClassification

    def outputs(self, batch: Any, ids_BS: Tensor, real_BS: Tensor) -> dict[str, Tensor]:
        if flat.objection(self.module) is not None:
            logits_BS1 = self.module(ids_BS, attention_mask=real_BS, use_cache=False).logits
            return {"values": logits_BS1[..., 0].float()}
        positions_BS = real_BS.cumsum(1) - 1 + flat.first_position(unwrap(self.module))
        logits_1T1 = self.module(
            ids_BS[real_BS][None], position_ids=positions_BS[real_BS][None], use_cache=False
        ).logits
        values_BS = torch.zeros_like(real_BS, dtype=torch.float32)
        return {"values": values_BS.masked_scatter(real_BS, logits_1T1.float())}
