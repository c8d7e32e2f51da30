"""Bad arguments are refused by name, and good ones in unusual forms are taken."""

import numpy as np
import pytest
import torch
from support.cases import LAYOUTS, Case
from support.conformance import subjects
from support.oracle import oracle

import attnpin
from attnpin.dispatch.arguments import checked_call
from attnpin.dispatch.indices import indices_are_valid

T = torch.tensor
DENSE = {"q": torch.ones(2, 3, 4, 16), "k": torch.ones(2, 5, 2, 16), "v": torch.ones(2, 5, 2, 16)}
PACKED = {name: torch.ones(12, 2, 16) for name in "qkv"} | {"cu_seqlens_q": T([0, 5, 12])}
PAGED = DENSE | {"block_table": T([[0, 1], [1, 99]]), "kv_lens": T([7, 5])}
EVERYTHING = torch.ones(3, 5, dtype=torch.bool)
NESTED = torch.nested.nested_tensor_from_jagged(PACKED["q"], PACKED["cu_seqlens_q"])

BAD = [
    (DENSE | {"q": np.ones((2, 3, 4, 16))}, TypeError, "must be tensors.*ndarray"),
    (DENSE | {"k": DENSE["k"].half()}, TypeError, "k is torch.float16"),
    ({name: x.long() for name, x in DENSE.items()}, TypeError, "torch.int64"),
    (DENSE | {"v": DENSE["v"].to("meta")}, ValueError, "v on meta"),
    (DENSE | {"q": torch.ones(3, 4, 16)}, ValueError, "with cu_seqlens_q"),
    (DENSE | {"q": torch.ones(2, 4, 3, 16)}, ValueError, "3 heads and k has 2.*transpose"),
    (DENSE | {"q": torch.ones(1, 3, 4, 16)}, ValueError, "batch size 1 and k has 2"),
    (DENSE | {"q": torch.ones(2, 3, 4, 8)}, ValueError, "head dimension 8 and k has 16"),
    (DENSE | {"v": torch.ones(2, 4, 2, 16)}, ValueError, r"v \[2, 4, 2, 16\]"),
    (DENSE | {"v": torch.ones(2, 5, 2, 0)}, ValueError, "at least 1"),
    (DENSE | {"causal": "False"}, TypeError, "causal is 'False'"),
    (DENSE | {"causal": None}, TypeError, "causal is None"),
    (DENSE | {"return_lse": 2}, TypeError, "return_lse is 2"),
    (DENSE | {"window_size": 4}, TypeError, r"window_size is 4.*\(W - 1, 0\)"),
    (DENSE | {"window_size": (1.5, 0)}, TypeError, "must be an int"),
    (DENSE | {"window_size": (-2, 0)}, ValueError, r"window_size is \(-2, 0\)"),
    (DENSE | {"scale": float("nan")}, ValueError, "scale is nan"),
    (DENSE | {"scale": T(0.5)}, TypeError, r"scale was given a tensor.*\.item\(\)"),
    (DENSE | {"scale": 1e300}, ValueError, "scale is 1e.300.*in float32"),
    (DENSE | {"scale": 10**400}, ValueError, "scale is 1000"),
    (DENSE | {"softcap": 1e300}, ValueError, "softcap is 1e.300"),
    (DENSE | {"softcap": 1e-300}, ValueError, "softcap is 1e-300"),
    (DENSE | {"causal": np.array([1, 0])}, TypeError, r"causal was given an array of shape \[2\]"),
    (DENSE | {"q": NESTED}, TypeError, "nested tensor.*cu_seqlens_q"),
    (DENSE | {"softcap": -1.0}, ValueError, "softcap is -1.0"),
    (DENSE | {"softcap": float("inf")}, ValueError, "softcap is inf"),
    (DENSE | {"dropout_p": 1.0}, ValueError, "dropout_p is 1.0"),
    (DENSE | {"dropout_p": -0.1}, ValueError, "dropout_p is -0.1"),
    (DENSE | {"sinks": torch.ones(2)}, ValueError, r"sinks has shape \[2\].*\[4\]"),
    (DENSE | {"sinks": T([0, 0, 0, 0])}, TypeError, "sinks is torch.int64"),
    (DENSE | {"sinks": torch.ones(4, device="meta")}, ValueError, "sinks is on meta"),
    (DENSE | {"alibi_slopes": torch.ones(3, 4)}, ValueError, r"\[4\] or \[2, 4\]"),
    (DENSE | {"mask": torch.zeros(3, 5)}, TypeError, "mask is torch.float32.*as bias"),
    (DENSE | {"mask": EVERYTHING[:2]}, ValueError, r"\[2, 4, 3, 5\].*key_mask"),
    (DENSE | {"bias": EVERYTHING}, TypeError, "bias is torch.bool.*as mask"),
    (DENSE | {"bias": torch.ones(1, 1, 1, 1, 1)}, ValueError, "bias has shape"),
    (DENSE | {"key_mask": torch.ones(2, 5)}, TypeError, "key_mask is torch.float32"),
    (DENSE | {"key_mask": EVERYTHING}, ValueError, r"key_mask has shape \[3, 5\]"),
    (DENSE | {"kv_lens": [3, 4]}, TypeError, "kv_lens is of type list"),
    (DENSE | {"kv_lens": T([3.0, 4.0])}, TypeError, "kv_lens is torch.float32"),
    (DENSE | {"kv_lens": T([3])}, ValueError, r"kv_lens has shape \[1\]"),
    (DENSE | {"cu_seqlens_k": T([0, 5])}, ValueError, "cu_seqlens_k describes packed"),
    (DENSE | {"max_seqlen_q": 3}, ValueError, "max_seqlen_q describes packed"),
    (DENSE | {"max_seqlen_k": 5}, ValueError, "max_seqlen_k describes packed"),
    (DENSE | {"cu_seqlens_q": T([0, 3])}, ValueError, "flatten"),
    (DENSE | {"policy": 3}, TypeError, "policy is 3"),
    (PACKED | {"cu_seqlens_q": T([], dtype=torch.int32)}, ValueError, "cu_seqlens_q is empty"),
    (PACKED | {"cu_seqlens_k": T([0, 12])}, ValueError, "as long as cu_seqlens_q"),
    (PACKED | {"kv_lens": T([1, 1])}, ValueError, "kv_lens can't go with cu_seqlens_q"),
    (PACKED | {"key_mask": EVERYTHING}, ValueError, "key_mask can't go with cu_seqlens_q"),
    (PACKED | {"mask": EVERYTHING}, ValueError, "mask is .* can't go with cu_seqlens_q"),
    (PACKED | {"max_seqlen_q": T(7)}, TypeError, "max_seqlen_q was given a tensor"),
    (PACKED | {"max_seqlen_k": -1}, ValueError, "max_seqlen_k is -1"),
    (PAGED | {"kv_lens": None}, ValueError, "block_table needs kv_lens"),
    (PAGED | {"key_mask": EVERYTHING}, ValueError, "key_mask can't go with block_table"),
    (PAGED | {"block_table": T([0, 1])}, ValueError, r"block_table has shape \[2\]"),
    (PAGED | {"q": DENSE["q"].clone().requires_grad_()}, ValueError, "q requires a gradient"),
]

