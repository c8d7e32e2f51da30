import copy
import json
import pickle
from types import SimpleNamespace

import pytest
import spmd_types
import torch
from spmd_types.checker import typecheck
from spmd_types.runtime import get_partition_spec
from support import titan
from support.models import INVARIANT
from support.oracle import oracle
from torch.nn.attention import current_flash_attention_impl
from torchtitan.config.override import OverrideConfig, apply_overrides
from torchtitan.models import llama3, qwen3
from torchtitan.models.common.attention import (
    VarlenAttention,
    create_varlen_metadata_for_document,
)

import attnpin
from attnpin.integrations import torchtitan
from attnpin.integrations.torchtitan import PinConverter, PinnedAttention, pinned_spec

# Two rows of packed documents.
POSITIONS = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ((7, 12), (3, 9, 7))])
TOKENS = torch.randint(2000, POSITIONS.shape, generator=torch.Generator().manual_seed(0))
MASKS = create_varlen_metadata_for_document(POSITIONS)


def config_of(family, policy, attn_backend="varlen"):
    converters = [PinConverter.Config(policy=policy)]
    return family.model_registry(
        "debugmodel", attn_backend=attn_backend, converters=converters
    ).model


class Plain(torch.nn.Module):
    """Causal attention within each document, by torch alone."""

    def forward(self, q, k, v, *, scale, enable_gqa, **_):
        documents = (POSITIONS == 0).cumsum(1)
        mask = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
        return torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), mask, scale=scale, enable_gqa=enable_gqa
        ).transpose(1, 2)


def loss_of(model):
    logits = model(
        TOKENS, positions=POSITIONS, attention_masks=model.get_attention_masks(POSITIONS)
    )
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, TOKENS[:, 1:])
    loss.backward()
    return loss.detach(), logits.detach(), [p.grad for p in model.parameters()]


@pytest.mark.parametrize("family", [llama3, qwen3], ids=["llama3", "qwen3"])
def test_a_debug_model_trains(family):
    flash = current_flash_attention_impl()
    config = config_of(family, attnpin.Policy("native", invariant=True))
    config.layers = config.layers[:2]
    json.dumps(config.layers[0].attention.inner_attention.to_dict())
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = config.build()
        model.init_states()
    model.verify_module_protocol()
    plain = copy.deepcopy(model)
    for layer in plain.layers.values():
        layer.attention.inner_attention = Plain()
    with attnpin.record() as calls:
        found = loss_of(model)
    assert [(call.backend, call.request.invariant) for call in calls] == [("native", True)] * 2
    torch.testing.assert_close(found, loss_of(plain), rtol=1e-4, atol=1e-4)
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert loss_of(model)[0] < found[0]
    assert current_flash_attention_impl() == flash
    attnpin.check_ranks(model)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["llama3", "qwen3"])
def test_a_whole_model_is_invariant(family, dtype):
    model = titan.built(pinned_spec(titan.spec_of(family), INVARIANT))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    documents = titan.DOCUMENTS
    rows, prefix = (documents[:2], documents[2:]), [documents[1][:1]]
    stock = titan.logits_of(model, *rows)
    if dtype == torch.float32:  # with only its attention pinned, it isn't
        assert not torch.equal(stock[7:8], titan.logits_of(model, prefix))
    found = titan.logits_of(attnpin.pin(model, INVARIANT), *rows)
    assert torch.equal(found, titan.one_at_a_time(model, documents))
    assert torch.equal(found[7:8], titan.logits_of(model, prefix))
    rounding = 1e-5 if dtype == torch.float32 else 0.03
    assert (found - stock).abs().max() <= rounding * stock.abs().max()


@pytest.mark.slow
def test_what_cannot_be_invariant_is_refused():
    spec = pinned_spec(titan.spec_of("llama3"), INVARIANT)
    with pytest.raises(attnpin.InvarianceError, match="tp degree"):
        spec.parallelize_fn(None, parallel_dims=SimpleNamespace(tp=2, cp=1, ep=1))
    whole, backend = SimpleNamespace(tp=1, cp=1, ep=1), SimpleNamespace(spmd_backend="full_dtensor")
    with pytest.raises(attnpin.InvarianceError, match="full_dtensor"):
        spec.parallelize_fn(None, parallel_dims=whole, parallelism=backend)
    experts = titan.built(pinned_spec(titan.spec_of("qwen3", "debugmodel_moe"), INVARIANT))
    with pytest.raises(attnpin.InvarianceError, match="moe"):
        titan.logits_of(attnpin.pin(experts, INVARIANT), titan.DOCUMENTS)


