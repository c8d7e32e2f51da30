"""RMS norm and layer norm, and their gradients. Rows are summed as in `rows`."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attnpin.kernels.triton.arithmetic import rounded, sum_rows
from attnpin.kernels.triton.rows import fold, load_row


@triton.jit
def _input(x, strides, addend, total, column, N):
    """With an `addend`, which is contiguous, the sum as `total` holds it."""
    row = tl.program_id(0).to(tl.int64)
    values = load_row(x + row * strides[0], strides[1], column, N, 0.0)
    if addend is not None:
        values = rounded(values + load_row(addend + row * N, 1, column, N, 0.0), total)
    return values


@triton.jit
def norm_kernel(
    x,
    addend,
    total,
    weight,
    bias,
    out,
    strides,
    N,
    eps,
    weight_offset,
    CENTER: tl.constexpr,
    CHUNK: tl.constexpr,
):
    count = tl.cast(N, tl.float32)
    mean = 0.0
    if CENTER:
        lanes = tl.zeros((CHUNK,), tl.float32)
        for start in range(0, N, CHUNK):
            lanes += _input(x, strides, addend, total, start + tl.arange(0, CHUNK), N)
        mean = tl.div_rn(fold(lanes), count)
    lanes = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, N, CHUNK):
        column = start + tl.arange(0, CHUNK)
        values = tl.where(column < N, _input(x, strides, addend, total, column, N) - mean, 0.0)
        lanes = tl.fma(values, values, lanes)
    scale = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(fold(lanes), count) + eps))
    first = tl.program_id(0).to(tl.int64) * N
    for start in range(0, N, CHUNK):
        column = start + tl.arange(0, CHUNK)
        values = _input(x, strides, addend, total, column, N)
        if addend is not None:
            tl.store(total + first + column, values.to(total.dtype.element_ty), column < N)
        values = (values - mean) * scale
        if weight is not None:
            values *= load_row(weight, 1, column, N, 0.0) + weight_offset
        if bias is not None:
            values += load_row(bias, 1, column, N, 0.0)
        tl.store(out + first + column, values.to(out.dtype.element_ty), column < N)


@triton.jit
def _place(start, R, N, ROWS: tl.constexpr, CHUNK: tl.constexpr):
    """This program's tile of a contiguous matrix: its columns, offsets, and which are real."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = start + tl.arange(0, CHUNK)
    return column, row * N + column[None, :], (row < R) & (column < N)[None, :]


@triton.jit
def _tile(x, offsets, valid):
    return tl.load(x + offsets, valid, 0.0).to(tl.float32)


@triton.jit
def _weighted(tile, weight, weight_offset, column, N):
    if weight is not None:
        tile *= (load_row(weight, 1, column, N, 0.0) + weight_offset)[None, :]
    return tile


@triton.jit
def _store_column_sums(shares, tile, column, N):
    if shares is not None:
        first = tl.program_id(0).to(tl.int64) * N
        tl.store(shares + first + column, sum_rows(tl.trans(tile)), column < N)


@triton.jit
def norm_gradient_kernel(
    x,
    grad,
    carried,
    weight,
    dx,
    weight_shares,
    bias_shares,
    R,
    N,
    eps,
    weight_offset,
    CENTER: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """Each program leaves a row of shares, for `column_sum_kernel` to add without atomics."""
    count = tl.cast(N, tl.float32)
    mean = tl.zeros((ROWS, 1), tl.float32)
    if CENTER:
        sums = tl.zeros((ROWS, CHUNK), tl.float32)
        for start in range(0, N, CHUNK):
            _, offsets, valid = _place(start, R, N, ROWS, CHUNK)
            sums += _tile(x, offsets, valid)
        mean = sum_rows(sums)[:, None] / count
    squares = tl.zeros((ROWS, CHUNK), tl.float32)
    products, dunits = squares, squares
    for start in range(0, N, CHUNK):
        column, offsets, valid = _place(start, R, N, ROWS, CHUNK)
        values = tl.where(valid, _tile(x, offsets, valid) - mean, 0.0)
        dunit = _weighted(_tile(grad, offsets, valid), weight, weight_offset, column, N)
        squares, products = tl.fma(values, values, squares), tl.fma(values, dunit, products)
        if CENTER:
            dunits += dunit
    inverse = tl.div_rn(1.0, tl.sqrt_rn(sum_rows(squares)[:, None] / count + eps))
    along = sum_rows(products)[:, None] / count * inverse
    if CENTER:
        mean_dunit = sum_rows(dunits)[:, None] / count
    for start in range(0, N, CHUNK):
        column, offsets, valid = _place(start, R, N, ROWS, CHUNK)
        unit = tl.where(valid, (_tile(x, offsets, valid) - mean) * inverse, 0.0)
        given = _tile(grad, offsets, valid)
        result = tl.fma(unit, -along, _weighted(given, weight, weight_offset, column, N))
        if CENTER:
            result -= mean_dunit
        result *= inverse
        if carried is not None:
            result = rounded(result, dx) + _tile(carried, offsets, valid)
        tl.store(dx + offsets, result.to(dx.dtype.element_ty), valid)
        _store_column_sums(weight_shares, given * unit, column, N)
        _store_column_sums(bias_shares, given, column, N)


@triton.jit
def column_sum_kernel(x, out, R, N, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(0, R, ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)[None, :]
        sums += tl.load(x + row * N + column[:, None], (row < R) & (column < N)[:, None], 0.0)
    tl.store(out + column, sum_rows(sums).to(out.dtype.element_ty), column < N)
