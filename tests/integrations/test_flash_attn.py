"""The FlashAttention drop-in, against the oracle and rotations written as complex products."""

import inspect
import itertools

import numpy as np
import pytest
import torch
from support.oracle import assert_accurate, oracle

import attnpin
from attnpin.integrations import flash_attn
from attnpin.integrations.flash_attn import bert_padding, flash_attn_interface
from attnpin.integrations.flash_attn.layers.rotary import apply_rotary_emb

OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
BOUNDARIES = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {BOUNDARIES}, {OPTIONS}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {BOUNDARIES}, {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
    "unpad_input": "hidden_states, attention_mask, unused_mask=None",
    "index_first_axis": "input, indices",
    "apply_rotary_emb": (
        "x, cos, sin, interleaved=False, inplace=False, seqlen_offsets=0, cu_seqlens=None, "
        "max_seqlen=None"
    ),
    "pad_input": "hidden_states, indices, batch, seqlen",
}
SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])


def index(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", flash_attn.__all__)
def test_the_signature_is_flash_attention_2s(name):
    parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]


ENDS = index(0, 5, 12)
FORMS = {
    "func": lambda q, k, v: (q, k, v),
    "kvpacked_func": lambda q, k, v: (q, torch.stack([k, v], -3)),
    "qkvpacked_func": lambda q, k, v: (torch.stack([q, k, v], -3),),
    "varlen_func": lambda q, k, v: (q, k, v, ENDS, ENDS, torch.tensor(7), 7),
    "varlen_kvpacked_func": lambda q, k, v: (q, torch.stack([k, v], -3), ENDS, ENDS, 7, 7),
    "varlen_qkvpacked_func": lambda q, k, v: (torch.stack([q, k, v], -3), ENDS, 7),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_honours_every_option_by_position(qkv, form):
    layout = {"cu_seqlens_q": ENDS} if "varlen" in form else {}
    q, k, v = (x.flatten(0, 1) if layout else x for x in qkv)

    def attend(q, k, v, **_):
        options = (0.0, 0.3, True, (2, -7), 5.0, SLOPES, True, True)
        out, lse, dropout_mask = getattr(flash_attn, f"flash_attn_{form}")(
            *FORMS[form](q, k, v), *options
        )
        assert dropout_mask.numel() == 0
        return out, lse

    meaning = {"scale": 0.3, "causal": True, "window_size": (2, -1), "softcap": 5.0}
    meaning |= {"alibi_slopes": SLOPES, "return_lse": True, **layout}
    with attnpin.record() as calls:
        assert_accurate(attend, *(x.requires_grad_() for x in (q, k, v)), **meaning)
    assert calls[0].request.deterministic


def test_the_environment_picks_the_backend(monkeypatch, qkv):
    monkeypatch.setenv("ATTNPIN_BACKEND", "sdpa")
    with attnpin.record() as calls:
        flash_attn.flash_attn_func(*qkv)
    assert calls[0].backend == "sdpa_flash"


def test_paged_varlen_runs_forward_and_refuses_backward():
    q, (k, v) = torch.randn(5, 4, 16, requires_grad=True), torch.randn(2, 4, 4, 2, 16)
    table, ends = index([2, 0], [3, 1]), index(0, 2, 5)
    out = flash_attn.flash_attn_varlen_func(q, k, v, ends, index(0, 7, 10), 3, 7, block_table=table)
    expected = oracle(q, k, v, cu_seqlens_q=ends, block_table=table, kv_lens=index(7, 3))
    torch.testing.assert_close(out, expected.float())
    with pytest.raises(ValueError, match="no gradients"):
        out.sum().backward()


def test_what_cannot_be_honoured_is_refused(qkv):
    with pytest.raises(ValueError, match="dropout mask"):
        flash_attn.flash_attn_func(*qkv, dropout_p=0.1, return_attn_probs=True)
    with pytest.raises(ValueError, match=r"qkv has shape .*\[batch, tokens, 3, heads, dim\]"):
        flash_attn.flash_attn_qkvpacked_func(qkv[0])


def test_unpad_input_returns_flash_attentions_five_values():
    x, used, unused = torch.randn(2, 3, 4), index([1, 0, 0], [1, 1, 0]), index([0, 1, 0], [0, 0, 0])
    tokens, indices, cu_seqlens, longest, counts = flash_attn.unpad_input(x, used, unused)
    assert (indices.tolist(), cu_seqlens.tolist(), longest) == ([0, 1, 3, 4], [0, 2, 4], 2)
    assert torch.equal(counts, index(1, 2))
    assert torch.equal(flash_attn.pad_input(tokens, indices, 2, 3), x * (used + unused)[..., None])


ANGLES = torch.linspace(0, 40, 16 * 4).view(16, 4)  # rotates 8 of 16 dimensions


def rotated(x_SHD, positions, interleaved):
    real, imaginary = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(4), slice(4, 8))
    turned = torch.complex(x_SHD[..., real], x_SHD[..., imaginary])
    turned = turned * torch.exp(1j * ANGLES[positions])[:, None]
    result = x_SHD.clone()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


