"""Arithmetic whose bits don't depend on how the compiler spreads a tile over threads.

`tl.sum` adds in an order that follows the tile's layout, and the layout follows the number of
rows and warps, and the alignment of the inputs. A sum of two numbers has only one order, so the
sums here are trees of such pairs.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def sum_rows(x):
    """`[R, N]` to `[R]`, for N up to 4,096. Neighbours are added first."""
    for _ in tl.static_range(12):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return tl.reshape(x, (x.shape[0],))


@triton.jit
def sum_product_rows(x):
    """As `sum_rows`, for a result of `dot`: a thread holds columns 8 apart, so they go first."""
    for _ in tl.static_range(5):
        if x.shape[1] > 8:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return sum_rows(x)


@triton.jit
def dot(a, b, total=None):
    """`total + a @ b` in float32. By default Triton would round float32 inputs to TF32."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def rounded(x, like):
    """What storing float32 `x` through this pointer and loading it again would give."""
    return x.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def finite_or_zero(maximum):
    """What to subtract from scores before `exp`: -inf, of a row with none yet, would give NaN."""
    return tl.where(maximum == float("-inf"), 0.0, maximum)


@triton.jit
def tanh(x):
    # Near zero the exponential form cancels, and a softcap multiplies that error up.
    square = x * x
    series = tl.fma(square, 62 / 2835, -17 / 315)
    series = tl.fma(square, series, 2 / 15)
    series = tl.fma(square, series, -1 / 3)
    near = tl.fma(x * square, series, x)
    far = 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0)
    return tl.where(square < 0.0625, near, far)
