"""Sample with `rollout`, for a trainer that doesn't use vLLM."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from attnpin.rl import rollout

_pad_left = partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")


class Sample(NamedTuple):
    """In lists, a completion to each, as GRPO's trainer wants them."""

    tokens: list[list[int]]
    logprobs: list[list[float]]
    candidates: list[list[list[int]]] | None  # what each token was drawn among, if truncated


def truncates(settings: dict[str, Any]) -> bool:
    top_k, top_p, min_p = (settings.get(name) for name in ("top_k", "top_p", "min_p"))
    return (top_k or 0) > 0 or (top_p or 1) < 1 or (min_p or 0) > 0


class RolloutSampler:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def install(self) -> None:
        pass

    def sample(
        self,
        prompt_ids: list[list[int]],
        images: Any,
        fields: dict[str, Any],
        num_generations: int,
        has_tool_images: bool = False,
    ) -> Sample:
        if has_tool_images:
            raise ValueError("A tool returned an image, but attach takes images only in prompts.")
        trainer, config = self.trainer, self.trainer.generation_config
        prompts = [torch.tensor(ids, dtype=torch.long) for ids in prompt_ids]
        truncated = truncates(vars(config))
        media: Any = {k: _tensor(x).to(trainer.accelerator.device) for k, x in fields.items()}
        with trainer.accelerator.autocast():
            drawn: Any = rollout(
                trainer.model_wrapped,
                _pad_left(prompts),
                _pad_left([torch.ones_like(prompt) for prompt in prompts]),
                max_new_tokens=config.max_new_tokens,
                temperature=trainer.temperature,
                generation_config=config,
                return_sampling_mask=truncated,
                **media,
            )

        def completions(x_BS: Tensor) -> list[Any]:
            return [x[new].tolist() for x, new in zip(x_BS, drawn.completion_mask, strict=True)]

        candidates = completions(drawn.sampling_mask) if truncated else None
        return Sample(completions(drawn.input_ids), completions(drawn.logprobs), candidates)


def _tensor(field: Any) -> Tensor:
    """Something that the processor made. A list of lists has an entry for each token."""
    if isinstance(field, Tensor):
        return field
    if isinstance(field, list) and isinstance(field[0], list):
        return _pad_left([torch.tensor(np.array(row)) for row in field])
    return torch.tensor(np.array(field))
