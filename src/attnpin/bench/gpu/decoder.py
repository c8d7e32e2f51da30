"""A decoding step as an engine's author would write it, with no care for bits: the peer to beat.

Projections are merged and go to cuBLAS, Inductor fuses all that lies between them, and attention
is SDPA's on an exact, contiguous cache. It knows Qwen3, its experts, and Qwen3.5's hybrid layers.

B counts sequences, H the hidden size, G key/value heads, N a mixer's heads, and S keys.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, silu

_compiled = torch.compile(fullgraph=True, dynamic=False)


class _Norm(NamedTuple):
    scale: Tensor
    eps: float

    def apply(self, x: Tensor) -> Tensor:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return (wide * self.scale).to(x.dtype)


class _Attention(NamedTuple):
    merged: Tensor  # q, k and v
    q_norm: _Norm
    k_norm: _Norm
    gated: bool  # a gate for its output follows each head of q
    keys_BGSD: Tensor
    values_BGSD: Tensor
    # Views of the last slot. Compiled code sees only these, so it can't copy a whole cache.
    new_key_BGD: Tensor
    new_value_BGD: Tensor


class _Mixer(NamedTuple):
    merged: Tensor  # q, k and v; the output's gate; beta; the step
    taps_CW: Tensor
    rate_N: Tensor
    step_bias_N: Tensor
    out_norm: _Norm
    recent_BCW: Tensor
    state_BNDE: Tensor


class _Feedforward(NamedTuple):
    norm: _Norm
    gate_up: Tensor  # with experts, one for each
    down: Tensor
    router: Tensor | None
    chosen: int


class _Layer(NamedTuple):
    norm: _Norm
    mixing: _Attention | _Mixer
    out: Tensor
    feedforward: _Feedforward


def _rotated(x_BGD: Tensor, cos_R: Tensor, sin_R: Tensor) -> Tensor:
    half = len(cos_R) // 2
    low, high, rest = x_BGD[..., :half], x_BGD[..., half : 2 * half], x_BGD[..., 2 * half :]
    cos, sin = cos_R[:half], sin_R[:half]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


@_compiled
def _before_attention(
    x_BH: Tensor, update_BH: Tensor, norm: _Norm, own: _Attention, cos_R: Tensor, sin_R: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    x_BH = x_BH + update_BH
    batch, kv_heads, width = own.new_key_BGD.shape
    heads_BND = linear(norm.apply(x_BH), own.merged).view(batch, -1, width)
    q, k, v = heads_BND.split([heads_BND.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    gate = q[:, 1::2] if own.gated else None
    q = _rotated(own.q_norm.apply(q[:, ::2] if own.gated else q), cos_R, sin_R)
    own.new_key_BGD.copy_(_rotated(own.k_norm.apply(k), cos_R, sin_R))
    own.new_value_BGD.copy_(v)
    # A group's heads attend as so many queries, which reads the keys once.
    return x_BH, q.reshape(batch, kv_heads, -1, width), gate


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


@_compiled
def _mix(x_BH: Tensor, update_BH: Tensor, norm: _Norm, own: _Mixer) -> tuple[Tensor, Tensor]:
    x_BH = x_BH + update_BH
    batch, heads, width, value_width = own.state_BNDE.shape
    sizes = [len(own.taps_CW), heads * value_width, heads, heads]
    qkv_BC, gate, beta_BN, step_BN = linear(norm.apply(x_BH), own.merged).split(sizes, 1)
    recent_BCW = torch.cat([own.recent_BCW[..., 1:], qkv_BC[..., None]], -1)
    own.recent_BCW.copy_(recent_BCW)
    qkv_BC = silu((recent_BCW.float() * own.taps_CW).sum(-1))
    qk, v = qkv_BC.split([sizes[0] - sizes[1], sizes[1]], 1)
    qk = _unit(qk.view(batch, 2, -1, width))
    q_BND, k_BND = qk.repeat_interleave(heads // qk.shape[2], 2).unbind(1)
    decay_BN = torch.exp(-own.rate_N * functional.softplus(step_BN.float() + own.step_bias_N))
    state_BNDE = own.state_BNDE * decay_BN[..., None, None]
    known_BNE, read_BNE = ((state_BNDE * x[..., None]).sum(2) for x in (k_BND, q_BND))
    change_BNE = (v.view(batch, heads, -1) - known_BNE) * beta_BN.sigmoid()[..., None]
    own.state_BNDE.copy_(state_BNDE + k_BND[..., None] * change_BNE[:, :, None])
    out_BNE = (read_BNE + (q_BND * k_BND).sum(-1, keepdim=True) * change_BNE) * width**-0.5
    out_BNE = own.out_norm.apply(out_BNE) * silu(gate.float().view(batch, heads, -1))
    return x_BH, out_BNE.to(x_BH.dtype)


def _gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return silu(gate) * up


def _experts(x_BH: Tensor, own: _Feedforward, router: Tensor) -> Tensor:
    logits_BK, experts_BK = linear(x_BH, router).float().topk(own.chosen)
    experts_T, order_T = experts_BK.flatten().sort()
    ends = (experts_T <= torch.arange(len(router), device=x_BH.device)[:, None]).sum(1).int()
    inner = functional.grouped_mm(x_BH[order_T // own.chosen], own.gate_up.mT, offs=ends)
    sorted_TH = functional.grouped_mm(_gated(inner), own.down.mT, offs=ends)
    places_T = torch.empty_like(order_T)
    places_T[order_T] = torch.arange(len(order_T), device=x_BH.device)
    out_BKH = sorted_TH[places_T].view(len(x_BH), own.chosen, -1)
    return (out_BKH * logits_BK.softmax(-1)[..., None]).sum(1).to(x_BH.dtype)


@_compiled
def _after_mixing(
    x_BH: Tensor, mixed: Tensor, gate: Tensor | None, out: Tensor, own: _Feedforward
) -> tuple[Tensor, Tensor]:
    """The last sum is left to the next norm, with which it fuses."""
    mixed = mixed.flatten(1) if gate is None else mixed.flatten(1) * gate.flatten(1).sigmoid()
    x_BH = x_BH + linear(mixed, out)
    normed_BH = own.norm.apply(x_BH)
    if own.router is not None:
        return x_BH, _experts(normed_BH, own, own.router)
    return x_BH, linear(_gated(linear(normed_BH, own.gate_up)), own.down)


@_compiled
def _logits(x_BH: Tensor, update_BH: Tensor, norm: _Norm, head: Tensor) -> Tensor:
    return linear(norm.apply(x_BH + update_BH), head)


def _merged(*projections: Any) -> Tensor:
    return torch.cat([each.weight.detach() for each in projections])


class Decoder:
    """Takes over a stock model's cache, and decodes the token that follows, as often as asked."""

    def __init__(self, model: Any, cache: Any, position: int) -> None:
        body, self.config = model.model, model.config
        self.is_hybrid = "linear_attention" in (getattr(self.config, "layer_types", None) or ())
        self.table = body.embed_tokens.weight.detach().clone()
        tied = model.lm_head.weight is body.embed_tokens.weight
        self.head = self.table if tied else _merged(model.lm_head)
        self.layers = [self._layer(layer, cache, n) for n, layer in enumerate(body.layers)]
        self.norm = self._norm(body.norm)
        position_11 = torch.tensor([[position]], device=self.table.device)
        self.angles = [x.flatten() for x in body.rotary_emb(self.table, position_11)]

    def step(self, ids_B: Tensor, kernels: list[SDPBackend]) -> Tensor:
        x_BH = self.table[ids_B]
        update_BH = torch.zeros_like(x_BH)
        for norm, mixing, out, feedforward in self.layers:
            if isinstance(mixing, _Mixer):
                (x_BH, mixed), gate = _mix(x_BH, update_BH, norm, mixing), None
            else:
                x_BH, q, gate = _before_attention(x_BH, update_BH, norm, mixing, *self.angles)
                with sdpa_kernel(kernels):
                    held = mixing.keys_BGSD, mixing.values_BGSD
                    mixed = functional.scaled_dot_product_attention(q, *held)
            x_BH, update_BH = _after_mixing(x_BH, mixed, gate, out, feedforward)
        return _logits(x_BH, update_BH, self.norm, self.head)

    def states(self) -> list[Tensor]:
        """What a step changes for good."""
        mixers = [layer.mixing for layer in self.layers if isinstance(layer.mixing, _Mixer)]
        return [x for mixer in mixers for x in (mixer.recent_BCW, mixer.state_BNDE)]

    def _norm(self, module: Any) -> _Norm:
        """Qwen3.5 keeps a scale's difference from one."""
        return _Norm(module.weight.detach().float() + self.is_hybrid, self.config.rms_norm_eps)

    def _layer(self, layer: Any, cache: Any, number: int) -> _Layer:
        mixing: _Attention | _Mixer
        if hasattr(layer, "linear_attn"):
            mixing, out = self._mixer(layer.linear_attn, cache, number), layer.linear_attn.out_proj
        else:
            mixing, out = self._attention(layer.self_attn, cache, number), layer.self_attn.o_proj
        norm, mlp = self._norm(layer.post_attention_layernorm), layer.mlp
        if hasattr(mlp, "experts"):
            gate_up = mlp.experts.gate_up_proj.detach().clone()
            down = mlp.experts.down_proj.detach().clone()
            feedforward = _Feedforward(norm, gate_up, down, _merged(mlp.gate), mlp.gate.top_k)
        else:
            gate_up, down = _merged(mlp.gate_proj, mlp.up_proj), _merged(mlp.down_proj)
            feedforward = _Feedforward(norm, gate_up, down, None, 0)
        return _Layer(self._norm(layer.input_layernorm), mixing, _merged(out), feedforward)

    def _attention(self, module: Any, cache: Any, number: int) -> _Attention:
        held = cache.layers[number]
        keys, values = (
            functional.pad(x, (0, 0, 0, 1)).contiguous() for x in (held.keys, held.values)
        )
        held.keys = held.values = None  # so that the cache is never held twice
        merged = _merged(module.q_proj, module.k_proj, module.v_proj)
        norms = self._norm(module.q_norm), self._norm(module.k_norm)
        return _Attention(
            merged, *norms, self.is_hybrid, keys, values, keys[:, :, -1], values[:, :, -1]
        )

    def _mixer(self, module: Any, cache: Any, number: int) -> _Mixer:
        return _Mixer(
            _merged(module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a),
            module.conv1d.weight.detach()[:, 0].float(),
            module.A_log.detach().float().exp(),
            module.dt_bias.detach().float(),
            _Norm(module.norm.weight.detach().float(), self.config.rms_norm_eps),
            cache.get_conv_state(number).contiguous(),
            cache.get_recurrent_state(number).float().contiguous(),
        )
