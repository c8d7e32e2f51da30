"""Whether a model's helper function computes what ours of that name does.

Each model's file has its own copy of the helpers, and any of them may come to differ.
"""

from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat.torch import DisableTorchFunction, without_dispatch_modes
from attnpin.hf.mixers import cloning, helpers
from attnpin.hf.mixers.states import Stateless

_BATCH, _LENGTH, _HEADS, _ROWS, _COLUMNS = 2, 7, 4, 5, 3

# Calls a helper, with None or a `Mixing` as its cache, and gives its output.
Trial = Callable[[Callable[..., Any], helpers.Mixing | None], Tensor]


def agrees(name: str, theirs: FunctionType) -> bool:
    """That it does so for all inputs, and not just these, is taken on trust from transformers."""
    if name not in helpers.HELPERS or not theirs.__module__.startswith("transformers."):
        return False
    mixing = helpers.Mixing(Stateless(), 0)
    with (
        DisableTorchFunction(),
        without_dispatch_modes(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        for trial in _trials(name):
            expected = trial(helpers.HELPERS[name], mixing)
            try:
                found = trial(_in_plain_pytorch(theirs), None)
                if not torch.allclose(found, expected, rtol=1e-4, atol=1e-4):
                    return False
            except Exception:  # whatever it is, it doesn't take these arguments
                return False
    return True


def _in_plain_pytorch(function: FunctionType) -> Any:
    """Without the wrappers that pick an installed kernel, or log that there is none."""
    called = cloning.functions_called(function).items()
    own = {name: each for name, each in called if each.__module__ == function.__module__}
    return cloning.with_globals(function, {k: _in_plain_pytorch(f) for k, f in own.items()})


def _trials(name: str) -> Iterator[Trial]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    def tokens(*shape: int) -> Tensor:
        return draw(_BATCH, _LENGTH, *shape)

    ours = helpers.HELPERS[name]
    if ours is helpers.convolve:
        conv = nn.Conv1d(_ROWS, _ROWS, 4, groups=_ROWS, device="meta")
        conv.weight, conv.bias = nn.Parameter(draw(_ROWS, 1, 4)), nn.Parameter(draw(_ROWS))
        x = tokens(_ROWS).mT
        yield lambda f, cache: f(conv, x, cache, 0)
        yield lambda f, cache: f(conv, x, cache, 0, activation="silu")
    elif ours is helpers.delta_rule:
        q, k, v = tokens(_HEADS, _ROWS), tokens(_HEADS, _ROWS) / 3, tokens(_HEADS, _COLUMNS)
        g = -(tokens(_HEADS, _ROWS) if "kimi" in name else tokens(_HEADS)).abs()
        fixed = {"g": g, "beta": 2 * tokens(_HEADS).sigmoid(), "output_final_state": False}
        yield lambda f, cache: f(q, k, v, initial_state=cache, **fixed)[0]
        unit = {**fixed, "use_qk_l2norm_in_kernel": True}
        yield lambda f, cache: f(q, k / 100, v, initial_state=cache, **unit)[0]
    elif ours is helpers.mamba2_scan:
        sizes = {"num_heads": _HEADS, "head_dim": _COLUMNS, "ssm_state_size": _ROWS, "n_groups": 2}
        mixer = SimpleNamespace(
            **sizes,
            **{key: draw(_HEADS) for key in ("A_log", "D", "dt_bias")},
            intermediate_size=_HEADS * _COLUMNS,
            time_step_limit=(0.2, 1.5),
            chunk_size=4,
            layer_idx=0,
        )
        inputs = (tokens(_HEADS * _COLUMNS), tokens(2 * _ROWS), tokens(2 * _ROWS), tokens(_HEADS))
        yield lambda f, cache: f(mixer, *inputs, cache)
