"""Make TRL's `GRPOTrainer` exactly on-policy. C counts completion slots."""

import math
import warnings
from functools import partial
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor, nn

try:
    from trl import GRPOTrainer
except ImportError as error:
    raise ImportError(
        f"This integration needs TRL, which can't be imported ({error}). "
        "Install it with: pip install 'attnpin[trl]'"
    ) from error

from attnpin.hf.state import policy_of
from attnpin.ops.logprobs import check_temperature, logprobs
from attnpin.pinning import pin, unpin
from attnpin.records.errors import InvarianceError
from attnpin.records.policy import Policy
from attnpin.rl import rollout
from attnpin.rl.scoring import measure_tokens

__all__ = ["attach"]

OnMismatch = Literal["raise", "warn", "log"]
Trainer = TypeVar("Trainer")

_SAMPLED = "sampling_per_token_logps"
_OLD = "old_per_token_logps"
_ATTACHED = "_attnpin_attachment"
# The trainer's methods, and those of `_Attachment` that stand in for them.
_REPLACED = {
    "_generate_and_score_completions": "new_batch",
    "_generate_single_turn": "sample",
    "_get_per_token_logps_and_entropies": "score",
    "_compute_loss": "loss",
}
_UNSUPPORTED = {
    "use_vllm": "vLLM samples with kernels of its own, whose bits differ. Set use_vllm=False",
    "use_transformers_continuous_batching": (
        "continuous batching takes only transformers' own attention. Turn it off"
    ),
    "is_deepspeed_enabled": "DeepSpeed is not supported. Use DDP or FSDP2",
}


def attach(trainer: Trainer, *, on_mismatch: OnMismatch = "raise") -> Trainer:
    """Give a `GRPOTrainer`'s sampler and training pass the same logprobs, and check that they do.

    Pins the model with an invariant policy, unless it is pinned already. The sampler's logprobs
    become the denominator of the importance ratio, and each step logs `attnpin/logprob_gap`,
    `attnpin/identical` and `attnpin/ratio_min` and `_max`. Changes this one trainer, in place.

    Args:
        trainer: a `GRPOTrainer` that has not begun to train.
        on_mismatch: what to do when any logprob differs: "raise" `InvarianceError` before the
            weights change, "warn", or only "log".
    """
    if on_mismatch not in get_args(OnMismatch):
        raise ValueError(f"on_mismatch is {on_mismatch!r}; it must be 'raise', 'warn' or 'log'.")
    _check_trainer(trainer)
    _pin_models(trainer, must_be_invariant=on_mismatch == "raise")
    if _ATTACHED not in vars(trainer):
        _Attachment(trainer).install()
    vars(trainer)[_ATTACHED].on_mismatch = on_mismatch
    return trainer


def _check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, GRPOTrainer):
        raise TypeError(f"trainer is a {type(trainer).__name__}; attach takes a trl.GRPOTrainer.")
    for name in _REPLACED:
        if not hasattr(trainer, name):
            raise ImportError(f"This TRL's GRPOTrainer has no {name}. Install trl==1.20.")
    for name, why in _UNSUPPORTED.items():
        if getattr(trainer, name, False):
            raise ValueError(f"The trainer has {name}=True, but {why}.")
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        raise ValueError("The trainer uses FSDP version 1, which is not supported. Use version 2.")
    check_temperature(trainer.temperature)
    if trainer.generation_config.temperature != trainer.temperature:
        raise ValueError(
            f"generation_kwargs samples at temperature {trainer.generation_config.temperature}, "
            f"but the trainer scores at {trainer.temperature}. Set only GRPOConfig's temperature."
        )


def _pin_models(trainer: Any, must_be_invariant: bool) -> None:
    found = policy_of(trainer.model)
    if found is None or found.invariant:
        _check_dropout(trainer.model)
    elif must_be_invariant:
        raise InvarianceError(
            "The trainer's model is pinned without invariant=True, so its logprobs would differ. "
            "Pin it with Policy(..., invariant=True), or pass on_mismatch='log' to measure the gap."
        )
    if found is None:
        pin(trainer.model, Policy(invariant=True))
    if trainer.ref_model is None:
        return
    try:
        # With the same kernels, the KL term is exactly 0 until the weights move.
        pin(trainer.ref_model, policy_of(trainer.model))
    except BaseException:
        if found is None:
            unpin(trainer.model)
        raise


