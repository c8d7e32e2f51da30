"""`attach(reproducible=True)`: a run that ends in the same weights on any number of ranks."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from itertools import chain
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn
from trl import GRPOTrainer, RLOOTrainer

from attnpin.compat import trl as internals
from attnpin.distributed.accumulating import accumulating, check_optimizer
from attnpin.distributed.clipping import clip_grad_norm_
from attnpin.distributed.digest import weights_digest
from attnpin.rl.seeds import batch_seeds

_PADDED_SUM = "adds over a padded row, in an order that follows the batch"
_BY_BATCH = "is worked out over each micro-batch"
# A trainer's settings, the values that are known to be safe, and what any other does.
_BOTH: dict[str, tuple[tuple[Any, ...], str]] = {
    "fp16": ((False,), "scales the loss"),
    "ignore_data_skip": ((False,), "starts a resumed run on other prompts"),
    "auto_find_batch_size": ((False,), "changes the step's batch"),
}
_GRPO = _BOTH | {
    "loss_type": (
        ("dapo", "cispo", "grpo", "dr_grpo"),
        "gives a token a weight that follows the batch",
    ),
    "importance_sampling_level": (("token",), _PADDED_SUM),
    "off_policy_mask_threshold": ((None,), _PADDED_SUM),
    "top_entropy_quantile": ((1.0,), _BY_BATCH),
    "entropy_coef": ((0.0,), _BY_BATCH),
    "use_adaptive_entropy": ((False,), _BY_BATCH),
}
_RLOO = _BOTH | {"beta": ((0.0,), _PADDED_SUM), "num_iterations": ((1,), _PADDED_SUM)}


def check_reproducible(trainer: Any) -> None:
    for objection in _objections(trainer):
        raise ValueError(f"reproducible=True can't be honoured: {objection}.")


def _objections(trainer: Any) -> Iterator[str]:
    args, stock = trainer.args, GRPOTrainer if isinstance(trainer, GRPOTrainer) else RLOOTrainer
    for name, (safe, why) in (_GRPO if stock is GRPOTrainer else _RLOO).items():
        if (value := getattr(args, name)) not in safe:
            yield f"{name}={value!r} {why}. Set it to {' or '.join(map(repr, safe))}"
    if args.steps_per_generation != args.gradient_accumulation_steps:
        yield (
            "each rank would choose which of its samples go into a step. Leave out "
            "steps_per_generation and generation_batch_size"
        )
    if trainer.aux_loss_enabled:
        yield f"the experts' balancing loss {_BY_BATCH}. Set router_aux_loss_coef=0"
    for name in ("tools", "environment_factories", "rollout_func"):
        if getattr(trainer, name, None):
            yield f"the trainer has {name}, whose samples can't be given seeds. Leave that out"
    if any(isinstance(function, nn.Module) for function in trainer.reward_funcs):
        yield "a reward model's scores follow its batch. Call it from a function, pinned"
    if not isinstance(trainer.train_dataset, Dataset):
        yield "a streamed dataset's order follows its shards. Pass a datasets.Dataset"
    if trainer.use_vllm and "seed" in trainer.vllm_generation.generation_kwargs:
        yield "generation_kwargs has a seed, and each sample needs its own. Leave it out"
    for name in internals.STEP_METHODS:
        if getattr(type(trainer), name) is not getattr(stock, name):
            yield f"{type(trainer).__name__} has a {name} of its own. Use TRL's"


class Reproducing:
    """Stands in for more of one trainer's methods, round those of its attachment."""

    def __init__(self, trainer: Any, sampler: Any) -> None:
        self.trainer, self.sampler = trainer, sampler
        self.block, self.is_open = ExitStack(), False
        self.count: Tensor | None = None  # what the step's sum is divided by
        ours = {
            "train": self.train,
            "training_step": self.training_step,
            "log": self.log,
            internals.SAMPLE: self.sample,
            internals.SCORE: self.score,
            internals.LOSS: self.loss,
            internals.ORDER: self.order,
            internals.CLIP: lambda model: self._norm(model, trainer.args.max_grad_norm),
            internals.NORM: lambda model, grad_norm=None: self._known(model, grad_norm),
        }
        self.theirs = {name: internals.replace(trainer, name, x) for name, x in ours.items()}
        # The block keeps the ranks apart itself, and leaving this would join them again.
        internals.replace(trainer.accelerator, "no_sync", lambda model: nullcontext())
        if trainer.args.optim == "adamw_torch_fused" and trainer.accelerator.device.type == "cpu":
            trainer.args.optim = type(trainer.args.optim)("adamw_torch")
        sampler.take_seeds()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.is_open = False
        with self.block:  # which an error may have left open
            return self.theirs["train"](*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = self.theirs["training_step"](*args, **kwargs)
        if self.trainer.accelerator.sync_gradients:
            self.is_open = False
            self.block.close()
        return loss

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs["attnpin/weights_digest"] = weights_digest(self.trainer.model)
        self.theirs["log"](logs, *args, **kwargs)

    def order(self, *args: Any, **kwargs: Any) -> Any:
        return _ByEpoch(self.theirs[internals.ORDER](*args, **kwargs), self.trainer)

    def sample(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        trainer, step = self.trainer, self.trainer.state.global_step
        if trainer.model.training and step % trainer.num_iterations:
            raise ValueError(
                f"Step {step + 1} reuses samples that its checkpoint doesn't hold. Resume from a "
                f"multiple of num_iterations, {trainer.num_iterations}."
            )
        by_rank = gather_object([prompt_ids])
        seeds = iter(batch_seeds(trainer.args.seed, step, chain(*by_rank)))
        self.sampler.seeds = [[next(seeds) for _ in prompts] for prompts in by_rank]
        return self.theirs[internals.SAMPLE](prompt_ids, *args, **kwargs)

    def score(self, *args: Any, **kwargs: Any) -> Any:
        result, count = self.theirs[internals.SCORE](*args, **kwargs), self.count
        if result[0].requires_grad:
            result[0].register_hook(lambda grad: grad / count)
        return result

    def loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        """TRL's divisors follow the ranks and micro-batches, and each rounds in its own way.

        So the backward pass starts from their product, which leaves each term a gradient of
        exactly 1, and `score` then divides by the whole step's count. The value stays TRL's.
        """
        trainer, args = self.trainer, self.trainer.args
        if not (trainer.model.training and torch.is_grad_enabled()):
            return self.theirs[internals.LOSS](model, inputs)
        if not self.is_open:
            check_optimizer(trainer.optimizer)
            self.block.enter_context(accumulating(model))
            self.is_open = True
        kind, rows = getattr(args, "loss_type", None), len(inputs["completion_ids"])
        slots = args.max_completion_length if kind == "dr_grpo" else 1
        one = torch.ones((), device=trainer.accelerator.device)
        self.count, divisors, share = (
            one * (args.generation_batch_size * slots),
            [rows * slots],
            one,
        )
        if kind in ("dapo", "cispo"):  # TRL divides by this count over the ranks'
            self.count, divisors = inputs[internals.TOKENS].clamp(min=1).to(one), []
            inputs = inputs | {internals.TOKENS: one * args.world_size}
            share = args.world_size / self.count
            _undoing([args.world_size], one)
            _undoing([args.gradient_accumulation_steps], one)
        elif kind is not None:
            divisors.insert(0, args.gradient_accumulation_steps)
        loss = self.theirs[internals.LOSS](model, inputs)
        start = _undoing(divisors, one)
        loss.register_hook(lambda _: start)
        return loss * share

    def _norm(self, model: nn.Module, most: float) -> Tensor:
        return clip_grad_norm_(model.parameters(), most)

    def _known(self, model: nn.Module, norm: Tensor | None) -> Tensor:
        return self._norm(model, math.inf) if norm is None else norm


def _undoing(divisors: list[int], one: Tensor) -> Tensor:
    """A GPU multiplies by each reciprocal instead, which for a few, such as 41, doesn't give 1."""
    left = product = one * math.prod(divisors)
    for divisor in divisors:
        left = left / divisor
    if left != 1:
        raise ValueError(
            f"On this device TRL's loss doesn't divide exactly by {divisors}. Choose another "
            "per_device_train_batch_size or gradient_accumulation_steps."
        )
    return product


class _ByEpoch(torch.utils.data.Sampler[int]):
    """TRL's sampler goes on from its last shuffle, which a resumed run has not made."""

    def __init__(self, sampler: Any, trainer: Any) -> None:
        self.sampler, self.trainer = sampler, trainer

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        args = self.trainer.args
        steps = len(self) // (args.generation_batch_size * args.gradient_accumulation_steps)
        if self.sampler.shuffle:
            epoch = self.trainer.state.global_step // max(steps, 1)
            self.sampler.generator.manual_seed(args.seed + (epoch << 16))
        yield from self.sampler
