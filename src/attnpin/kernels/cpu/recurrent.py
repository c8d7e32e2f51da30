"""`attnpin.kernels.recurrent.Recurrences` for the CPU."""

from collections.abc import Iterable

import torch
from torch import Tensor, get_num_threads

from attnpin.kernels.cpu.core import View, kernels, view, with_contiguous_rows
from attnpin.kernels.recurrent import Convolution, Division, Scan

# The backward pass shares out at least this many tasks for a sequence, if it has as many heads.
# The number sets the order of a sum, so it can't follow the number of threads.
_FEWEST_PARTS = 16


def _views(tensors: Iterable[Tensor | None]) -> tuple[View | None, ...]:
    return tuple(map(view, tensors))


def _rows(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else with_contiguous_rows(x) for x in tensors]


def scan(call: Scan, division: Division, final: Tensor | None) -> Tensor:
    inputs, out = [*_rows(*call[:4]), *call[4:7]], division.result_like(call.v_BSHV)
    kernels().scan(
        get_num_threads(), _views(inputs), _views(division), *call[7:], view(out), view(final)
    )
    return out


def scan_gradients(
    call: Scan, division: Division, dout: Tensor, dfinal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    batch, length, groups, rows = call.k_BSGK.shape
    sharing = call.v_BSHV.shape[2] // groups
    enough = (n for n in range(1, sharing) if sharing % n == 0 and n * groups >= _FEWEST_PARTS)
    parts = next(enough, sharing)
    like = call.beta_BSH.new_empty(()).expand(batch, length, groups, parts, rows)
    dq, dk, dv, dg, dbeta = (division.result_like(x) for x in (like, like, *call[2:5]))
    initial = call.initial_PHKV
    dinitial = None if initial is None else initial.new_empty(initial.shape)
    inputs, given = [*_rows(*call[:4]), *call[4:7]], _rows(dout, dfinal)
    gradients = _views((*given, dq.flatten(2, 3), dk.flatten(2, 3), dv, dg, dbeta, dinitial))
    kernels().scan_backward(
        get_num_threads(), _views(inputs), _views(division), *call[7:], gradients
    )
    return dq, dk, dv, dg, dbeta, dinitial


def _convolution_inputs(call: Convolution) -> list[Tensor | None]:
    bias_C = None if call.bias_C is None else call.bias_C.float()
    return [*_rows(call.x_BSC, call.weight_CW.t().float(), bias_C), call.initial_PLC]


def convolution(call: Convolution, division: Division, final: Tensor | None) -> Tensor:
    inputs, out = _convolution_inputs(call), division.result_like(call.x_BSC)
    kernels().convolution(
        get_num_threads(), _views(inputs), _views(division), *call[4:], view(out), view(final)
    )
    return out


def convolution_gradients(
    call: Convolution, division: Division, dout: Tensor, dfinal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    dx, initial = division.result_like(call.x_BSC), call.initial_PLC
    dweight_WC = dx.new_empty(call.weight_CW.shape[::-1], dtype=torch.float32)
    dbias_C = dweight_WC.new_empty(dx.shape[2])
    dinitial = None if initial is None else initial.new_empty(initial.shape)
    inputs, given = _convolution_inputs(call), _rows(dout, dfinal)
    gradients = _views((*given, dx, dweight_WC, dbias_C, dinitial))
    kernels().convolution_backward(
        get_num_threads(), _views(inputs), _views(division), *call[4:], gradients
    )
    return dx, dweight_WC, dbias_C, dinitial
