"""The Ray workers that hold the trained models, and send the actor's weights to vLLM."""

import json
from functools import cache
from typing import Any

from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker
from verl.workers.rollout.vllm_rollout import ServerAdapter

from attnpin.distributed.accumulating import check_optimizer
from attnpin.distributed.digest import weights_digest
from attnpin.engine.sending import Update
from attnpin.integrations.verl.settings import Options
from attnpin.records.errors import InvarianceError


class ModelWorker(TrainingWorker):
    def __init__(self, config: Any) -> None:
        _register_engines()
        super().__init__(config)
        if not hasattr(self.engine, "options"):
            raise InvarianceError(
                f"ATTNPIN_VERL is on, but verl chose a {type(self.engine).__name__}. attnpin has "
                "kernels only for CUDA and CPUs. Unset VERL_ENGINE_VENDOR, or ATTNPIN_VERL."
            )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def attnpin_configure(self, options: Options) -> int:
        """Returns the number of data-parallel replicas."""
        if options.reproducible:
            check_optimizer(self.engine.optimizer)
        self.engine.options = options
        return self.engine.get_data_parallel_size()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def attnpin_digest(self) -> int:
        """verl logs only numbers, and a float holds this many digits."""
        return int(weights_digest(self.engine.module)[:12], 16)


class ActorWorker(ActorRolloutRefWorker):
    actor_worker_cls = ref_worker_cls = ModelWorker
    rollout: Any

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self) -> None:
        super().init_model()
        if (stock := self.rollout) is not None:
            self.rollout = Sender(stock.config, stock.model_config, stock.device_mesh)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def attnpin_configure(self, options: Options) -> int:
        return self.actor.attnpin_configure(options)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def attnpin_digest(self) -> int:
        return self.actor.attnpin_digest()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def attnpin_metrics(self) -> dict[str, float]:
        return self.actor.engine.metrics()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps: int | None = None, mode: str = "auto") -> None:
        await super().update_weights(global_steps, mode)
        self.actor.engine.note_sent(global_steps)


class Sender(ServerAdapter):
    """verl's transport, between our announcement and our proof."""

    async def update_weights(self, update: Update, global_steps: int | None, **_: Any) -> None:
        await self._ask("expect", json.dumps(update.manifest._asdict()))
        await super().update_weights(update.tensors, global_steps)
        await self._ask("prove", json.dumps(update.proof))

    async def _ask(self, method: str, given: str) -> None:
        if self._ensure_server_handle():  # on one rank for each replica
            await self.server_handle.attnpin_ask.remote(method, given)


@cache
def _register_engines() -> None:
    """Only in a worker: verl's engines import libraries that need a GPU."""
    from verl.workers.engine import EngineRegistry

    from attnpin.integrations.verl.critic import CriticEngine
    from attnpin.integrations.verl.policy import PolicyEngine

    # One that names its vendor is chosen before verl's own.
    for model_type, kind in (("language_model", PolicyEngine), ("value_model", CriticEngine)):
        EngineRegistry.register(model_type, "fsdp2", "cuda", "nvidia")(kind)
