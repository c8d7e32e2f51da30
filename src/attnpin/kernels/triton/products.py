"""Launch the matrix products. A tile is chosen at each call, so `torch.compile` freezes none."""

import math
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attnpin.kernels.primitives import Activation
from attnpin.kernels.triton import groups, launch, matmul
from attnpin.kernels.triton.launch import as_constants, as_matrix, ceil_div, contiguous
from attnpin.kernels.triton.product_tiles import Product, ProductTile, product_tile

# Bytes, of a described tensor's start and of its rows.
_ALIGNMENT = 16
# In a tile of a gated product, which must keep two such in its registers.
_MOST_JOINT_SUMS = 64 * 128


def _multiply(
    kernel: Any, tiles: int, tile: ProductTile, out: Tensor, *arguments: Any, **named: Any
) -> None:
    options = {"TILE": as_constants(tile), "num_warps": tile.warps, "num_stages": tile.stages}
    launch.launch(kernel, tiles, out.device, *arguments, **named, **options)


def _in_turns(kernel: Any, tiles: int, tile: ProductTile, out: Tensor, *rest: Any) -> None:
    launch.bind_context(out.device)
    _multiply(kernel, min(tiles, launch.gpu(out.device).processors), tile, out, *rest)


def _is_describable(x: Tensor) -> bool:
    """Only without gaps: some drivers describe a small tensor that has them wrongly."""
    misaligned = (x.data_ptr() | x.shape[-1] * x.element_size()) % _ALIGNMENT
    return x.is_contiguous() and x.numel() > 0 and not misaligned


def _described(x: Tensor, *block: int) -> TensorDescriptor:
    """The kernel gets it by value, so it needs no allocator, and a CUDA graph keeps it."""
    shape = list(x.shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(x.ndim)]
    return TensorDescriptor(x, shape, strides, list(block))


def _descriptors(a_MK: Tensor, b_XKN: Tensor, b_NK: bool, tile: ProductTile) -> tuple[Any, ...]:
    """Of both operands, or of neither. Pointers reach any operand, and give the same bits."""
    b = b_XKN.mT if b_NK else b_XKN
    if not (_is_describable(a_MK) and _is_describable(b)):
        return ()
    block = (tile.columns, tile.depth) if b_NK else (tile.depth, tile.columns)
    return _described(a_MK, tile.rows, tile.depth), _described(b, 1, *block)


def _batched(
    a_BMK: Tensor, b_BKN: Tensor, bias_N: Tensor | None, out: Tensor, tile: ProductTile
) -> Tensor:
    (batch, M, K), N = a_BMK.shape, b_BKN.shape[2]
    # A lone matrix's batch stride would only make Triton compile the kernel again.
    strides = [(x.stride(0) if batch > 1 else 0, *x.stride()[1:]) for x in (a_BMK, b_BKN)]
    arguments = (a_BMK, b_BKN, bias_N, out, *strides, M, N, K)
    tiles = batch * tile.covering(M, N)
    _multiply(matmul.matmul_kernel, tiles, tile, out, *arguments, WHOLE=tile.divides(K))
    return out


def linear(x: Tensor, weight_NK: Tensor, bias_N: Tensor | None) -> Tensor:
    x_MK, b_XKN, bias_N = as_matrix(x), weight_NK.T[None], contiguous(bias_N)
    M, (N, K), b_NK = x_MK.shape[0], weight_NK.shape, weight_NK.stride(1) == 1
    out = x.new_empty(*x.shape[:-1], N)
    tile = product_tile(out.device, Product("linear", out.dtype, 1, M, K, N, b_NK))
    operands = tile.persistent and _is_describable(out) and _descriptors(x_MK, b_XKN, b_NK, tile)
    if not operands:
        return _batched(x_MK[None], b_XKN, bias_N, out, tile)
    result = _described(out.view(M, N), tile.rows, tile.columns)
    arguments = (*operands, bias_N, result, M, N, K, b_NK)
    _in_turns(matmul.persistent_matmul_kernel, tile.covering(M, N), tile, out, *arguments)
    return out


