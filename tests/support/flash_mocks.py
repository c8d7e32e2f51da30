"""Stand-ins for the three FlashAttention packages, on a CPU, with their signatures and quirks.

They share no code with attnpin. `scripts/check_flash_signatures.py` compares the signatures with
the published packages'. Passing against them shows that an adapter is right for a kernel that
behaves as its source reads; it says nothing of the kernel itself.

Quirks kept:
- Rows past the last boundary are uninitialised (NaN here), in results and gradients. So are the
  gradients of a sequence that is empty on the other side.
- Only the first `max_seqlen_q` queries of a sequence are computed.
- 2 and 3 drop the gradient of lse. 2 gives a row that sees nothing an lse of +inf.
- 2 cuts a window's right side at `max_seqlen_k`, and its causal ALiBi shifts lse.
- 2, told that `max_seqlen_q` is 1, assumes one query in each sequence.
- Splitting the keys changes the bits.
- 4 reads a window side of -1 as an offset, returns a pair always, and can't be traced.
- Neither can the cache functions of 2 and 3.
"""

import inspect
import sys
from contextlib import contextmanager
from functools import wraps
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import pairwise

import torch
from torch import Tensor

CALLS = []  # (function, arguments) of each call that wasn't traced


def _sequence(q, k, v, sinks, slopes, seed, scale, left, right, softcap, dropout_p, quirks):
    """One sequence in float64: weights after dropout, weights, the softcap's slope, and lse."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double()) * scale
    slope = 1 - torch.tanh(scores / softcap) ** 2 if softcap else 1
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    key = torch.arange(len(k))
    ahead = key - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if slopes is not None:
        causal = left is None and right == 0
        scores = scores + slopes[:, None, None] * (key if causal else -ahead.abs())
    if left is not None:
        scores = scores.masked_fill(ahead < -left, -torch.inf)
    if right is not None:
        scores = scores.masked_fill(ahead > right, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double()[:, None])
    weights = (scores - lse.masked_fill(lse.isneginf(), 0)[..., None]).exp()
    kept = 1
    if dropout_p:
        generator = torch.Generator().manual_seed(seed)
        kept = (torch.rand(weights.shape, generator=generator) >= dropout_p) / (1 - dropout_p)
    if "split" in quirks:
        weights = weights.to(q.dtype).double()
    return weights, kept, slope, lse


def _sequences(q, k, v, sinks, slopes, cu_q, cu_k, seed, max_q, *settings):
    bounds = zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)
    for b, (rows, keys) in enumerate(bounds):
        assert rows[1] - rows[0] <= max_q, "max_seqlen_q is too small"
        rows, keys = slice(*rows), slice(*keys)
        own_slopes = slopes if slopes is None or slopes.ndim == 1 else slopes[b]
        operands = q[rows], k[keys], v[keys], sinks, own_slopes, int(seed) + b
        yield rows, keys, _sequence(*operands, *settings)


@torch.library.custom_op("flash_mock::forward", mutates_args=())
def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, slopes: Tensor | None,
    cu_q: Tensor, cu_k: Tensor, seed: Tensor, max_q: int, scale: float,
    left: int | None, right: int | None, softcap: float, dropout_p: float, quirks: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out = q.new_full((*q.shape[:2], v.shape[-1]), torch.nan)
    lse = torch.full((q.shape[1], len(q)), torch.nan)
    settings = max_q, scale, left, right, softcap, dropout_p, quirks
    values = v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
    for rows, keys, found in _sequences(q, k, v, sinks, slopes, cu_q, cu_k, seed, *settings):
        out[rows] = torch.einsum("hqk,khe->qhe", found[0] * found[1], values[keys])
        lse[:, rows] = found[3]
    return out, lse.masked_fill(lse.isneginf(), torch.inf) if "+inf" in quirks else lse


@torch.library.custom_op("flash_mock::backward", mutates_args=())
def backward(
    dout: Tensor, dlse: Tensor,
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, slopes: Tensor | None,
    cu_q: Tensor, cu_k: Tensor, seed: Tensor, max_q: int, scale: float,
    left: int | None, right: int | None, softcap: float, dropout_p: float, quirks: str,
) -> list[Tensor]:  # fmt: skip
    dq, dk, dv = (x.new_full(x.shape, torch.nan) for x in (q, k, v))
    dsinks = torch.zeros(q.shape[1])
    settings = max_q, scale, left, right, softcap, dropout_p, quirks
    wide_k, wide_v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))

    def by_group(x):
        return x.unflatten(1, (k.shape[1], -1)).sum(2)

    for rows, keys, found in _sequences(q, k, v, sinks, slopes, cu_q, cu_k, seed, *settings):
        weights, kept, slope, lse = found
        dweights = torch.einsum("qhe,khe->hqk", dout[rows].double(), wide_v[keys]) * kept
        shared = (dlse[:, rows] if "dlse" in quirks else 0) - (weights * dweights).sum(-1)
        if sinks is not None:
            dsinks += ((sinks[:, None] - lse).exp() * shared).sum(1)
        if weights.numel():
            dscores = weights * (dweights + shared[..., None]) * slope * scale
            dq[rows] = torch.einsum("hqk,khd->qhd", dscores, wide_k[keys])
            dk[keys] = by_group(torch.einsum("hqk,qhd->khd", dscores, q[rows].double()))
            dv[keys] = by_group(torch.einsum("hqk,qhe->khe", weights * kept, dout[rows].double()))
    return [dq, dk, dv] if sinks is None else [dq, dk, dv, dsinks.to(sinks.dtype)]


@forward.register_fake
def _(q, k, v, *_):
    lse = q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)
    return q.new_empty(*q.shape[:2], v.shape[-1]), lse


@backward.register_fake
def _(dout, dlse, *inputs):
    return [x.new_empty(x.shape) for x in inputs[:4] if x is not None]


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:8])
    ctx.settings = inputs[8:]


def _differentiate(ctx, dout, dlse):
    gradients = backward(dout, dlse, *ctx.saved_tensors, *ctx.settings)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


forward.register_autograd(_differentiate, setup_context=_save)


def check_aligned(*tensors):
    for x in tensors:
        assert x.shape[-1] % 8 == 0, "the head dimension must be a multiple of 8"
        assert x.stride(-1) == 1, "the last dimension must be contiguous"
        if not torch.compiler.is_compiling() and type(x) is Tensor:
            assert x.numel(), "a size is zero"
            assert x.data_ptr() % 16 == 0, "misaligned address"
            assert all(s % 8 == 0 or n == 1 for n, s in zip(x.shape[:-1], x.stride(), strict=False))


def _check(q, k, v, *indices):
    assert q.dtype == k.dtype == v.dtype
    assert q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16 are supported"
    assert q.shape[-1] == v.shape[-1] <= 256 or (q.shape[-1], v.shape[-1]) == (192, 128)
    check_aligned(q, k, v)
    for x in indices:
        assert x is None or (x.dtype == torch.int32 and x.stride(-1) == 1), "indices must be int32"


def evenly(x):
    return torch.arange(x.shape[0] + 1, dtype=torch.int32) * x.shape[1]


def attend(
    q, k, v, cu_q, cu_k, max_q, scale, window, quirks,
    softcap=0.0, dropout_p=0.0, sinks=None, slopes=None, seed=None,
):  # fmt: skip
    """Dense inputs if a boundary is None. `window` has None for unlimited."""
    _check(q, k, v, cu_q, cu_k)
    assert scale is None or scale > 0, "maxima are taken before scaling"
    assert slopes is None or slopes.dtype == torch.float32
    if seed is None:
        seed = torch.randint(2**31, ()) if dropout_p else torch.zeros((), dtype=torch.long)
    if cu_k is None:
        cu_k, k, v = evenly(k), k.flatten(0, 1), v.flatten(0, 1)
    settings = scale or q.shape[-1] ** -0.5, *window, softcap, dropout_p, quirks
    if cu_q is not None:
        return forward(q, k, v, sinks, slopes, cu_q, cu_k, seed, max_q, *settings)
    out, lse = forward(
        q.flatten(0, 1), k, v, sinks, slopes, evenly(q), cu_k, seed, q.shape[1], *settings
    )
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def _from_cache(k, v, lengths, table):
    """The keys in use, packed, and their boundaries. Reading `lengths` stops Dynamo."""
    _check(k, k, v, lengths, table)
    taken = [[], []]
    for b, length in enumerate(lengths.tolist()):
        slots = torch.arange(length)
        place = (b, slots) if table is None else (table[b, slots // k.shape[1]], slots % k.shape[1])
        for rows, x in zip(taken, (k, v), strict=True):
            rows.append(x[place])
    k, v = (torch.cat([*rows, x[0, :1]]) for rows, x in zip(taken, (k, v), strict=True))
    return k, v, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def window_of_2(causal, window, longest_k):
    left, right = (-1 if side >= longest_k else side for side in window)
    right = 0 if causal else right
    if left >= 0 > right:
        right = longest_k
    return None if left < 0 else left, None if right < 0 else right


def _window_of_3(causal, window):
    return None if window[0] < 0 else window[0], 0 if causal else None if window[1] < 0 else window[
        1
    ]


def _window_of_4(causal, window):
    if not causal and tuple(window) == (-1, 0):
        return None, None
    return window[0], 0 if causal else window[1]


def check_one_query_each(q, k, cu_q, max_q):
    """True if FlashAttention 2's varlen function takes its decoding path, which splits."""
    if max_q != 1 or q.shape[1] == k.shape[1]:
        return False
    assert q.shape[0] == cu_q.shape[0] - 1, "q can't be reshaped to one query a sequence"
    return True


