"""The softmax of some of a row's keys, and how two of them become one."""

# mypy: disable-error-code="no-untyped-def"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnpin.kernels.triton.arithmetic import LN_2, finite_or_zero


class Softmax(NamedTuple):
    """With plain scores, `top_Q` is scaled and in base 2."""

    top_Q: Any  # the largest score
    total_Q: Any  # the denominator
    out_QE: Any  # the numerator


@triton.jit
def of_no_keys(ROWS: tl.constexpr, V: tl.constexpr):
    return Softmax(
        tl.full((ROWS,), float("-inf"), tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS, V.value_block), tl.float32),
    )


@triton.jit
def decay(top_Q, shift_Q, V: tl.constexpr):
    """What turns weights relative to `top_Q` into weights relative to `shift_Q`."""
    return tl.exp2(top_Q - shift_Q) if V.plain else tl.exp(top_Q - shift_Q)


@triton.jit
def merge(earlier, later, V: tl.constexpr):
    """If either has no keys, the result has the other's bits, but for the sign of a zero."""
    top_Q = tl.maximum(earlier.top_Q, later.top_Q)
    shift_Q = finite_or_zero(top_Q)
    first_Q, second_Q = decay(earlier.top_Q, shift_Q, V), decay(later.top_Q, shift_Q, V)
    total_Q = tl.fma(later.total_Q, second_Q, earlier.total_Q * first_Q)
    out_QE = tl.fma(later.out_QE, second_Q[:, None], earlier.out_QE * first_Q[:, None])
    return Softmax(top_Q, total_Q, out_QE)


@triton.jit
def choose(condition_Q, where_true, where_false):
    return Softmax(
        tl.where(condition_Q, where_true.top_Q, where_false.top_Q),
        tl.where(condition_Q, where_true.total_Q, where_false.total_Q),
        tl.where(condition_Q[:, None], where_true.out_QE, where_false.out_QE),
    )


@triton.jit
def normalise(whole, sinks_H, head_Q, V: tl.constexpr):
    """The output and lse of rows that have met all their keys."""
    top_Q, total_Q, out_QE = whole.top_Q, whole.total_Q, whole.out_QE
    unseen_Q = total_Q == 0.0
    if V.plain:
        top_Q *= LN_2
    share_Q = 1.0
    if sinks_H is not None:
        sink_Q = tl.load(sinks_H + head_Q).to(tl.float32)
        shift_Q = finite_or_zero(tl.maximum(top_Q, sink_Q))
        share_Q = tl.exp(top_Q - shift_Q)
        total_Q = tl.fma(total_Q, share_Q, tl.exp(sink_Q - shift_Q))
        top_Q = shift_Q
    # Adding zero turns -0 into 0, as merging with no keys may already have done in one launch
    # and not in another.
    out_QE = tl.fma(out_QE, (share_Q / total_Q)[:, None], 0.0)
    return tl.where(unseen_Q[:, None], 0.0, out_QE), top_Q + tl.log(total_Q)
