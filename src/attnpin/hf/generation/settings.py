"""Turn `rollout`'s keywords into `generate`'s."""

import copy
from typing import Any

from transformers import GenerationConfig

from attnpin.dispatch.environment import warn
from attnpin.hf.language import is_invariant

MOST_SAMPLES = 2**24  # each has a generator of its own

_ONE_AT_A_TIME = "rollout draws one token at a time for each row"
_OWN_RESULT = "rollout returns only tokens, masks and logprobs"
_REFUSED = {
    **dict.fromkeys(
        ("assistant_model", "custom_generate", "prompt_lookup_num_tokens", "assistant_early_exit"),
        _ONE_AT_A_TIME,
    ),
    **dict.fromkeys(("penalty_alpha", "dola_layers", "force_words_ids"), _ONE_AT_A_TIME),
    **dict.fromkeys(
        ("output_scores", "output_logits", "output_attentions", "output_hidden_states"), _OWN_RESULT
    ),
    **dict.fromkeys(("return_dict_in_generate", "output_router_logits"), _OWN_RESULT),
    "inputs_embeds": "rollout takes its prompts as input_ids",
    "token_healing": "it would change the prompts' tokens",
}
# Settings that change the distribution, and the value with which each leaves it alone.
_RESHAPING = {
    **dict.fromkeys(("top_p", "typical_p", "repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("top_k", "min_p", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "encoder_no_repeat_ngram_size"), 0),
    "encoder_repetition_penalty": 1,
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")),
    **dict.fromkeys(("top_h", "sequence_bias", "forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}


def generation_config(
    root: Any, prompts: int, max_new_tokens: int, temperature: float, keywords: dict[str, Any]
) -> Any:
    """What `generate` is to run with. Takes out of `keywords` those that it holds."""
    check_count("max_new_tokens", max_new_tokens, 2**62)
    config = copy.deepcopy(keywords.pop("generation_config", None)) or GenerationConfig()
    for name in [name for name in keywords if name in vars(config)]:
        setattr(config, name, keywords.pop(name))
    _check_asked(vars(config) | keywords, max_new_tokens, temperature)
    config.max_new_tokens, config.temperature, config.num_beams = max_new_tokens, temperature, 1
    if config.do_sample is False:  # the temperature still applies to the logprobs
        config.temperature = 1.0
    for name in _REFUSED:
        if getattr(root.generation_config, name, None) is True:
            setattr(config, name, False)
    _default(config, "do_sample", True)
    if config.do_sample:
        _warn_of_inherited(config, root.generation_config)
    for name in ("top_k", "num_return_sequences", "stop_strings", "compile_config"):
        _default(config, name, getattr(root.generation_config, name))
    # Unasked, generate keeps the top 50, and then doesn't sample the distribution that is scored.
    if config.do_sample:
        _default(config, "top_k", 0)
    _default(config, "num_return_sequences", 1)
    check_count(
        "num_return_sequences", config.num_return_sequences, max(MOST_SAMPLES // prompts, 1)
    )
    if is_invariant(root) and config.compile_config is None:
        _default(config, "disable_compile", True)  # its default options would change bits
    return config


def in_force(config: Any, checkpoint: Any) -> dict[str, Any]:
    """Every setting that `generate` will run with."""
    given = {name: value for name, value in vars(config).items() if value is not None}
    return {k: v for k, v in (vars(checkpoint) | given).items() if not k.startswith("_")}


def reshaping(config: Any, checkpoint: Any) -> dict[str, Any]:
    """The settings that make `generate` draw from another distribution than the model's."""
    given = {name: getattr(config, name, None) for name in _RESHAPING}
    found = {k: getattr(checkpoint, k, None) if v is None else v for k, v in given.items()}
    return {k: v for k, v in found.items() if v not in (None, [], _RESHAPING[k])}


def _warn_of_inherited(config: Any, checkpoint: Any) -> None:
    found = reshaping(config, checkpoint)
    if inherited := [name for name in found if getattr(config, name, None) is None]:
        settings = ", ".join(f"{name}={found[name]}" for name in inherited)
        warn(
            f"rollout inherits {settings} from the model's generation_config, so it doesn't sample "
            "the model's own distribution. Pass each as a keyword to keep or override it (top_k=0 "
            "and top_p=1.0 turn those off), or set it to None there.",
        )


def _default(config: Any, name: str, value: Any) -> None:
    if getattr(config, name) is None:
        setattr(config, name, value)


def check_count(name: str, value: Any, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is {value!r}. Pass a Python integer.")
    if not 1 <= value <= most:
        raise ValueError(f"{name} is {value}; it must be at least 1, and here at most {most}.")


def _check_asked(asked: dict[str, Any], max_new_tokens: int, temperature: float) -> None:
    for name, why in _REFUSED.items():
        if asked.get(name) is not None and asked[name] is not False:
            raise ValueError(f"{name} can't be used: {why}. Leave it out, or call model.generate.")
    if asked["num_beams"] not in (None, 1):
        raise ValueError(f"num_beams is {asked['num_beams']}, but {_ONE_AT_A_TIME}. Leave it out.")
    if asked["cache_implementation"] == "paged":
        raise ValueError(
            "cache_implementation is 'paged', which takes only transformers' own attention. "
            "Use 'dynamic' or 'static'."
        )
    for name, value in (("temperature", temperature), ("max_new_tokens", max_new_tokens)):
        if asked[name] not in (None, value):
            raise ValueError(
                f"generation_config has {name}={asked[name]}, but the argument is {name}={value}. "
                "Give both the same value."
            )