CACHES = {
    "plain": {},
    "indexed": {"cache_batch_idx": index(3, 0)},
    "left-padded": {"cache_leftpad": index(2, 1), "cache_batch_idx": index(1, 2)},
    "paged": {"block_table": index([2, 0], [1, 3])},
}
MASKS = [{}, {"causal": True}, {"window_size": (2, 3)}, {"alibi_slopes": SLOPES}]


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_kvcache_appends_in_place_rotates_and_attends(monkeypatch, backend, cache):
    monkeypatch.setenv("ATTNPIN_BACKEND", backend)
    given, starts = CACHES[cache], [5, 1]
    for masks, interleaved in itertools.product(MASKS, (False, True)):
        q, (k, v) = torch.randn(2, 3, 4, 16), torch.randn(2, 2, 2, 2, 16)
        caches = torch.randn(2, 4, 4 if cache == "paged" else 8, 2, 16)
        expected = caches.clone()
        out, lse = flash_attn.flash_attn_with_kvcache(
            *(q, *caches, k, v, ANGLES.cos(), ANGLES.sin(), index(*starts)),
            **(given | masks | {"rotary_interleaved": interleaved, "return_softmax_lse": True}),
        )
        for b, start in enumerate(starts):
            slots = torch.arange(given.get("cache_leftpad", [0, 0])[b], start + 2)
            rows = torch.as_tensor(given.get("cache_batch_idx", [0, 1])[b]).expand(len(slots))
            if cache == "paged":
                rows, slots = given["block_table"][b, slots // 4], slots % 4
            new = rotated(k[b], start + torch.arange(2), interleaved), v[b]
            expected[:, rows[-2:], slots[-2:]] = torch.stack(new)
            ordered = "causal" in masks or "window_size" in masks
            query = rotated(q[b], start + torch.arange(3) * ordered, interleaved)
            exact = oracle(query[None], *expected[:, None, rows, slots], return_lse=True, **masks)
            torch.testing.assert_close((out[b], lse[b]), tuple(x[0].float() for x in exact))
        torch.testing.assert_close(caches, expected)


def test_kvcache_takes_one_length_for_all_or_none(qkv):
    q, k, v = qkv
    for length in (4, None):
        found = flash_attn.flash_attn_with_kvcache(q[:, :1], k, v, cache_seqlens=length)
        torch.testing.assert_close(found, oracle(q[:, :1], k[:, :length], v[:, :length]).float())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"cache_seqlens": index(2, 6)}, "cache_seqlens plus"),
        ({"cache_seqlens": index(2, -1)}, "cache_seqlens is -1"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"cache_batch_idx": index(0, 2)}, "cache_batch_idx is 2"),
        ({"block_table": index([0], [-1])}, "block_table"),
        ({"v": None}, "go together"),
        ({"v": torch.ones(2, 1, 4, 16).half()}, "v is torch.float16"),
        ({"rotary_cos": ANGLES[:2], "rotary_sin": ANGLES[:2]}, "longer rotary tables"),
        ({"softcap": 1e300}, "softcap"),
    ],
)
def test_a_refused_append_leaves_the_caches_as_they_were(qkv, mistake, message):
    q, k_cache, v_cache = qkv
    before = k_cache.clone(), v_cache.clone()
    new = {"k": q[:, :1], "v": q[:, :1], "cache_seqlens": 2}
    with pytest.raises(ValueError, match=message):
        flash_attn.flash_attn_with_kvcache(q[:, :1], k_cache, v_cache, **(new | mistake))
    assert all(map(torch.equal, (k_cache, v_cache), before))


