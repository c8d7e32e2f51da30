"""verl's FSDP2 engine, around a pinned model. verl's batches are jagged tensors."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from verl.utils.device import get_device_id
from verl.utils.fsdp_utils import get_init_weight_context_manager
from verl.utils.metric import AggregationType
from verl.utils.tensordict_utils import assign_non_tensor
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.engine import FSDPEngine
from verl.workers.engine.utils import detach_tree

from attnpin.compat import verl as internals
from attnpin.distributed.accumulating import accumulating
from attnpin.distributed.clipping import clip_grad_norm_
from attnpin.distributed.fsdp import is_unit
from attnpin.distributed.groups import Group
from attnpin.distributed.hooks import around
from attnpin.distributed.wrappers import unwrap
from attnpin.hf.parallel.context import split_tokens
from attnpin.hf.parallel.plans import Plan
from attnpin.integrations.verl import resharding
from attnpin.integrations.verl.settings import Options
from attnpin.pinning import pin
from attnpin.records.errors import InvarianceError
from attnpin.records.policy import Policy


class PinnedEngine(FSDPEngine):
    options = Options()

    def auto_class(self) -> Any:
        """The one of transformers' that loads this engine's model."""
        raise NotImplementedError

    def outputs(self, batch: Any, ids_BS: Tensor, real_BS: Tensor) -> dict[str, Tensor]:
        """Each `[B, S]`, and about the token that follows."""
        raise NotImplementedError

    def forward_step(self, batch: Any, loss_function: Any, forward_only: bool) -> tuple[Any, Any]:
        """With no autocast: FSDP2 has cast the weights, and vLLM runs them as they are."""
        _refuse_media(batch)
        batch = batch.to(get_device_id())
        ids = batch["input_ids"]
        lengths_B = ids.offsets().diff()
        real_BS = torch.arange(int(lengths_B.max()), device=ids.device) < lengths_B[:, None]
        ids_BS = ids.values().new_zeros(real_BS.shape).masked_scatter(real_BS, ids.values())
        found = {
            name: torch.nested.nested_tensor_from_jagged(x_BS[real_BS], ids.offsets())
            for name, x_BS in self.outputs(batch, ids_BS, real_BS).items()
        }
        loss, logged = self._loss(loss_function, found, batch)
        return loss, {"model_output": detach_tree(found), **logged}

    def forward_backward_batch(self, batch: Any, loss: Any, forward_only: bool = False) -> Any:
        is_summed = self.options.reproducible and not forward_only
        with accumulating(self.module) if is_summed else nullcontext():
            return super().forward_backward_batch(batch, loss, forward_only)

    def optimizer_step(self) -> float:
        if not self.options.reproducible:
            return super().optimizer_step()
        norm = clip_grad_norm_(self.module.parameters(), self.optimizer_config.clip_grad)
        if norm.isfinite():  # verl skips the step too
            self.optimizer.step()
        return norm.item()

    def load_checkpoint(self, local_path: str, *args: Any, **keywords: Any) -> None:
        with resharding.for_mesh(local_path, self.device_mesh) as folder:
            super().load_checkpoint(folder, *args, **keywords)

    def _loss(self, function: Any, found: dict[str, Any], batch: Any) -> tuple[Any, Any]:
        if function is None:
            return None, {"loss": 0.0, "metrics": {}}
        # verl multiplies a loss by the replicas, and averages gradients and logs over them.
        # `accumulating` adds gradients instead, so then only the logs need that factor.
        factor = self.get_data_parallel_size() if self.options.reproducible else 1
        assign_non_tensor(batch, dp_size=self.get_data_parallel_size() // factor)
        group = self.get_data_parallel_group()
        loss, metrics = function(model_output=found, data=batch, dp_group=group)
        for metric in metrics.values():
            if getattr(metric, "aggregation", None) == AggregationType.SUM:
                metric.values = [x * factor for x in metric.values]
        return loss, {"loss": loss.item() * factor, "metrics": metrics}

    def _gradient_sync_context(self, *, is_last_micro_batch: bool) -> Any:
        """`accumulating` has that switch of FSDP2's."""
        leave_alone = is_last_micro_batch or self.options.reproducible
        return super()._gradient_sync_context(is_last_micro_batch=leave_alone)

    def _build_model_optimizer(self) -> None:
        with torch.random.fork_rng([]):  # so that new heads and adapters start alike in each run
            torch.default_generator.manual_seed(self.engine_config.seed)
            super()._build_model_optimizer()

    def _build_module(self) -> nn.Module:
        """As a sampler loads it. verl would patch its classes, and round its rotary table."""
        given = self.model_config
        is_tied = given.hf_config.tie_word_embeddings
        with get_init_weight_context_manager(not is_tied, self.device_mesh)():
            model = self.auto_class().from_pretrained(
                given.local_path,
                config=given.hf_config,
                dtype=PrecisionType.to_dtype(self.engine_config.model_dtype or "fp32"),
                attn_implementation="eager",  # until it is pinned; verl's default needs a package
                trust_remote_code=given.trust_remote_code,
            )
        if given.enable_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def _build_fsdp_module(self, model: nn.Module) -> nn.Module:
        if self.use_ulysses_sp:
            _split_context(unwrap(model), Group(self.ulysses_parallel_group))
        model = super()._build_fsdp_module(pin(model, Policy(invariant=True)))
        for unit in filter(is_unit, model.modules()):
            internals.keep_input_dtypes(unit)
        return model


def _split_context(root: Any, group: Group) -> None:
    """As `parallelize` does for "cp", but verl shards weights, and averages, over these too."""
    plan = Plan(root)
    split_tokens(plan, root, group)
    for module, name, value in plan.settings:
        setattr(module, name, value)
    for module, steps in plan.steps:
        around(module, steps)


def _refuse_media(batch: Any) -> None:
    for inputs in batch.get("multi_modal_inputs", ()):
        for name in getattr(inputs, "data", inputs) or ():
            if name.startswith(("pixel_values", "input_features")):
                raise InvarianceError(
                    f"A sample has {name}, but under attnpin vLLM serves only text. Use data "
                    "without images, videos or sounds, or unset ATTNPIN_VERL."
                )
