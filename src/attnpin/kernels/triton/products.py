"""Launch the matrix products."""

from typing import Any

from torch import Tensor

from attnpin.kernels.triton import matmul
from attnpin.kernels.triton.launch import as_constants, as_matrix, ceil_div, contiguous, launch
from attnpin.kernels.triton.tiles import ProductTile, product_tile


def _multiply(kernel: Any, programs: int, tile: ProductTile, *arguments: Any, **named: Any) -> None:
    options = {"TILE": as_constants(tile), "num_warps": tile.warps, "num_stages": tile.stages}
    launch(kernel, programs, arguments[0].device, *arguments, **named, **options)


def _batched(a_BMK: Tensor, b_BKN: Tensor, bias_N: Tensor | None, out: Tensor) -> Tensor:
    (batch, M, K), N = a_BMK.shape, b_BKN.shape[2]
    tile = product_tile(out.device, out.dtype, batch, M, N)
    # A lone matrix's batch stride would only make Triton compile the kernel again.
    strides = [(x.stride(0) if batch > 1 else 0, *x.stride()[1:]) for x in (a_BMK, b_BKN)]
    arguments = (a_BMK, b_BKN, contiguous(bias_N), out, *strides, M, N, K)
    programs = batch * tile.covering(M, N)
    _multiply(matmul.matmul_kernel, programs, tile, *arguments, WHOLE=tile.divides(K))
    return out


def linear(x: Tensor, weight_NK: Tensor, bias_N: Tensor | None) -> Tensor:
    out = x.new_empty(*x.shape[:-1], weight_NK.shape[0])
    return _batched(as_matrix(x)[None], weight_NK.T[None], bias_N, out)


def batched_matmul(a_BMK: Tensor, b_BKN: Tensor) -> Tensor:
    return _batched(a_BMK, b_BKN, None, a_BMK.new_empty(*a_BMK.shape[:2], b_BKN.shape[2]))


def _checked_ends(ends_X: Tensor, M: int) -> Tensor:
    ends_X = ends_X.contiguous()
    launch(matmul.check_ends_kernel, len(ends_X), ends_X.device, ends_X, M, debug=True, num_warps=1)
    return ends_X


def grouped_matmul(a_MK: Tensor, b_XKN: Tensor, ends_X: Tensor) -> Tensor:
    M, (X, K, N) = a_MK.shape[0], b_XKN.shape
    out = a_MK.new_zeros(M, N)
    tile = product_tile(out.device, out.dtype, X, ceil_div(M, max(X, 1)), N)
    programs = (M // tile.rows + X) * ceil_div(N, tile.columns) if X else 0
    tensors = (a_MK, b_XKN, _checked_ends(ends_X, M), out)
    arguments = (*tensors, a_MK.stride(), b_XKN.stride(), M, N, K, X)
    _multiply(matmul.grouped_matmul_kernel, programs, tile, *arguments, WHOLE=tile.divides(K))
    return out


def grouped_outer(a_MK: Tensor, b_MN: Tensor, ends_X: Tensor) -> Tensor:
    (M, K), N, X = a_MK.shape, b_MN.shape[1], len(ends_X)
    out = a_MK.new_empty(X, K, N)
    tile = product_tile(out.device, out.dtype, X, K, N)
    arguments = (a_MK, b_MN, _checked_ends(ends_X, M), out, a_MK.stride(), b_MN.stride(), M, N, K)
    _multiply(matmul.grouped_outer_kernel, X * tile.covering(K, N), tile, *arguments)
    return out
