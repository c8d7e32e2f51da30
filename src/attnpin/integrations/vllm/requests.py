"""The requests whose logprobs could not equal `score`'s."""

from typing import Any

from vllm.exceptions import VLLMValidationError

from attnpin.compat.vllm import has_sampling_masks

# A request's settings, with the value at which each does nothing.
_EDITS = {
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": None,
    "thinking_token_budget": None,
}


_TRUNCATIONS = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "bad_words": None,
    "allowed_token_ids": None,
}


# The ids that the OpenAI-style routes give. Their responses have no place for a sampling mask.
_OPENAI = ("cmpl-", "chatcmpl-", "resp_")


class Refused(VLLMValidationError, ValueError):
    """A server answers it with status 400, and its text."""


def check(model_config: Any, request_id: str, params: Any) -> None:
    """Sampling is free. Only logprobs that `score` could not reproduce are refused."""
    mode = model_config.logprobs_mode
    wanted = params.logprobs is not None or params.logprob_token_ids
    if not wanted or not mode.endswith("logprobs"):
        return
    # These two rule tokens out before even the raw logprobs are taken.
    cuts = ["structured_outputs"] if params.structured_outputs is not None else []
    cuts += ["masked_token_ids"] if model_config.masked_token_ids else []
    if mode == "processed_logprobs":
        if edits := _in_use(params, _EDITS):
            raise Refused(
                f"This request has {', '.join(edits)}, which attnpin.score can't apply, and the "
                "engine's processed_logprobs would include it. Leave it out, ask for no logprobs, "
                "or start the engine with logprobs_mode='raw_logprobs'."
            )
        whole = not 0 < params.top_k < model_config.get_vocab_size()
        cuts += [name for name in _in_use(params, _TRUNCATIONS) if not (name == "top_k" and whole)]
        if params.min_tokens and model_config.return_sampling_mask:  # or it changes no logprob
            cuts.append("min_tokens")
    if cuts and not model_config.return_sampling_mask:
        remedy = (
            "Start the engine with return_sampling_mask=True and logprobs_mode='processed_logprobs'"
            if has_sampling_masks()
            else "This vLLM has no return_sampling_mask to say which. Leave that out"
        )
        raise Refused(
            f"This request has {', '.join(cuts)}, so its logprobs are normalised over a part of "
            f"the vocabulary, which attnpin.score must be told. {remedy}, or ask for no logprobs."
        )
    if cuts and request_id.startswith(_OPENAI):
        raise Refused(
            f"This request has {', '.join(cuts)}, so its logprobs are normalised over a part of "
            "the vocabulary, and this route can't say which. Use /inference/v1/generate, on a "
            "server with --enable-scale-out, or ask for no logprobs."
        )


def _in_use(params: Any, neutral: dict[str, Any]) -> list[str]:
    return [name for name, idle in neutral.items() if getattr(params, name) not in (idle, [], {})]