def _joint_tile(x: Tensor, weights: list[Tensor], biases: list[Any]) -> ProductTile | None:
    """That of the widest product. None if it is so large that the products are best run apart."""
    K, N = x.shape[-1], max(map(len, weights))
    tile = product_tile(x.device, Product("linear", x.dtype, 1, x.numel() // K, K, N, True))
    is_plain = all(y is None or y.is_contiguous() for y in (x, *weights, *biases))
    return tile if is_plain and tile.rows * tile.columns <= _MOST_JOINT_SUMS else None


def linears(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> list[Tensor]:
    if (tile := _joint_tile(x, weights, biases)) is None:
        return [linear(x, *each) for each in zip(weights, biases, strict=True)]
    (M, K), widths = as_matrix(x).shape, tuple(map(len, weights))
    outs = [x.new_empty(*x.shape[:-1], N) for N in widths]
    tiles = sum(tile.covering(M, N) for N in widths)
    arguments = (x, tuple(weights), tuple(biases), tuple(outs), widths, M, K)
    _multiply(matmul.linears_kernel, tiles, tile, x, *arguments, WHOLE=tile.divides(K))
    return outs


def gated_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], kind: Activation
) -> Tensor | None:
    """None if the products are best run apart."""
    if (tile := _joint_tile(x, weights, biases)) is None:
        return None
    (M, K), N = as_matrix(x).shape, len(weights[0])
    out = x.new_empty(*x.shape[:-1], N)
    arguments = (x, tuple(weights), tuple(biases), out, M, N, K, kind)
    # Two products' addresses would overflow the registers of a thread that loads this much.
    if not tile.swapped and (tile.rows + tile.columns) * tile.depth >= 96 * 32 * tile.warps:
        tile = tile._replace(warps=2 * tile.warps)
    named = {"WHOLE": tile.divides(K), "maxnreg": 255}
    _multiply(matmul.gated_linear_kernel, tile.covering(M, N), tile, x, *arguments, **named)
    return out


def batched_matmul(a_BMK: Tensor, b_BKN: Tensor) -> Tensor:
    (batch, M, K), N = a_BMK.shape, b_BKN.shape[2]
    out = a_BMK.new_empty(batch, M, N)
    tile = product_tile(out.device, Product("batched", out.dtype, batch, M, K, N))
    return _batched(a_BMK, b_BKN, None, out, tile)


def _plan(ends_X: Tensor, out_MN: Tensor, tile: ProductTile) -> tuple[Tensor, int]:
    """The plan, and the most row tiles that it can hold. Zeroes the rows that no group has."""
    (M, N), X, device = out_MN.shape, ends_X.shape[0], out_MN.device
    room = min(M // tile.rows + X, M)
    plan = ends_X.new_empty(1 + room * groups.PLAN_FIELDS.value, dtype=torch.int32)
    programs = max(X, min(M, 4 * launch.gpu(device).processors))
    arguments = (ends_X.contiguous(), plan, out_MN, M, N, X, room, tile.rows)
    launch.launch(groups.plan_groups_kernel, programs, device, *arguments, debug=True)
    return plan, room


def grouped_matmul(a_MK: Tensor, b_XKN: Tensor, ends_X: Tensor) -> Tensor:
    M, (X, K, N), b_NK = a_MK.shape[0], b_XKN.shape, b_XKN.stride(1) == 1
    if not X:
        return a_MK.new_zeros(M, N)
    out = a_MK.new_empty(M, N)
    tile = product_tile(out.device, Product("grouped", out.dtype, X, M, K, N, b_NK))
    plan, row_tiles = _plan(ends_X, out, tile)
    tiles = row_tiles * ceil_div(N, tile.columns)
    if operands := tile.persistent and _descriptors(a_MK, b_XKN, b_NK, tile):
        arguments = (*operands, plan, out, N, K, b_NK)
        _in_turns(matmul.persistent_grouped_kernel, tiles, tile, out, *arguments)
    else:
        arguments = (a_MK, b_XKN, plan, out, a_MK.stride(), b_XKN.stride(), N, K)
        _multiply(matmul.grouped_matmul_kernel, tiles, tile, out, *arguments, WHOLE=tile.divides(K))
    return out


def grouped_outer(a_MK: Tensor, b_MN: Tensor, ends_X: Tensor) -> Tensor:
    """Never by descriptors, which would add the next group's rows into the sums."""
    (M, K), N, X, ends_X = a_MK.shape, b_MN.shape[1], len(ends_X), ends_X.contiguous()
    out = a_MK.new_empty(X, K, N)
    tile = product_tile(out.device, Product("outer", out.dtype, X, M, K, N))
    launch.launch(groups.check_ends_kernel, X, out.device, ends_X, M, debug=True, num_warps=1)
    arguments = (a_MK, b_MN, ends_X, out, a_MK.stride(), b_MN.stride(), M, N, K)
    _multiply(matmul.grouped_outer_kernel, X * tile.covering(K, N), tile, out, *arguments)
    return out