BAD_INDICES = [
    (PACKED | {"cu_seqlens_q": T([5, 12])}, "cu_seqlens_q"),
    (PACKED | {"cu_seqlens_q": T([0, 7, 5])}, "cu_seqlens_q"),
    (PACKED | {"cu_seqlens_q": T([0, 5, 13])}, "cu_seqlens_q"),
    (PACKED | {"cu_seqlens_q": T([0, 5, 2**32 + 12])}, "cu_seqlens_q"),
    (PACKED | {"cu_seqlens_k": T([0, -1, 12])}, "cu_seqlens_k"),
    (PACKED | {"k": PACKED["k"][:9], "v": PACKED["v"][:9]}, "cu_seqlens_k"),
    (PACKED | {"max_seqlen_q": 6, "max_seqlen_k": 7}, "max_seqlen_q"),
    (PACKED | {"max_seqlen_k": 6}, "max_seqlen_k"),
    (DENSE | {"kv_lens": T([3, 6])}, "kv_lens"),
    (DENSE | {"kv_lens": T([-1, 5])}, "kv_lens"),
    (PAGED | {"kv_lens": T([11, 5])}, "kv_lens"),
    (PAGED | {"kv_lens": T([7, 6])}, "block_table"),
    (PAGED | {"block_table": T([[0, -1], [1, 0]])}, "block_table"),
    (PAGED | {"max_seqlen_k": 6}, "max_seqlen_k"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_a_bad_argument_is_named_with_its_value(arguments, error, message):
    for function in (attnpin.attention, attnpin.explain):
        with pytest.raises(error, match=message):
            function(**arguments)


@pytest.mark.parametrize("backend", [s.backend.name for s in subjects() if s.device == "cpu"])
def test_bad_index_values_raise_on_a_cpu(backend):
    for arguments, name in BAD_INDICES:
        if attnpin.explain(**arguments, policy=backend).backend:
            with pytest.raises(ValueError, match=name):
                attnpin.attention(**arguments, policy=backend)


def test_the_check_that_stays_on_the_device_finds_the_same_faults():
    assert not any(indices_are_valid(checked_call(**arguments)) for arguments, _ in BAD_INDICES)
    for layout in LAYOUTS[2:]:
        q, k, v, keywords = Case(layout).build()
        assert indices_are_valid(checked_call(q, k, v, **keywords))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_off_the_cpu_no_value_is_read(layout):
    """Reading a meta tensor's value raises, as waiting for a GPU would stall."""
    q, k, v, keywords = Case(layout, causal=True, training=True).build("meta")
    out = attnpin.attention(q, k, v, **keywords)
    assert out.shape == q.shape
    if out.requires_grad:
        out.sum().backward()


def test_off_the_cpu_indices_are_checked_again_only_once_they_may_have_changed(monkeypatch):
    asserted = []
    monkeypatch.setattr("attnpin.dispatch.indices.assert_async", lambda *_: asserted.append(1))
    q = torch.ones(2, 5, 2, 8, device="meta")

    def checks(kv_lens, k=q):
        asserted.clear()
        for _ in range(3):
            attnpin.attention(q, k, k, kv_lens=kv_lens)
        return len(asserted)

    kv_lens = T([3, 4]).to("meta")
    assert [checks(kv_lens), checks(kv_lens)] == [1, 0]
    assert checks(kv_lens.add_(1)) == 1
    assert checks(kv_lens, q[:, :2]) == 1
    assert [checks(kv_lens.clone()) for _ in range(3)] == [1, 1, 1]  # these may reuse one id
    with torch.inference_mode():
        assert checks(kv_lens.clone()) == 3


def test_numbers_may_be_numpys_and_a_window_may_be_a_list_or_huge(qkv):
    expected = attnpin.attention(*qkv, causal=True, window_size=(2, -1), scale=1.0, softcap=4.0)
    found = attnpin.attention(
        *qkv, causal=np.True_, window_size=[np.int64(2), 2**70], scale=1, softcap=np.float32(4)
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_scale_of_zero_or_less_is_honoured(qkv, scale):
    found = attnpin.attention(*qkv, scale=scale, causal=True)
    torch.testing.assert_close(found, oracle(*qkv, scale=scale, causal=True).float())


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_autocast_casts_as_it_does_for_sdpa(qkv, backend):
    q, k, v = qkv
    q.requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        out = attnpin.attention(q, k.half(), v.bfloat16(), policy=backend)
        assert attnpin.attention(q.double(), k.double(), v.double()).dtype == torch.float64
        assert attnpin.explain(q, k, v).request.dtype == torch.bfloat16
        (inside,) = torch.autograd.grad(out.sum(), q)
    low = attnpin.attention(q.bfloat16(), k.half().bfloat16(), v.bfloat16(), policy=backend)
    assert torch.equal(out, low)
    assert torch.equal(inside, torch.autograd.grad(low.sum(), q)[0])


def test_an_unknown_keyword_is_never_dropped(qkv):
    for function in (attnpin.attention, attnpin.explain, attnpin.Attention()):
        with pytest.raises(TypeError, match="is_causal"):
            function(*qkv, is_causal=True)
    with pytest.raises(TypeError, match="is_causal"):
        attnpin.Attention(is_causal=True)


@pytest.mark.parametrize("backend", ["native", "sdpa_flash", "reference"])
def test_a_bound_may_be_any_size(backend):
    found = attnpin.attention(**PACKED, max_seqlen_q=2**70, policy=backend)
    torch.testing.assert_close(found, PACKED["v"])


@pytest.mark.parametrize("backend", ["native", "sdpa_flash", "reference"])
def test_results_are_contiguous_on_every_backend(backend):
    q = torch.randn(2, 4, 3, 16).transpose(1, 2)
    for v in (q, q[..., :5]):
        out, lse = attnpin.attention(q, q, v, return_lse=True, policy=backend)
        assert out.is_contiguous()
        assert lse.is_contiguous()
