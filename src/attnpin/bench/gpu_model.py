"""Times a pinned model of Qwen3-1.7B's shape beside the stock one, in bfloat16, on a GPU.

The weights are random, and neither model is compiled. It is run as `attnpin.bench.gpu` is.
"""

import copy
import sys
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor

import attnpin
from attnpin.bench.gpu import POLICY, Benchmark, Contenders, Normal, main
from attnpin.bench.work import OURS

SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


@cache
def pinned_and_stock(device: torch.device) -> tuple[Any, Any]:
    config = transformers.Qwen3Config(**SHAPE, tie_word_embeddings=True, eos_token_id=None)
    with device:
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return attnpin.pin(copy.deepcopy(stock), POLICY), stock


def _ids(normal: Normal, *shape: int) -> Tensor:
    return (normal(*shape).float().abs() * 1e6).long() % (SHAPE["vocab_size"] - 1) + 1


def sampling(normal: Normal, batch: int, prompt: int, new_tokens: int) -> Contenders:
    """Their random draws differ, so each gives its result's shape."""
    ids = _ids(normal, batch, prompt)
    (pinned, stock), real = pinned_and_stock(ids.device), torch.ones_like(ids)
    settings: dict[str, Any] = {"max_new_tokens": new_tokens, "pad_token_id": 0}
    generate = partial(stock.generate, ids, attention_mask=real, do_sample=True, top_k=0)
    return {
        OURS: lambda: torch.tensor(attnpin.rollout(pinned, ids, real, **settings).input_ids.shape),
        "stock": lambda: torch.tensor(generate(**settings).shape),
    }


def training(normal: Normal, batch: int, tokens: int) -> Contenders:
    """Forward, loss and backward. An optimiser would cost both models the same."""
    ids = _ids(normal, batch, tokens)

    def step(model: Any) -> Tensor:
        loss = model(ids, labels=ids, use_cache=False).loss
        torch.autograd.grad(loss, list(model.parameters()))
        return loss.detach()

    pinned, stock = pinned_and_stock(ids.device)
    return {OURS: partial(step, pinned), "stock": partial(step, stock)}


BENCHMARKS = (
    Benchmark("sampling, batch 32, 128 + 64 tokens", 0.9, sampling, (32, 128, 64), calls=1),
    Benchmark("training step, 4 x 1,024 tokens", 0.8, training, (4, 1024), calls=1),
    Benchmark("sampling, batch 1, 128 + 32 tokens", None, sampling, (1, 128, 32), calls=1),
)

if __name__ == "__main__":
    sys.exit(main(BENCHMARKS, *sys.argv[1:]))
