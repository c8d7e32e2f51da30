"""The mixers of transformers before 5.25, which did their mixing inline and not through helpers.

Those releases no longer change. So each layer is known by its name, and its few steps are written
out here round our helpers, with the bits that it has in later releases. B batch, S slots.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from attnpin.compat import transformers as internals
from attnpin.hf.layout import KEYWORD
from attnpin.hf.mixers import helpers
from attnpin.hf.mixers.helpers import Mixing
from attnpin.invariance.forwards import Forward, Guard


def _convolved(layer: Any, x_BSC: Tensor, cache: Mixing) -> Tensor:
    return helpers.convolve(layer.conv1d, x_BSC.mT, cache, layer.layer_idx, layer.activation).mT


def _delta(layer: Any, qkv_BSC: Tensor, a_BSH: Tensor, beta_BSH: Tensor, cache: Mixing) -> Tensor:
    sizes = [layer.key_dim, layer.key_dim, layer.value_dim]
    q, k, v = _convolved(layer, qkv_BSC, cache).split(sizes, -1)
    q, k = (x.unflatten(2, (-1, layer.head_k_dim)) for x in (q, k))
    v = v.unflatten(2, (-1, layer.head_v_dim))
    g_BSH = -layer.A_log.float().exp() * nn.functional.softplus(a_BSH.float() + layer.dt_bias)
    return helpers.delta_rule(
        q, k, v, g_BSH, beta_BSH, initial_state=cache, use_qk_l2norm_in_kernel=True
    )[0]


def _gated(norm: Any, x_BSHD: Tensor, gate: Tensor) -> Tensor:
    x_RD, gate_RD = (y.reshape(-1, x_BSHD.shape[-1]) for y in (x_BSHD, gate))
    if type(norm).__module__.startswith("fla."):  # a kernel, built in wherever fla is installed
        wide_RD = x_RD.float()
        wide_RD = wide_RD * torch.rsqrt(wide_RD.pow(2).mean(-1, keepdim=True) + norm.eps)
        out_RD = norm.weight * wide_RD.to(x_RD.dtype) * ACT2FN[norm.activation](gate_RD.float())
    else:
        out_RD = norm(x_RD, gate_RD)
    return out_RD.to(x_RD.dtype).reshape(*x_BSHD.shape[:2], -1)


def _qwen3_5(layer: Any, hidden_states: Tensor, cache: Mixing, **_: Any) -> Tensor:
    parts = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    qkv, z, b, a = (part(hidden_states) for part in parts)
    return layer.out_proj(_gated(layer.norm, _delta(layer, qkv, a, b.sigmoid(), cache), z))


def _qwen3_next(layer: Any, hidden_states: Tensor, cache: Mixing, **_: Any) -> Tensor:
    projected = layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states)
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(*projected)
    qkv = torch.cat([x.flatten(2) for x in (q, k, v)], -1)
    return layer.out_proj(_gated(layer.norm, _delta(layer, qkv, a, b.sigmoid(), cache), z))


def _olmo(layer: Any, hidden_states: Tensor, cache: Mixing, **_: Any) -> Tensor:
    qkv = torch.cat([x(hidden_states) for x in (layer.q_proj, layer.k_proj, layer.v_proj)], -1)
    beta = layer.b_proj(hidden_states).sigmoid() * (2.0 if layer.allow_neg_eigval else 1.0)
    mixed = _delta(layer, qkv, layer.a_proj(hidden_states), beta, cache)
    return layer.o_proj(_gated(layer.o_norm, mixed, layer.g_proj(hidden_states)))


def _lfm2(layer: Any, hidden_states: Tensor, cache: Mixing, **_: Any) -> Tensor:
    before, after, x = layer.in_proj(hidden_states).chunk(3, -1)
    mixed = helpers.convolve(layer.conv, (before * x).mT, cache, layer.layer_idx).mT
    return layer.out_proj(after * mixed)


def _scanned(layer: Any, projected: Tensor, cache: Mixing) -> tuple[Tensor, Tensor]:
    """Mamba-2's output, and its gate."""
    gate, xBC, dt = projected.split([layer.intermediate_size, layer.conv_dim, layer.num_heads], -1)
    sizes = [layer.intermediate_size, *[layer.n_groups * layer.ssm_state_size] * 2]
    x, B, C = _convolved(layer, xBC, cache).split(sizes, -1)
    return helpers.mamba2_scan(layer, x, B, C, dt, cache), gate


