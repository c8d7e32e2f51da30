"""A decoding step and a training step, of a dense, an experts' and a hybrid model.

The weights are random. Every contender has a copy of them, and is checked against the stock model.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend

import attnpin
from attnpin.bench.gpu import measuring
from attnpin.bench.gpu.decoder import Decoder
from attnpin.bench.gpu.kernels import SDPA
from attnpin.bench.gpu.measuring import (
    STRONGEST,
    Benchmark,
    Contender,
    Contest,
    Normal,
    Run,
    gap,
    graphed,
)
from attnpin.bench.work import OURS
from attnpin.engine.pages import PAGE, Pages
from attnpin.engine.steps import Steps
from attnpin.hf.arguments import cache_in
from attnpin.hf.precision import float32_head

EAGER, COMPILED = "stock, eager", "stock, compiled"
# Rounding alone puts narrow models of these depths up to 0.11 apart. Unrelated results are 1.4.
TOLERANCE = 0.25
_PREFILL_TOKENS = 16384
_STEPS_TO_RECORD = 3

_WIDTH = {"hidden_size": 2048, "intermediate_size": 6144}
SHAPES: dict[str, dict[str, Any]] = {
    "dense": {  # Qwen3-1.7B
        **_WIDTH,
        "model_type": "qwen3",
        "vocab_size": 151936,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "experts": {  # 6 of Qwen3-30B-A3B's 48 layers
        **_WIDTH,
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "num_hidden_layers": 6,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "hybrid": {  # Qwen3.5-2B: three delta nets, then attention
        **_WIDTH,
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
}


class Model(NamedTuple):
    family: str
    shallow: bool = False  # only enough layers to have one of each kind

    def stock(self, device: torch.device) -> Any:
        """Shared, so never to be changed."""
        return _stock(self, device)

    def copy(self, device: torch.device) -> Any:
        return copy.deepcopy(self.stock(device))

    def pinned(self, device: torch.device) -> Any:
        return attnpin.pin(self.copy(device), measuring.POLICY)

    def ids(self, normal: Normal, *shape: int) -> Tensor:
        spread = (normal(*shape, dtype=torch.float32).abs() * 1e6).long()
        return spread % (SHAPES[self.family]["vocab_size"] - 1) + 1


@cache
def _stock(model: Model, device: torch.device) -> Any:
    shape = SHAPES[model.family] | {"eos_token_id": None, "max_position_embeddings": 2**16}
    if model.shallow:
        shape["num_hidden_layers"] = 4 if model.family == "hybrid" else 2
    config = transformers.AutoConfig.for_model(**shape)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=measuring.DTYPE).eval()


@contextmanager
def _our_step(model: Model, ids_BS: Tensor) -> Iterator[Run]:
    """What `rollout` runs between two draws, after the steps that it takes to record a graph."""
    root, rows_BS = model.pinned(ids_BS.device), ids_BS.cpu().numpy()
    batch, keys = rows_BS.shape
    if keys % PAGE == 1:
        raise ValueError(f"Each step at {keys} keys would take a new page. Choose another length.")
    width, together = -(-keys // PAGE), max(_PREFILL_TOKENS // keys, 1)
    with torch.no_grad(), float32_head(root):
        steps = Steps(root, Pages(batch, batch * width, ids_BS.device))
        steps.pages.widen(width)
        slots_B, read = (
            np.array([steps.pages.start() for _ in rows_BS]),
            keys - 1 - _STEPS_TO_RECORD,
        )
        for first in range(0, batch, together):
            some = slice(first, first + together)
            steps.prefill(slots_B[some].tolist(), list(rows_BS[some, :read]))
        for position in range(read, keys - 1):
            steps.decode(slots_B, rows_BS[:, position])

        def step() -> Tensor:
            steps.pages.lengths[slots_B] = keys - 1
            return steps.decode(slots_B, rows_BS[:, -1])

        yield step


@contextmanager
def _hand_written_step(model: Model, ids_BS: Tensor, kernels: list[SDPBackend]) -> Iterator[Run]:
    stock = model.stock(ids_BS.device)
    with torch.no_grad():
        held = cache_in(stock(ids_BS[:, :-1], use_cache=True, logits_to_keep=1))
        decoder = Decoder(stock, held, ids_BS.shape[1] - 1)
        before = [x.clone() for x in decoder.states()]
        step = graphed(partial(decoder.step, ids_BS[:, -1].clone(), kernels), ids_BS.device)
        for state in reversed(decoder.states()):
            state.copy_(before.pop())
        del held
        yield step


def decoding(normal: Normal, model: Model, batch: int, keys: int) -> Contest:
    """Each run gives the logits that follow the same tokens, but for what a mixer remembers."""
    ids_BS = model.ids(normal, batch, keys)
    with torch.no_grad():
        expected = model.stock(ids_BS.device)(ids_BS, use_cache=False, logits_to_keep=1).logits
    contenders: dict[str, Contender] = {OURS: partial(_our_step, model, ids_BS)}
    for name, kernels in SDPA.items():
        contenders[f"hand-written, {name}"] = partial(_hand_written_step, model, ids_BS, kernels)
    return Contest(contenders, partial(gap, expected=expected))


def _own_loss(model: Any, ids_BS: Tensor) -> Tensor:
    return model(ids_BS, labels=ids_BS, use_cache=False).loss


def _training_step(model: Any, ids_BS: Tensor, loss: Callable[..., Tensor] = _own_loss) -> Tensor:
    """The gradient of the first layer's first matrix. An optimiser would cost all the same."""
    parameters = list(model.parameters())
    first = next(x for x in model.model.layers[0].parameters() if x.ndim == 2)
    gradients = torch.autograd.grad(loss(model, ids_BS), parameters)
    return next(found for x, found in zip(parameters, gradients, strict=True) if x is first)


