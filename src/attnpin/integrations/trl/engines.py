"""Sample in the vLLM engine that a trainer has started or found, and keep its weights current."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object

from attnpin.distributed.wrappers import unwrap
from attnpin.integrations.trl import internals
from attnpin.integrations.trl.rollouts import Sample, truncates
from attnpin.integrations.vllm.clients import Client, client_for
from attnpin.integrations.vllm.manifest import adapter_of
from attnpin.integrations.vllm.sending import Update

_CONSTRAINTS = (
    "structured_outputs_regex",
    "structured_outputs",
    "min_tokens",
    "bad_words",
    "allowed_token_ids",
)
_HOW_TO_CAST = (
    " In TRL, model_init_kwargs={'dtype': ...} sets the model's dtype and bf16=False turns "
    "autocast off. A colocated engine takes the checkpoint's dtype, and a server its --dtype."
)


@contextmanager
def weights_by_file() -> Iterator[None]:
    """Make a trainer in this block for a vLLM server that NCCL can't reach, as on a CPU.

    TRL then opens no communicator, and `attach` sends weights through the temporary folder.
    """
    from trl.generation.vllm_client import VLLMClient

    stock, VLLMClient.init_communicator = VLLMClient.init_communicator, lambda *_, **__: None
    try:
        yield
    finally:
        VLLMClient.init_communicator = stock


class EngineSampler:
    """Making one checks that the engine can match the trainer, and changes nothing."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.generation = trainer, trainer.vllm_generation
        self.client: Client | None = None
        if self.generation.mode == "colocate":
            self.client = client_for(self.generation.llm)
        elif trainer.accelerator.is_main_process:
            self.client = client_for(self.generation.vllm_client.base_url)
        self.engine = self._with_client(lambda client: client.describe())
        self.settings = vars(self.generation) | self.generation.generation_kwargs
        self.has_base_weights = False
        self._check_sampling()
        if not trainer.is_fsdp_enabled:  # which casts the model only once training begins
            self._update(adapters_only=False)

    def install(self) -> None:
        generation = self.generation
        generation.logprobs = 0  # the sampled token's, which RLOO doesn't ask for
        generation.return_sampling_mask = self._rules_out_tokens()
        if self.engine["return_sampling_mask"] and (self.settings["top_k"] or 0) <= 0:
            # vLLM then insists on a top-k, and this one keeps every token.
            vocabulary = unwrap(self.trainer.model).config.get_text_config().vocab_size
            generation.generation_kwargs["top_k"] = vocabulary
        internals.replace(generation, "sync_weights", self._sync_weights)
        self.generate = internals.replace(generation, "generate", self._generate)
        self.trainers_sample = getattr(self.trainer, internals.SAMPLE)

    def sample(self, prompt_ids: Any, images: Any, *args: Any, **kwargs: Any) -> Sample:
        if images is not None:
            raise ValueError("The batch has images, which vLLM's plug-in doesn't take.")
        self.trainers_sample(prompt_ids, images, *args, **kwargs)
        return self.latest

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        """RLOO's trainer keeps only the tokens."""
        result = _, tokens, ranked, _, candidates = self.generate(*args, **kwargs)
        self.latest = Sample(tokens, [[top[0] for top in row] for row in ranked], candidates)
        return result

    def _rules_out_tokens(self) -> bool:
        return truncates(self.settings) or any(map(self.settings.get, _CONSTRAINTS))

    def _check_sampling(self) -> None:
        if (mode := self.engine["logprobs_mode"]) != "processed_logprobs":
            raise ValueError(
                f"The server reports {mode}, which leave out the temperature. Start it with "
                "--logprobs-mode processed_logprobs."
            )
        for name, idle in (("repetition_penalty", 1.0), ("logit_bias", None)):
            if self.settings.get(name) not in (idle, None):
                raise ValueError(
                    f"The trainer samples with {name}={self.settings[name]!r}, which its training "
                    "pass can't apply. Leave it out. (TRL sets logit_bias when processing_class is "
                    "a processor: pass its tokenizer.)"
                )
        if self._rules_out_tokens() and not self.engine["return_sampling_mask"]:
            remedy = (
                "Start the server with --return-sampling-mask and --enable-scale-out"
                if self.generation.mode == "server"
                else "TRL turns that on only in GRPO with vllm_importance_sampling_correction=True"
            )
            raise ValueError(
                "The trainer rules tokens out, by top_k, top_p or the like, but the engine doesn't "
                f"return each token's candidates (return_sampling_mask). {remedy}."
            )

    def _update(self, adapters_only: bool) -> Update:
        with self.trainer.accelerator.autocast():
            update = Update(self.trainer.model, adapters_only)
        try:
            update.manifest.check_dtype(self.engine["dtype"])
        except ValueError as error:
            raise ValueError(f"{error}{_HOW_TO_CAST}") from None
        return update

    def _sync_weights(self) -> None:
        """TRL's own would merge the adapters, which changes the bits."""
        dropped = internals.wake_weights(self.generation)
        trained = [name for name, x in self.trainer.model.named_parameters() if x.requires_grad]
        update = self._update(
            adapters_only=self.has_base_weights and not dropped and all(map(adapter_of, trained))
        )
        self._with_client(update.announce)
        self._with_client(lambda client: self._send(update, client), finish=update.skip_rest)
        self.has_base_weights = True

    def _send(self, update: Update, client: Client) -> None:
        if self.generation.mode == "colocate" or self.generation.vllm_client.communicator is None:
            update.send(client)
            return
        listed = [(k, dtype.removeprefix("torch."), x) for k, (dtype, x) in update.listed.items()]
        self.generation.vllm_client.update_named_params(listed, update.tensors)
        client.reset_prefix_cache()

    def _with_client(
        self, action: Callable[[Client], Any], finish: Callable[[], None] = lambda: None
    ) -> Any:
        """Every rank gets the first one's result, or any one's error, so none is left waiting."""
        result = error = None
        try:
            result = None if self.client is None else action(self.client)
        except (ValueError, RuntimeError, ConnectionError) as raised:
            error = raised
        finish()
        outcomes = gather_object([(result, error)])
        for _, raised_there in [(None, error), *outcomes]:
            if raised_there is not None:
                raise raised_there
        return outcomes[0][0]