class Flash2:
    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
        softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
    ):  # fmt: skip
        assert not (softcap and dropout_p), "softcapping does not support dropout"
        assert q.shape[-1] == v.shape[-1]
        out, lse = attend(
            q, k, v, None, None, None, softmax_scale, window_of_2(causal, window_size, k.shape[1]),
            "+inf" if dropout_p else "+inf split", softcap, dropout_p, slopes=alibi_slopes,
        )  # fmt: skip
        return (out, lse, q.new_empty(0)) if return_attn_probs else out

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
        softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
        deterministic=False, return_attn_probs=False, block_table=None,
    ):  # fmt: skip
        assert not (softcap and dropout_p), "softcapping does not support dropout"
        assert q.shape[-1] == v.shape[-1]
        assert block_table is None, "the mock has no pages here"
        splits = check_one_query_each(q, k, cu_seqlens_q, max_seqlen_q)
        out, lse = attend(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, softmax_scale,
            window_of_2(causal, window_size, max_seqlen_k), "+inf split" if splits else "+inf",
            softcap, dropout_p, slopes=alibi_slopes,
        )  # fmt: skip
        return (out, lse, q.new_empty(0)) if return_attn_probs else out

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True,
        alibi_slopes=None, num_splits=0, return_softmax_lse=False,
    ):  # fmt: skip
        assert block_table is None or k_cache.shape[1] % 256 == 0, "pages must be multiples of 256"
        slots = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
        k, v, cu_k = _from_cache(k_cache, v_cache, cache_seqlens, block_table)
        with torch.no_grad():
            out, lse = attend(
                q, k, v, None, cu_k, None, softmax_scale, window_of_2(causal, window_size, slots),
                "+inf" if num_splits == 1 else "+inf split", softcap, slopes=alibi_slopes,
            )  # fmt: skip
        return (out, lse) if return_softmax_lse else out


