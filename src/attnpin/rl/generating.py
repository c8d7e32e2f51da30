"""Have `generate` prepare its processors and criteria, and then run our loop, or else its own."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList, StoppingCriteriaList, StopStringCriteria

from attnpin.distributed import wrappers
from attnpin.rl import internals, media, steps
from attnpin.rl.batches import Loop
from attnpin.rl.inputs import takes
from attnpin.rl.picking import Picker, one_hot
from attnpin.rl.precision import float32_head
from attnpin.rl.rowwise import ROW_BY_ROW

DEFAULT_ROWS = 256

# The arguments of `generate` that say nothing about how the model is to be run.
_NOT_FOR_THE_MODEL = frozenset(
    {"input_ids", "attention_mask", "output_router_logits", "logits_processor"}
    | {"stopping_criteria", "prefix_allowed_tokens_fn"}
    | {"negative_prompt_ids", "negative_prompt_attention_mask"}
)
_PLAIN_CACHES = (None, "dynamic", "hybrid")  # transformers reads the last as the first
_OWN_CACHE_SETTINGS = ("cache_config", "compile_config", "prefill_chunk_size")


def generate(
    model: nn.Module,
    root: Any,
    config: Any,
    picker: Picker,
    inputs: dict[str, Any],
    max_rows: int | None,
) -> tuple[Tensor, int]:
    """The whole sequences, and the token that pads them."""
    synced = inputs.pop("synced_gpus", None)
    if synced is None:
        synced = any(map(wrappers.is_unit, model.modules()))
    _add_stop_strings(config, inputs)
    loop = _Decoding(model, picker, synced, inputs.pop("streamer", None), max_rows)
    loop.objection = _asks_for_more(root, config, inputs)
    if "cache" in inputs and not takes(root, "cache"):  # an older transformers
        inputs["past_key_values"] = inputs.pop("cache")
    if config.num_return_sequences > 1 and not internals.repeats_inputs_its_own_way(root):
        loop.unrepeatable = media.not_one_for_each_row(root, inputs)
    with (
        torch.no_grad(),
        wrappers.evaluating(model),
        wrappers.as_prepared(model),
        float32_head(root),
    ):
        sequences = wrappers.generate(
            model, generation_config=config, custom_generate=loop.decode, **inputs
        )
    wrappers.reshard(model)
    return sequences, loop.padding


def _asks_for_more(root: Any, config: Any, inputs: dict[str, Any]) -> str | None:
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


def _add_stop_strings(config: Any, keywords: dict[str, Any]) -> None:
    """`generate` loses the tokenizer when it is given a decoding function."""
    tokenizer = keywords.pop("tokenizer", None)
    if not config.stop_strings:
        return
    if tokenizer is None:
        raise ValueError(f"stop_strings is {config.stop_strings!r}, so pass tokenizer= as well.")
    criterion = StopStringCriteria(tokenizer, config.stop_strings)
    keywords["stopping_criteria"] = [*(keywords.get("stopping_criteria") or ()), criterion]
    config.stop_strings = None


class _Stops(StoppingCriteriaList):
    def __init__(self, criteria: Any, picker: Picker) -> None:
        super().__init__(criteria)
        self.picker = picker

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        ended_B = super().__call__(*args, **kwargs)
        self.picker.retire(ended_B, torch.arange(len(ended_B), device=ended_B.device))
        return ended_B


class _Decoding:
    objection: str | None  # to our own loop

    def __init__(
        self, model: nn.Module, picker: Picker, synced: bool, streamer: Any, max_rows: int | None
    ) -> None:
        self.wrapped, self.picker, self.streamer, self.max_rows = model, picker, streamer, max_rows
        self.synced = synced  # ranks that share weights must all take the same number of steps
        self.unrepeatable: list[str] = []
        self.padding = 0

    def decode(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor:
        # Images that `generate` encodes beforehand are gone by now, and were repeated rightly.
        for name in filter(model_kwargs.__contains__, self.unrepeatable):
            raise ValueError(
                f"{name} doesn't have one entry for each prompt, so num_return_sequences would "
                "give rows each other's. Repeat the prompts before you call the processor."
            )
        self.padding = internals.padding_token(generation_config)
        objection = self._objection(model)
        shown = [x for x in (*logits_processor, *stopping_criteria) if type(x) not in ROW_BY_ROW]
        shown += [] if self.streamer is None else [self.streamer]
        needs_all = objection or (shown and f"its {type(shown[0]).__name__} is shown every row")
        if needs_all and self.max_rows is not None and self.max_rows < len(input_ids):
            raise ValueError(
                f"max_rows is {self.max_rows}, but this call must run all {len(input_ids)} rows at "
                f"once, since {needs_all}. Leave max_rows out, and pass fewer prompts at a time."
            )
        if self.streamer is not None:
            self.streamer.put(input_ids.cpu())
        if objection is None:
            rows = len(input_ids) if shown else min(self.max_rows or DEFAULT_ROWS, len(input_ids))
            loop = Loop(model, self.picker, input_ids, rows, whole=bool(shown))
            return loop.run(
                logits_processor, stopping_criteria, self.streamer, self.padding, self.synced
            )
        generation_config.do_sample = False  # the picker leaves one token to choose from
        return internals.sampling_loop(
            model,
            input_ids,
            logits_processor=LogitsProcessorList([partial(self._pick, logits_processor)]),
            stopping_criteria=_Stops(stopping_criteria, self.picker),
            generation_config=generation_config,
            synced_gpus=self.synced,
            streamer=self.streamer,
            **model_kwargs,
        )

    def _objection(self, root: Any) -> str | None:
        """Ranks that share weights must all run the same loop."""
        if self.synced and wrappers.on_any_rank(self.objection is not None, root.device):
            return self.objection or "another rank must"
        return self.objection or steps.objection(self.wrapped, root)

    def _pick(self, processors: Any, ids_BS: Tensor, logits_BV: Tensor) -> Tensor:
        rows_B = torch.arange(len(ids_BS), device=ids_BS.device)
        tokens_B = self.picker.pick(processors, ids_BS, logits_BV, rows_B, self.picker.steps)
        # Not the scores with -inf elsewhere, among which a NaN would win.
        return one_hot(logits_BV, tokens_B)
