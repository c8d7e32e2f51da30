"""Sample with `generate`, keeping each token's logprob. P counts prompt slots and N new ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
    StopStringCriteria,
)

from attnpin.distributed import wrappers
from attnpin.ops.logprobs import check_temperature, logprobs
from attnpin.rl import drawing, settings
from attnpin.rl.inputs import language_model, real_tokens


class Rollout(NamedTuple):
    """Every field is `[B, prompt + completion]`."""

    input_ids: Tensor  # the prompts as given, then the completions, padded on the right
    attention_mask: Tensor
    completion_mask: Tensor  # boolean; true for sampled tokens, a closing one included
    logprobs: Tensor  # float32; 0 where `completion_mask` is false


def rollout(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    seeds: drawing.Seeds = None,
    **generate_keywords: Any,
) -> Rollout:
    """Sample a completion for each prompt, and keep the logprob of every token drawn.

    Logprobs are those of the tempered distribution, before top-k, top-p or any penalty. On an
    invariant model they have the same bits as `score`'s.

    Args:
        model: a causal language model, bare or wrapped by PEFT, DDP or FSDP2. It samples in
            evaluation mode, and is left as it was.
        input_ids: `[B, P]`.
        attention_mask: `[B, P]`, 0 for padding, which may lie anywhere.
        max_new_tokens: the most to sample for each prompt.
        temperature: divides the logits. It replaces that of the model's `generation_config`.
        seeds: an integer for each prompt, which makes its sample independent of the batch.
            By default they are drawn from torch's generator.
        generate_keywords: as for `generate`; they override the model's `generation_config`.
    """
    check_temperature(temperature)
    root = language_model(model)
    real_BP = real_tokens(root, input_ids, attention_mask)
    _check_prompts(real_BP)
    config = settings.generation_config(root, max_new_tokens, float(temperature), generate_keywords)
    streams = drawing.streams(seeds, len(input_ids), config.num_return_sequences)
    sampler = _Sampler(config, temperature, streams, generate_keywords.pop("streamer", None))
    new_BN = _generate(model, root, input_ids, real_BP, config, sampler, generate_keywords)
    new_BN, live_BN, logprobs_BN = (x.to(input_ids.device) for x in sampler.results(new_BN))
    ids_BP, real_BP = (
        x.repeat_interleave(config.num_return_sequences, 0) for x in (input_ids, real_BP)
    )
    mask_dtype = torch.long if attention_mask is None else attention_mask.dtype
    return Rollout(
        input_ids=torch.cat([ids_BP, new_BN.to(ids_BP.dtype)], 1),
        attention_mask=torch.cat([real_BP, live_BN], 1).to(mask_dtype),
        completion_mask=nn.functional.pad(live_BN, (ids_BP.shape[1], 0)),
        logprobs=nn.functional.pad(logprobs_BN, (ids_BP.shape[1], 0)),
    )


def _check_prompts(real_BP: Tensor) -> None:
    if len(real_BP) == 0:
        raise ValueError("input_ids has no rows. Pass at least one prompt.")
    empty = (~real_BP.any(1)).nonzero()
    if len(empty):
        raise ValueError(
            f"Row {int(empty[0])} of input_ids has no token, so there is nothing to continue. "
            "Start it with the tokenizer's bos_token_id."
        )


def _generate(
    model: nn.Module,
    root: Any,
    ids_BP: Tensor,
    real_BP: Tensor,
    config: Any,
    sampler: "_Sampler",
    keywords: dict[str, Any],
) -> Tensor:
    # `generate` continues from the last column, so all padding goes to the left.
    order_BP = real_BP.int().argsort(dim=1, stable=True)
    ids_BP, real_BP = (x.gather(1, order_BP).to(root.device) for x in (ids_BP * real_BP, real_BP))
    sampler.real_BP = real_BP.repeat_interleave(config.num_return_sequences, 0)
    synced = keywords.pop("synced_gpus", None)
    sampler.synced = any(map(wrappers.is_unit, model.modules())) if synced is None else synced
    _add_stop_strings(config, keywords)
    with torch.no_grad(), wrappers.evaluating(model), wrappers.as_prepared(model):
        sequences = wrappers.generate(
            model,
            input_ids=ids_BP.long(),
            attention_mask=real_BP.long(),
            generation_config=config,
            custom_generate=sampler.decode,
            **keywords,
        )
    wrappers.reshard(model)
    return sequences[:, ids_BP.shape[1] :]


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
    """Notes which rows end at each step, since padding can't be told from a token by its id."""

    def __init__(self, criteria: Any, ended: list[Tensor]) -> None:
        super().__init__(criteria)
        self.ended = ended

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        self.ended.append(super().__call__(*args, **kwargs))
        return self.ended[-1]