class Flash3:
    def flash_attn_func(
        q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None,
        v_descale=None, window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1,
        pack_gqa=None, deterministic=False, sm_margin=0, return_attn_probs=False,
    ):  # fmt: skip
        window, quirks = _window_of_3(causal, window_size), "" if num_splits == 1 else "split"
        out, lse = attend(q, k, v, None, None, None, softmax_scale, window, quirks, softcap)
        return (out, lse) if return_attn_probs else out

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None,
        seqused_k=None, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None,
        v_descale=None, window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1,
        pack_gqa=None, deterministic=False, sm_margin=0, return_attn_probs=False,
    ):  # fmt: skip
        out, lse = attend(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, softmax_scale,
            _window_of_3(causal, window_size), "" if num_splits == 1 else "split", softcap,
        )  # fmt: skip
        return (out, lse) if return_attn_probs else out

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None,
        cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, page_table=None,
        cu_seqlens_q=None, cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None,
        q_descale=None, k_descale=None, v_descale=None, softmax_scale=None, causal=False,
        window_size=(-1, -1), attention_chunk=0, softcap=0.0, rotary_interleaved=True,
        scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, return_softmax_lse=False,
    ):  # fmt: skip
        k, v, cu_k = _from_cache(k_cache, v_cache, cache_seqlens, page_table)
        with torch.no_grad():
            out, lse = attend(
                q, k, v, cu_seqlens_q, cu_k, max_seqlen_q, softmax_scale,
                _window_of_3(causal, window_size), "" if num_splits == 1 else "split", softcap,
            )  # fmt: skip
        return (out, lse, None, None) if return_softmax_lse else out


def _attend_4(q, k, v, cu_q, cu_k, max_q, scale, window, sinks, softcap, splits, return_lse):
    assert not torch.compiler.is_compiling(), "FlashAttention 4 has no custom operators"
    quirks = " ".join(["dlse"] * return_lse + ["split"] * (splits != 1))
    out, lse = attend(
        q, k, v, cu_q, cu_k, max_q or len(q), scale, window, quirks, softcap, 0.0, sinks
    )
    return out, lse if return_lse or out.requires_grad else None


