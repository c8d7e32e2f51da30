"""A module of the user's own is pinned, verified and compiled as a transformers model is."""

import copy
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

import attnpin

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_model.py"
INVARIANT = attnpin.Policy(invariant=True)
IDS = torch.randint(96, (3, 20), generator=torch.Generator().manual_seed(0))
example = runpy.run_path(str(EXAMPLE))


def gpt():
    torch.manual_seed(0)
    return example["GPT"]()


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def test_a_plain_gpt_becomes_exact_and_stays_right():
    model = gpt()
    stock = model(IDS)
    assert example["share_identical"](model) < 1
    assert not attnpin.verify(model, IDS).ok
    attnpin.pin(model, INVARIANT)
    assert example["share_identical"](model) == 1
    result = attnpin.verify(model, IDS)
    assert result.ok
    assert "without the later tokens" in result.checks
    torch.testing.assert_close(model(IDS), stock, atol=1e-5, rtol=1e-5)
    assert torch.equal(attnpin.unpin(model)(IDS), stock)


@pytest.mark.slow
def test_none_of_it_needs_transformers():
    script = (
        "import sys; sys.modules['transformers'] = None; sys.path.append(sys.argv[1]);"
        "import attnpin, own_model, torch; own_model.main();"
        "model = attnpin.pin(own_model.GPT(), attnpin.Policy(invariant=True));"
        "attnpin.check_ranks(model); ids = torch.arange(8)[None];"
        "compiled = attnpin.compile(model, backend='aot_eager', fullgraph=True);"
        "assert torch.equal(compiled(ids), model(ids)); attnpin.unpin(model)"
    )
    command = [sys.executable, "-c", script, EXAMPLE.parent]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pinned: 100%" in done.stdout
    assert "Every way gives the same bits." in done.stdout


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


SDPA = {
    "causal": ((2, 3, 5, 8), (2, 3, 5, 8), {"is_causal": True}),
    "fewer queries, from the first key": ((2, 3, 2, 8), (2, 3, 7, 8), {"is_causal": True}),
    "one query sees one key": ((2, 3, 1, 8), (2, 3, 7, 8), {"is_causal": True}),
    "more queries": ((2, 3, 7, 8), (2, 3, 4, 8), {"is_causal": True}),
    "lower right": ((2, 3, 2, 8), (2, 3, 7, 8), {"attn_mask": causal_lower_right(2, 7)}),
    "upper left": ((2, 3, 2, 8), (2, 3, 7, 8), {"attn_mask": causal_upper_left(2, 7)}),
    "grouped": ((2, 6, 5, 8), (2, 2, 5, 8), {"enable_gqa": True, "scale": 0.9}),
    "one key head": ((2, 6, 5, 8), (2, 1, 5, 8), {}),
    "one batch of keys": ((2, 3, 5, 8), (1, 3, 5, 8), {}),
    "no heads": ((2, 5, 8), (2, 6, 8), {"attn_mask": normal(2, 5, 6) > -1}),
    "no batch": ((5, 8), (6, 8), {}),
    "two batches": ((2, 4, 3, 5, 8), (2, 4, 3, 6, 8), {"attn_mask": normal(2, 1, 1, 5, 6)}),
    "boolean mask": ((2, 3, 5, 8), (2, 3, 6, 8), {"attn_mask": normal(5, 6) > 0.9}),
    "additive mask": ((2, 3, 5, 8), (2, 3, 6, 8), {"attn_mask": normal(2, 1, 1, 6)}),
}


@pytest.mark.parametrize("case", SDPA)
def test_sdpa_keeps_its_own_meaning(case):
    q_shape, k_shape, keywords = SDPA[case]
    module = Custom(lambda *qkv: functional.scaled_dot_product_attention(*qkv, **keywords))

    def result():
        qkv = [x.requires_grad_() for x in (normal(*q_shape), normal(*k_shape), -normal(*k_shape))]
        out = module(*qkv)
        return out.view(-1), torch.autograd.grad(out, qkv, out.detach().cos())

    expected = result()
    attnpin.pin(module, INVARIANT)
    with attnpin.record() as calls:
        torch.testing.assert_close(result(), expected, atol=1e-5, rtol=1e-4)
    assert [call.backend for call in calls] == ["native"]


@pytest.mark.parametrize("policy", ["reference", INVARIANT], ids=["backend", "invariant"])
def test_the_pin_holds_in_recomputation_and_copies(policy):
    model = attnpin.pin(gpt(), policy)
    block, x = copy.deepcopy(model).blocks[0], normal(2, 5, 64).requires_grad_()
    with attnpin.record() as calls:
        checkpoint(block, x, None, use_reentrant=True).sum().backward()
    assert [call.backend for call in calls] == ["native" if policy is INVARIANT else policy] * 2


