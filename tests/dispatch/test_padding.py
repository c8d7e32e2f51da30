import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.cases import seeded

import attnpin

MASK = torch.tensor([[0, 1, 1], [0, 0, 0], [1, 0, 1]])
X = torch.arange(1.0, 10.0).view(3, 3)


def test_real_tokens_come_first_and_spare_rows_are_marked():
    found = attnpin.unpad(X, MASK)
    assert found.values.tolist() == [2, 3, 7, 9, 0, 0, 0, 0, 0]
    assert found.indices.tolist() == [1, 2, 6, 8, -1, -1, -1, -1, -1]
    assert found.cu_seqlens.tolist() == [0, 2, 2, 4]
    assert (found.cu_seqlens.dtype, found.max_seqlen) == (torch.int32, 3)


def test_tight_gives_exact_sizes():
    found = attnpin.unpad(X, MASK, tight=True)
    assert (found.values.tolist(), found.indices.tolist()) == ([2, 3, 7, 9], [1, 2, 6, 8])
    assert found.max_seqlen == 2


def test_without_a_mask_nothing_is_copied():
    found, expected = attnpin.unpad(X, None), attnpin.unpad(X, torch.ones_like(MASK))
    assert found.values.data_ptr() == X.data_ptr()
    assert all(map(torch.equal, found[:3], expected[:3]))


@seeded(60)
@given(
    st.integers(0, 3), st.integers(0, 5), st.sampled_from([(), (2, 3)]), st.booleans(), st.randoms()
)
def test_pad_undoes_unpad_and_padding_reaches_nothing(batch, seqlen, tail, tight, random):
    mask = torch.tensor([random.random() < 0.6 for _ in range(batch * seqlen)], dtype=torch.bool)
    mask = mask.view(batch, seqlen)
    real = mask.view(*mask.shape, *[1] * len(tail)).expand(*mask.shape, *tail)
    x = torch.randn(real.shape).masked_fill(~real, torch.nan).requires_grad_()
    packed = attnpin.unpad(x, mask, tight=tight)
    assert not packed.values.isnan().any()
    restored = attnpin.pad(packed.values + 1, packed.indices, batch, seqlen)
    assert torch.equal(restored, (x + 1).masked_fill(~real, 0))
    restored.backward(x.detach())
    assert torch.equal(x.grad, x.masked_fill(~real, 0))


def test_no_value_is_read():
    x = torch.ones(3, 3, 2, device="meta", requires_grad=True)
    packed = attnpin.unpad(x, MASK.to("meta"))
    attnpin.pad(packed.values, packed.indices, 3, 3).sum().backward()
    assert x.grad.shape == x.shape


def test_torchs_deterministic_mode_accepts_both(torch_determinism):
    torch_determinism(True)
    packed = attnpin.unpad(X, MASK)
    assert torch.equal(attnpin.pad(packed.values, packed.indices, 3, 3), X * MASK)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: attnpin.unpad(X, MASK[:2]), ValueError, r"mask has shape \[2, 3\]"),
        (lambda: attnpin.unpad(X, MASK.float()), TypeError, "mask is torch.float32"),
        (lambda: attnpin.unpad(X, MASK.tolist()), TypeError, "list"),
        (lambda: attnpin.unpad(X[0], None), ValueError, r"x has shape \[3\]"),
        (lambda: attnpin.pad(X, torch.tensor([0, 1]), 3, 3), ValueError, "one index for each"),
        (lambda: attnpin.pad(X, torch.tensor([0, 1, 9]), 3, 3), ValueError, "0 to 9"),
        (lambda: attnpin.pad(X, torch.tensor([0, 1, -2]), 3, 3), ValueError, "-2 to 1"),
        (lambda: attnpin.pad(X, X[0], 3, 3), TypeError, "indices is torch.float32"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("batch", [None, 2.0, "2"])
def test_pad_names_a_size_that_is_no_int(batch):
    with pytest.raises(TypeError, match=f"batch is {batch!r}"):
        attnpin.pad(torch.ones(3), torch.arange(3), batch, 5)