class Flash4:
    def flash_attn_func(
        q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False,
        window_size=(None, None), learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None,
        deterministic=False, score_mod=None, score_mod_bwd=None, mask_mod=None, aux_tensors=None,
        aux_scalars=None, block_sparse_tensors=None, block_sparse_tensors_bwd=None,
        return_lse=False, gather_bwd_recompute_p=False, gather_bwd_token_chunk=None, config=None,
        scales=None,
    ):  # fmt: skip
        return _attend_4(
            q, k, v, None, None, None, softmax_scale, _window_of_4(causal, window_size),
            learnable_sink, softcap, num_splits, return_lse,
        )  # fmt: skip

    def flash_attn_varlen_func(
        q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None,
        max_seqlen_k=None, min_seqlen_k=None, seqused_q=None, seqused_k=None,
        gather_kv_indices=None, page_table=None, softmax_scale=None, causal=False,
        window_size=(None, None), learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None,
        deterministic=False, score_mod=None, score_mod_bwd=None, mask_mod=None,
        block_sparse_tensors=None, aux_tensors=None, aux_scalars=None, return_lse=False,
        scheduler_metadata=None, seqlen_k_per_split=None, disable_scheduler_metadata=False,
        gather_bwd_recompute_p=False, gather_bwd_token_chunk=None, config=None, scales=None,
    ):  # fmt: skip
        if seqused_k is not None:
            assert cu_seqlens_k is None, "the mock has seqused_k only for a cache"
            k, v, cu_seqlens_k = _from_cache(k, v, seqused_k, page_table)
        return _attend_4(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, softmax_scale,
            _window_of_4(causal, window_size), learnable_sink, softcap, num_splits, return_lse,
        )  # fmt: skip

    def _flash_attn_bwd(
        q, k, v, out, dout, lse, softmax_scale=None, causal=False, softcap=0.0,
        window_size_left=None, window_size_right=None, m_block_size=64, n_block_size=128,
        num_threads=256, pack_gqa=False, num_stages_Q=2, num_stages_dO=2, SdP_swapAB=False,
        dKV_swapAB=False, dQ_swapAB=False, AtomLayoutMSdP=2, AtomLayoutNdKV=2, AtomLayoutMdQ=2,
        V_in_regs=False, cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None, seqused_k=None,
        max_seqlen_q=None, max_seqlen_k=None, deterministic=False, dq=None, dk=None, dv=None,
        score_mod=None, score_mod_bwd=None, mask_mod=None, aux_tensors=None, aux_scalars=None,
        block_sparse_tensors=None, dlse=None, learnable_sink=None, *, config=None,
    ):  # fmt: skip
        window = _window_of_4(causal, (window_size_left, window_size_right))
        dlse = torch.zeros_like(lse) if dlse is None else dlse
        return gradients(
            dout, dlse, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, softmax_scale, window,
            "dlse", softcap, sinks=learnable_sink,
        )  # fmt: skip


def gradients(
    dout, dlse, q, k, v, cu_q, cu_k, max_q, scale, window, quirks,
    softcap=0.0, dropout_p=0.0, sinks=None, seed=None,
):  # fmt: skip
    """The backward of `attend`, for those who call it themselves."""
    like = q, k, v, sinks
    if cu_q is None:
        cu_q, cu_k, max_q, dlse = evenly(q), evenly(k), q.shape[1], dlse.transpose(0, 1).flatten(1)
        dout, q, k, v = (x.flatten(0, 1) for x in (dout, q, k, v))
    seed = torch.zeros((), dtype=torch.long) if seed is None else seed
    settings = max_q, scale, *window, softcap, dropout_p, quirks
    found = backward(dout, dlse, q, k, v, sinks, None, cu_q, cu_k, seed, *settings)
    return tuple(gradient.view(x.shape) for gradient, x in zip(found, like, strict=False))


def functions(mock):
    return {name: value for name, value in vars(mock).items() if inspect.isfunction(value)}


def _noted(function):
    @wraps(function)
    def noting(*arguments, **keywords):
        if not torch.compiler.is_compiling():
            bound = inspect.signature(function).bind(*arguments, **keywords)
            bound.apply_defaults()
            CALLS.append((function.__name__, bound.arguments))
        return function(*arguments, **keywords)

    return noting


def _module(name, mock):
    module = module_from_spec(ModuleSpec(name, None))
    module.__version__ = "0"  # so that transformers, if it looks, finds it too old to use
    vars(module).update({name: _noted(value) for name, value in functions(mock).items()})
    return module


@contextmanager
def installed():
    """Make all three importable under their real names, hiding any real ones meanwhile."""
    modules = {
        "flash_attn": _module("flash_attn", Flash2),
        "flash_attn_interface": _module("flash_attn_interface", Flash3),
        "flash_attn.cute": _module("flash_attn.cute", Flash4),
        "flash_attn.cute.interface": _module("flash_attn.cute.interface", Flash4),
    }
    modules["flash_attn"].cute = modules["flash_attn.cute"]
    modules["flash_attn.cute"].interface = modules["flash_attn.cute.interface"]
    with hidden():
        sys.modules.update(modules)
        yield
    CALLS.clear()


@contextmanager
def hidden():
    """Forget every imported FlashAttention module, and then those imported meanwhile."""

    def take():
        return {
            name: sys.modules.pop(name) for name in [*sys.modules] if name.startswith("flash_attn")
        }

    before = take()
    try:
        yield
    finally:
        take()
        sys.modules.update(before)
