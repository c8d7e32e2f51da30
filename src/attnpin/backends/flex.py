"""FlexAttention, with one mask function for every layout and window."""

import importlib
import os
import shutil
import sys

import torch
from torch import Tensor
from torch.nn import functional

from attnpin.backends.adapting.adapter import Adapter, Result
from attnpin.backends.adapting.biases import attend_centred
from attnpin.backends.adapting.blocks import SINK, block_lists
from attnpin.backends.adapting.fused_flex import INVARIANT_TILE, Settings, Tensors, run_fused
from attnpin.backends.adapting.masked import without_padding_values
from attnpin.backends.adapting.spans import ABSENT, Spans, as_rows, from_rows, padded_to, spans_of
from attnpin.backends.adapting.tables import tabulate
from attnpin.backends.adapting.tensors import round_up, with_widths, without_pages
from attnpin.backends.base import Installation
from attnpin.backends.limits import (
    FLOATS,
    IF_DETERMINISTIC,
    IF_INVARIANT,
    OFF,
    ON_CPU,
    ON_GPU,
    AtLeast,
    Limit,
    OneOf,
    widths,
)
from attnpin.records.call import Call
from attnpin.records.request import Request

_NARROWEST = 16  # that Triton multiplies
# For heads under 24, torch 2.13's AVX2 kernel writes 16 scores when a tile has only 8 keys left,
# overrunning the row.
_NARROWEST_HEAD_ON_CPU = 32


class Flex(Adapter):
    name = "flex"
    summary = "torch's FlexAttention, compiled on first use"
    invariance = "probed"
    run_on = ("cpu",)
    limits = (
        Limit("device.type", OneOf("cpu", "cuda"), "the adapter knows no others"),
        Limit("dtype", FLOATS, "it has no other kernels"),
        Limit("device.capability", AtLeast((8, 0)), "Triton needs Ampere or later"),
        *widths(256, "wider tiles overflow shared memory", ON_GPU),
        Limit("dropout", OFF, "the kernel has none"),
        Limit("training", OFF, "torch has no backward for it there", ON_CPU),
        Limit("lse", OFF, "that kernel returns none", ON_CPU),
        Limit("bias_gradient", OFF, "it is summed by atomic adds", IF_DETERMINISTIC),
        Limit("alibi_gradient", OFF, "it is summed by atomic adds", IF_DETERMINISTIC),
        Limit("invariant", OFF, "that kernel sizes its tiles by length", ON_CPU),
        Limit("window", OFF, "a sliding cache moves where its key tiles start", IF_INVARIANT),
        Limit("mask", OFF, "keys are moved to the start of a tile", IF_INVARIANT),
        Limit("bias", OFF, "keys are moved to the start of a tile", IF_INVARIANT),
    )

    def installation(self) -> Installation:
        version = str(torch.__version__)
        on_gpu = torch.cuda.is_available()
        try:
            importlib.import_module("triton")
        except Exception as error:
            # On a CPU torch's compiler does without Triton, but survives only an ImportError.
            if on_gpu or not isinstance(error, ImportError):
                problem = f"torch's compiler imports Triton, which raised {error!r}"
                return Installation(version, problem, "pip install --force-reinstall triton")
        if on_gpu:
            return Installation(version)
        if sys.platform == "darwin" or "AVX" not in torch.backends.cpu.get_cpu_capability():
            problem = "on a CPU, torch compiles it only for AVX2 or AVX-512, and not on macOS"
            return Installation(version, problem, "choose native")
        if not shutil.which(os.environ.get("CXX", "cl" if sys.platform == "win32" else "g++")):
            return Installation(version, "it needs a C++ compiler", "install g++, or set CXX")
        return Installation(version)

    def takes_sinks(self, request: Request) -> bool:
        """Without an lse to build them from, they become one more key."""
        return request.device.type == "cpu"

    def attend(self, call: Call, request: Request) -> Result:
        if request.device.type == "cpu":  # which has no backward, and no lse
            return self._fused(call, request)
        return attend_centred(self._fused, call, request)

    def _fused(self, call: Call, request: Request) -> Result:
        unpaged = without_pages(call)
        rows, spans = as_rows(unpaged), spans_of(unpaged)
        if call.layout != "dense":
            rows = without_padding_values(rows, spans)
        if request.invariant and call.layout != "dense":
            rows, spans = _tile_aligned(unpaged, rows, spans)
        if call.sinks is not None:
            rows, spans = _with_sink_key(rows, spans)
        autotune = request.autotune and not request.deterministic
        out_BHQE, lse = run_fused(
            _tensors(with_widths(rows, *_kernel_widths(request)), spans, request),
            Settings(call.scale, call.softcap, call.return_lse, autotune, request.invariant),
            request.deterministic,
        )
        return from_rows(call, (out_BHQE.transpose(1, 2), lse))


