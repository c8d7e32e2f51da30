"""`attnpin.kernels.recurrent.Scans` in chunks, on tensor cores. Its states are records.

C is the rows of a chunk. Nothing here waits for the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnpin.kernels.recurrent import CHUNK, Division, Scan, record_width
from attnpin.kernels.triton import launch as launching
from attnpin.kernels.triton.chunked import backward, forward
from attnpin.kernels.triton.chunked.plan import Plan, plan_kernel
from attnpin.kernels.triton.chunked.tiles import FACTORS, Form, Work
from attnpin.kernels.triton.launch import as_constants, ceil_div, contiguous, launch, power_of_two

_NARROWEST = 16  # of a product's sides
_SQUARE_TILES = {"num_warps": 4, "num_stages": 1}
_WIDE_TILES = {"num_warps": 8, "num_stages": 1}


class _Prepared(NamedTuple):
    plan: Plan
    work: Work
    form: Form
    shares: int  # programs among which a sequence's chunks are dealt out, for each head
    walkers: int  # programs that walk from chunk to chunk
    options: dict[str, int]  # of those


def _strided(records: Tensor | None) -> tuple[Tensor | None, tuple[int, ...] | None]:
    return records, None if records is None else records.stride()[:2]


def _walking(all_K: int, float32: bool, device: torch.device) -> tuple[int, dict[str, int]]:
    """A walker's share of V, and its options. Without `maxnreg`, ptxas may settle for 32."""
    if float32:
        return _NARROWEST, {"num_warps": 8, "num_stages": 1, "maxnreg": 255}
    # Hopper's own instruction takes 64 rows, and its left operand from registers.
    tile = _NARROWEST if all_K > 128 else 64 if launching.capability(device)[0] == 9 else 32
    return tile, {"num_warps": 4, "num_stages": 2, "maxnreg": 255}


def _prepare(call: Scan, division: Division) -> _Prepared:
    q, k, v, g, beta, _, initial = call[:7]
    (B, S, H, V), (G, K), N = v.shape, k.shape[2:], division.sequences(v)
    R, float32 = B * S + N * CHUNK, torch.float32 in (q.dtype, k.dtype, v.dtype)
    all_K, all_V = (max(power_of_two(size), _NARROWEST) for size in (K, V))
    tile, options = _walking(all_K, float32, v.device)
    tile = min(tile, all_V)
    form = as_constants(Form(K, V, all_K, tile, call.normalize, call.delta, float32))
    plan = Plan(*(g.new_empty(shape, dtype=torch.int32) for shape in (R, (R, 3), (N, 5))))
    launch(
        plan_kernel, N, v.device, Division(*map(contiguous, division)), *_strided(initial), plan,
        S, 0 if initial is None else len(initial), form, debug=True,
    )  # fmt: skip
    work = Work(
        q.new_empty(R, G, K),
        k.new_empty(R, G, K),
        v.new_empty(R, H, V),
        g.new_empty(R, H, CHUNK),
        g.new_empty(R, H, CHUNK) if call.delta else None,
        g.new_empty(R, H, FACTORS.value),
    )
    inputs, shares = (q, k, v, g, beta.unsqueeze(-1)), max(ceil_div(B * S, max(N, 1) * CHUNK), 1)
    launch(
        forward.prepare_kernel, N * shares * H, v.device, inputs, tuple(x.stride() for x in inputs),
        *_strided(initial), plan, work, call.scale, max(S, 1), H, G, shares, form,
        **_SQUARE_TILES,
    )  # fmt: skip
    return _Prepared(plan, work, form, shares, N * H * ceil_div(V, tile), options)


def scan(call: Scan, division: Division, final: Tensor | None) -> Tensor:
    out, initial = division.result_like(call.v_BSHV), call.initial_PHKV
    plan, work, form, _, walkers, options = _prepare(call, division)
    launch(
        forward.walk_kernel, walkers, out.device, plan, work, contiguous(call.skip_H),
        *_strided(initial), out, *_strided(final), None, None, out.shape[2], call.k_BSGK.shape[2],
        final is not None and final is initial, form, **options,
    )  # fmt: skip
    return out


def scan_gradients(
    call: Scan, division: Division, dout: Tensor, dfinal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    g, initial, device = call.g_BSHK, call.initial_PHKV, dout.device
    (B, S, H, V), (G, K), N = dout.shape, call.k_BSGK.shape[2:], division.sequences(dout)
    plan, work, form, shares, walkers, options = _prepare(call, division)
    R, width = len(plan.tokens_R), record_width(K, V)
    states, squares = (R // CHUNK + N, H, V, K), (R, H, CHUNK)
    shapes = [(R, H, V)] * 2 + [states] * 2 + [squares] * 2 + [(R, H)] * 3
    back = backward.Back(*map(g.new_empty, shapes))
    launch(
        forward.walk_kernel, walkers, device, plan, work, None, *_strided(initial), None, None,
        None, back.updates_RHV, back.states, H, G, False, form, **options,
    )  # fmt: skip
    dout, dfinal = dout.contiguous(), contiguous(dfinal)
    dinitial = None if initial is None else initial.new_zeros(initial.shape)
    launch(
        backward.walk_back_kernel, walkers, device, plan, work, back, dout, dfinal, dinitial, H, G,
        width, form, **options,
    )  # fmt: skip
    for_each_head = g.new_empty(()).expand(B, S, G, H // G, K)
    like = (for_each_head, for_each_head, call.v_BSHV, g, call.beta_BSH)
    dq, dk, dv, dg, dbeta = map(division.result_like, like)
    common = ((dinitial, dfinal), call.scale, H, G, shares, width, form)
    launch(
        backward.pairs_kernel, N * shares * H, device, plan, work, back, contiguous(call.skip_H),
        dout, dv, *common, **_SQUARE_TILES,
    )  # fmt: skip
    launch(
        backward.keys_kernel, N * shares * H, device, plan, work, back, dout, dq, dk, dg, dbeta,
        *common, **_WIDE_TILES,
    )  # fmt: skip
    return dq, dk, dv, dg, dbeta, dinitial
