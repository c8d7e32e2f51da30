"""What makes a run the same on any number of ranks, outside the engines: seeds, and order."""

from typing import Any

import ray
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, AgentLoopWorkerTQ

from attnpin.compat import verl as internals
from attnpin.integrations.verl.settings import SAMPLE


class Agents(AgentLoopManagerTQ):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.agent_loop_workers_class = ray.remote(Agent)


class Agent(internals.actor_class(AgentLoopWorkerTQ)):  # type: ignore[misc]
    async def _run_agent_loop(
        self, sampling_params: dict[str, Any], trajectory: dict[str, Any], **keywords: Any
    ) -> Any:
        """The server makes the seed, since it has the tokens of each turn."""
        named = sampling_params | {SAMPLE: (int(trajectory["step"]), keywords["session_id"])}
        return await super()._run_agent_loop(named, trajectory, **keywords)


def in_order(batch: Any, prompts: list[str]) -> Any:
    """By prompt, sample and output, with padding last. verl's order is that of arrival."""
    places = {uid: place for place, uid in enumerate(prompts)}

    def place_of(key: str) -> tuple[int, int, int]:
        uid, sample, output = key.rsplit("_", 2)
        return places.get(uid, len(places)), int(sample), int(output)

    return batch.select_keys(sorted(batch.keys, key=place_of))


def dealt(batch: Any, replicas: int) -> Any:
    """Each replica cuts its share into mini-batches, which then hold the same samples together."""
    return batch.select_keys([key for n in range(replicas) for key in batch.keys[n::replicas]])
