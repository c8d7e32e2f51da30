"""Sample from a model, then score the same tokens as a trainer would, and compare the logprobs."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnpin.parity import batching
from attnpin.parity.agreement import Agreement, agreement
from attnpin.parity.batching import ALONE, PADDING, Way, run
from attnpin.parity.locating import first_difference

# From `[R, V]` logits and `[R]` tokens to `[R]` logprobs.
Scorer = Callable[[Tensor, Tensor], Tensor]


class Rescored(NamedTuple):
    agreement: Agreement  # with the sampler's logprobs
    tokens_per_second: float  # prompts included


class Comparison(NamedTuple):
    sampled_per_second: float  # new tokens only
    ways: dict[str, Rescored]
    module: str | None  # the first whose bits differ, if that was asked for

    @property
    def ok(self) -> bool:
        return all(way.agreement.exact for way in self.ways.values())


class _Batch(NamedTuple):
    sequences: list[Tensor]  # each a prompt and its completion
    logprobs_BN: Tensor


def stock_logprobs(logits_RV: Tensor, tokens_R: Tensor) -> Tensor:
    return logits_RV.float().log_softmax(-1).gather(-1, tokens_R[:, None])[:, 0]


def compare(
    model: Any,
    prompts: list[list[Tensor]],
    new_tokens: int,
    score: Scorer,
    progress: Callable[[str], None],
    locate: bool = False,
) -> Comparison:
    """`prompts` holds one list for each batch."""
    progress("warming up")
    _sample(model, prompts[0][:1], 2, score)
    progress("sampling")
    started = time.perf_counter()
    batches = [_sample(model, batch, new_tokens, score) for batch in prompts]
    sampled = torch.cat([batch.logprobs_BN for batch in batches]).cpu()
    speed = sampled.numel() / (time.perf_counter() - started)
    tokens = sum(len(sequence) for batch in batches for sequence in batch.sequences)
    ways, module = {}, None
    for way in ways_for(model):
        progress(way.name)
        started = time.perf_counter()
        scored = [_rescore(model, batch.sequences, new_tokens, way, score) for batch in batches]
        per_second = tokens / (time.perf_counter() - started)
        ways[way.name] = Rescored(agreement(sampled, torch.cat(scored)), per_second)
        for batch, logprobs_BN in zip(batches, scored, strict=True):
            if locate and module is None and not agreement(batch.logprobs_BN, logprobs_BN).exact:
                replay = batching.decoding(new_tokens)
                module = first_difference(model, batch.sequences, replay, way)
    return Comparison(speed, ways, module)


def ways_for(model: Any) -> list[Way]:
    from attnpin.compat.transformers import forwards_keywords

    ways = [batching.TRAINING, batching.LEFT_PADDED, ALONE, batching.CHUNKED]
    if forwards_keywords(model):
        ways.insert(2, batching.PACKED)
    if model.device.type == "cpu":
        ways.append(batching.on_threads(1 if torch.get_num_threads() > 1 else 2))
    return ways


def _sample(model: Any, prompts: list[Tensor], new_tokens: int, score: Scorer) -> _Batch:
    def left_padded(rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_side="left")

    with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(0)
        output = model.generate(
            input_ids=left_padded(prompts),
            attention_mask=left_padded([torch.ones_like(prompt) for prompt in prompts]),
            do_sample=True,
            num_beams=1,
            num_return_sequences=1,
            use_cache=True,
            cache_implementation="dynamic",
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
    new_BN = output.sequences[:, -new_tokens:]
    steps = [score(logits, new_BN[:, step]) for step, logits in enumerate(output.logits)]
    sequences = [torch.cat(pair) for pair in zip(prompts, new_BN, strict=True)]
    return _Batch(sequences, torch.stack(steps, 1))


def _rescore(
    model: Any, sequences: list[Tensor], new_tokens: int, way: Way, score: Scorer
) -> Tensor:
    """The logprobs of each sequence's last `new_tokens` tokens, `[B, N]`, on the CPU."""
    tokens_T = torch.cat(sequences)
    ends_B = torch.tensor([len(row) for row in sequences], device=tokens_T.device).cumsum(0)
    # The logits at one place are for the token at the next.
    wanted_BN = ends_B[:, None] - 1 + torch.arange(-new_tokens, 0, device=tokens_T.device)
    logprobs_T = torch.full(tokens_T.shape, torch.nan, device=tokens_T.device)

    def keep(places_BS: Tensor, logits_BSV: Tensor) -> None:
        chosen_BS = (places_BS != PADDING) & torch.isin(places_BS, wanted_BN)
        places_R = places_BS[chosen_BS]
        logprobs_T[places_R] = score(logits_BSV[chosen_BS], tokens_T[places_R + 1]).detach()

    run(model, sequences, way, keep)
    return logprobs_T[wanted_BN].cpu()