def _mamba2(layer: Any, hidden_states: Tensor, cache: Mixing, **_: Any) -> Tensor:
    out = layer.norm(*_scanned(layer, layer.in_proj(hidden_states), cache))
    return layer.out_proj(out.to(hidden_states.dtype))


def _zamba2(layer: Any, hidden_states: Tensor, cache: Mixing, **_: Any) -> Tensor:
    if internals.is_before(5, 15):  # after which the layer sets this itself
        layer = internals.Altered(layer, time_step_limit=(layer.time_step_min, torch.inf))
    return _mamba2(layer, hidden_states, cache)


def _falcon_h1(layer: Any, hidden_states: Tensor, cache: Mixing, **_: Any) -> Tensor:
    projected = layer.in_proj(hidden_states * layer.ssm_in_multiplier) * layer.mup_vector
    out, gate = _scanned(layer, projected, cache)
    out = layer.norm(out, gate) if layer.mamba_rms_norm else out * nn.functional.silu(gate)
    return layer.out_proj(out.to(hidden_states.dtype))


class Outline(NamedTuple):
    forward: Callable[..., Tensor]
    helpers: tuple[str, ...] = ()  # those of later releases that say what states it keeps
    since: int = 6  # the first minor release


_DELTA, _MAMBA = ("torch_chunk_gated_delta_rule",), ("mamba2_scan_forward",)
_OUTLINES = {
    "Qwen3_5GatedDeltaNet": Outline(_qwen3_5, _DELTA),
    "Qwen3_5MoeGatedDeltaNet": Outline(_qwen3_5, _DELTA),
    "Qwen3NextGatedDeltaNet": Outline(_qwen3_next, _DELTA),
    "OlmoHybridGatedDeltaNet": Outline(_olmo, _DELTA, 15),  # it had a cache of its own
    "Lfm2ShortConv": Outline(_lfm2),
    "Lfm2MoeShortConv": Outline(_lfm2),
    "BambaMixer": Outline(_mamba2, _MAMBA),
    "GraniteMoeHybridMambaLayer": Outline(_mamba2, _MAMBA),
    "NemotronHMamba2Mixer": Outline(_zamba2, _MAMBA),
    "Zamba2MambaMixer": Outline(_zamba2, _MAMBA),
    "FalconH1Mixer": Outline(_falcon_h1, _MAMBA, 17),  # its model dropped all keywords
}


def outline_of(kind: type) -> Outline | None:
    """None for any other class, and for one of these whose forward has been replaced."""
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    found = _OUTLINES.get(owner.__name__)
    if found is None or internals.is_before(5, found.since) or not internals.is_before(5, 25):
        return None
    written = internals.unwrapped(vars(owner)["forward"])
    home = getattr(written, "__globals__", {}).get("__name__", "")
    return found if home == owner.__module__ and home.startswith("transformers.") else None


class Relay(Guard):
    """For a layer that holds such a mixer, and may pass it no keywords: hands it the layout."""

    mixer: str

    def original(self, *args: Any, **kwargs: Any) -> Any:
        stock = type(self.module).forward
        is_stock = self.previous is None or getattr(self.previous, "__func__", None) is stock
        if KEYWORD not in kwargs or not is_stock:
            return Guard.original(self, *args, **kwargs)
        told = partial(getattr(self.module, self.mixer), **{KEYWORD: kwargs[KEYWORD]})
        return stock(internals.Altered(self.module, **{self.mixer: told}), *args, **kwargs)


def relay_for(module: nn.Module, name: str) -> Forward | None:
    """From 5.23 on, every such layer passes its keywords to the mixer itself."""
    if internals.is_before(5, 23) and type(module).forward.__module__.startswith("transformers."):
        for key, child in module.named_children():
            if outline_of(type(child)) is not None:
                forward = Relay(module, name)
                forward.mixer = key
                return forward
    return None
