"""Recognises a mixer, and runs its code with our helpers."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn

from attnpin.hf.layout import KEYWORD, layout_of
from attnpin.hf.mixers import cloning, evidence, helpers, older
from attnpin.hf.mixers.states import InCache, InEngine, Stateless
from attnpin.invariance.forwards import Forward, Guard
from attnpin.ops.scans import record_shape

_MASKS = ("attention_mask", "conv_mask")
_OLD_NAMES_OF_CACHE = ("cache_params", "past_key_values")
_DECAYS_BY_CHANNEL = "chunk_kimi_delta_attention"
# The attributes that give a recurrent state's shape, by the helper that updates it.
_STATE_SIZES = {
    "torch_chunk_gated_delta_rule": ("num_v_heads", "head_k_dim", "head_v_dim"),
    _DECAYS_BY_CHANNEL: ("num_heads", "head_dim", "head_dim"),
    "mamba2_scan_forward": ("num_heads", "head_dim", "ssm_state_size"),
}


class Code:
    """One class's `forward`, with our helpers in place of its own."""

    def __init__(self, owner: type, forward: Callable[..., Any], names: tuple[str, ...]) -> None:
        self.owner = owner
        self.forward = forward
        self.helpers = names
        self.parameters = _parameters(vars(owner)["forward"])
        self.mask_name = next(name for name in self.parameters if name in _MASKS)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.owner,)


class Mixer(Guard):
    code: Code

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.watch(self._mix, args, kwargs)

    def _mix(self, *args: Any, **kwargs: Any) -> Any:
        code = self.code
        named = dict(zip(code.parameters[: len(args)], args, strict=True), **kwargs)
        given = named.get("cache")
        for name in _OLD_NAMES_OF_CACHE:
            given = named.pop(name, given)
        states = self._states(named, given)
        passed_on = tuple(name for name in named if name not in code.parameters)
        named["cache"] = helpers.Mixing(states, getattr(self.module, "layer_idx", 0), passed_on)
        named[code.mask_name] = None
        return code.forward(self.module, **named)

    def _states(self, named: dict[str, Any], given: Any) -> Stateless:
        layout = layout_of(named, self.module)
        if layout.engine is not None:
            held = layout.engine.mixer_states(self.module)
            return Stateless() if held is None else InEngine(held)
        real_BS, mask = layout.real_BS, named.get(self.code.mask_name)
        if KEYWORD not in named and isinstance(mask, Tensor):  # the layer was called on its own
            real_BS = mask != 0
        seq_idx = named.get("seq_idx") if layout.documents is None else layout.documents.ids_BS
        device = named["hidden_states"].device
        division = {
            name: x.to(device)
            for name, x in (("mask", real_BS), ("seq_idx", seq_idx))
            if x is not None
        }
        return Stateless(**division) if given is None else InCache(given, **division)


def forward_for(module: nn.Module, name: str) -> Forward | None:
    """The invariant stand-in for a mixer of a known kind, or for a layer round an older one."""
    code = _code_of(module)
    if code is None:
        return older.relay_for(module, name)
    forward = Mixer(module, name)
    if forward.previous is not None:  # accelerate's hook keeps the class's own, and a kernel not
        stock = type(module).forward
        if getattr(forward.previous, "__func__", None) is not stock:
            return None
    forward.code = code
    return forward


def state_shapes(
    module: nn.Module, device_type: str = "cpu"
) -> tuple[tuple[int, ...], tuple[int, ...] | None] | None:
    """Those of one sequence's convolution state and recurrent state. None for any other module."""
    code = _code_of(module)
    if code is None:
        return None
    conv = next(inner for inner in module.modules() if isinstance(inner, nn.Conv1d))
    names = next((_STATE_SIZES[name] for name in code.helpers if name in _STATE_SIZES), None)
    recurrent = None if names is None else tuple(getattr(module, name) for name in names)
    if recurrent is not None and _DECAYS_BY_CHANNEL not in code.helpers:
        recurrent = record_shape(device_type, *recurrent) or recurrent
    return (conv.out_channels, conv.kernel_size[0] - 1), recurrent


def _code_of(module: nn.Module) -> Code | None:
    return _recognise(next(kind for kind in type(module).__mro__ if "forward" in vars(kind)))


@cache
def _recognise(owner: type) -> Code | None:
    """A mixer convolves, and calls no function of its file but helpers that we can replace."""
    if (outline := older.outline_of(owner)) is not None:
        return Code(owner, outline.forward, outline.helpers)
    stock = vars(owner)["forward"]
    written = cloning.bare(stock)
    if written is None or "causal_conv1d_forward" not in written.__code__.co_names:
        return None
    called, parameters = cloning.functions_called(written), _parameters(stock)
    takes = set(parameters)
    if not {"hidden_states", "cache"} <= takes or takes.isdisjoint(_MASKS):
        return None
    if "causal_conv1d_forward" not in called:
        return None
    if not all(evidence.agrees(name, function) for name, function in called.items()):
        return None
    forward = cloning.with_globals(stock, {name: helpers.HELPERS[name] for name in called})
    return None if forward is None else Code(owner, forward, tuple(called))


def _reopen(owner: type) -> Code:
    code = _recognise(owner)
    if code is None:
        raise ImportError(
            f"This {owner.__name__} was pinned under a transformers in which attnpin knows it, "
            "unlike the one installed. Install that one, or load the weights into a new model."
        )
    return code


def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    listed = list(inspect.signature(inspect.unwrap(forward)).parameters.values())[1:]
    return tuple(each.name for each in listed if each.kind == each.POSITIONAL_OR_KEYWORD)