def qkv():
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(2, 19, heads, 16, generator=generator) for heads in (4, 2, 2)]


@pytest.mark.parametrize("window", [(-1, 0), (3, 0), (-1, -1), (2, 1)])
@pytest.mark.parametrize("packed", [False, True])
def test_windows_and_the_lse_that_sinks_use(window, packed):
    module, flat = (
        PinnedAttention.Config(window_size=window).build(),
        [x.flatten(0, 1) for x in qkv()],
    )
    sinks = torch.tensor([0.5, -1.0, 2.0, 0.0])
    found = module(
        *(flat if packed else qkv()),
        attention_masks=MASKS,
        scale=0.3,
        out_transform=lambda out, lse: out * (lse - sinks).sigmoid()[..., None],
    )
    keywords = {"cu_seqlens_q": MASKS.cu_seq_q, "window_size": window, "scale": 0.3}
    expected = oracle(*flat, sinks=sinks, **keywords).float()
    torch.testing.assert_close(found, expected if packed else expected.unflatten(0, (2, 19)))


def test_results_are_sharded_as_the_queries_are():
    module, inputs = PinnedAttention.Config().build(), qkv()
    with spmd_types.set_current_mesh({"tp": spmd_types.MeshAxis.of(2, 1)}), typecheck(local=False):
        for x in inputs:
            spmd_types.assert_type(x, {"tp": spmd_types.S(2)})
        out, lse = module(*inputs, attention_masks=MASKS, out_transform=lambda *both: both)
    by_head = tuple(get_partition_spec(inputs[0]))
    assert by_head[2] is not None
    assert (tuple(get_partition_spec(out)), tuple(get_partition_spec(lse))) == (
        by_head,
        by_head[:3],
    )


def test_it_compiles_whole():
    module = PinnedAttention.Config(policy="native").build()
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert torch.equal(
        compiled(*qkv(), attention_masks=MASKS), module(*qkv(), attention_masks=MASKS)
    )


def test_the_override_keeps_each_layers_window():
    config = llama3.model_registry("debugmodel", attn_backend="varlen").model
    config.layers[1].attention.inner_attention = VarlenAttention.Config(window_size=(5, 0))
    imports = [("attnpin.integrations.torchtitan.pinned", {"backend": "reference"})]
    apply_overrides(OverrideConfig(imports=imports), config)
    expected = PinnedAttention.Config(window_size=(5, 0), policy=attnpin.Policy("reference"))
    assert config.layers[1].attention.inner_attention == expected


def test_torchtitans_batch_invariant_mode_asks_for_invariance(monkeypatch):
    monkeypatch.setattr(torchtitan.attention, "is_in_batch_invariant_mode", lambda: True)
    assert PinnedAttention.Config().build().attention.policy.invariant


def test_nothing_is_dropped_in_silence():
    with pytest.raises(ValueError, match="attn_backend='varlen'"):
        config_of(llama3, None, "flex")
    with pytest.raises(ValueError, match="native"):
        config_of(llama3, "natve")
    module = PinnedAttention.Config().build()
    with pytest.raises(TypeError, match="attention_masks is a NoneType"):
        module(*qkv(), attention_masks=None)
    with pytest.raises(TypeError, match="score_mod"):
        module(*qkv(), attention_masks=MASKS, score_mod=abs)
    with pytest.raises(attnpin.BackendError, match="flash3"):
        PinnedAttention.Config(policy="flash3").build()(*qkv(), attention_masks=MASKS)


def test_released_pickles_find_their_classes():
    for name in ("PinConverter", "PinnedAttention", "_Attention", "_pinning"):
        found = pickle.loads(f"cattnpin.integrations.torchtitan\n{name}\n.".encode())
        assert found is getattr(torchtitan.attention, name)
