"""What verl adds to vLLM's workers, changed to fit the plug-in's."""

from typing import Any

from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightReceiver
from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension


class Extension(vLLMColocateWorkerExtension):
    def monkey_patch_model(self, **_: Any) -> None:
        """Each update brings the tokens that this would ban."""

    def update_weights_from_ipc(self, use_shm: bool) -> None:
        errors: list[str | None] = []  # raised at the end, or the sender would wait for ever

        def load(bucket: list[Any], is_last: bool) -> None:
            errors.append(self.attnpin_ask("load", dict(bucket)))

        BucketedWeightReceiver(self._get_zmq_handle(), self.device, use_shm).receive_weights(load)
        for error in filter(None, errors):
            raise ValueError(error)
