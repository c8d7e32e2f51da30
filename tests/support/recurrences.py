"""The recurrent operators as plain PyTorch loops, and checks for any device's kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from support.bits import assert_all_same, normal
from torch.nn import functional

from attnpin import ops
from attnpin.ops.scans import AsPinned


def delta_rule(q, k, v, g, beta, state, normalize_qk=True):
    if normalize_qk:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    decays, outputs = (g if g.ndim == 4 else g[..., None]).exp(), []
    for q_t, k_t, v_t, decay, beta_t in zip(
        *(x.unbind(1) for x in (q, k, v, decays, beta)), strict=True
    ):
        state = state * decay[..., None]
        update = beta_t[..., None] * (v_t - (k_t[..., None] * state).sum(-2))
        state = state + k_t[..., None] * update[..., None, :]
        outputs.append((q_t[..., None] * state).sum(-2) / math.sqrt(q.shape[-1]))
    return torch.stack(outputs, 1), state


def mamba2(x, dt, b, c, a, d, dt_bias, state):
    dt = functional.softplus(dt + dt_bias).clamp(0.05, 1.0)
    b, c = (y.repeat_interleave(x.shape[2] // y.shape[2], 2) for y in (b, c))
    outputs = []
    for x_t, dt_t, b_t, c_t in zip(*(y.unbind(1) for y in (x, dt, b, c)), strict=True):
        written = (dt_t[..., None] * x_t)[..., None] * b_t[..., None, :]
        state = state * (dt_t * a).exp()[..., None, None] + written
        outputs.append((state * c_t[..., None, :]).sum(-1) + d[:, None] * x_t)
    return torch.stack(outputs, 1), state


def convolution(x, weight, bias, state, activation):
    inputs = torch.cat([state, x.mT], 2)
    out = functional.conv1d(inputs, weight[:, None], bias, groups=x.shape[2])[..., -x.shape[1] :].mT
    return functional.silu(out) if activation else out, inputs[..., x.shape[1] :]


def our_mamba2(x, dt, b, c, a, d, dt_bias, **keywords):
    return ops.mamba2_scan(
        x, dt, a, b, c, d, dt_bias=dt_bias, dt_softplus=True, dt_limit=(0.05, 1.0), **keywords
    )


class Case(NamedTuple):
    ours: Callable
    plain: Callable
    tokens: list  # each [B, S, ...]
    weights: list
    state: torch.Tensor

    def run(self, tokens=None, **keywords):
        return self.ours(*(self.tokens if tokens is None else tokens), *self.weights, **keywords)

    def part(self, *index):
        return [x[index] for x in self.tokens]

    def to(self, device):
        tokens, weights = ([x.to(device) for x in xs] for xs in (self.tokens, self.weights))
        return self._replace(tokens=tokens, weights=weights, state=self.state.to(device))


KINDS = ("delta rule", "decay by channel", "mamba2", "convolution", "bare convolution")


def case(kind, dtype=torch.float32, batch=2, length=70, heads=4, groups=2, rows=20, columns=37):
    def draw(seed, *shape):
        return normal(*shape, dtype=dtype, seed=seed)

    if "convolution" in kind:
        channels, bare = 2 * heads * columns, kind != "convolution"
        activation, width = (None, 3) if bare else ("silu", 4)
        weights = [draw(1, channels, width) / 2, *([] if bare else [draw(2, channels)])]
        return Case(
            partial(ops.causal_conv1d, activation=activation),
            lambda x, weight, bias=None, *, state: convolution(x, weight, bias, state, activation),
            [draw(0, batch, length, channels)],
            weights,
            draw(3, batch, channels, width - bare),
        )
    q, k = (draw(seed, batch, length, groups, rows) for seed in (0, 1))
    v, gate = draw(2, batch, length, heads, columns), draw(3, batch, length, heads)
    state = normal(batch, heads, rows, columns)
    rates = torch.logspace(-2, 1, heads)  # from a long memory to none
    if kind == "mamba2":
        weights = [-rates.to(dtype), draw(4, heads), draw(5, heads) - 1]
        return Case(our_mamba2, mamba2, [v, gate, k / 4, q], weights, state.mT.contiguous())
    g = -functional.softplus(normal(batch, length, heads, rows)) * rates[:, None]
    tokens = [q, k, v, g[..., 0] if kind == "delta rule" else g, gate.sigmoid()]
    return Case(partial(ops.gated_delta_rule, normalize_qk=True), delta_rule, tokens, [], state)


def as_pinned(given):
    """In the form that a pinned model has. Its state is still the plain one."""

    def ours(*inputs, state=None, **keywords):
        return given.ours(*inputs, state=AsPinned(state), **keywords)

    return given._replace(ours=ours)


def results(function, *inputs):
    """The output, the last state and every gradient. The last input is the first state."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*leaves[:-1], state=leaves[-1])
    upstream = [normal(*y.shape, seed=99).bfloat16().to(y) for y in outputs]  # exact in any dtype
    return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, upstream)]


def our_results(given, **keywords):
    ours = partial(given.ours, return_state=True, **keywords)
    return results(ours, *given.tokens, *given.weights, given.state)