class _Sampler:
    """Runs transformers' own loop, but sees the logits first and picks the tokens itself."""

    real_BP: Tensor
    synced: bool  # ranks that share weights must all take the same number of steps

    def __init__(self, config: Any, temperature: float, streams: list[Any], streamer: Any) -> None:
        self.samples, self.temperature = config.do_sample, temperature
        self.streams, self.streamer = streams, streamer
        self.logprobs: list[Tensor] = []
        self.possible: list[Tensor] = []
        self.ended: list[Tensor] = []

    def decode(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor:
        self.processors = logits_processor
        padding = generation_config._pad_token_tensor
        self.padding = 0 if padding is None else int(padding)
        generation_config.do_sample = False  # `_pick` leaves one token to choose from
        if self.streamer is not None:
            self.streamer.put(input_ids.cpu())
        return type(model)._sample(
            model,
            input_ids,
            logits_processor=LogitsProcessorList([self._pick]),
            stopping_criteria=_Stops(stopping_criteria, self.ended),
            generation_config=generation_config,
            synced_gpus=self.synced,
            streamer=self.streamer,
            **model_kwargs,
        )

    def _pick(self, ids_BS: Tensor, logits_BV: Tensor) -> Tensor:
        scores_BV = logits_BV.clone()  # a processor may work in place
        for processor in self.processors:
            penalises = isinstance(processor, RepetitionPenaltyLogitsProcessor)
            scores_BV = processor(self._unpadded(ids_BS) if penalises else ids_BS, scores_BV)
        tokens_B = drawing.draw(scores_BV, self.streams) if self.samples else scores_BV.argmax(-1)
        self.logprobs.append(logprobs(logits_BV, tokens_B, temperature=self.temperature))
        self.possible.append(scores_BV.gather(1, tokens_B[:, None])[:, 0].isfinite())
        # Not the scores with -inf elsewhere, among which a NaN would win.
        return torch.zeros_like(scores_BV).scatter_(1, tokens_B[:, None], 1.0)

    def _unpadded(self, ids_BS: Tensor) -> Tensor:
        """Padding is replaced by a token that is penalised anyway, so that it has no effect."""
        real_BS = nn.functional.pad(
            self.real_BP, (0, ids_BS.shape[1] - self.real_BP.shape[1]), value=True
        )
        return torch.where(real_BS, ids_BS, ids_BS[:, -1:])

    def results(self, new_BN: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The new tokens, which of them were drawn before their row ended, and their logprobs."""
        ended_BN, possible_BN, logprobs_BN = (
            torch.stack(steps[: new_BN.shape[1]], 1)
            for steps in (self.ended, self.possible, self.logprobs)
        )
        live_BN = ended_BN.cumsum(1) == ended_BN  # no end comes before this step
        for row, step in (live_BN & (~possible_BN | logprobs_BN.isnan())).nonzero()[:1].tolist():
            raise ValueError(
                f"Row {row} has no token to draw at step {step}: its logits are NaN or infinite, "
                "or the generation settings rule out every token. Check the weights and settings."
            )
        return new_BN.where(live_BN, self.padding), live_BN, logprobs_BN.where(live_BN, 0.0)
