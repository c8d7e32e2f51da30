"""What the kernels share: a record's layout, products near float32, and a chunk's weights."""

# mypy: disable-error-code="no-untyped-def"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnpin.kernels import recurrent
from attnpin.kernels.triton.arithmetic import dot, sum_rows

CHUNK = tl.constexpr(recurrent.CHUNK)


class Form(NamedTuple):
    """Compile-time constants."""

    K: Any
    V: Any
    all_K: Any  # K, rounded up to a size that a product takes
    tile: Any  # how much of V a program takes from chunk to chunk. No output's bits depend on it.
    normalize: Any
    delta: Any
    float32: Any  # whether products stay off the tensor cores


class Work(NamedTuple):
    """Each chunk's rows side by side, whether they came from the inputs or from a record."""

    q_RGK: Any  # these three in the inputs' dtypes, and the rest in float32
    k_RGK: Any
    v_RHV: Any
    scores_RHC: Any  # how much of each row's update a row's output has
    solver_RHC: Any  # (I + A)^-1, A being how much of it a later row's update takes back
    factors_RHF: Any


# A row's factors: its inputs g and beta; what normalises its q and k; the decay since its chunk
# began; what q and k read the state at that point with; and what k writes the next state with.
G, BETA, OF_Q, OF_K, DECAY, READ_Q, READ_K, WRITE = map(tl.constexpr, range(8))
FACTORS = tl.constexpr(8)


# A head's record is its state, as `[V, K]`, and then these parts.
@triton.jit
def keys_in(record, FORM: tl.constexpr):
    return record + FORM.V * FORM.K


@triton.jit
def values_in(record, FORM: tl.constexpr):
    return keys_in(record, FORM) + CHUNK * FORM.K


@triton.jit
def gates_in(record, FORM: tl.constexpr):
    """`[2, CHUNK]`: g and beta."""
    return values_in(record, FORM) + CHUNK * FORM.V


@triton.jit
def count_in(record, FORM: tl.constexpr):
    return gates_in(record, FORM) + 2 * CHUNK


@triton.jit
def load_rows(x, rows, valid, column, WIDTH: tl.constexpr):
    """From a contiguous matrix, with zeros for what is not there."""
    inside = valid[:, None] & (column < WIDTH)[None, :]
    return tl.load(x + rows[:, None] * WIDTH + column[None, :], inside, 0.0)


@triton.jit
def store_rows(x, rows, valid, column, WIDTH: tl.constexpr, tile):
    inside = valid[:, None] & (column < WIDTH)[None, :]
    tl.store(x + rows[:, None] * WIDTH + column[None, :], tile.to(x.dtype.element_ty), inside)


@triton.jit
def load_state(state, column, wanted, FORM: tl.constexpr):
    return load_rows(state, column, wanted & (column < FORM.V), tl.arange(0, FORM.all_K), FORM.K)


@triton.jit
def store_state(state, column, wanted, tile_VK, FORM: tl.constexpr):
    store_rows(state, column, wanted & (column < FORM.V), tl.arange(0, FORM.all_K), FORM.K, tile_VK)


@triton.jit
def kept_state(states, chunk, sequence, head, H, FORM: tl.constexpr):
    """Where the backward pass keeps one for a chunk that is full, or one that isn't fresh.

    Two chunks of the same kind start a whole chunk apart, unless a sequence ends between them.
    """
    return states + ((chunk.start // CHUNK + sequence) * H + head) * (FORM.V * FORM.K)


@triton.jit
def load_keys(x_RGK, chunk, head, H, groups, FORM: tl.constexpr):
    rows = chunk.rows * groups + head // (H // groups)
    return load_rows(x_RGK, rows, chunk.valid, tl.arange(0, FORM.all_K), FORM.K)


@triton.jit
def load_square(x_RHC, chunk, head, H):
    return load_rows(x_RHC, chunk.rows * H + head, chunk.valid, tl.arange(0, CHUNK), CHUNK)


@triton.jit
def load_factor(work, chunk, head, H, WHICH: tl.constexpr):
    return tl.load(work.factors_RHF + (chunk.rows * H + head) * FACTORS + WHICH, chunk.valid, 0.0)


@triton.jit
def load_whole_decay(work, chunk, head, H):
    """1 for an open chunk, which leaves the state as it found it."""
    last = (chunk.start.to(tl.int64) + CHUNK - 1) * H + head
    return tl.load(work.factors_RHF + last * FACTORS + DECAY, chunk.length == CHUNK, 1.0)


@triton.jit
def _high(x):
    return x.to(tl.float32).to(tl.bfloat16)


@triton.jit
def _low(x):
    return _high(x.to(tl.float32) - _high(x).to(tl.float32))


@triton.jit
def product(a, b, total, FORM: tl.constexpr):
    """`total + a @ b`. Tensor cores get a wider operand as the sum of two bfloat16 ones.

    That keeps 16 bits of it. With 8, a state would lose more than the output's one rounding does.
    """
    if FORM.float32:
        total = dot(a.to(tl.float32), b.to(tl.float32), total)
    else:
        a_high = a if a.dtype == tl.bfloat16 else _high(a)
        b_high = b if b.dtype == tl.bfloat16 else _high(b)
        if a.dtype != tl.bfloat16:
            total = dot(_low(a), b_high, total)
        if b.dtype != tl.bfloat16:
            total = dot(a_high, _low(b), total)
        total = dot(a_high, b_high, total)
    return total


@triton.jit
def places():
    """Each entry's row and column in a `[CHUNK, CHUNK]` tile."""
    return tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]


@triton.jit
def ones_where(condition):
    return tl.where(condition, 1.0, 0.0).to(tl.bfloat16)


@triton.jit
def inverse_lengths(squares):
    """Of a chunk's rows x, from `x @ x.T`."""
    i, j = places()
    return tl.div_rn(1.0, tl.sqrt_rn(sum_rows(tl.where(i == j, squares, 0.0)) + 1e-6))


@triton.jit
def decays(g, FORM: tl.constexpr):
    """From row j to row i, or 0 if j > i; from the chunk's start to each row; and on to its end.

    Each exponent is summed on its own. As a difference of two running sums, it would lose its
    digits after one strong decay.
    """
    i, j = places()
    g = tl.where(g < -60.0, -1e30, g)
    between = product(ones_where(j <= i), tl.where(i > j, g[:, None], 0.0), None, FORM)
    since = sum_rows(tl.where(j <= i, g[None, :], 0.0))
    until = sum_rows(tl.where(j > i, g[None, :], 0.0))
    return tl.where(j <= i, tl.exp(between), 0.0), tl.exp(since), tl.exp(until)
