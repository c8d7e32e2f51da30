"""A transformers model pinned invariant, beside the same model as it comes."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attnpin
from attnpin.backends.limits import show
from attnpin.bench.attention import Sizes
from attnpin.bench.work import OURS, Run, Work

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


def _pinned_and_stock(loaded: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    stock = copy.deepcopy(loaded).to(dtype)
    return attnpin.pin(copy.deepcopy(stock), attnpin.Policy("native", invariant=True)), stock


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
        pinned, stock = _pinned_and_stock(loaded, dtype)
        for name, job, shape, tokens_per_row in jobs:
            ids = torch.randint(1, vocabulary, shape, generator=rng)
            yield Work(
                "model",
                f"{show(dtype)}, {name}",
                {OURS: partial(job, pinned, ids), "stock": partial(job, stock, ids)},
                tokens=shape[0] * tokens_per_row,
            )


def _small_qwen3_5(narrowing: int) -> Any:
    """Three delta nets of 16 heads of 128, then attention. Random, with a vocabulary that gives
    the head about the share of the work that it has in a 24-layer model of this width."""
    import transformers

    config = transformers.Qwen3_5TextConfig(
        num_hidden_layers=4,
        vocab_size=40960 // narrowing**2,
        tie_word_embeddings=True,
        hidden_size=1024 // narrowing,
        intermediate_size=3584 // narrowing,
        num_attention_heads=max(1, 8 // narrowing),
        num_key_value_heads=max(1, 2 // narrowing),
        linear_num_key_heads=16 // narrowing,
        linear_num_value_heads=16 // narrowing,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def hybrid(sizes: Sizes) -> Iterator[Work]:
    """In float32 alone: on a processor with no bfloat16 products, stock's step takes minutes."""
    pinned, stock = _pinned_and_stock(_small_qwen3_5(sizes.narrowing), torch.float32)
    length, rng = sizes.sparse_length // 4, torch.Generator().manual_seed(0)
    jobs: list[tuple[str, Callable[[Any, Tensor], object], tuple[int, int], int]] = [
        (f"training step, 1 x {length}", _train, (1, length), length),
        ("sampling, batch 8", _sample, (8, PROMPT_TOKENS), 8 * NEW_TOKENS),
    ]
    for name, job, shape, tokens in jobs:
        ids = torch.randint(1, stock.config.vocab_size, shape, generator=rng)
        runs: dict[str, Run] = {OURS: partial(job, pinned, ids), "stock": partial(job, stock, ids)}
        yield Work("Qwen3.5-shaped model", f"float32, {name}", runs, tokens=tokens)
