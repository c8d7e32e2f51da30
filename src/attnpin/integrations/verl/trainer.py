"""verl's trainers, with our workers and our sampler."""

from typing import Any

import ray
from omegaconf import OmegaConf
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1 import PPOTrainerColocateAsync, PPOTrainerSync
from verl.workers.rollout.replica import RolloutReplicaRegistry

from attnpin.integrations.verl import reproducing, settings


class Exact:
    role_worker_mapping: dict[Any, Any]
    actor_rollout_wg: Any
    critic_wg: Any
    use_critic: bool

    def __init__(self, config: Any) -> None:
        # Again, since a program of the user's own may not have validated it.
        settings.check(OmegaConf.to_container(config, resolve=True))
        self.options = settings.Options(**config.get("attnpin", {}))
        RolloutReplicaRegistry.register("vllm", _replica_class)
        super().__init__(config)  # type: ignore[call-arg]

    def _init_resource_pool_mgr(self) -> None:
        from attnpin.integrations.verl import workers

        super()._init_resource_pool_mgr()  # type: ignore[misc]
        for role in self.role_worker_mapping:
            kind = workers.ModelWorker if role == Role.Critic else workers.ActorWorker
            self.role_worker_mapping[role] = ray.remote(kind)

    def _setup(self) -> None:
        super()._setup()  # type: ignore[misc]
        self.actor_replicas = self.actor_rollout_wg.attnpin_configure(self.options)[0]
        if self.use_critic:
            self.critic_replicas = self.critic_wg.attnpin_configure(self.options)[0]

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, float]) -> Any:
        batch = super().step(metrics, timing_raw)  # type: ignore[misc]
        metrics.update(self.actor_rollout_wg.attnpin_metrics()[0])
        return batch


class Sync(Exact, PPOTrainerSync):
    pass


class Reproducible(Sync):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        manager = "actor_rollout_ref.rollout.agent.agent_loop_manager_class"
        OmegaConf.update(config, manager, f"{reproducing.__name__}.Agents", force_add=True)

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, float]) -> Any:
        self.prompts: list[str] = []
        batch = super().step(metrics, timing_raw)
        metrics["attnpin/weights_digest"] = self.actor_rollout_wg.attnpin_digest()[0]
        if self.use_critic:
            metrics["attnpin/critic_digest"] = self.critic_wg.attnpin_digest()[0]
        return batch

    def _submit_batch_to_rollout(self, batch: Any) -> int:
        self.prompts += batch["uid"]
        return super()._submit_batch_to_rollout(batch)

    def _balance_batch(self, *args: Any, **keywords: Any) -> Any:
        """Advantages are sums over the batch, in its order."""
        return reproducing.in_order(super()._balance_batch(*args, **keywords), self.prompts)

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        super()._update_actor(reproducing.dealt(batch, self.actor_replicas), metrics)
        return batch

    def _update_critic(self, batch: Any, metrics: dict[str, Any]) -> Any:
        super()._update_critic(reproducing.dealt(batch, self.critic_replicas), metrics)
        return batch


def synchronous(config: Any) -> Sync:
    is_reproducible = OmegaConf.select(config, "attnpin.reproducible")
    return (Reproducible if is_reproducible else Sync)(config)


class ColocateAsync(Exact, PPOTrainerColocateAsync):
    pass


def _replica_class() -> type:
    from attnpin.integrations.verl.server import Replica

    return Replica
