"""What the plug-in adds to vLLM's workers. `sending` calls the `attnpin_` methods."""

import json
from typing import Any

from safetensors.torch import load_file
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import Worker

from attnpin.integrations.vllm import internals
from attnpin.integrations.vllm.manifest import Manifest
from attnpin.integrations.vllm.sampling import make_exact
from attnpin.records.errors import InvarianceError

_logger = init_logger("vllm.attnpin")


class Pinned:
    model_config: Any
    model_runner: Any

    def load_model(self, **keywords: Any) -> None:
        super().load_model(**keywords)  # type: ignore[misc]
        self.model_runner.sampler = make_exact(self.model_runner.sampler)

    def execute_model(self, scheduler_output: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            self._pinned.weights.check_whole()
        return super().execute_model(scheduler_output)  # type: ignore[misc]

    def reload_weights(
        self,
        weights_iterator: Any = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """The model's own format is the checkpoint's, and only that path checks the tensors."""
        super().reload_weights(weights_iterator, weights_path, True)  # type: ignore[misc]
        self._pinned.weights.check_whole()

    def finish_weight_update(self) -> None:
        super().finish_weight_update()  # type: ignore[misc]
        self._pinned.weights.check_whole()

    def sleep(self, level: int = 1) -> None:
        super().sleep(level)  # type: ignore[misc]
        if level == 2:
            self._pinned.weights.note_discarded()

    @property
    def _pinned(self) -> Any:
        return self.model_runner.get_model()

    def attnpin_describe(self) -> dict[str, Any]:
        config = self.model_config
        return {
            "dtype": str(config.dtype),
            "logprobs_mode": config.logprobs_mode,
            "return_sampling_mask": config.return_sampling_mask,
            "cached_heads": self._pinned.body.caches.heads(),
        }

    # These return their errors, because an exception's text doesn't get through a server.

    def attnpin_expect(self, manifest: str) -> str | None:
        before = self._pinned.weights.structure
        try:
            self._pinned.expect(Manifest(**json.loads(manifest)))
        except (ValueError, InvarianceError) as error:
            return str(error)
        finally:
            if self._pinned.weights.structure != before:
                self._drop_compiled_code()
        return None

    def attnpin_load(self, tensors: Any) -> str | None:
        """`tensors` is a dict of them, or the path of a safetensors file."""
        try:
            found = load_file(tensors) if isinstance(tensors, str) else tensors
            self._pinned.load_weights(found.items())
        except FileNotFoundError:
            return (
                f"The engine can't see {tensors}. Set the trainer's TMPDIR to a folder that the "
                "two share."
            )
        except ValueError as error:
            return str(error)
        return None

    def _drop_compiled_code(self) -> None:
        if internals.fall_back_to_eager(self.model_runner, self._pinned.body):
            _logger.warning(
                "The trainer's adapters, head or autocast are not those that this engine was "
                "compiled for, so it now runs eagerly. To keep compiled code and CUDA graphs, "
                "give them at start-up, in additional_config['attnpin'] and hf_overrides."
            )


class GPUWorker(Pinned, Worker):
    pass
