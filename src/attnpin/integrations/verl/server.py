"""verl's vLLM server, with our plug-in in it."""

import os
from typing import Any

import ray
from transformers import AutoConfig
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica

from attnpin.integrations.verl.settings import SAMPLE, truncates
from attnpin.records import settings
from attnpin.rl.seeds import sample_seed


class Replica(vLLMReplica):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        if not self.is_reward_model:
            self.server_class = ray.remote(Server)


class Server(vLLMHttpServer):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        os.environ["ATTNPIN_VLLM"] = "1"  # here alone, so that a reward model's engine stays stock
        super().__init__(*args, **keywords)
        # Keeps vLLM's LoRA kernels off. Nothing is merged: adapters come with our update.
        self.model_config.lora["merge"] = True

    async def attnpin_ask(self, method: str, given: str) -> None:
        errors = await self.engine.collective_rpc("attnpin_ask", args=(method, given))
        for error in filter(None, errors):
            raise ValueError(error)

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], *args: Any, **keywords: Any
    ) -> Any:
        if SAMPLE in sampling_params:
            step, number = sampling_params.pop(SAMPLE)
            sampling_params["seed"] = sample_seed(self.config.seed, step, prompt_ids, number)
        is_cut = truncates(sampling_params.get("top_k", -1), sampling_params.get("top_p", 1))
        if is_cut and self.config.logprobs_mode == "processed_logprobs":
            # Validation may truncate. It asks for logprobs that we would refuse, and never reads.
            sampling_params["logprobs"] = False
        return await super().generate(prompt_ids, sampling_params, *args, **keywords)

    def _preprocess_engine_kwargs(self, engine_kwargs: dict[str, Any]) -> None:
        super()._preprocess_engine_kwargs(engine_kwargs)
        options = dict(engine_kwargs.get("additional_config", {}).get("attnpin", {}))
        engine_kwargs["additional_config"] = {"attnpin": options | {"require_proof": True}}
        engine_kwargs["hf_overrides"] = _overrides(self.model_config)

    def _get_worker_extension_cls(self) -> str:
        return "attnpin.integrations.verl.extension.Extension"

    def _resolve_sleep_level(self) -> int:
        """Level 2 discards the weights, and under LoRA only adapters are sent again."""
        return 1 if self.model_config.lora_rank else 2


def _overrides(model_config: Any) -> dict[str, Any]:
    """What verl changes in the trainer's config, and doesn't tell vLLM."""
    trust = model_config.trust_remote_code
    saved = AutoConfig.from_pretrained(model_config.local_path, trust_remote_code=trust)
    old, new = saved.get_text_config().to_dict(), model_config.hf_config.get_text_config().to_dict()
    return {k: x for k, x in new.items() if old.get(k) != x and not settings.HARMLESS.fullmatch(k)}