def test_the_drop_in_compiles_whole(qkv):
    def step(q, k_cache, v_cache, lengths):
        new = flash_attn.flash_attn_func(q, q, q, causal=True, window_size=(2, 0))[:, -1:]
        tables = ANGLES.cos(), ANGLES.sin()
        return flash_attn.flash_attn_with_kvcache(new, k_cache, v_cache, new, new, *tables, lengths)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    eager, traced = ([x.clone() for x in qkv] for _ in range(2))
    assert torch.equal(compiled(*traced, index(1, 4)), step(*eager, index(1, 4)))
    assert torch.equal(traced[1], eager[1])


def test_numbers_may_come_in_the_forms_that_flash_attention_takes(qkv):
    loose = {
        "window_size": torch.tensor([2, -5]),
        "softmax_scale": torch.tensor(0.5),
        "softcap": -1,
    }
    expected = attnpin.attention(*qkv, window_size=(2, -1), scale=0.5)
    assert torch.equal(flash_attn.flash_attn_func(*qkv, **loose), expected)
    whole = [{"cache_seqlens": np.int64(6)}, {"cache_seqlens": torch.tensor(6)}]
    for lengths in (*whole, {"block_table": index([0], [1])}):
        assert torch.equal(flash_attn.flash_attn_with_kvcache(*qkv, **loose, **lengths), expected)


def test_mistakes_are_named_as_the_caller_wrote_them(qkv):
    q, k, _ = qkv
    with pytest.raises(TypeError, match="window_size is 4"):
        flash_attn.flash_attn_func(*qkv, window_size=4)
    with pytest.raises(TypeError, match="block_table is of type list"):
        flash_attn.flash_attn_with_kvcache(*qkv, block_table=[[0], [1]])
    with pytest.raises(ValueError, match=r"k has shape \[16\]"):
        flash_attn.flash_attn_with_kvcache(*qkv, k[0, 0, 0], k, cache_seqlens=0)
    with pytest.raises(ValueError, match="cache_seqlens plus the new tokens is 7"):
        flash_attn.flash_attn_with_kvcache(*qkv, k, k, cache_seqlens=1)
    with pytest.raises(TypeError, match="attention_mask is of type NoneType"):
        flash_attn.unpad_input(q, None)


def test_the_interface_module_has_every_attention_function():
    for name in (name for name in SIGNATURES if name.startswith("flash_attn_")):
        assert getattr(flash_attn_interface, name) is getattr(flash_attn, name)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings_of_batched_and_packed_tokens(interleaved):
    x, tables = torch.randn(2, 3, 4, 16, requires_grad=True), (ANGLES.cos(), ANGLES.sin())
    expected = torch.stack([rotated(x[b], 4 * b + torch.arange(3), interleaved) for b in range(2)])
    found = apply_rotary_emb(x, *tables, interleaved, seqlen_offsets=index(0, 4))
    upstream = torch.randn_like(x)
    torch.testing.assert_close(
        *([out, torch.autograd.grad(out, x, upstream)[0]] for out in (found, expected))
    )
    assert torch.equal(apply_rotary_emb(x[1:], *tables, interleaved, seqlen_offsets=4), found[1:])
    packed = torch.cat([x[0, :2], x[1], x[0, 2:]]).detach()
    apply_rotary_emb(packed, *tables, interleaved, True, index(0, 9, 4), index(0, 2, 2, 5), 3)
    assert torch.equal(packed, torch.cat([found[0, :2], found[1], x[0, 2:]]))


def test_rotary_mistakes():
    x, tables = torch.randn(2, 3, 4, 16), (ANGLES.cos(), ANGLES.sin())
    with pytest.raises(ValueError, match="longer rotary tables"):
        apply_rotary_emb(x, *tables, seqlen_offsets=len(ANGLES) - 2)
    with pytest.raises(ValueError, match="each of the 2 sequences"):
        apply_rotary_emb(x, *tables, seqlen_offsets=index(1, 2, 3))
    with pytest.raises(ValueError, match="with cu_seqlens"):
        apply_rotary_emb(x[0], *tables)


def test_rows_are_picked_and_put_back_with_gradients():
    x, rows = torch.randn(5, 2, 3, requires_grad=True), torch.tensor([3, 0])
    picked = bert_padding.index_first_axis(x, rows)
    assert torch.equal(picked, torch.stack([x[3], x[0]]))
    kept = torch.tensor([1.0, 0, 0, 1, 0])[:, None, None].expand_as(x)
    back = bert_padding.index_put_first_axis(picked, rows, 5)
    assert torch.equal(back, x * kept)
    assert torch.equal(torch.autograd.grad(back.sum(), x)[0], kept)