def _kernel_widths(request: Request) -> tuple[int, int]:
    head_dim = round_up(request.head_dim, _NARROWEST)
    if request.device.type == "cpu":
        head_dim = max(head_dim, _NARROWEST_HEAD_ON_CPU)
    return head_dim, round_up(request.value_dim, _NARROWEST)


def _tensors(rows: Call, spans: Spans, request: Request) -> Tensors:
    # Whether a block is full depends on its neighbours, and full blocks are summed last.
    skip_mask = rows.mask is None and not request.invariant
    tensors = block_lists(spans, rows.q.shape[0], skip_mask, request.training)
    for name, x in {"q": rows.q, "k": rows.k, "v": rows.v}.items():
        tensors[name] = (x if request.training else x.detach()).transpose(1, 2).contiguous()
    tables = {
        "key_position": spans.key_position_BK.int(),
        "first": spans.first_BQ.int(),
        "last": spans.last_BQ.int(),
        "query_position": None if spans.slopes_BHQ is None else spans.query_position_BQ.int(),
        "slopes": spans.slopes_BHQ,
        "sinks": None if rows.sinks is None else rows.sinks.float(),
        "mask": rows.mask,
        "bias": rows.bias,
    }
    for name, table in tables.items():
        if table is not None:
            tensors.update(tabulate(name, table, flat=request.device.type == "cpu"))
    return tensors


def _with_sink_key(rows: Call, spans: Spans) -> tuple[Call, Spans]:
    """Append a key whose value is zero. The score function gives it the sink as its score."""
    keys = rows.k.shape[1] + 1
    k, v = (functional.pad(x, (0, 0, 0, 0, 0, 1)) for x in (rows.k, rows.v))
    mask, bias = (
        x if x is None or x.shape[3] == 1 else padded_to(x, keys, 0) for x in (rows.mask, rows.bias)
    )
    return (
        rows._replace(k=k, v=v, mask=mask, bias=bias),
        spans._replace(key_position_BK=padded_to(spans.key_position_BK, keys, SINK)),
    )


def _tile_aligned(call: Call, rows: Call, spans: Spans) -> tuple[Call, Spans]:
    """Move the keys so that each sequence starts a tile and has no holes.

    The running softmax rounds at every tile, so a token keeps its bits only if its keys fall into
    the same tiles whatever the padding or packing. A tile that it doesn't see changes nothing.
    """
    position_BK = spans.key_position_BK
    slot_BK, slots = position_BK, position_BK.shape[1]
    if call.cu_seqlens_q is not None:
        start_B = _sequence_starts(call)
        tiles_B = (start_B.diff() + INVARIANT_TILE - 1) // INVARIANT_TILE
        moved_B = functional.pad(tiles_B.cumsum(0), (1, 0)) * INVARIANT_TILE - start_B
        sequence_BK = torch.searchsorted(start_B, position_BK, right=True) - 1
        slot_BK = position_BK + moved_B[sequence_BK]
        slots += start_B.shape[0] * INVARIANT_TILE
    # Absent keys, all zeros by now, land together in one more slot.
    slot_BK = torch.where(position_BK == ABSENT, slots, slot_BK)
    row_B1 = torch.arange(slot_BK.shape[0], device=slot_BK.device)[:, None]

    def moved(x: Tensor, filler: int) -> Tensor:
        return x.new_full((x.shape[0], slots + 1, *x.shape[2:]), filler).index_put(
            (row_B1, slot_BK), x
        )

    return (
        rows._replace(k=moved(rows.k, 0), v=moved(rows.v, 0)),
        spans._replace(key_position_BK=moved(position_BK, ABSENT)),
    )


def _sequence_starts(call: Call) -> Tensor:
    """The first key position of each packed sequence, and the end of the last."""
    if call.cu_seqlens_k is not None:
        return call.cu_seqlens_k.long().contiguous()
    return torch.arange(call.k.shape[0] + 1, device=call.k.device) * call.k.shape[1]
