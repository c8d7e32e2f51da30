"""`attach`, and what it refuses."""

from typing import Any, TypeVar

from torch import nn
from trl import GRPOTrainer, RLOOTrainer

from attnpin.compat import trl as internals
from attnpin.distributed.pins import policy_of
from attnpin.distributed.wrappers import unwrap
from attnpin.hf.precision import keep_head_in_float32
from attnpin.integrations.trl.attachment import GRPOAttachment, RLOOAttachment
from attnpin.integrations.trl.engines import EngineSampler
from attnpin.integrations.trl.reproducing import Reproducing, check_reproducible
from attnpin.integrations.trl.rollouts import RolloutSampler
from attnpin.ops.logprobs import check_temperature
from attnpin.pinning import pin, unpin
from attnpin.records.errors import InvarianceError
from attnpin.records.policy import Policy
from attnpin.rl.ratios import OnMismatch, check_on_mismatch

Trainer = TypeVar("Trainer")

_ATTACHED, _REPRODUCING = "_attnpin_attachment", "_attnpin_reproducing"
_UNSUPPORTED = {
    "use_transformers_continuous_batching": (
        "continuous batching takes only transformers' own attention. Turn it off"
    ),
    "is_deepspeed_enabled": "DeepSpeed is not supported. Use DDP or FSDP2",
    "use_liger_kernel": "Liger replaces layers with kernels that are not invariant. Turn it off",
}


def attach(
    trainer: Trainer, *, on_mismatch: OnMismatch = "raise", reproducible: bool = False
) -> Trainer:
    """Give a trainer's sampler and training pass the same logprobs, and check that they do.

    Pins the model with an invariant policy, unless it is pinned already. The sampler's logprobs
    become the denominator of the importance ratio, and each step logs `attnpin/logprob_gap`,
    `attnpin/identical` and `attnpin/ratio_min` and `_max`. Changes this one trainer, in place.

    Args:
        trainer: a `GRPOTrainer` or `RLOOTrainer` that has not begun to train. With
            `use_vllm=True`, its engine must have been started with ATTNPIN_VLLM=1.
        on_mismatch: what to do when any logprob differs: "raise" `InvarianceError` before the
            weights change, "warn", or only "log".
        reproducible: end in the same weights on any number of ranks, given the same batch for
            each step, and log `attnpin/weights_digest`.
    """
    check_on_mismatch(on_mismatch)
    if not isinstance(reproducible, bool):
        raise TypeError(f"reproducible is {reproducible!r}. Pass True or False.")
    _attach(trainer, on_mismatch, reproducible)
    return trainer


def _attach(trainer: Any, on_mismatch: OnMismatch, reproducible: bool) -> None:
    _check_trainer(trainer)
    if reproducible:
        check_reproducible(trainer)
    elif _REPRODUCING in vars(trainer):
        raise ValueError("This trainer was attached with reproducible=True. Pass that again.")
    sampler = EngineSampler(trainer) if trainer.use_vllm else RolloutSampler(trainer)
    if getattr(trainer, "rollout_func", None) is not None and (
        sampler.rules_out_tokens() or sampler.banned
    ):
        raise ValueError(
            "The trainer has a rollout_func and rules tokens out, by top_k, top_p or the like, but "
            "TRL drops the candidates that such a function's tokens were drawn among. Sample the "
            "whole vocabulary, or leave rollout_func out."
        )
    _pin_models(trainer, must_be_invariant=reproducible or on_mismatch == "raise")
    if _ATTACHED not in vars(trainer):
        if getattr(trainer.args, "cast_lm_head_to_fp32", False):
            for model in filter(None, (trainer.model, trainer.ref_model)):
                keep_head_in_float32(unwrap(model))
        kind = GRPOAttachment if isinstance(trainer, GRPOTrainer) else RLOOAttachment
        vars(trainer)[_ATTACHED] = kind(trainer, sampler)
    vars(trainer)[_ATTACHED].comparison.on_mismatch = on_mismatch
    if reproducible and _REPRODUCING not in vars(trainer):
        vars(trainer)[_REPRODUCING] = Reproducing(trainer, vars(trainer)[_ATTACHED].sampler)


def _check_trainer(trainer: Any) -> None:
    if any(kind.__name__ == "AsyncGRPOTrainer" for kind in type(trainer).__mro__):
        raise TypeError(
            "attach can't take TRL's AsyncGRPOTrainer, which trains on a tree of shared prefixes "
            "through a FlashAttention function of its own. Use GRPOTrainer with use_vllm=True, or "
            "an asynchronous loop of your own round update_weights(engine, model, version=step)."
        )
    if not isinstance(trainer, (GRPOTrainer, RLOOTrainer)):
        raise TypeError(
            f"trainer is a {type(trainer).__name__}; attach takes a trl.GRPOTrainer or "
            "trl.RLOOTrainer."
        )
    internals.check_methods(trainer)
    for name, why in _UNSUPPORTED.items():
        if getattr(trainer, name, False) or getattr(trainer.args, name, False):
            raise ValueError(f"The trainer has {name}=True, but {why}.")
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        raise ValueError("The trainer uses FSDP version 1, which is not supported. Use version 2.")
    check_temperature(trainer.temperature)
    if trainer.use_vllm:
        sampled_at = trainer.vllm_generation.generation_kwargs.get("temperature")
    else:
        sampled_at = trainer.generation_config.temperature
    if sampled_at not in (None, trainer.temperature):
        raise ValueError(
            f"generation_kwargs samples at temperature {sampled_at}, but the trainer scores at "
            f"{trainer.temperature}. Set only {type(trainer.args).__name__}'s temperature."
        )


def _pin_models(trainer: Any, must_be_invariant: bool) -> None:
    found = policy_of(trainer.model)
    if found is None or found.invariant:
        _check_dropout(trainer)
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


def _check_dropout(trainer: Any) -> None:
    for name, module in trainer.model.named_modules():
        if isinstance(module, nn.Dropout) and module.p > 0:
            raise InvarianceError(
                f"{name} applies dropout with p={module.p}, so no two passes would agree. "
                f"Pass disable_dropout=True to {type(trainer.args).__name__}."
            )