def assert_accurate(given):
    """Float32 arithmetic and one rounding, which is well within the documented rule."""
    inputs = [x.double() for x in (*given.tokens, *given.weights, given.state)]
    pairs = zip(our_results(given), results(given.plain, *inputs), strict=True)
    for index, (found, truth) in enumerate(pairs):
        assert found.shape == truth.shape
        rounding = torch.finfo(found.dtype).eps / 2 * truth.abs()
        allowed = rounding + 3e-6 * max(1.0, float(truth.abs().max()))
        assert ((found.double() - truth).abs() <= allowed).all(), f"result {index}"


def assert_chunks_change_nothing(given, cuts):
    found = {"one pass": given.run(state=given.state, return_state=True)}
    state, pool, carried, pooled = given.state, given.state.clone(), [], []
    for begin, end in zip((0, *cuts), (*cuts, None), strict=True):
        tokens = given.part(slice(None), slice(begin, end))
        out, state = given.run(tokens, state=state, return_state=True)
        carried.append(out)
        pooled.append(given.run(tokens, state=ops.StatePool(pool)))
    found |= {"carried": (torch.cat(carried, 1), state), "pooled": (torch.cat(pooled, 1), pool)}
    assert_all_same(found)
    assert not torch.equal(given.run(), found["one pass"][0])


def assert_padding_acts_as_if_removed(given):
    length = given.tokens[0].shape[1]
    real = (torch.arange(length) % 5 != 3) & (torch.arange(length) > 1)
    mask = torch.stack([real, torch.zeros_like(real)]).to(given.state.device)
    spoiled = [x.clone() for x in given.tokens]
    for x in spoiled:
        x[~mask] = torch.nan

    def padded(*inputs, state):
        out, final = given.ours(*inputs, state=state, mask=mask, return_state=True)
        assert not out[~mask].any()
        assert torch.equal(final[1], state[1])
        return out[:1, real], final[:1]

    found, count = results(padded, *spoiled, *given.weights, given.state), len(spoiled)
    assert not any(gradient[~mask].any() for gradient in found[2 : 2 + count])
    expected = our_results(given._replace(tokens=given.part(slice(1), real), state=given.state[:1]))
    assert_all_same({"padded": found[:2], "removed": expected[:2]})
    gradients = [
        *(x[:1, real] for x in found[2 : 2 + count]),
        *found[2 + count : -1],
        found[-1][:1],
    ]
    torch.testing.assert_close(gradients, expected[2:], rtol=1e-4, atol=1e-4)


def assert_documents_stay_apart(given, cut, after_nothing=lambda state: state):
    """Two documents, an empty one between them, and a slot to spare at the end."""
    length, device = given.tokens[0].shape[1], given.state.device
    spans = (slice(0, cut), slice(cut, length - 1))
    row = given._replace(tokens=given.part(slice(1)), state=given.state[[0, 0, 1]])
    cu_seqlens = torch.tensor([0, cut, cut, length - 1], device=device)
    seq_idx = (torch.arange(length, device=device)[None] >= cut).int()

    def one_by_one(*inputs, state):
        tokens, weights = inputs[: len(row.tokens)], inputs[len(row.tokens) :]
        (first, a), (second, b) = (
            given.ours(*(x[:, span] for x in tokens), *weights, state=s[None], return_state=True)
            for span, s in zip(spans, state[::2], strict=True)
        )
        out = torch.cat([first, second, torch.zeros_like(first[:, :1])], 1)
        return out, torch.cat([a, after_nothing(state[1:2]), b])

    def restarted(*inputs, state):
        tokens, weights = inputs[: len(row.tokens)], inputs[len(row.tokens) :]
        first = given.ours(*(x[:, :cut] for x in tokens), *weights, state=state)
        second, final = given.ours(
            *(x[:, cut:] for x in tokens),
            *weights,
            state=torch.zeros_like(state),
            return_state=True,
        )
        return torch.cat([first, second], 1), final

    for packed, keywords, apart in (
        (row, {"cu_seqlens": cu_seqlens}, one_by_one),
        (row._replace(state=given.state[:1]), {"seq_idx": seq_idx}, restarted),
    ):
        found = our_results(packed, **keywords)
        expected = results(apart, *packed.tokens, *packed.weights, packed.state)
        assert_all_same({"packed": found[:2], "apart": expected[:2]})
        torch.testing.assert_close(found[2:], expected[2:], rtol=1e-4, atol=1e-4)


def assert_a_pool_is_served(given, cut, lay_out=lambda pool: pool, run=Case.run):
    """As an engine calls: one sequence resumes, one is empty, and one starts in a used slot."""
    length, like = given.tokens[0].shape[1], {"device": given.state.device}
    before = given.state[[0, 1, 1, 0]] * torch.tensor([1, 1, 1, torch.nan]).to(given.state).view(
        -1, *[1] * (given.state.ndim - 1)
    )
    pool = ops.StatePool(
        lay_out(before.clone()),
        torch.tensor([2, -1, 3], dtype=torch.int32, **like),
        torch.tensor([True, False, False], **like),
    )
    cu_seqlens = torch.tensor([0, cut, cut, length], dtype=torch.int32, **like)
    out = run(given, given.part(slice(1)), state=pool, cu_seqlens=cu_seqlens)
    first, a = given.run(given.part(slice(1), slice(cut)), state=before[2:3], return_state=True)
    zeros = torch.zeros_like(a)
    second, b = given.run(given.part(slice(1), slice(cut, None)), state=zeros, return_state=True)
    expected = [torch.cat([first, second], 1), torch.cat([before[:2], a, b])]
    assert_all_same({"pooled": [out, pool.states], "apart": expected})
