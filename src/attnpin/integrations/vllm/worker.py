"""What the plug-in adds to vLLM's workers. Clients call the `attnpin_` methods."""

from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import Worker

from attnpin.compat import vllm as internals
from attnpin.integrations.vllm.sampling import make_exact
from attnpin.records.errors import InvarianceError

_logger = init_logger("vllm.attnpin")


class Pinned:
    model_config: Any
    model_runner: Any
    _is_rebuilt = False  # since the last step, so its layers have neither caches nor graphs
    _checked_head: Any = None
    _is_warming_up = False  # with steps that vLLM makes up, on whatever weights there are
    _is_asleep = False  # its weights, whose memory is then not there to be written

    def load_model(self, **keywords: Any) -> None:
        super().load_model(**keywords)  # type: ignore[misc]
        internals.adapt_runner(self.model_runner)
        with_masks = self.model_config.return_sampling_mask
        self.model_runner.sampler = make_exact(self.model_runner.sampler, with_masks)
        self._checked_head = self._pinned.compute_logits

    def compile_or_warm_up_model(self) -> Any:
        self._is_warming_up = True
        times = super().compile_or_warm_up_model()  # type: ignore[misc]
        self._is_warming_up = False
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens and not self._is_warming_up:
            self._check_whole()
            if self._is_rebuilt:  # not during the update, when the cache may be asleep
                self._pinned.connect()
                self._capture_again()
                self._is_rebuilt = False
            if self._pinned.compute_logits != self._checked_head:
                self._check_head()
        return super().execute_model(scheduler_output)  # type: ignore[misc]

    def reload_weights(
        self,
        weights_iterator: Any = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """The model's own format is the checkpoint's, and only that path checks the tensors."""
        super().reload_weights(weights_iterator, weights_path, True)  # type: ignore[misc]
        self._check_whole(proven=False)

    def finish_weight_update(self) -> None:
        super().finish_weight_update()  # type: ignore[misc]
        self._check_whole(proven=False)

    def sleep(self, level: int = 1) -> None:
        super().sleep(level)  # type: ignore[misc]
        self._is_asleep = self.model_config.enable_sleep_mode
        if level == 2:
            self._pinned.served.weights.note_discarded()

    def wake_up(self, tags: list[str] | None = None) -> None:
        super().wake_up(tags)  # type: ignore[misc]
        if tags is None or "weights" in tags:
            self._is_asleep = False

    @property
    def _pinned(self) -> Any:
        return self.model_runner.get_model()

    def attnpin_describe(self) -> dict[str, Any]:
        config = self.model_config
        return {
            "dtype": str(config.dtype),
            "logprobs_mode": config.logprobs_mode,
            "return_sampling_mask": config.return_sampling_mask,
            "version": self._pinned.served.version,
            "cached_heads": self._pinned.body.caches.heads(),
        }

    def attnpin_objection(self) -> str | None:
        return self._pinned.served.weights.objection()

    def attnpin_ask(self, method: str, given: Any) -> str | None:
        """Returns its error, because an exception's text doesn't get through a server."""
        steps = {"expect": self._expect, "load": self._pinned.served.load, "prove": self._prove}
        if self._is_asleep:
            return "The engine's weights are asleep. Call its wake_up(tags=['weights']) first."
        try:
            steps[method](given)
        except (ValueError, InvarianceError) as error:
            return str(error)
        return None

    def _expect(self, manifest: str) -> None:
        pinned = self._pinned
        pinned.served.expect(manifest)
        if pinned.body.model is not pinned.served.model:
            self._is_rebuilt = True
            pinned.hold()
            if internals.stop_compiled_code(self.model_runner, pinned.body):
                _logger.warning(
                    "The trainer's adapters, dtypes or autocast are not those that this engine "
                    "was compiled for, so from now on it runs uncompiled, with graphs for decoding."
                )

    def _prove(self, proof: str) -> None:
        if self._is_rebuilt and not self._pinned.served.weights.awaited:
            self._pinned.connect()  # which may refuse, and this is the time to say so
        self._pinned.served.prove(proof, self._pinned.compute_logits)

    def _capture_again(self) -> None:
        # PEFT copies these tokens' ids from the host in each pass, which a graph can't.
        if not any(each["tokens"] for each in self._pinned.served.form.adapters.values()):
            internals.capture_decoding(self.model_runner)

    def _check_whole(self, proven: bool = True) -> None:
        weights = self._pinned.served.weights
        if weights.objection() if proven else weights.awaited:
            raise ValueError(weights.objection())

    @torch.inference_mode()
    def _check_head(self) -> None:
        head = self._pinned.compute_logits
        if (objection := self._pinned.served.head_objection(head)) is not None:
            raise InvarianceError(objection)
        self._checked_head = head


class GPUWorker(Pinned, Worker):
    pass