@contextmanager
def _eager_training(build: Callable[[torch.device], Any], ids_BS: Tensor) -> Iterator[Run]:
    yield partial(_training_step, build(ids_BS.device).train(), ids_BS)


def _head_loss(hidden_BSH: Tensor, head: Tensor, ids_BS: Tensor) -> Tensor:
    labels_BS = functional.pad(ids_BS[:, 1:], (0, 1), value=-100)
    logits_TV = functional.linear(hidden_BSH.flatten(0, 1), head).float()
    return functional.cross_entropy(logits_TV, labels_BS.flatten())


@contextmanager
def _compiled_training(model: Model, ids_BS: Tensor) -> Iterator[Run]:
    """Layer by layer, and the head with the loss: layers alike then compile only once."""
    compiled, head_loss = model.copy(ids_BS.device).train(), torch.compile(_head_loss)
    for layer in compiled.model.layers:
        layer.compile()

    def loss(model: Any, ids_BS: Tensor) -> Tensor:
        hidden_BSH = model.model(ids_BS, use_cache=False).last_hidden_state
        return head_loss(hidden_BSH, model.lm_head.weight, ids_BS)

    yield partial(_training_step, compiled, ids_BS, loss)


@contextmanager
def _liger_training(model: Model, ids_BS: Tensor) -> Iterator[Run]:
    patched, liger = model.copy(ids_BS.device).train(), import_module("liger_kernel.transformers")
    apply = getattr(
        liger, f"apply_liger_kernel_to_{patched.config.model_type.removesuffix('_text')}"
    )
    # It patches the model's module too, which the other contenders share.
    with mock.patch.dict(vars(import_module(type(patched).__module__))):
        apply(model=patched)
        yield partial(_training_step, patched, ids_BS)


def training(normal: Normal, model: Model, batch: int, tokens: int) -> Contest:
    ids_BS = model.ids(normal, batch, tokens)
    contenders: dict[str, Contender] = {
        OURS: partial(_eager_training, model.pinned, ids_BS),
        EAGER: partial(_eager_training, model.copy, ids_BS),
        COMPILED: partial(_compiled_training, model, ids_BS),
    }
    if find_spec("liger_kernel"):
        contenders["liger"] = partial(_liger_training, model, ids_BS)
    expected = _training_step(model.stock(ids_BS.device), ids_BS)
    return Contest(contenders, partial(gap, expected=expected))


def benchmarks(model: Model) -> list[Benchmark]:
    def step(batch: int, keys: int, target: float = 0.95) -> Benchmark:
        name = f"{model.family}: decoding step, {batch} x {keys:,} keys"
        return Benchmark(name, {STRONGEST: target}, decoding, (model, batch, keys), 10, TOLERANCE)

    name, targets = f"{model.family}: training step, 4 x 1,024 tokens", {EAGER: 1.2, COMPILED: 0.9}
    trained = Benchmark(name, targets, training, (model, 4, 1024), 1, TOLERANCE, lean=True)
    long = [step(4, 32768, 0.85)] if model.family == "dense" else []
    # Training comes last, since its peer may take minutes to compile.
    return [step(32, 500), *long, step(1, 500), step(256, 500), trained]
