"""Sample in the vLLM engine that a trainer has started or found, and keep its weights current."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from itertools import chain
from typing import Any

from accelerate.utils import gather_object

from attnpin.compat import trl as internals
from attnpin.distributed.fsdp import reshard
from attnpin.distributed.wrappers import unwrap
from attnpin.engine.manifest import Manifest, adapter_of
from attnpin.engine.sending import Update
from attnpin.engine.sources import manifest_of
from attnpin.hf import stamps
from attnpin.integrations.trl.rollouts import Sample, ids_to_ban
from attnpin.integrations.vllm.clients import Client, client_for

_CONSTRAINTS = (
    "structured_outputs_regex",
    "structured_outputs",
    "bad_words",
    "allowed_token_ids",
)
_LOWEST_BIAS = -100  # with which TRL rules a processor's image token out
_REQUESTS_AT_ONCE = 256
_HOW_TO_CAST = (
    " In TRL, a float32 model with bf16=True keeps float32 master weights, and matches a bfloat16 "
    "engine. A colocated engine takes the checkpoint's dtype, and a server its --dtype."
)


class EngineSampler:
    """Making one checks that the engine can match the trainer, and changes nothing."""

    seeds: list[list[int]] | None = None  # for each rank's next prompts

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.generation = trainer, trainer.vllm_generation
        self.client: Client | None = None
        if self.generation.mode == "colocate":
            self.client = client_for(self.generation.llm)
        elif trainer.accelerator.is_main_process:
            self.client = client_for(self.generation.vllm_client.base_url)
        self.engine = self._with_client(lambda client: client.describe())
        self.settings = vars(self.generation) | self.generation.generation_kwargs
        biases = self.settings.get("logit_bias") or {}
        self.settings["logit_bias"] = {k: x for k, x in biases.items() if x > _LOWEST_BIAS} or None
        lowest = [int(token) for token, bias in biases.items() if bias <= _LOWEST_BIAS]
        self.banned = ids_to_ban(trainer, [*lowest, *(self.settings.get("suppress_tokens") or ())])
        self.sent: Any = None  # the stamp of the model that the engine has
        self._check_sampling()
        if not trainer.is_fsdp_enabled:  # which casts the model only once training begins
            with trainer.accelerator.autocast():
                self._check_dtype(manifest_of(trainer.model)[0])

    def install(self) -> None:
        generation = self.generation
        for name in ("logit_bias", "suppress_tokens"):  # the engine bans these itself
            generation.generation_kwargs.pop(name, None)
        generation.logprobs = 0  # the sampled token's, which RLOO doesn't ask for
        generation.return_sampling_mask = self.rules_out_tokens()
        if self.engine["return_sampling_mask"] and (self.settings["top_k"] or 0) <= 0:
            # vLLM then insists on a top-k, and this one keeps every token.
            vocabulary = unwrap(self.trainer.model).config.get_text_config().vocab_size
            generation.generation_kwargs["top_k"] = vocabulary
        internals.replace(generation, "sync_weights", self._sync_weights)
        self.generate = internals.replace(generation, "generate", self._generate)
        self.trainers_sample = getattr(self.trainer, internals.SAMPLE)

    def take_seeds(self) -> None:
        """TRL gives all of a batch's requests the same settings."""
        if self.generation.mode == "colocate":
            self.run = internals.replace(self.generation.llm, "generate", self._seeded_here)
        elif self.client is not None:
            self.run = internals.replace(
                self.generation.vllm_client, "generate", self._seeded_there
            )

    def _seeded_here(self, prompts: Any, sampling_params: Any = None, **kwargs: Any) -> Any:
        if self.seeds is not None:  # and not a call of the user's own
            size = self.generation.tensor_parallel_size
            first = self.trainer.accelerator.process_index // size * size
            seeds, shared = list(chain(*self.seeds[first : first + size])), sampling_params
            sampling_params = [copy(shared) for _ in seeds]
            for each, seed in zip(sampling_params, seeds, strict=True):
                each.seed = seed
        return self.run(prompts, sampling_params=sampling_params, **kwargs)

    def _seeded_there(self, prompts: Any, **kwargs: Any) -> Any:
        if self.seeds is None:
            return self.run(prompts, **kwargs)

        def ask(prompt: list[int], seed: int) -> Any:
            settings = kwargs["generation_kwargs"] | {"seed": seed}
            return self.run([prompt], **kwargs | {"generation_kwargs": settings})

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            answers = list(pool.map(ask, prompts, chain(*self.seeds)))
        return {k: x and list(chain(*(each[k] for each in answers))) for k, x in answers[0].items()}

    def sample(self, prompt_ids: Any, images: Any, *args: Any, **kwargs: Any) -> Sample:
        if images is not None:
            raise ValueError("The batch has images, which vLLM's plug-in doesn't take.")
        self.trainers_sample(prompt_ids, images, *args, **kwargs)
        return self.latest

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        """RLOO's trainer keeps only the tokens."""
        if self.seeds is not None:  # a request for each sample
            kwargs["num_generations"] = 1
        try:
            result = _, tokens, ranked, _, candidates = self.generate(*args, **kwargs)
        finally:
            self.seeds = None
        for ids in (ids for row in candidates or () for ids in row if not ids):
            ids.append(-1)  # TRL would make floats of an empty list
        self.latest = Sample(tokens, [[top[0] for top in row] for row in ranked], candidates)
        return result

    def rules_out_tokens(self) -> bool:
        top_k, top_p, min_p = map(self.settings.get, ("top_k", "top_p", "min_p"))
        truncates = (top_k or 0) > 0 or (top_p or 1) < 1 or (min_p or 0) > 0
        # An engine that returns no candidates leaves min_tokens out of its logprobs.
        truncates |= bool(self.settings.get("min_tokens") and self.engine["return_sampling_mask"])
        return truncates or any(map(self.settings.get, _CONSTRAINTS))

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
                    "pass can't apply. Leave it out."
                )
        if self.rules_out_tokens() and not self.engine["return_sampling_mask"]:
            remedy = (
                "Start the server with --return-sampling-mask and --enable-scale-out"
                if self.generation.mode == "server"
                else "TRL turns that on only in GRPO with vllm_importance_sampling_correction=True"
            )
            raise ValueError(
                "The trainer rules tokens out, by top_k, top_p or the like, but the engine doesn't "
                f"return each token's candidates (return_sampling_mask). {remedy}."
            )

    def _check_dtype(self, manifest: Manifest) -> None:
        try:
            manifest.check_dtype(self.engine["dtype"])
        except ValueError as error:
            raise ValueError(f"{error}{_HOW_TO_CAST}") from None

    def _stamp(self) -> tuple[Any, Any]:
        """Of the base weights, and of all else. It also follows writes that no optimizer made."""
        model = self.trainer.model
        reshard(model)
        named = [(name, x) for name, x in model.named_parameters() if not adapter_of(name)]
        if any(x.requires_grad for _, x in named):
            return None, (stamps.switches(model), stamps.values(model.parameters()))
        others = (x for name, x in model.named_parameters() if adapter_of(name))
        return stamps.values(x for _, x in named), (stamps.switches(model), stamps.values(others))

    def begin_batch(self) -> None:
        """A checkpoint may have been loaded, or an adapter switched, since the last step."""
        if any(gather_object([self._stamp() != self.sent])):
            internals.resend_weights(self.trainer)

    def _sync_weights(self) -> None:
        """TRL's own would merge the adapters, which changes the bits."""
        dropped, stamp = internals.wake_weights(self.generation), self._stamp()
        has_base = not dropped and self.sent and stamp[0] and stamp[0] == self.sent[0]
        self.sent = None
        with self.trainer.accelerator.autocast():
            adapters_only = all(gather_object([bool(has_base)]))
            update = Update(self.trainer.model, adapters_only, self.banned or None)
        self._check_dtype(update.manifest)
        self._with_client(update.announce)
        self._with_client(lambda client: self._send(update, client), finish=update.skip_rest)
        self._with_client(update.prove)
        self.sent = stamp

    def _send(self, update: Update, client: Client) -> None:
        if self.generation.mode == "colocate" or self.generation.vllm_client.communicator is None:
            update.send(client)
            return
        sent = update.manifest.sent
        listed = [(k, dtype.removeprefix("torch."), x) for k, (dtype, x) in sent.items()]
        self.generation.vllm_client.update_named_params(listed, update.tensors)

    def _with_client(
        self, action: Callable[[Client], Any], finish: Callable[[], None] = lambda: None
    ) -> Any:
        """Every rank gets the first one's result, or any one's error, so none is left waiting."""
        result = error = None
        try:
            result = None if self.client is None else action(self.client)
        except Exception as raised:  # TRL's client raises just that
            error = raised
        finish()
        # As text, since not every exception pickles.
        outcomes = gather_object([(result, error and f"{type(error).__name__}: {error}")])
        if error is not None:
            raise error
        for rank, (_, said) in enumerate(outcomes):
            if said is not None:
                raise ValueError(f"Rank {rank} raised {said}")
        return outcomes[0][0]
