"""An RL batch: several samples of uneven prompts, which end unevenly."""

import math
from collections.abc import Iterator
from functools import partial
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

import attnpin
from attnpin.bench.models import pinned_and_stock
from attnpin.bench.work import OURS, Run, Work

PROMPT_LENGTHS, SAMPLES = (24, 56, 110, 200), 8
MEDIAN_TOKENS, MOST_TOKENS = 24, 96
SCORED_SAMPLES = 2  # of each prompt


def completion_lengths(rows: int) -> Tensor:
    """The quantiles of a log-normal distribution, shuffled: most are short, and a few long."""
    spread = [NormalDist().inv_cdf((row + 0.5) / rows) for row in range(rows)]
    sigma = math.log(MOST_TOKENS / MEDIAN_TOKENS) / spread[-1]
    lengths = torch.tensor([round(MEDIAN_TOKENS * math.exp(sigma * z)) for z in spread])
    return lengths[torch.randperm(rows, generator=torch.Generator().manual_seed(0))]


def tokens_run(run: Run) -> int:
    """Those that are embedded. A hook would change how the model is run; the profiler doesn't."""
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    lookups = (event for event in profile.events() if event.name == "aten::embedding")
    return sum(math.prod(event.input_shapes[1]) for event in lookups)


@torch.no_grad()
def _stock_scores(model: Any, ids_BS: Tensor, real_BS: Tensor, new: int) -> Tensor:
    positions_BS = (real_BS.cumsum(1) - 1).clamp(min=0)
    keywords = {"position_ids": positions_BS, "use_cache": False, "logits_to_keep": new + 1}
    logits_BNV = model(ids_BS, attention_mask=real_BS, **keywords).logits[:, :-1]
    return logits_BNV.log_softmax(-1).gather(2, ids_BS[:, -new:, None])[..., 0]


def rl_work(loaded: Any) -> Iterator[Work]:
    pinned, stock = pinned_and_stock(loaded, torch.float32)
    prompts, width = len(PROMPT_LENGTHS), max(PROMPT_LENGTHS)
    vocabulary, rng = loaded.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    ids_BP = torch.randint(1, vocabulary, (prompts, width), generator=rng)
    real_BP = (torch.arange(width, 0, -1) <= torch.tensor(PROMPT_LENGTHS)[:, None]).long()
    lengths_R = completion_lengths(prompts * SAMPLES)
    settings: dict[str, Any] = {
        "attention_mask": real_BP,
        "max_new_tokens": MOST_TOKENS,
        "num_return_sequences": SAMPLES,
        "do_sample": True,
        "top_k": 0,
        "stopping_criteria": [lambda ids, *_, **__: ids.shape[1] - width >= lengths_R],
    }
    sample = partial(attnpin.rollout, pinned, ids_BP, seeds=range(prompts), **settings)
    needed = sum(PROMPT_LENGTHS) + int((lengths_R - 1).sum())  # a last token is never fed back
    yield Work(
        "RL batch",
        f"float32, rollout, {prompts} prompts x {SAMPLES}",
        {OURS: sample, "stock": partial(stock.generate, ids_BP, **settings)},
        tokens=int(lengths_R.sum()),
        tokens_run_over_needed=tokens_run(sample) / needed,
    )

    rows = torch.arange(len(lengths_R)) % SAMPLES < SCORED_SAMPLES
    ids_BS, real_BS, new_BS, _ = (x[rows] for x in sample())
    score = torch.no_grad()(partial(attnpin.score, pinned, ids_BS, real_BS, completion_mask=new_BS))
    yield Work(
        "RL batch",
        f"float32, score, {prompts} prompts x {SCORED_SAMPLES}",
        {OURS: score, "stock": partial(_stock_scores, stock, ids_BS, real_BS, MOST_TOKENS)},
        tokens=int(real_BS.sum()),
        tokens_run_over_needed=tokens_run(score) / int(real_BS.sum()),
    )
