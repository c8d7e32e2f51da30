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
from attnpin.bench.work import OURS, Work

PROMPT_TOKENS, NEW_TOKENS = 16, 32
PREFILL_TOKENS = 512
TRAINING_BATCH = (4, 128)
# With no bfloat16 products in the processor, stock is too slow for more.
NARROW_TRAINING_BATCH = (1, 64)


def _sample(model: Any, ids: Tensor) -> object:
    # Greedy, so that the time is the model's and not that of sorting a vocabulary.
    return model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
    )


@torch.no_grad()
def _prefill(model: Any, ids: Tensor) -> object:
    return model(ids, logits_to_keep=1)


def _train(model: Any, ids: Tensor) -> object:
    """Forward, loss and backward. An optimiser would cost both models the same."""
    loss = model(ids, labels=ids, use_cache=False).loss
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def pinned_and_stock(loaded: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """Neither knows an end of text, so that both sample as many tokens as they are told to."""
    stock = copy.deepcopy(loaded).to(dtype)
    stock.generation_config = type(stock.generation_config)(pad_token_id=0)
    return attnpin.pin(copy.deepcopy(stock), attnpin.Policy("native", invariant=True)), stock


def model_work(loaded: Any, dtypes: tuple[torch.dtype, ...]) -> Iterator[Work]:
    rng = torch.Generator().manual_seed(0)
    vocabulary = loaded.config.get_text_config().vocab_size
    jobs: list[tuple[str, Callable[[Any, Tensor], object], tuple[int, int], int]] = [
        ("sampling, batch 1", _sample, (1, PROMPT_TOKENS), NEW_TOKENS),
        ("sampling, batch 8", _sample, (8, PROMPT_TOKENS), NEW_TOKENS),
        (f"prefill, {PREFILL_TOKENS} tokens", _prefill, (1, PREFILL_TOKENS), PREFILL_TOKENS),
    ]
    for dtype in dtypes:
        pinned, stock = pinned_and_stock(loaded, dtype)
        rows, length = TRAINING_BATCH if dtype == torch.float32 else NARROW_TRAINING_BATCH
        training = f"training step, {rows} x {length}", _train, (rows, length), length
        for name, job, shape, tokens_per_row in (*jobs, training):
            ids = torch.randint(1, vocabulary, shape, generator=rng)
            yield Work(
                "model",
                f"{show(dtype)}, {name}",
                {OURS: partial(job, pinned, ids), "stock": partial(job, stock, ids)},
                tokens=shape[0] * tokens_per_row,
            )


def _small_qwen3_5(width: int, delta_heads: int) -> Any:
    """Three delta nets with heads of 128, then attention. The weights are random."""
    import transformers

    config = transformers.Qwen3_5TextConfig(
        num_hidden_layers=4,
        vocab_size=40 * width,  # at 1,024, a sixth of the real one, as 4 layers are of 24
        tie_word_embeddings=True,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_attention_heads=max(1, width // 128),
        num_key_value_heads=max(1, width // 512),
        linear_num_key_heads=delta_heads,
        linear_num_value_heads=delta_heads,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def hybrid(sizes: Sizes) -> Iterator[Work]:
    """The wider the model, the more of its time goes to linear layers, and the less to mixers."""
    length, rng = sizes.sparse_length // 4, torch.Generator().manual_seed(0)
    # With no bfloat16 products in the processor, stock is too slow for a larger case.
    cases = [(torch.float32, 1024, length), (torch.float32, 256, length)]
    cases += [(dtype, 256, length // 4) for dtype in sizes.dtypes if dtype != torch.float32]
    for dtype, width, tokens in cases:
        loaded = _small_qwen3_5(width // sizes.narrowing, 16 // sizes.narrowing)
        pinned, stock = pinned_and_stock(loaded, dtype)
        jobs: list[tuple[str, Callable[[Any, Tensor], object], tuple[int, int], int]] = [
            (f"training step, 1 x {tokens}", _train, (1, tokens), tokens)
        ]
        if width == 1024:
            jobs.append(("sampling, batch 8", _sample, (8, PROMPT_TOKENS), 8 * NEW_TOKENS))
        for name, job, shape, count in jobs:
            ids = torch.randint(1, stock.config.vocab_size, shape, generator=rng)
            yield Work(
                "Qwen3.5-shaped model",
                f"{show(dtype)}, width {stock.config.hidden_size}, {name}",
                {OURS: partial(job, pinned, ids), "stock": partial(job, stock, ids)},
                tokens=count,
            )
