"""transformers' own decoding loop, and what only it can do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList, StopStringCriteria

from attnpin.compat.transformers import sampling_loop

# The arguments of `generate` that say nothing about how the model is to be run.
_NOT_FOR_THE_MODEL = frozenset(
    {"input_ids", "attention_mask", "output_router_logits", "logits_processor"}
    | {"stopping_criteria", "prefix_allowed_tokens_fn"}
    | {"negative_prompt_ids", "negative_prompt_attention_mask"}
)


_PLAIN_CACHES = (None, "dynamic", "hybrid")  # transformers reads the last as the first


_OWN_CACHE_SETTINGS = ("cache_config", "compile_config", "prefill_chunk_size")


def asks_for_more(root: Any, config: Any, inputs: dict[str, Any]) -> str | None:
    """What the caller wants of the model or its cache that only transformers' loop can give."""
    for name, value in inputs.items():
        if value is not None and name not in _NOT_FOR_THE_MODEL:
            return f"it is given {name}"
    for settings in (config, root.generation_config):
        asked = [name for name in _OWN_CACHE_SETTINGS if getattr(settings, name, None) is not None]
        asked += ["use_cache"] * (settings is config and config.use_cache is False)
        asked += ["cache_implementation"] * (settings.cache_implementation not in _PLAIN_CACHES)
        for name in asked:
            return f"{name} is set"
    return None


def add_stop_strings(config: Any, keywords: dict[str, Any]) -> None:
    """`generate` loses the tokenizer when it is given a decoding function."""
    tokenizer = keywords.pop("tokenizer", None)
    if not config.stop_strings:
        return
    if tokenizer is None:
        raise ValueError(f"stop_strings is {config.stop_strings!r}, so pass tokenizer= as well.")
    criterion = StopStringCriteria(tokenizer, config.stop_strings)
    keywords["stopping_criteria"] = [*(keywords.get("stopping_criteria") or ()), criterion]
    config.stop_strings = None


def run(
    model: Any,
    input_ids: Tensor,
    config: Any,
    pick: Callable[[Tensor, Tensor], Tensor],
    criteria: Any,
    on_ended: Callable[[Tensor, Tensor], None],
    **keywords: Any,
) -> Tensor:
    """`pick` gives tokens for the ids and logits, and `on_ended` is told which rows then ended."""

    def process(ids_BS: Tensor, logits_BV: Tensor) -> Tensor:
        # Not the scores with -inf elsewhere, among which a NaN would win.
        return torch.zeros_like(logits_BV).scatter_(1, pick(ids_BS, logits_BV)[:, None], 1.0)

    config.do_sample = False
    return sampling_loop(
        model,
        input_ids,
        logits_processor=LogitsProcessorList([process]),
        stopping_criteria=_Stops(criteria, on_ended),
        generation_config=config,
        synced_gpus=False,
        **keywords,
    )


class _Stops(StoppingCriteriaList):
    def __init__(self, criteria: Any, on_ended: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__(criteria)
        self.on_ended = on_ended

    def __call__(self, ids_BS: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        ended_B = super().__call__(ids_BS, *args, **kwargs)
        self.on_ended(ids_BS[:, -1], ended_B)
        return ended_B
