"""Sample with `rollout`, for a trainer that doesn't use vLLM."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from attnpin.distributed.wrappers import unwrap
from attnpin.hf import media
from attnpin.hf.generation.settings import reshaping
from attnpin.rl import rollout

_pad_left = partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")


# These move logits, where the other settings only rule tokens out.
_EDITS = {"repetition_penalty", "encoder_repetition_penalty", "guidance_scale", "sequence_bias"}
_EDITS |= {"exponential_decay_length_penalty", "watermarking_config"}


class Sample(NamedTuple):
    """In lists, a completion to each, as GRPO's trainer wants them."""

    tokens: list[list[int]]
    logprobs: list[list[float]]
    candidates: list[list[list[int]]] | None  # what each token was drawn among, if truncated


def ids_to_ban(trainer: Any, suppressed: Any) -> list[int]:
    """A processor's image token may lie past the logits, where nothing draws it anyway."""
    root = unwrap(trainer.model)
    ids = {*map(int, suppressed), *media.placeholders(root)} if suppressed else ()
    return sorted(x for x in ids if 0 <= x < root.config.get_text_config().vocab_size)


class RolloutSampler:
    seeds: list[list[int]] | None = None  # for each rank's next prompts

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        settings = self._reshaping()
        self.banned = ids_to_ban(trainer, settings.get("suppress_tokens", ()))
        edits = [f"{name}={settings[name]!r}" for name in sorted(settings.keys() & _EDITS)]
        for edit in edits + ["do_sample=False"] * (trainer.generation_config.do_sample is False):
            raise ValueError(
                f"The trainer samples with {edit}, which its training pass can't apply, so it "
                "would be off-policy. Leave it out, of the model's generation_config too."
            )

    def install(self) -> None:
        pass

    def take_seeds(self) -> None:
        pass

    def begin_batch(self) -> None:
        pass

    def rules_out_tokens(self) -> bool:
        return bool(self._reshaping().keys() - {"suppress_tokens"})

    def _reshaping(self) -> dict[str, Any]:
        checkpoint = unwrap(self.trainer.model).generation_config
        return reshaping(self.trainer.generation_config, checkpoint)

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
        truncated = self.rules_out_tokens()
        inputs: Any = {k: _tensor(x).to(trainer.accelerator.device) for k, x in fields.items()}
        with trainer.accelerator.autocast():
            drawn: Any = rollout(
                trainer.model_wrapped,
                _pad_left(prompts),
                _pad_left([torch.ones_like(prompt) for prompt in prompts]),
                max_new_tokens=config.max_new_tokens,
                temperature=trainer.temperature,
                seeds=self.seeds[trainer.accelerator.process_index] if self.seeds else None,
                banned_tokens=self.banned,
                generation_config=config,
                return_sampling_mask=truncated,
                tokenizer=getattr(trainer.processing_class, "tokenizer", trainer.processing_class),
                **inputs,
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