def test_attention_modules_and_bare_calls_take_the_pins_policy():
    q = normal(2, 5, 2, 8)
    model = nn.Sequential(Custom(lambda x: attnpin.attention(x, x, x)), Custom(None))
    model[1].inner = own = attnpin.Attention("sdpa_flash", causal=True)
    model[1].function = lambda x: own(x, x, x)
    for policy, backends in (("reference", {"reference"}), (INVARIANT, {"native"})):
        with attnpin.record() as calls:
            attnpin.pin(model, policy)(q)
        assert (len(calls), {call.backend for call in calls}) == (2, backends)
    assert pickle.loads(pickle.dumps(own)).policy.invariant
    attnpin.unpin(model)
    assert own.policy.backend == "sdpa_flash"


def test_a_call_that_names_a_weaker_policy_is_refused():
    module = attnpin.pin(Custom(lambda x: attnpin.attention(x, x, x, policy="native")), INVARIANT)
    with pytest.raises(attnpin.InvarianceError, match="give it invariant=True"):
        module(normal(2, 5, 2, 8))


def test_attention_that_a_pin_cannot_reach_is_refused_or_reported():
    with pytest.raises(attnpin.BackendError, match="adds keys of its own"):
        attnpin.pin(nn.Sequential(nn.MultiheadAttention(8, 2, add_zero_attn=True)), "native")
    by_hand = Custom(lambda x: (x @ x.mT).softmax(-1) @ x)
    with pytest.warns(UserWarning, match="the pin had no effect"):
        attnpin.pin(by_hand, "native")(normal(2, 5, 8))
    with pytest.raises(attnpin.InvarianceError, match="calls matmul"):
        attnpin.pin(by_hand, INVARIANT)(normal(2, 5, 8))


def test_a_loss_is_let_through_and_an_unreduced_one_is_invariant():
    logits, targets = normal(9, 301), torch.tensor([1, -100, 3, 4, 5, 6, 7, 8, 300])
    loss = attnpin.pin(Custom(functional.cross_entropy), INVARIANT)
    assert torch.equal(loss(logits, targets), functional.cross_entropy(logits, targets))
    each = loss(logits, targets, reduction="none")
    torch.testing.assert_close(each, functional.cross_entropy(logits, targets, reduction="none"))
    assert torch.equal(each[2:], -attnpin.logprobs(logits[2:], targets[2:]))
    with pytest.raises(attnpin.InvarianceError, match="calls cross_entropy"):
        loss(logits, targets, reduction="none", label_smoothing=0.1)


@pytest.mark.parametrize(
    "mix", [lambda x: x.roll(1, 1), lambda x: x + x.transpose(1, 2).mean(-1)[:, None]]
)
def test_verify_finds_token_mixing_that_the_guard_cannot_see(mix):
    model = gpt()
    model.blocks[1].mlp[1] = Custom(mix)
    result = attnpin.verify(attnpin.pin(model, INVARIANT), IDS)
    assert (result.ok, result.module) == (False, "blocks.1.mlp.1")


def test_verify_asks_for_an_example():
    with pytest.raises(TypeError, match=r"verify\(model, inputs\)"):
        attnpin.verify(gpt())


PADDING = torch.arange(5) >= torch.tensor([[5], [3], [4]])
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)
MASKS = {
    "none": {},
    "causal": {"src_mask": FUTURE, "is_causal": True},
    "padding": {"src_key_padding_mask": PADDING},
    "both": {"src_mask": FUTURE, "is_causal": True, "src_key_padding_mask": PADDING},
    "for each head": {"src_mask": normal(6, 5, 5)},
}


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_own_transformer_layer(masks, batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=batch_first).eval()
    x = normal(3, 5, 8) if batch_first else normal(5, 3, 8)
    expected = layer(x, **MASKS[masks])
    with attnpin.record() as calls, torch.no_grad():  # where torch has a fused path of its own
        found = attnpin.pin(layer, INVARIANT)(x, **MASKS[masks])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert [call.backend for call in calls] == ["native"]


def test_attention_weights_are_refused_not_dropped():
    layer, x = nn.MultiheadAttention(8, 2), normal(5, 8)
    expected = layer(x, x, x)[0]
    attnpin.pin(nn.Sequential(layer), "native")
    torch.testing.assert_close(layer(x, x, x, need_weights=False)[0], expected)
    with pytest.raises(attnpin.BackendError, match="need_weights=False"):
        layer(x, x, x)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_loss_under_autocast_is_float32_as_torchs_is(reduction):
    def loss(x):
        x = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return functional.cross_entropy(x[0], torch.arange(3), reduction=reduction)

    x = torch.randn(1, 3, 8, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = attnpin.pin(Custom(loss), INVARIANT)(x), loss(x)
    assert found.dtype == expected.dtype == torch.float32
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