def _check_dropout(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and module.p > 0:
            raise InvarianceError(
                f"{name} applies dropout with p={module.p}, so no two passes would agree. "
                "Pass disable_dropout=True to GRPOConfig."
            )


class _Attachment:
    """Stands in for some of one trainer's methods."""

    on_mismatch: OnMismatch

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.trainers_batch = trainer._generate_and_score_completions
        self.trainers_loss = trainer._compute_loss
        self.latest_BC = torch.empty(0, 0)  # what the last scoring pass gave
        self.sampled_at = {"train": 0, "eval": 0}  # optimizer steps
        self.counts: dict[str, list[float]] = {}  # identical and compared since the last log

    def install(self) -> None:
        stand_ins = {theirs: getattr(self, ours) for theirs, ours in _REPLACED.items()}
        vars(self.trainer).update({**stand_ins, _ATTACHED: self})

    @property
    def mode(self) -> str:
        return "train" if self.trainer.model.training else "eval"

    def new_batch(self, inputs: Any) -> Any:
        self.sampled_at[self.mode] = self.trainer.state.global_step
        return self.trainers_batch(inputs)

    def sample(
        self, prompt_ids: list[list[int]], images: Any, fields: Any, *_: Any, **__: Any
    ) -> tuple[list[Any], list[Any], None]:
        _refuse_extras({"images": images})
        trainer, config = self.trainer, self.trainer.generation_config
        pad = partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
        prompts = [torch.tensor(ids, dtype=torch.long) for ids in prompt_ids]
        with trainer.accelerator.autocast():
            drawn = rollout(
                trainer.model_wrapped,
                pad(prompts),
                pad([torch.ones_like(prompt) for prompt in prompts]),
                max_new_tokens=config.max_new_tokens,
                temperature=trainer.temperature,
                generation_config=config,
            )
        tokens, chances = (
            [row[new].tolist() for row, new in zip(x, drawn.completion_mask, strict=True)]
            for x in (drawn.input_ids, drawn.logprobs)
        )
        return tokens, chances, None

    def score(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **extras: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        _refuse_extras(extras)
        measure = partial(self._measure, compute_entropy)
        routing = {"output_router_logits": True} if compute_aux_loss else {}
        size = batch_size or len(input_ids)
        parts, balances = [], []
        for ids_BS, real_BS in zip(
            input_ids.split(size), attention_mask.bool().split(size), strict=True
        ):
            wanted_BS = nn.functional.pad(
                real_BS[:, -logits_to_keep:], (ids_BS.shape[1] - logits_to_keep, 0)
            )
            with self.trainer.accelerator.autocast():
                part, output = measure_tokens(model, ids_BS, real_BS, wanted_BS, measure, **routing)
            parts.append(part[:, -logits_to_keep:])
            if compute_aux_loss:
                balances.append(torch.as_tensor(output.aux_loss or 0.0, device=part.device))
        figures_BCM = torch.cat(parts)
        self.latest_BC = figures_BCM[..., 0].detach()
        return (
            figures_BCM[..., 0],
            figures_BCM[..., 1] if compute_entropy else None,
            torch.stack(balances).mean() if compute_aux_loss else None,
        )

    def _measure(self, with_entropy: bool, logits_RV: Tensor, tokens_R: Tensor) -> Tensor:
        temperature = self.trainer.temperature
        figures = [logprobs(logits_RV, tokens_R, temperature=temperature)]
        if with_entropy:
            trained = getattr(self.trainer, "_entropy_bonus_enabled", True)
            wide_RV = (logits_RV if trained else logits_RV.detach()).float()
            all_RV = (wide_RV / temperature).log_softmax(-1).clamp(min=-1e4)  # 0 * -inf is NaN
            figures.append(-(all_RV.exp() * all_RV).sum(-1))
        return torch.stack(figures, 1)

    def loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        sampled_BC = inputs.get(_SAMPLED)
        if sampled_BC is None:
            raise ValueError(
                "This batch came without the sampler's logprobs. Call attach before training, and "
                "have any rollout_func return those of attnpin.rollout."
            )
        loss = self.trainers_loss(model, {**inputs, _OLD: sampled_BC})
        # Once the weights have moved, the comparison is with the pass that TRL made beforehand.
        moved = self.trainer.state.global_step != self.sampled_at[self.mode]
        scored_BC = inputs[_OLD] if moved and _OLD in inputs else self.latest_BC
        drawn_BC = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
        self._compare(sampled_BC[drawn_BC], scored_BC[drawn_BC])
        return loss

    def _compare(self, sampled_T: Tensor, scored_T: Tensor) -> None:
        """Every rank sees every rank's figures, so that all of them raise or none does."""
        gaps_T = (scored_T.double() - sampled_T.double()).nan_to_num(math.inf)
        low, high = gaps_T.aminmax() if len(gaps_T) else gaps_T.new_zeros(2)
        mine = torch.stack([low, high, (gaps_T == 0).sum(), gaps_T.new_tensor(len(gaps_T))])
        ranks = self.trainer.accelerator.gather(mine[None])
        low, high = ranks[:, 0].min(), ranks[:, 1].max()
        identical, total = ranks[:, 2:].sum(0).tolist()
        gap = abs(float(max(-low, high)))
        self._log(gap, float(low.exp()), float(high.exp()), identical, total)
        if identical == total or self.on_mismatch == "log":
            return
        message = (
            f"At step {self.trainer.state.global_step + 1}, {total - identical:.0f} of {total:.0f} "
            f"logprobs differ between sampling and training, by up to {gap:.3g}. Run "
            "attnpin.verify(trainer.model) to find the module, and check that nothing changes the "
            "weights, adapters or temperature in between."
        )
        if self.on_mismatch == "raise":
            raise InvarianceError(message)
        warnings.warn(message, stacklevel=2)

    def _log(self, gap: float, low: float, high: float, identical: float, total: float) -> None:
        """TRL averages each list when it logs and then empties it, so each holds one value."""
        metrics = self.trainer._metrics[self.mode]
        if not metrics["attnpin/identical"]:
            self.counts[self.mode] = [0, 0]
        counts = self.counts[self.mode]
        counts[:] = counts[0] + identical, counts[1] + total
        metrics["attnpin/identical"] = [counts[0] / counts[1] if counts[1] else 1.0]
        extremes = (("logprob_gap", max, gap), ("ratio_min", min, low), ("ratio_max", max, high))
        for name, extreme, value in extremes:
            metrics[f"attnpin/{name}"] = [extreme([*metrics[f"attnpin/{name}"], value])]


def _refuse_extras(extras: dict[str, Any]) -> None:
    for name, value in extras.items():
        if value is not None:
            raise ValueError(f"The batch has {name}, but attach supports text alone. Leave it out.")
