"""Bad indices, large offsets and waits for the device."""

import mmap
import subprocess
import sys

import pytest
import torch
from support.ahead_of_time import launches
from support.cases import FEATURES, LAYOUTS, Case
from support.interpreter import DeviceAssertion, interpreted
from support.oracle import results

import attnpin
from attnpin.dispatch.arguments import checked_call
from attnpin.kernels.triton import attention, primitives

BAD = {
    "late start": ("cu_seqlens must", {"cu_seqlens_q": [1, 8]}),
    "decreasing": ("cu_seqlens must", {"cu_seqlens_q": [0, 6, 2, 8]}),
    "overrun": ("cu_seqlens must", {"cu_seqlens_q": [0, 4, 8], "cu_seqlens_k": [0, 4, 2**40]}),
    "negative": ("cu_seqlens must", {"cu_seqlens_q": [0, -(2**40), 8]}),
    "low bound": ("max_seqlen", {"cu_seqlens_q": [0, 6, 8], "max_seqlen_q": 5}),
    "too long": ("kv_lens must", {"kv_lens": [9, 2**32 + 1]}),
    "below zero": ("kv_lens must", {"kv_lens": [-1, 2], "key_mask": [[1] * 4] * 2}),
    "no such page": ("block_table", {"kv_lens": [8, 2], "block_table": [[0, 2], [1, 0]]}),
    "negative page": ("block_table", {"kv_lens": [8, 2], "block_table": [[0, 1], [-1, 0]]}),
}


def attend(keywords):
    keywords = {n: torch.tensor(x) if isinstance(x, list) else x for n, x in keywords.items()}
    shape = (8, 1, 16) if "cu_seqlens_q" in keywords else (2, 4, 1, 16)
    q, k, v = (torch.ones(shape, requires_grad="block_table" not in keywords) for _ in "qkv")
    return results(attnpin.attention, q, k, v, causal=True, policy="triton", **keywords)


@pytest.mark.parametrize("fault", BAD)
def test_bad_indices_trip_an_assertion(interpreter, fault):
    message, keywords = BAD[fault]
    with pytest.raises(DeviceAssertion, match=message):
        attend(keywords)


@pytest.mark.parametrize("fault", BAD)
def test_bad_indices_stay_in_bounds_even_without_the_assertion(interpreter, fault, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # rows may go unwritten
    with interpreted(assertions=False):  # it raises IndexError at a stray address
        assert attend(BAD[fault][1])["out"].isfinite().all()


def test_the_interpreter_notices_a_stray_address(interpreter, monkeypatch):
    monkeypatch.setattr(attention.indexing, "capacity", lambda call: 1000)
    with pytest.raises(IndexError, match="outside its tensors"):
        attend({"kv_lens": [4, 1000]})


@pytest.mark.parametrize("ends", [[5, 2], [2, 9], [-(2**33), 2**33]], ids=str)
def test_bad_group_ends_trip_an_assertion_and_stay_in_bounds(interpreter, ends):
    a, b, ends = torch.ones(8, 4), torch.ones(2, 4, 3), torch.tensor(ends)
    with pytest.raises(DeviceAssertion, match="ends must"):
        primitives.grouped_matmul(a, b, ends)
    with interpreted(assertions=False):
        assert primitives.grouped_matmul(a, b, ends).isfinite().all()
        assert primitives.grouped_outer(a, a, ends).isfinite().all()


@pytest.mark.parametrize("token", [-1, 5, 2**40])
def test_a_bad_token_trips_an_assertion_and_stays_in_bounds(interpreter, token):
    arguments = (torch.ones(1, 5), torch.tensor([token]), 1.0)
    with pytest.raises(DeviceAssertion, match="vocabulary"):
        primitives.logprobs(*arguments)
    with interpreted(assertions=False):
        assert primitives.logprobs(*arguments)[0].isnan().all()


def far_apart(x, axis):
    """The same values with 2**30 elements between neighbours along `axis`, in untouched memory."""
    strides = list(x.stride())
    strides[axis] = 2**30
    count = (x.shape[axis] - 1) * 2**30 + x.numel()
    if x.is_cuda:
        memory = x.new_empty(count)
    else:
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
        pages = mmap.mmap(-1, count * x.element_size(), flags=mmap.MAP_PRIVATE | no_reserve)
        memory = torch.frombuffer(pages, dtype=x.dtype)
    return memory.as_strided(x.shape, strides).copy_(x)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "token", "head"])
def test_attention_offsets_pass_32_bits(subject, axis):
    near = subject.normal(3, 3, 3)[0].half().requires_grad_()
    far = far_apart(near.detach(), axis).requires_grad_()
    expected, found = (results(subject, x, x, x, causal=True) for x in (near, far))
    assert all(torch.equal(found[name], expected[name]) for name in expected)
    table = subject.tensor([[2], [0], [1]])
    paged = {"block_table": table, "kv_lens": subject.tensor([3, 3, 2])}
    with torch.no_grad():
        assert torch.equal(subject(near, far, far, **paged), subject(near, near, near, **paged))


@pytest.mark.parametrize("axis", [0, 1])
def test_primitive_offsets_pass_32_bits(subject, axis):
    near = subject.normal(3)[0][:, :3].half().contiguous()
    far = far_apart(near, axis)
    assert torch.equal(primitives.linear(far, far, None), primitives.linear(near, near, None))
    assert torch.equal(primitives.row_sum(far), primitives.row_sum(near))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_launching_reads_no_tensor(layout):
    """Meta tensors have no values, so a wait for the device would raise."""
    q, k, v, keywords = Case(layout, causal=True, features=frozenset(FEATURES)).build("meta")
    call = checked_call(q, k, v, **keywords)
    with launches(90) as seen:
        out, lse = attention.forward(call, invariant=True)
        if "paged" not in layout:
            attention.backward(call, out, lse, out, lse)
    assert "forward_kernel" in [launch.name for launch in seen]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_bad_index_is_reported_by_the_gpu():
    program = (  # in its own process, since an assertion ends the CUDA context
        "import torch, attnpin\n"
        "q = torch.ones(1, 4, 1, 16, device='cuda')\n"
        "attnpin.attention(q, q, q, kv_lens=torch.tensor([5], device='cuda'), policy='triton')\n"
        "torch.cuda.synchronize()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode != 0
    assert "kv_lens must lie between" in done.stdout + done.stderr
