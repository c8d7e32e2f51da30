"""Our operators, under the names and signatures of transformers' helper functions.

B batch, S slots, C channels, H heads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.activations import ACT2FN

from attnpin import ops
from attnpin.compat.torch import DisableTorchFunction
from attnpin.hf.mixers.states import Operator, Stateless
from attnpin.invariance.refusals import WITHOUT_GUARANTEE, Refusal
from attnpin.ops.opaque import elementwise
from attnpin.ops.scans import AsPinned


class Mixing:
    """What a mixer's code gets in place of the cache, and hands on to the helpers.

    It has only those of the cache's methods that known mixers call themselves. Code that calls
    another has state that we know nothing of, and is refused.
    """

    def __init__(self, states: Stateless, layer: int, keywords: tuple[str, ...] = ()) -> None:
        self.states = states
        self.layer = layer
        self.keywords = keywords  # the model's own, which its code passes to every function

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> "Mixing":
        """Comes back to us as `initial_state`."""
        if layer_idx != self.layer or state_idx != 0:
            raise _unknown("reads a recurrent state that is not its own")
        return self

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def update_recurrent_state(self, state: Any, layer_idx: int) -> None:
        if state is not None:
            raise _unknown("writes a recurrent state that it has worked out itself")

    def check_unused(self, keywords: dict[str, Any]) -> None:
        for name in keywords:
            if name not in self.keywords:
                raise _unknown(f"passes {name}= to the function that mixes its tokens")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _unknown(f"uses its cache's {name}")


def _unknown(deed: str) -> Refusal:
    return Refusal(
        f"{deed}, unlike the mixers that can be invariant. To go on, {WITHOUT_GUARANTEE}."
    )


def convolve(
    conv1d: nn.Module,
    hidden_states: Tensor,
    cache: Mixing,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **unused: Any,
) -> Tensor:
    """Takes and gives `[B, C, S]`."""
    cache.check_unused(unused)
    if not isinstance(conv1d, nn.Conv1d):
        raise Refusal(
            f"reads its convolution's weights directly, and would ignore the "
            f"{type(conv1d).__module__}.{type(conv1d).__name__} around them. Leave the "
            "convolution out of the adapter's target modules."
        )
    weight, bias, fused = conv1d.weight, conv1d.bias, activation in ("silu", "swish")
    with DisableTorchFunction():
        run = partial(
            ops.causal_conv1d,
            weight=weight.squeeze(1),
            bias=bias,
            activation="silu" if fused else None,
        )
        place = (layer_idx, state_idx)
        out_BCS = cache.states.convolve(run, hidden_states.mT, weight.shape[2], place).mT
    return out_BCS if fused or activation is None else ACT2FN[activation](out_BCS)


def _as_pinned(scan: Operator, *inputs: Any, state: Any = None, **keywords: Any) -> Any:
    return scan(*inputs, state=AsPinned(state), **keywords)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Mixing,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,  # the layout has already told us
    **unused: Any,
) -> tuple[Tensor, None]:
    if not isinstance(initial_state, Mixing):
        raise _unknown("starts the delta rule from a state of its own")
    initial_state.check_unused(unused)
    run = partial(_as_pinned, ops.gated_delta_rule, normalize_qk=use_qk_l2norm_in_kernel)
    with DisableTorchFunction():
        inputs = (query, key, value, g, beta)
        return initial_state.states.scan(run, inputs, initial_state.layer, True), None


def mamba2_scan(
    module: Any,
    hidden_states: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    cache: Mixing,
    **unused: Any,
) -> Tensor:
    """transformers leaves `time_step_limit` out when it decodes. Here it always holds."""
    cache.check_unused(unused)
    log_rates_H, skip_H, bias_H = module.A_log, module.D, module.dt_bias

    def run(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, **keywords: Any) -> Any:
        A = -elementwise("exp", log_rates_H.float())
        settings = {"dt_bias": bias_H, "dt_softplus": True, "dt_limit": module.time_step_limit}
        return _as_pinned(ops.mamba2_scan, x, dt, A, B, C, skip_H, **settings, **keywords)

    with DisableTorchFunction():
        x = hidden_states.unflatten(2, (module.num_heads, module.head_dim))
        B, C = (y.unflatten(2, (module.n_groups, module.ssm_state_size)) for y in (B, C))
        return cache.states.scan(run, (x, dt, B, C), module.layer_idx, False).flatten(2)


def leave_padding(hidden_states: Tensor, attention_mask: None) -> Tensor:
    """Zeros would still decay the state. The operators skip padding instead."""
    if attention_mask is not None:
        raise _unknown("masks its tokens with a mask of its own")
    return hidden_states


def fused_layer(*args: Any, **kwargs: Any) -> None:
    """None tells the mixer to take its steps one by one."""


HELPERS: dict[str, Callable[..., Any]] = {
    "apply_mask_to_padding_states": leave_padding,
    "causal_conv1d_forward": convolve,
    "torch_chunk_gated_delta_rule": delta_rule,
    "torch_recurrent_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
    "recurrent_kimi_delta_attention": delta_rule,
    "mamba2_scan_forward": mamba2_scan,
    "mamba2_split_conv1d_scan_combined": fused_layer,
}
