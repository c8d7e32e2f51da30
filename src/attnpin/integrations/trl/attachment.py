"""What stands in for some of one trainer's methods. C counts completion slots."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from trl.trainer.utils import pad

from attnpin.compat import trl as internals
from attnpin.compat.trl import OLD, OLD_SUMS, SAMPLED, SAMPLING_MASK
from attnpin.integrations.trl.comparing import Comparison
from attnpin.integrations.trl.engines import EngineSampler
from attnpin.integrations.trl.rollouts import RolloutSampler, Sample
from attnpin.ops.logprobs import entropy, logprobs
from attnpin.rl.scoring import measure_tokens


class GRPOAttachment:
    def __init__(self, trainer: Any, sampler: EngineSampler | RolloutSampler) -> None:
        self.trainer, self.sampler = trainer, sampler
        self.comparison = Comparison(trainer)
        self.scored: list[Tensor] = []  # what each pass gave, since this was last emptied
        self.sampled_at = {"train": 0, "eval": 0}  # optimizer steps
        sampler.install()
        internals.replace(trainer, internals.SAMPLE, self.sample)
        self.trainers_batch = internals.replace(trainer, internals.NEW_BATCH, self.new_batch)
        self.trainers_score = internals.replace(trainer, internals.SCORE, self.score)
        self.trainers_loss = internals.replace(trainer, internals.LOSS, self.loss)

    @property
    def mode(self) -> str:
        return "train" if self.trainer.model.training else "eval"

    def new_batch(self, inputs: Any) -> Any:
        self.sampled_at[self.mode] = self.trainer.state.global_step
        self.scored.clear()
        self.sampler.begin_batch()
        return self.trainers_batch(inputs)

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        return self.sampler.sample(*args, **kwargs)

    def score(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """TRL cuts the batch and its images into passes, and calls what it takes for the model."""
        run = partial(self._run, model, kwargs.get("compute_entropy", False))
        result = self.trainers_score(run, *args, **kwargs)
        self.scored.append(result[0].detach())
        return result

    def loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        if inputs.get(SAMPLED) is None:
            raise ValueError(
                "This batch came without the sampler's logprobs. Call attach before training, and "
                "have any rollout_func return those of attnpin.rollout."
            )
        self.scored.clear()
        loss = self.trainers_loss(model, inputs | self._denominator(inputs))
        # Once the weights have moved, the comparison is with the pass that TRL made beforehand.
        moved = self.trainer.state.global_step != self.sampled_at[self.mode]
        scored_BC = inputs[OLD] if moved and OLD in inputs else self.scored[-1]
        drawn_BC = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
        self.comparison.add(self.mode, inputs[SAMPLED][drawn_BC], scored_BC[drawn_BC])
        return loss

    def _denominator(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        return {OLD: inputs[SAMPLED]}

    def _candidates(self, given_BSK: Tensor | None, ids_BS: Tensor) -> Tensor | None:
        return given_BSK

    def _run(
        self,
        model: nn.Module,
        with_entropy: bool,
        *,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor,
        fused_lm_head: bool,
        support_ids: Tensor | None = None,
        **inputs: Any,
    ) -> SimpleNamespace:
        """Answers as TRL's fused head would, which is not invariant."""
        candidates_BSK = self._candidates(support_ids, input_ids)
        figures_BSM, output = measure_tokens(
            model,
            input_ids,
            attention_mask.bool(),
            labels != -100,
            partial(self._measure, with_entropy),
            per_token=() if candidates_BSK is None else (candidates_BSK,),
            **inputs,
        )
        balance = getattr(output, "aux_loss", None)
        return SimpleNamespace(
            log_probs=figures_BSM[..., 0],
            entropy=figures_BSM[..., -1],
            aux_loss=torch.as_tensor(0.0 if balance is None else balance, device=labels.device),
        )

    def _measure(
        self, with_entropy: bool, logits_RV: Tensor, tokens_R: Tensor, ids_RK: Tensor | None = None
    ) -> Tensor:
        both = {"temperature": self.trainer.temperature, "banned_tokens": self.sampler.banned}
        figures = [logprobs(logits_RV, tokens_R, sampling_mask=ids_RK, **both)]
        if with_entropy:
            if not internals.trains_entropy(self.trainer):
                logits_RV = logits_RV.detach()
            figures.append(entropy(logits_RV, **both))
        return torch.stack(figures, 1)


class RLOOAttachment(GRPOAttachment):
    """Also carries the sampler's logprobs and candidates, of which RLOO knows nothing."""

    candidates_BCK: Tensor | None = None  # those of the batch that is being scored
    next_row = 0

    def new_batch(self, inputs: Any) -> Any:
        batch = super().new_batch(inputs)
        extras = {SAMPLED: self.sampled_BC, OLD: self.scored[0], SAMPLING_MASK: self.candidates_BCK}
        return batch | {name: x for name, x in extras.items() if x is not None}

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        drawn: Sample = super().sample(*args, **kwargs)
        self.sampled_BC = self._padded([torch.tensor(row) for row in drawn.logprobs], 0)
        self.candidates_BCK = None
        if drawn.candidates is not None:
            rows = [pad([torch.tensor(ids) for ids in row], -1) for row in drawn.candidates]
            self.candidates_BCK = self._padded(rows, -1)
        return drawn.tokens

    def score(self, *args: Any, **kwargs: Any) -> Any:
        self.next_row = 0
        return super().score(*args, **kwargs)

    def loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        width = inputs["completion_ids"].shape[1]  # TRL has trimmed what it knows of
        ours = {
            key: inputs[key][:, :width] for key in (SAMPLED, OLD, SAMPLING_MASK) if key in inputs
        }
        self.candidates_BCK = ours.get(SAMPLING_MASK)
        return super().loss(model, inputs | ours)

    def _denominator(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        return {OLD_SUMS: (inputs[SAMPLED] * inputs["completion_mask"]).sum(1)}

    def _candidates(self, given_BSK: Tensor | None, ids_BS: Tensor) -> Tensor | None:
        if self.candidates_BCK is None:
            return None
        ids_BCK = self.candidates_BCK[self.next_row :][: len(ids_BS)]
        self.next_row += len(ids_BS)
        return nn.functional.pad(ids_BCK, (0, 0, ids_BS.shape[1] - ids_BCK.shape[1], 0), value=-1)

    def _padded(self, rows: list[Tensor], value: int) -> Tensor:
        """As TRL pads the completions."""
        padded = pad(rows, value, pad_to_multiple_of=self.trainer.pad_to_multiple_of)
        return padded.to(self.trainer.accelerator.device)
