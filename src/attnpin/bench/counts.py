"""What one layer of a Qwen3 costs in kernels, bytes and Python calls, pinned and stock.

A kernel is a call of one of torch's operators or of ours that is neither a view nor an allocation.
Some launch more than once on a GPU. A layer's share is the difference between a model of two layers
and a model of one.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import attnpin
from attnpin.compat.torch import DisableTorchFunction, TorchDispatchMode, writes_in_place

_WIDTH, _TOKENS = 128, 256
_FREE = ("empty", "_unsafe_view", "detach", "lift_fresh")
_PRODUCTS = ("mm", "linear", "matmul", "grouped_outer", "attention")


@dataclass(frozen=True)
class Count:
    what: str
    attnpin: int
    stock: int


class Kernels(TorchDispatchMode):
    """Counts them by name, and the bytes that all but products and attention read and write."""

    def __init__(self) -> None:
        super().__init__()
        self.names: Counter[str] = Counter()
        self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        with DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
            is_free = func.is_view or any(word in name for word in _FREE)
            if (_bytes_of(result) or writes_in_place(func)) and not is_free:
                self.names[name] += 1
                if not any(word in name for word in _PRODUCTS):
                    self.bytes += _bytes_of((args, result))
        return result


def _bytes_of(value: Any) -> int:
    if isinstance(value, Tensor):  # a broadcast one is read once
        return min(value.nbytes, value.untyped_storage().nbytes())
    return sum(map(_bytes_of, value)) if isinstance(value, (tuple, list)) else 0


def qwen3(layers: int, experts: bool, pinned: bool) -> Any:
    """Qwen3-1.7B's proportions, in bfloat16."""
    import transformers

    mixture = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": _WIDTH // 2}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe" if experts else "qwen3",
        num_hidden_layers=layers,
        vocab_size=32,
        hidden_size=_WIDTH,
        intermediate_size=3 * _WIDTH,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=_WIDTH // 8,
        **({**mixture, "norm_topk_prob": True} if experts else {}),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return attnpin.pin(model, attnpin.Policy("native", invariant=True)) if pinned else model


def forward(model: Any) -> Callable[[], Any]:
    """As in training. Without gradients, products that share an input are one."""
    return partial(model, torch.arange(_TOKENS)[None] % model.config.vocab_size, use_cache=False)


def prefill(model: Any) -> Callable[[], Any]:
    return torch.no_grad()(forward(model))


def training(model: Any) -> Callable[[], Any]:
    ids_1S, weights = torch.arange(_TOKENS)[None] % model.config.vocab_size, [*model.parameters()]
    return lambda: torch.autograd.grad(model(ids_1S, use_cache=False).logits.sum(), weights)


def decoding(model: Any) -> Callable[[], Any]:
    """The step that `rollout` records and replays, or the one that `generate` runs."""
    from transformers import DynamicCache

    from attnpin.distributed.pins import pin_of
    from attnpin.engine.pages import Pages
    from attnpin.engine.runner import Runner
    from attnpin.hf.language import takes

    ids_T = np.ones(1, np.int64)
    if pin_of(model) is None:
        cache = {"cache" if takes(model, "cache") else "past_key_values": DynamicCache()}
        return torch.no_grad()(partial(model, torch.tensor(ids_T)[None], **cache))
    pages = Pages(1, 1, model.device)
    return torch.no_grad()(partial(pages.feed, Runner(model).logits, [pages.start()], [ids_T]))


def kernels(run: Callable[[], Any]) -> int:
    with Kernels() as seen:
        run()
    return seen.names.total()


def bytes_per_unit(run: Callable[[], Any]) -> float:
    with Kernels() as seen:
        run()
    return seen.bytes / (_TOKENS * _WIDTH)


def python_calls(run: Callable[[], Any]) -> int:
    """Of functions written in Python."""
    events: Counter[str] = Counter()

    def note(frame: Any, event: str, argument: Any) -> None:
        events[event] += 1

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(before)
    return events["call"]


# What is counted, in which pass, and whether the layer has experts.
_COUNTED: dict[str, tuple[Callable[[Any], float], Callable[[Any], Any], bool]] = {
    "kernels, forward": (kernels, forward, False),
    "kernels, forward, with experts": (kernels, forward, True),
    "kernels, forward and backward": (kernels, training, False),
    "kernels, decoding step": (kernels, decoding, False),
    "bytes outside products, a token and hidden unit": (bytes_per_unit, training, False),
    "Python calls, forward": (python_calls, prefill, False),
    "Python calls, decoding step": (python_calls, decoding, False),
}


def of_one_layer(what: str, pinned: bool) -> int:
    count, job, experts = _COUNTED[what]
    totals = []
    for layers in (1, 2):
        run = job(qwen3(layers, experts, pinned))
        run()  # the first pass also selects, audits and fills caches
        totals.append(count(run))
    return round(totals[1] - totals[0])


def counts() -> list[Count]:
    return [Count(what, of_one_layer(what, True), of_one_layer(what, False)) for what in _COUNTED]
