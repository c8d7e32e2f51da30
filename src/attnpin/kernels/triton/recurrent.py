"""`attnpin.kernels.recurrent.Recurrences` on a GPU."""

from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.recurrent import Convolution, Division, Scan
from attnpin.kernels.triton import chunked as chunked
from attnpin.kernels.triton import convolution as convolving
from attnpin.kernels.triton import primitives
from attnpin.kernels.triton import scan as scanning
from attnpin.kernels.triton.launch import ceil_div, contiguous, launch, power_of_two

# A program's share of a state, in elements. No output's bits depend on it.
_STATE_TILE = 4096


def _launch(
    kernel: Any, x: Tensor, division: Division, each: int, *given: Any, **named: Any
) -> None:
    """`each` programs for every sequence. Assertions are on if there is an index to check."""
    checked = division.cu_seqlens is not None or division.slots_N is not None
    launch(kernel, division.sequences(x) * each, x.device, *given, **named, debug=checked)


def _dense(division: Division) -> Division:
    return Division(*map(contiguous, division))


def _strided(states: Tensor | None) -> tuple[Tensor | None, tuple[int, ...] | None]:
    return states, None if states is None else states.stride()[:-1]


def _pool_size(initial: Tensor | None) -> int:
    return 0 if initial is None else len(initial)


def _tile(along: int, across: int) -> int:
    return min(power_of_two(along), _STATE_TILE // power_of_two(across))


def _run_scan(
    call: Scan, division: Division, out: Tensor | None, errors: Tensor | None, final: Tensor | None
) -> None:
    q, k, v = call[:3]
    (_, S, H, V), (G, K) = v.shape, k.shape[2:]
    if S == 0 and final is None:
        return
    inputs = (q, k, v, call.g_BSHK.expand(-1, -1, -1, K), call.beta_BSH.unsqueeze(-1))
    tile, initial = _tile(V, K), call.initial_PHKV
    _launch(
        scanning.scan_kernel, v, division, H * ceil_div(V, tile),
        inputs, tuple(x.stride() for x in inputs), contiguous(call.skip_H), *_strided(initial),
        _dense(division), out, errors, *_strided(final), call.scale, S, H, G, _pool_size(initial),
        K, V, power_of_two(K), tile, call.normalize, call.delta,
    )  # fmt: skip


def scan(call: Scan, division: Division, final: Tensor | None) -> Tensor:
    out = division.result_like(call.v_BSHV)
    _run_scan(call, division, out, None, final)
    return out


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Over the last dimension, which is kept."""
    products = a * b
    return primitives.row_sum(products.flatten(0, -2)).view(*products.shape[:-1], 1)


def scan_gradients(
    call: Scan, division: Division, dout: Tensor, dfinal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """The kernels carry the state and its gradient. What concerns one token alone is done here."""
    (B, S, H, V), (G, K), initial = dout.shape, call.k_BSGK.shape[2:], call.initial_PHKV
    given = (call.q_BSGK, call.k_BSGK, call.g_BSHK, call.beta_BSH.unsqueeze(-1), dout)
    q, k, g, beta, dout = (division.without_padding(x).float().contiguous() for x in given)
    inverses = [(_dot(x, x) + 1e-6).rsqrt() for x in (q, k) if call.normalize]
    if call.normalize:
        q, k = q * inverses[0], k * inverses[1]
    errors, du, scaled = division.result_like(dout), division.result_like(dout), dout * call.scale
    _run_scan(call._replace(k_BSGK=k, normalize=False), division, None, errors, None)

    dinitial, dfinal = None if initial is None else torch.empty_like(initial), contiguous(dfinal)
    sizes, dense = (S, H, G, K, V, g.shape[3]), _dense(division)
    tile, walks = _tile(V, K), S > 0 or initial is not None
    _launch(
        scanning.value_gradient_kernel, dout, division, walks * H * ceil_div(V, tile),
        q, k, g, beta, scaled, dfinal, dense, du, dinitial, *sizes,
        power_of_two(K), tile, call.delta,
    )  # fmt: skip
    update, dv, dbeta = errors * beta, du * beta, _dot(du, errors).squeeze(-1)
    del errors, du

    later, dq, dk, dg = (division.result_like(g[..., :1].expand(B, S, H, K)) for _ in range(4))
    checkpoints, tile = g.new_empty(B, ceil_div(S, scanning.CHECKPOINT.value), H, K, V), _tile(K, V)
    _launch(
        scanning.key_gradient_kernel, dout, division, walks * H * ceil_div(K, tile),
        q, k, g, update, -dv if call.delta else None, scaled, initial, dfinal, dense, checkpoints,
        later, dq, dk, dg, *sizes, power_of_two(V), tile,
    )  # fmt: skip
    del checkpoints, later

    own = _dot(update, scaled).view(B, S, G, H // G, 1)
    q, k = q.unsqueeze(3), k.unsqueeze(3)
    dq, dk = (d.view(B, S, G, H // G, K) + own * x for d, x in ((dq, k), (dk, q)))
    if call.normalize:
        pairs = zip((dq, dk), (q, k), inverses, strict=True)
        dq, dk = ((d - _dot(d, x) * x) * inverse.unsqueeze(3) for d, x, inverse in pairs)
    if call.skip_H is not None:
        dv = dv + call.skip_H[:, None] * dout
    if g.shape[3] == 1:
        dg = primitives.row_sum(dg.flatten(0, 2)).view(g.shape)
    return dq, dk, dv.to(call.v_BSHV.dtype), dg, dbeta, dinitial


def _run_convolution(
    call: Convolution, division: Division, out: Tensor, final: Tensor | None, *backward: Any
) -> None:
    x, weight, initial = call.x_BSC, call.weight_CW, call.initial_PLC
    _, S, C = x.shape
    _launch(
        convolving.convolution_kernel, x, division, ceil_div(C, convolving.BAND.value),
        x, x.stride(), weight, weight.stride(), contiguous(call.bias_C), *_strided(initial),
        _dense(division), out, *_strided(final), *backward, S, C, _pool_size(initial),
        weight.shape[1], call.kept, call.silu,
    )  # fmt: skip


def convolution(call: Convolution, division: Division, final: Tensor | None) -> Tensor:
    out = division.result_like(call.x_BSC)
    if out.numel() or final is not None:
        _run_convolution(call, division, out, final, None, None)
    return out


def convolution_gradients(
    call: Convolution, division: Division, dout: Tensor, dfinal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    x, weight, initial = call.x_BSC, call.weight_CW, call.initial_PLC
    (_, S, C), W = x.shape, weight.shape[1]
    dx, dinitial = division.result_like(x), None if initial is None else torch.empty_like(initial)
    count = division.sequences(x) if S or initial is not None else 0
    dsums, shares = (x.new_empty(s, dtype=torch.float32) for s in (x.shape, (count, W + 1, C)))
    if count:
        _run_convolution(call, division, dsums, None, dout.contiguous(), shares)
        _launch(
            convolving.input_gradient_kernel, x, division, ceil_div(C, convolving.BAND.value),
            dsums, weight, weight.stride(), contiguous(dfinal), _dense(division), dx, dinitial,
            S, C, W, call.kept,
        )  # fmt: skip
    totals = primitives.row_sum(shares.flatten(1).t()).view(W + 1, C)
    return dx, totals[:W].clone(), totals[W].clone(), dinitial
