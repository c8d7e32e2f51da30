"""Attention as the design words it, one sequence at a time, and the accuracy rule.

Shares no code with attnpin. It takes `attnpin.attention`'s keywords, but for dropout.
"""

import torch

DIFFERENTIABLE = ("sinks", "bias", "alibi_slopes")


def oracle(q, k, v, *, dtype=torch.float64, return_lse=False, **keywords):
    """Computed in `dtype`: float64 for the truth, the inputs' own for "plain PyTorch"."""
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    layout = {name: keywords.pop(name, None) for name in _LAYOUT}
    for name in ("max_seqlen_q", "max_seqlen_k", "policy"):
        keywords.pop(name, None)
    mask, bias, slopes = (keywords.pop(name, None) for name in ("mask", "bias", "alibi_slopes"))

    # Joined to q, k and v, so that a call in which nothing is seen still has (zero) gradients.
    out = q.new_zeros(*q.shape[:-1], v.shape[-1]) + sum(x.flatten()[:0].sum() for x in (q, k, v))
    lse = q.new_full(q.shape[:-1], -torch.inf)
    if keywords.get("sinks") is not None:
        lse = torch.zeros_like(lse) + keywords["sinks"].to(dtype)
    for b, rows, keys, values, real in _sequences(q, k, v, **layout):
        out[rows], lse[rows] = _one_sequence(
            *(q[rows], keys, values, real),
            mask=_of_sequence(mask, b, len(keys)),
            bias=_of_sequence(bias, b, len(keys)),
            slopes=slopes if slopes is None or slopes.ndim == 1 else slopes[b],
            **keywords,
        )
    return (out, lse.transpose(-1, -2)) if return_lse else out


_LAYOUT = ("key_mask", "kv_lens", "block_table", "cu_seqlens_q", "cu_seqlens_k")


def _sequences(q, k, v, key_mask, kv_lens, block_table, cu_seqlens_q, cu_seqlens_k):
    """Each sequence's number, its rows of q, its slots of k and v, and which of those are real."""
    packed = cu_seqlens_q is not None
    for b in range(len(cu_seqlens_q) - 1 if packed else len(q)):
        rows = slice(*cu_seqlens_q[b : b + 2].tolist()) if packed else b
        if block_table is not None:
            slots = torch.arange(int(kv_lens[b]), device=q.device)
            place = block_table[b].long()[slots // k.shape[1]], slots % k.shape[1]
        elif packed:
            ends = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
            place = slice(*ends[b : b + 2].tolist())
        else:
            place = b, slice(None if kv_lens is None else int(kv_lens[b]))
        length = len(k[place])
        real = [True] * length if key_mask is None else key_mask[b, :length].bool().tolist()
        yield b, rows, k[place], v[place], real


def _of_sequence(tensor, b, length):
    if tensor is None:
        return None
    tensor = tensor[(None,) * (4 - tensor.ndim)]
    tensor = tensor[b if len(tensor) > 1 else 0]
    return tensor.expand(-1, -1, length) if tensor.shape[-1] == 1 else tensor[..., :length]


def _one_sequence(
    q, k, v, real, mask, bias, slopes,
    causal=False, window_size=None, scale=None, softcap=None, sinks=None,
):  # fmt: skip
    left, right = (None if side == -1 else side for side in window_size or (None, None))
    positional = causal or left is not None or right is not None or slopes is not None
    slots = range(len(k) - len(q), len(k))
    positions = [slot if slot < 0 else sum(real[:slot]) for slot in slots]
    blind = [positional and slot >= 0 and not real[slot] for slot in slots]

    def tensor(values, dtype):
        return torch.tensor(values, dtype=dtype, device=q.device)

    real = tensor(real, torch.bool)
    k, v = (x[real].repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    distance = tensor(positions, torch.long)[:, None] - torch.arange(len(k), device=q.device)

    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = torch.einsum("qhd,khd->hqk", q * scale, k)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        scores = scores - (slopes[:, None, None] * distance.abs().double()).to(q.dtype)
    if bias is not None:
        scores = scores + bias[..., real].to(q.dtype)

    hidden = tensor(blind, torch.bool)[:, None] | scores.isneginf()
    if causal:
        hidden = hidden | (distance < 0)
    if left is not None:
        hidden = hidden | (distance > left)
    if right is not None:
        hidden = hidden | (distance < -right)
    if mask is not None:
        hidden = hidden | ~mask[..., real]

    # The sink is one more key, whose value is zero.
    sink = q.new_full((q.shape[1],), -torch.inf) if sinks is None else sinks.to(q.dtype)
    sink = sink[:, None, None].expand(-1, len(q), 1)
    scores = torch.cat([scores.masked_fill(hidden, -torch.inf), sink], dim=-1)
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., :-1]
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
    return torch.einsum("hqk,khe->qhe", weights, v), lse.T


def results(attend, q, k, v, *, dtype=None, **keywords):
    """{"out", "lse", "dq", "dk", "dv", "dsinks", ...} of `attend(q, k, v, **keywords)`.

    There is a gradient for each input that requires one, under seeded upstream gradients for `out`
    and `lse`. With `dtype`, those inputs are cast first, so that gradients are not rounded.
    """
    rounding = q.dtype
    inputs = {"q": q, "k": k, "v": v, **keywords}
    leaves = {}
    for name in ("q", "k", "v", *DIFFERENTIABLE):
        if inputs.get(name) is not None and inputs[name].requires_grad:
            leaf = inputs[name].detach().to(dtype or inputs[name].dtype).requires_grad_()
            inputs[name] = leaves[name] = leaf
    operands = [inputs.pop(name) for name in "qkv"]
    returned = attend(*operands, **inputs)
    returned = returned if keywords.get("return_lse") else (returned,)
    found = dict(zip(("out", "lse"), returned, strict=False))
    if leaves:
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(x.shape, generator=generator).to(rounding).to(x) for x in returned]
        live = [pair for pair in zip(returned, upstream, strict=True) if pair[0].requires_grad]
        gradients = [None] * len(leaves)
        if live:
            outputs, upstream = zip(*live, strict=True)
            gradients = torch.autograd.grad(
                outputs, [*leaves.values()], upstream, allow_unused=True
            )
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True):
            found[f"d{name}"] = torch.zeros_like(leaf) if gradient is None else gradient
    return {name: x.detach() for name, x in found.items()}


