"""Tiny torchtitan models, their stock arithmetic, and the transformers models that they equal."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import torch
import transformers
from support.models import INVARIANT
from torchtitan.models import llama3, qwen3
from torchtitan.models.common import ComplexRoPE, CosSinRoPE
from torchtitan.models.common.attention import VarlenAttention
from torchtitan.protocols.module import Module

import attnpin
from attnpin.engine.sending import send_update
from attnpin.engine.served import Served
from attnpin.integrations.torchtitan import invariant_spec, transformers_config

VOCABULARY, WIDTH, CHOICES = 101, 64, 3
FAMILIES = ("llama3", "qwen3", "qwen3_moe")


def tiny_spec(family, fuse_qkv=True, layers=2, **rope):
    """Llama's frequencies are scaled, the dense Qwen3 is tied, and the last has one dense layer."""
    sizes = {"dim": WIDTH, "n_heads": 8, "n_kv_heads": 2, "n_layers": layers}
    sizes |= {"attn_backend": "flex", "fuse_qkv": fuse_qkv}
    if family == "llama3":
        spec = llama3.model_registry("debugmodel")
        rope = {"scaling": "llama", "original_max_position_embeddings": 32} | rope
        rope = ComplexRoPE.Config(dim=8, max_seq_len=64, theta=500, **rope)
        blocks = llama3._build_llama3_layers(**sizes, hidden_dim=104, rope=rope)
    else:
        spec = qwen3.model_registry("debugmodel" if family == "qwen3" else "debugmodel_moe")
        sizes |= {"head_dim": 12, "rope": CosSinRoPE.Config(dim=12, max_seq_len=64, **rope)}
        blocks = qwen3._build_qwen3_layers(**sizes, hidden_dim=104)
    if family == "qwen3_moe":
        experts = {"moe_hidden_dim": 40, "num_experts": 8, "top_k": CHOICES}
        blocks[1:] = qwen3._build_qwen3_moe_layers(
            **sizes | {"n_layers": layers + 1}, **experts, moe_comm_backend="standard"
        )[1:]
        for block in blocks[1:]:
            block.moe.load_balance_coeff = None
    model = spec.model
    spec.model = replace(
        model,
        dim=WIDTH,
        vocab_size=VOCABULARY,
        layers=blocks,
        norm=replace(model.norm, normalized_shape=WIDTH),
        lm_head=replace(model.lm_head, in_features=WIDTH, out_features=VOCABULARY),
        tok_embeddings=replace(
            model.tok_embeddings, num_embeddings=VOCABULARY, embedding_dim=WIDTH
        ),
    )
    return spec


class PlainAttention(Module):
    """By torch alone, since neither of torchtitan's has a backward pass on a CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(VarlenAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_BLNH, k_BLNH, v_BLNH, *, attention_masks, scale, enable_gqa):
        q, k, v, lengths = q_BLNH, k_BLNH, v_BLNH, attention_masks.cu_seq_q.diff()
        documents = torch.repeat_interleave(lengths).view(q.shape[:2])
        mask = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
        return torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), mask, scale=scale, enable_gqa=enable_gqa
        ).transpose(1, 2)


def stock_model(spec):
    """With weights large enough for attention and routing to matter."""
    config = copy.deepcopy(spec.model)
    for layer in config.layers:
        layer.attention.inner_attention = PlainAttention.Config()
    model, generator = config.build(), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(float(parameter.ndim == 1), 0.1, generator=generator)
    return model


def in_dtype(model, dtype):
    """As FSDP2 casts: buffers stay."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def our_model(spec, weights, dtype=torch.float32):
    model = invariant_spec(spec).model.build()
    model.load_state_dict(weights)
    return in_dtype(model, dtype)


def transformers_model(spec, weights, dtype=torch.float32):
    """Pinned, with the weights as torchtitan itself converts them."""
    config = transformers_config(spec)
    named = spec.state_dict_adapter(spec.model, None).to_hf(dict(weights))
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model, report = kind.from_pretrained(
        None, config=config, state_dict=copy.deepcopy(named), dtype=dtype, output_loading_info=True
    )
    assert not any(report.values()), report
    return attnpin.pin(model, INVARIANT)


@torch.no_grad()
def logits_by_document(model, tokens, positions):
    """A transformers model's, for each document alone."""
    starts = (positions.flatten() == 0).nonzero()[1:, 0].tolist()
    each = [model(one[None]).logits[0] for one in tokens.flatten().tensor_split(starts)]
    return torch.cat(each).unflatten(0, tokens.shape)


def loss_of(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def experts_in(dtype):
    """Stock's would narrow float32, and hide a small error in ours."""
    return mock.patch.object(torch.Tensor, "bfloat16", lambda x: x.to(dtype))


def stock_pass(stock, dtype, tokens, positions, labels):
    """Its logits, and its gradients by name."""
    model = in_dtype(copy.deepcopy(stock), dtype)
    with experts_in(dtype):
        logits = model(tokens, positions, model.get_attention_masks(positions))
    loss_of(logits, labels).backward()
    return logits.detach(), {name: p.grad.float() for name, p in model.named_parameters()}


def _choices(spec, stock, dtype, tokens, positions):
    """The experts that our model sends each token to, in each layer that has any."""
    model, scores = our_model(spec, stock.state_dict(), dtype), []
    for layer in filter(lambda layer: hasattr(layer, "moe"), model.layers.values()):
        layer.moe.router.gate.register_forward_hook(lambda _, inputs, out: scores.append(out))
    model(tokens, positions)
    best = (x.argsort(descending=True, stable=True)[:, :CHOICES] for x in scores)
    return [(None, x.contiguous().unflatten(0, tokens.shape)) for x in best]


def check_gradients(found, spec, dtype, *batch):
    """In bfloat16 they may be three times as far from stock's float32 ones as its own are.

    Rounding decides near ties between experts there, so stock is then held to our choices.
    """
    stock = stock_model(spec)
    held = torch.topk if dtype == torch.float32 else 2 * _choices(spec, stock, dtype, *batch[:2])
    with mock.patch.object(torch, "topk", side_effect=held):
        exact, rounded = (stock_pass(stock, one, *batch)[1] for one in (torch.float32, dtype))
    assert found.keys() == exact.keys()
    for name, wanted in exact.items():
        allowed = 3 * (rounded[name] - wanted).norm() + 1e-5 * wanted.norm()
        assert (found[name] - wanted).norm() <= allowed < 0.2 * wanted.norm(), name


def served(spec, dtype, **changes):
    """An engine's model, with other weights."""
    config = transformers_config(spec)
    config.update(changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    return Served(model, dtype, torch.device("cpu"), None, partial(attnpin.pin, policy=INVARIANT))


def update(engine, model, adapters_only=False):
    """As `update_weights` does, with no vLLM round the engine."""

    def ask(method, *args):
        getattr(engine, method)(*args, *[engine.logits] * (method == "prove"))

    client = mock.MagicMock(shares_process=True, ask=ask)
    send_update(model, adapters_only, None if engine is None else lambda: client)
