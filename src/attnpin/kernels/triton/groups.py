"""Which rows belong to which expert, worked out on the device.

A plan is int32: the number of row tiles, then each one's group, first row and group's end.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

PLAN_FIELDS = tl.constexpr(3)
# Groups, tiles or zeros that a program takes in one step.
_STEP = tl.constexpr(256)


@triton.jit
def group_rows(ends_X, group, M):
    """Clamped, so that bad ends read nothing out of bounds."""
    start = tl.minimum(tl.maximum(tl.load(ends_X + group - 1, group > 0, 0), 0), M)
    end = tl.minimum(tl.maximum(tl.load(ends_X + group), start), M)
    return start.to(tl.int32), end.to(tl.int32)


@triton.jit
def planned_count(plan):
    return tl.load(plan)


@triton.jit
def planned_tile(plan, tile):
    entry = plan + 1 + tile * PLAN_FIELDS
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _check(ends_X, group, M):
    start, end = tl.load(ends_X + group - 1, group > 0, 0), tl.load(ends_X + group)
    tl.device_assert(
        (start <= end) & (end <= M), "attnpin: ends must never decrease, nor pass the last row"
    )


@triton.jit(do_not_specialize=["M"])
def check_ends_kernel(ends_X, M):
    _check(ends_X, tl.program_id(0), M)


@triton.jit
def _tiles_before(ends_X, group, M, ROWS: tl.constexpr):
    count = tl.zeros((_STEP,), tl.int64)
    for first in range(0, group, _STEP):
        earlier = first + tl.arange(0, _STEP)
        start, end = group_rows(ends_X, tl.minimum(earlier, group), M)
        count += tl.where(earlier < group, tl.cdiv(end - start, ROWS), 0)
    return tl.sum(count)


@triton.jit
def _plan_group(plan, ends_X, group, M, X, room, ROWS: tl.constexpr):
    start, end = group_rows(ends_X, group, M)
    first = _tiles_before(ends_X, group, M, ROWS)
    # Only bad ends ask for more tiles than there is room for.
    beyond = tl.minimum(first + tl.cdiv(end - start, ROWS), room)
    for step in range(first, beyond, _STEP):
        tile = step + tl.arange(0, _STEP)
        entry = plan + 1 + tile * PLAN_FIELDS
        tl.store(entry, group, tile < beyond)
        tl.store(entry + 1, (start + (tile - first) * ROWS).to(tl.int32), tile < beyond)
        tl.store(entry + 2, end, tile < beyond)
    tl.store(plan, beyond.to(tl.int32), group == X - 1)


@triton.jit(do_not_specialize=["M", "X", "room"])
def plan_groups_kernel(ends_X, plan, out, M, N, X, room, ROWS: tl.constexpr):
    """Program x checks and plans group x. All of them zero the rows of `out` that no group has."""
    program = tl.program_id(0)
    if program < X:
        _check(ends_X, program, M)
        _plan_group(plan, ends_X, program, M, X, room, ROWS)
    used = tl.minimum(tl.maximum(tl.load(ends_X + X - 1), 0), M).to(tl.int64)
    for row in range(used + program, M, tl.num_programs(0)):
        for first in range(0, N, 4 * _STEP):
            column = first + tl.arange(0, 4 * _STEP)
            tl.store(out + row * N + column, 0.0, column < N)
