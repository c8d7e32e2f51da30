"""CPU kernels for torch's CUDA-only attention operators, for as long as a test needs them.

The schemas, autograd formulas and meta functions stay torch's own. The kernels check what the CUDA
ones check, and give NaN for a row that sees nothing, since not all of those are known to cope.
"""

from contextlib import contextmanager

import torch
from support import flash_mocks as flash

SPLITS = []  # the `num_splits_key` of each call to the efficient backward


def _flash_window(q, k, cu_k, max_k, causal, left, right):
    assert max_k == k.shape[1] or cu_k is not None
    return flash.window_of_2(
        causal, [-1 if side is None else side for side in (left, right)], max_k
    )


def _flash_forward(
    q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, causal, debug, *,
    scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    assert q.shape[-1] == v.shape[-1]
    if cu_q is not None:
        flash.check_one_query_each(q, k, cu_q, max_q)
    state = torch.randint(2**31, (2,))
    window = _flash_window(q, k, cu_k, max_k, causal, window_size_left, window_size_right)
    out, lse = flash.attend(
        q, k, v, cu_q, cu_k, max_q, scale, window, "+inf", 0.0, dropout_p, seed=state[0]
    )
    unused = torch.zeros((), dtype=torch.uint64)
    return (
        torch.empty_like(q).copy_(out),
        lse.contiguous(),
        state.to(torch.uint64),
        unused,
        q.new_empty(0),
    )


def _flash_backward(
    dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout_p, causal, state, unused, *,
    scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    window = _flash_window(q, k, cu_k, max_k, causal, window_size_left, window_size_right)
    return flash.gradients(
        dout,
        lse,
        q,
        k,
        v,
        cu_q,
        cu_k,
        max_q,
        scale,
        window,
        "",
        0.0,
        dropout_p,
        seed=state[0].long(),
    )


def _weights(q, k, bias, causal, scale, dropout_p, seed):
    """For `[B, H, S, D]` tensors: the weights, dropout's factor, and lse."""
    scores = q.double() @ k.double().repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    if bias is not None:
        assert bias.dtype == q.dtype, "the bias must have the query's dtype"
        assert bias.stride(-1) == 1, "torch's own check, which we bypass, wants contiguous rows"
        assert not causal, "SDPA takes a mask or is_causal, not both"
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:]).triu(1).bool(), -torch.inf)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
    return scores.softmax(-1), (draws >= dropout_p) / (1 - dropout_p), scores.logsumexp(-1).float()


def _dense_forward(q, k, v, bias, causal, scale, dropout_p):
    flash.check_aligned(q, k, v)
    seed = torch.randint(2**31, ())
    weights, kept, lse = _weights(q, k, bias, causal, scale, dropout_p, seed)
    out = (weights * kept) @ v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
    return out.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2), lse, seed


def _dense_backward(dout, q, k, v, bias, causal, scale, dropout_p, seed):
    weights, kept, _ = _weights(q, k, bias, causal, scale, dropout_p, seed)
    wide_k, wide_v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    dweights = dout.double() @ wide_v.mT * kept
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdim=True))
    dk, dv = dscores.mT @ q.double() * scale, (weights * kept).mT @ dout.double()
    dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))
    return tuple(x.to(q.dtype) for x in (dscores @ wide_k * scale, dk, dv, dscores))


def _efficient_forward(q, k, v, bias, with_lse, dropout_p=0.0, causal=False, *, scale=None):
    assert q.shape[1] == k.shape[1], "this kernel doesn't share heads"
    if bias is not None:
        assert bias.shape == (*q.shape[:3], k.shape[2]), "the bias must be expanded"
        assert all(stride % 8 == 0 for stride in bias.stride()[:3]), "the bias is not aligned"
    out, lse, seed = _dense_forward(q, k, v, bias, causal, scale, dropout_p)
    lse = torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)
    return out, lse if with_lse else lse[..., :0], seed, seed.clone()


def _efficient_backward(
    dout, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, dropout_p, seed, offset, mask_type,
    bias_requires_grad, *, scale=None, num_splits_key=None,
):  # fmt: skip
    """Takes `[B, S, H, D]`."""
    SPLITS.append(num_splits_key)
    assert lse.shape[2] >= max_q == q.shape[1], "the forward pass kept no lse"
    assert out.is_contiguous()
    assert mask_type in (0, 1)
    operands = (x.transpose(1, 2) for x in (dout, q, k, v))
    *found, dbias = _dense_backward(*operands, bias, mask_type, scale, dropout_p, seed)
    return *(x.transpose(1, 2).contiguous() for x in found), dbias if bias_requires_grad else None


def _sdpa_efficient_backward(
    dout, q, k, v, bias, out, lse, seed, offset, dropout_p, wanted, causal=False, *, scale=None
):
    dout, q, k, v, out = (x.transpose(1, 2) for x in (dout, q, k, v, out))
    *found, dbias = _efficient_backward(
        dout, q, k, v, bias, out, None, None, q.shape[1], k.shape[1], lse, dropout_p, seed, offset,
        int(causal), wanted[3], scale=scale,
    )  # fmt: skip
    return *(x.transpose(1, 2) for x in found), dbias


def _cudnn_forward(
    q, k, v, bias, with_lse, dropout_p=0.0, causal=False, debug=False, *, scale=None
):
    assert k.shape[2] > 1, "cuDNN does not support a key length of 1"
    assert bias is None or bias.shape[2:] == (q.shape[2], k.shape[2])
    out, lse, seed = _dense_forward(q, k, v, bias, causal, scale, dropout_p)
    lse = lse[..., None] if with_lse else None
    return out, lse, None, None, q.shape[2], k.shape[2], seed, seed.clone(), None


def _cudnn_backward(
    dout, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout_p, causal, *,
    scale=None,
):  # fmt: skip
    assert lse is not None, "the forward pass kept no lse"
    return _dense_backward(dout, q, k, v, bias, causal, scale, dropout_p, seed)[:3]


_KERNELS = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient_forward,
    "_scaled_dot_product_efficient_attention_backward": _sdpa_efficient_backward,
    "_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
}


@contextmanager
def installed():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in _KERNELS.items():
            library.impl(name, kernel, "CPU")
        yield
    SPLITS.clear()
