"""A transformers model pinned invariant, beside the same model as it comes."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attnpin
from attnpin.backends.limits import show
from attnpin.bench.work import OURS, Work

PROMPT_TOKENS, NEW_TOKENS = 16, 32
PREFILL_TOKENS = 512
TRAINING_BATCH = (4, 128)


def _sample(model: Any, ids: Tensor) -> object:
    # Greedy, so that the time is the model's and not that of sorting a vocabulary.
    return model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=0,
    )


@torch.no_grad()
def _prefill(model: Any, ids: Tensor) -> object:
    return model(ids, logits_to_keep=1)


def _train(model: Any, ids: Tensor) -> object:
    """Forward, loss and backward. An optimiser would cost both models the same."""
    loss = model(ids, labels=ids, use_cache=False).loss
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def model_work(loaded: Any, dtypes: tuple[torch.dtype, ...]) -> Iterator[Work]:
    rng = torch.Generator().manual_seed(0)
    vocabulary = loaded.config.get_text_config().vocab_size
    jobs: list[tuple[str, Callable[[Any, Tensor], object], tuple[int, int], int]] = [
        ("sampling, batch 1", _sample, (1, PROMPT_TOKENS), NEW_TOKENS),
        ("sampling, batch 8", _sample, (8, PROMPT_TOKENS), NEW_TOKENS),
        (f"prefill, {PREFILL_TOKENS} tokens", _prefill, (1, PREFILL_TOKENS), PREFILL_TOKENS),
        (
            "training step, {} x {}".format(*TRAINING_BATCH),
            _train,
            TRAINING_BATCH,
            TRAINING_BATCH[1],
        ),
    ]
    for dtype in dtypes:
        stock = copy.deepcopy(loaded).to(dtype)
        pinned = attnpin.pin(copy.deepcopy(stock), attnpin.Policy("native", invariant=True))
        for name, job, shape, tokens_per_row in jobs:
            ids = torch.randint(1, vocabulary, shape, generator=rng)
            yield Work(
                "model",
                f"{show(dtype)}, {name}",
                {OURS: partial(job, pinned, ids), "stock": partial(job, stock, ids)},
                tokens=shape[0] * tokens_per_row,
            )
