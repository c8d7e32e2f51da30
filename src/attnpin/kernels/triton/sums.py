"""Gradients added as integers, which have no order. `Primitives.add_products` has the contract."""

# mypy: disable-error-code="no-untyped-def, attr-defined"

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnpin.kernels.primitives import LIMIT, RUN, STEP
from attnpin.kernels.triton.arithmetic import dot
from attnpin.kernels.triton.groups import group_rows
from attnpin.kernels.triton.launch import as_constants, capability, ceil_div, contiguous, launch
from attnpin.kernels.triton.product_tiles import ProductTile

_STEPS_IN_ONE, _MOST = tl.constexpr(1 / STEP), tl.constexpr(LIMIT / STEP)
_MOST_STEPS = tl.constexpr(int(LIMIT / STEP))
_WHOLE = tl.constexpr(2.0**23)  # from here on, a float32 has no fraction
# Each entry takes three registers: its run's float, and its integer.
_HALF_TILE, _FLOAT_TILE = ProductTile(128, 64, 64, 8, 3), ProductTile(64, 64, 16, 8, 3)
_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(128)


@triton.jit
def _on_grid(x, most):
    """The nearest number of steps, with ties to even, and whether that is `most` or more."""
    size = tl.abs(x) * _STEPS_IN_ONE
    fits = size < most
    size = tl.where(fits, tl.where(size < _WHOLE, (size + _WHOLE) - _WHOLE, size), 0.0)
    return tl.where(x < 0, -size, size).to(tl.int64), ~fits


@triton.jit
def _is_outside(sums):
    return (sums >= _MOST_STEPS) | (sums < -_MOST_STEPS)


@triton.jit
def _report(spoiled, flags):
    tl.store(spoiled, 1, tl.max(flags.to(tl.int32)) > 0)


@triton.jit(do_not_specialize=["R"])
def add_products_kernel(
    sums, spoiled, a, b, places_R, stops_R, ends_X, a_step, b_step, R, M, N, TILE: tl.constexpr
):
    """A tile of sums stays in registers while its group's runs pass."""
    down, across = tl.cdiv(M, TILE.rows), tl.cdiv(N, TILE.columns)
    group, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    start, end = group_rows(ends_X, group, R)
    if start >= end:
        return
    rows = tile // across * TILE.rows + tl.arange(0, TILE.rows)
    columns = tile % across * TILE.columns + tl.arange(0, TILE.columns)
    steps_MN = tl.zeros((TILE.rows, TILE.columns), tl.int64)
    unfit_MN = tl.zeros((TILE.rows, TILE.columns), tl.int1)
    while start < end:
        stop = tl.minimum(tl.load(stops_R + start), end)
        # A tensor core adds blocks of terms. They start where they would if the run had all its
        # tokens, of which the head may be given only the last.
        first = start - (tl.load(places_R + start) % TILE.depth).to(tl.int32)
        total_MN = tl.zeros((TILE.rows, TILE.columns), tl.float32)
        for done in range(0, tl.maximum(stop - first, 1), TILE.depth):
            terms = (first + done + tl.arange(0, TILE.depth)).to(tl.int64)
            held = (terms >= start) & (terms < stop)
            a_valid, b_valid = (rows < M)[:, None], (columns < N)[None, :]
            a_MK = tl.load(
                a + terms[None, :] * a_step + rows[:, None], a_valid & held[None, :], 0.0
            )
            b_KN = tl.load(
                b + terms[:, None] * b_step + columns[None, :], b_valid & held[:, None], 0.0
            )
            total_MN = dot(a_MK, b_KN, total_MN)
        run_MN, is_unfit_MN = _on_grid(total_MN, _MOST)
        steps_MN += run_MN
        unfit_MN |= is_unfit_MN | _is_outside(steps_MN)
        start = stop
    valid_MN = (rows < M)[:, None] & (columns < N)[None, :]
    pointers = sums + (group.to(tl.int64) * M + rows[:, None]) * N + columns[None, :]
    steps_MN += tl.load(pointers, valid_MN, 0)
    tl.store(pointers, steps_MN, valid_MN)
    _report(spoiled, valid_MN & (unfit_MN | _is_outside(steps_MN)))


@triton.jit(do_not_specialize=["R"])
def add_rows_kernel(sums, spoiled, terms, factors, targets_R, R, N, X):
    across = tl.cdiv(N, _COLUMNS)
    rows = (tl.program_id(0) // across * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)
    columns = tl.program_id(0) % across * _COLUMNS + tl.arange(0, _COLUMNS)
    valid_RN = (rows < R)[:, None] & (columns < N)[None, :]
    places_RN = rows[:, None] * N + columns[None, :]
    terms_RN = tl.load(terms + places_RN, valid_RN, 0.0).to(tl.float32)
    if factors is not None:
        terms_RN *= tl.load(factors + places_RN, valid_RN, 0.0).to(tl.float32)
    if targets_R is None:
        # So small that the tile's own sum can't wrap round.
        steps_RN, unfit_RN = _on_grid(terms_RN, _MOST / _ROWS)
        steps, pointers = tl.sum(steps_RN, 0)[None, :], sums + columns[None, :]
        valid = (columns < N)[None, :]
    else:
        steps, unfit_RN = _on_grid(terms_RN, _MOST)
        targets = tl.load(targets_R + rows, rows < R, 0).to(tl.int64)[:, None]
        pointers, valid = sums + targets * N + columns[None, :], valid_RN & (targets >= 0)
        valid &= targets < X
        unfit_RN |= valid != valid_RN
    before = tl.atomic_add(pointers, steps, valid, sem="relaxed")
    _report(spoiled, unfit_RN | (valid & _is_outside(before + steps)))


def new_sums(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_zeros(shape, dtype=torch.long)


def add_products(
    sums_XMN: Tensor, spoiled: Tensor, a_RM: Tensor, b_RN: Tensor, places_R: Tensor, ends_X: Tensor
) -> None:
    (X, M, N), R, runs_R = sums_XMN.shape, len(a_RM), places_R // RUN
    if R == 0:
        return
    counted_R = (runs_R.diff(prepend=runs_R[:1]) != 0).cumsum(0)
    stops_R = torch.searchsorted(counted_R, counted_R, right=True, out_int32=True)
    a_RM, b_RN = (x if x.stride(1) == 1 else x.contiguous() for x in (a_RM, b_RN))
    tile = _FLOAT_TILE if a_RM.dtype == torch.float32 else _HALF_TILE
    if capability(a_RM.device) >= (12, 0):  # where 128 rows would spill
        tile = tile._replace(rows=64)
    tensors = (sums_XMN, spoiled, a_RM, b_RN, places_R.contiguous(), stops_R, ends_X.contiguous())
    arguments = (*tensors, a_RM.stride(0), b_RN.stride(0), R, M, N, as_constants(tile))
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    launch(add_products_kernel, X * tile.covering(M, N), a_RM.device, *arguments, **options)


def add_rows(
    sums_XN: Tensor,
    spoiled: Tensor,
    terms_RN: Tensor,
    factors_RN: Tensor | None,
    targets_R: Tensor | None,
) -> None:
    (R, N), given = terms_RN.shape, map(contiguous, (terms_RN, factors_RN, targets_R))
    programs = ceil_div(R, _ROWS.value) * ceil_div(N, _COLUMNS.value)
    launch(add_rows_kernel, programs, sums_XN.device, sums_XN, spoiled, *given, R, N, len(sums_XN))
