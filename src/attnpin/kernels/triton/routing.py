"""Routing tokens to experts, and moving their rows there and back.

T tokens, C choices for each, X experts, R = T * C rows of N elements. All tensors are contiguous.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attnpin.kernels.triton.rows import fold, load_row


@triton.jit
def route_kernel(
    logits,
    weights,
    chosen,
    chances,
    X,
    C,
    NORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
):
    """Its sums are those of `softmax_kernel` and `row_sum_kernel`, over rows of one chunk."""
    token = tl.program_id(0).to(tl.int64)
    expert, choice = tl.arange(0, EXPERTS), tl.arange(0, CHOICES)
    values = load_row(logits + token * X, 1, expert, X, float("-inf"))
    powers = tl.exp(values - tl.max(values, 0))
    total = fold(powers)
    all_chances = tl.div_rn(powers, total)
    tl.store(chances + token * X + expert, all_chances, expert < X)
    # One NaN has made all of them NaN, which counts as a tie.
    left = tl.where(expert < X, tl.where(total == total, all_chances, 0.0), -1.0)
    picked, experts = tl.zeros((CHOICES,), tl.float32), tl.zeros((CHOICES,), tl.int32)
    for c in range(C):
        top = tl.max(left, 0)
        best = tl.min(tl.where(left == top, expert, EXPERTS), 0)
        picked = tl.where(choice == c, tl.where(total == total, top, total), picked)
        experts = tl.where(choice == c, best, experts)
        left = tl.where(expert == best, -1.0, left)
    if NORMALIZE:
        picked = tl.div_rn(picked, fold(picked))
    tl.store(weights + token * C + choice, picked.to(weights.dtype.element_ty), choice < C)
    tl.store(chosen + token * C + choice, experts.to(tl.int64), choice < C)


@triton.jit
def route_gradient_kernel(
    chances, chosen, grad, out, X, C, NORMALIZE: tl.constexpr, EXPERTS: tl.constexpr
):
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS)
    given, taken = tl.zeros((EXPERTS,), tl.float32), expert < 0
    for c in range(C):
        here = expert == tl.load(chosen + token * C + c)
        given = tl.where(here, tl.load(grad + token * C + c).to(tl.float32), given)
        taken |= here
    weights = load_row(chances + token * X, 1, expert, X, 0.0)
    if NORMALIZE:  # they are then a softmax of the chosen logits alone
        weights = tl.where(taken, weights, 0.0)
        weights = tl.div_rn(weights, fold(weights))
    result = weights * (given - fold(weights * given))
    tl.store(out + token * X + expert, result.to(out.dtype.element_ty), expert < X)


@triton.jit
def _groups(chosen, row, R, X):
    """Past the last row, a group after all others."""
    groups = tl.minimum(tl.maximum(tl.load(chosen + row, row < R, 0), 0), X)
    return tl.where(row < R, groups, X + 1)


@triton.jit
def sort_kernel(chosen, places, ends, R, X, CHUNK: tl.constexpr):
    """A program for each expert, and one for the choices past the last."""
    group, place = tl.program_id(0), 0
    for start in range(0, R, CHUNK):
        earlier = _groups(chosen, start + tl.arange(0, CHUNK), R, X) < group
        place += tl.sum(earlier.to(tl.int32), 0)
    for start in range(0, R, CHUNK):
        row = start + tl.arange(0, CHUNK)
        own = _groups(chosen, row, R, X) == group
        tl.store(places + row, (place + tl.cumsum(own.to(tl.int32), 0) - 1).to(tl.int64), own)
        place += tl.sum(own.to(tl.int32), 0)
    tl.store(ends + group, place, group < X)


@triton.jit
def _weighted(values, weights, choice):
    if weights is not None:
        values *= tl.load(weights + choice).to(tl.float32)
    return values


@triton.jit
def _term(rows, places, weights, choice, column, N):
    values = load_row(rows + tl.load(places + choice).to(tl.int64) * N, 1, column, N, 0.0)
    return _weighted(values, weights, choice)


@triton.jit
def combine_kernel(rows, places, weights, out, C, N, CHUNK: tl.constexpr):
    chunks = tl.cdiv(N, CHUNK)
    token = (tl.program_id(0) // chunks).to(tl.int64)
    column = tl.program_id(0) % chunks * CHUNK + tl.arange(0, CHUNK)
    total = _term(rows, places, weights, token * C, column, N)
    for c in range(1, C):
        total += _term(rows, places, weights, token * C + c, column, N)
    tl.store(out + token * N + column, total.to(out.dtype.element_ty), column < N)


@triton.jit
def spread_kernel(x, places, weights, others, out, dots, C, N, CHUNK: tl.constexpr):
    choice = tl.program_id(0).to(tl.int64)
    first = tl.load(places + choice).to(tl.int64) * N
    lanes = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, N, CHUNK):
        column = start + tl.arange(0, CHUNK)
        values = load_row(x + choice // C * N, 1, column, N, 0.0)
        result = _weighted(values, weights, choice)
        tl.store(out + first + column, result.to(out.dtype.element_ty), column < N)
        if others is not None:
            lanes = tl.fma(values, load_row(others + first, 1, column, N, 0.0), lanes)
    if others is not None:
        tl.store(dots + choice, fold(lanes).to(dots.dtype.element_ty))