def largest_error(found, exact):
    """Equal infinities count as no error, and NaN as an infinite one."""
    error = (found.double() - exact).abs().masked_fill(found == exact, 0)
    return float(error.nan_to_num(torch.inf, torch.inf).max()) if error.numel() else 0.0


def budget(exact, plain, dtype, *, gradient=False):
    """The design's accuracy rule, for operands of unit scale."""
    finite = exact[exact.isfinite()].abs()
    size = max(1.0, float(finite.max())) if finite.numel() else 1.0
    if dtype == torch.float64:
        return 1e-11 * size
    if dtype == torch.float32:
        return 1e-4 if gradient else 2e-5
    allowed = (3 if gradient else 2) * largest_error(plain, exact)
    if int((plain != exact).sum()) >= 64:
        return allowed
    # Plain PyTorch is exact, or rounds too few values for its error to be more than luck.
    return max(allowed, torch.finfo(dtype).eps * 2.0 ** int(torch.tensor(size).log2()))


def assert_accurate(attend, q, k, v, **keywords):
    """Hold the output, lse and every gradient that the inputs ask for to the accuracy rule."""
    found = results(attend, q, k, v, **keywords)
    exact = results(oracle, q, k, v, dtype=torch.float64, **keywords)
    plain = exact
    if q.dtype.itemsize == 2:
        plain = results(lambda *x, **kw: oracle(*x, dtype=q.dtype, **kw), q, k, v, **keywords)
    assert found["out"].dtype == q.dtype
    assert "lse" not in found or found["lse"].dtype == torch.float32
    for name, value in found.items():
        assert value.shape == exact[name].shape, f"{name} has shape {list(value.shape)}"
        # Nothing can be closer than its own dtype allows: lse is float32 even for float64 inputs.
        coarsest = max(q.dtype, value.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        allowed = budget(exact[name], plain[name], coarsest, gradient=name.startswith("d"))
        error = largest_error(value, exact[name])
        assert error <= allowed, f"{name} is off by {error:.3g}; the rule allows {allowed:.3g}"
    return found
