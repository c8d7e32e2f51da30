"""A walk back through the chunks for the state's gradient; then the inputs', for all at once.

With the names of `forward`, Y is the gradient of `beta (V - K S)`. Tensors are contiguous, and
records in their sequences' order.

A row's g gets all that passes it: `across` from an earlier row to a later one, `inward` from the
first state to a row, `outward` from a row to the last state, and `carried` from state to state.
Summed so, no term has to cancel another.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnpin.kernels.triton.arithmetic import sum_product_rows, sum_rows
from attnpin.kernels.triton.chunked import tiles
from attnpin.kernels.triton.chunked.forward import share_of, tile_of
from attnpin.kernels.triton.chunked.plan import load_chunk, load_sequence
from attnpin.kernels.triton.chunked.tiles import CHUNK, load_factor, load_rows, product, store_rows

_STEP = tl.constexpr(16)  # along V


class Back(NamedTuple):
    """What one kernel of the backward pass leaves for the next, in float32."""

    updates_RHV: Any  # U
    ys_RHV: Any
    states: Any  # see `tiles.kept_state`
    dstates: Any
    dqk_RHC: Any  # the gradients of Q K^T and K K^T, with q and k normalised
    dkk_RHC: Any
    dg_RH: Any  # these two lack what goes through a state
    dbeta_RH: Any
    until_RH: Any  # the decay from a row to its chunk's end


@triton.jit
def _load_dout(dout, chunk, head, H, column, FORM: tl.constexpr):
    return load_rows(dout, chunk.tokens.to(tl.int64) * H + head, chunk.tokens >= 0, column, FORM.V)


@triton.jit
def walk_back_kernel(
    plan, work, back, dout, dfinal, dinitial, H, G, record_width, FORM: tl.constexpr
):
    """Writes Y, and the gradient of the state that each full chunk leaves."""
    number, head, column, _ = tile_of(H, FORM)
    sequence, record = load_sequence(plan, number), (number * H + head) * record_width
    dstate_VK = tl.zeros((FORM.tile, FORM.all_K), tl.float32)
    if dfinal is not None:
        dstate_VK = tiles.load_state(dfinal + record, column, True, FORM)
    for step in range(sequence.chunks):
        chunk = load_chunk(plan, sequence, sequence.chunks - 1 - step)
        kept = tiles.kept_state(back.dstates, chunk, number, head, H, FORM)
        tiles.store_state(kept, column, chunk.length == CHUNK, dstate_VK, FORM)
        q = tiles.load_keys(work.q_RGK, chunk, head, H, G, FORM)
        k = tiles.load_keys(work.k_RGK, chunk, head, H, G, FORM)
        dout_VC = tl.trans(_load_dout(dout, chunk, head, H, column, FORM))
        y_VC = product(dstate_VK, tl.trans(k), None, FORM)
        y_VC *= load_factor(work, chunk, head, H, tiles.WRITE)[None, :]
        y_VC = product(dout_VC, tiles.load_square(work.scores_RHC, chunk, head, H), y_VC, FORM)
        read_q = load_factor(work, chunk, head, H, tiles.READ_Q)[None, :]
        added_VK = product(dout_VC.to(tl.float32) * read_q, q, None, FORM)
        if FORM.delta:
            y_VC = product(y_VC, tiles.load_square(work.solver_RHC, chunk, head, H), None, FORM)
            read_k = load_factor(work, chunk, head, H, tiles.READ_K)
            read_k *= -load_factor(work, chunk, head, H, tiles.BETA)
            added_VK = product(y_VC * read_k[None, :], k, added_VK, FORM)
        store_rows(back.ys_RHV, chunk.rows * H + head, chunk.valid, column, FORM.V, tl.trans(y_VC))
        dstate_VK = tl.fma(dstate_VK, tiles.load_whole_decay(work, chunk, head, H), added_VK)
        dstate_VK = tl.where(chunk.fresh, 0.0, dstate_VK)
    if dinitial is not None:
        tiles.store_state(dinitial + record, column, True, dstate_VK, FORM)


@triton.jit
def _scatter(gradient, out, chunk, head, H, records, part, column, WIDTH: tl.constexpr):
    """Gives each row's gradient to the input or the first record, whichever the row came from.

    `records` are the gradients of the first and the last. `part` is this input's place in them.
    """
    lane, new = tl.arange(0, CHUNK), chunk.tokens >= 0
    if records[1] is not None:
        gradient += load_rows(records[1] + part, lane, chunk.valid & chunk.is_open, column, WIDTH)
    store_rows(out, chunk.tokens.to(tl.int64) * H + head, new, column, WIDTH, gradient)
    if records[0] is not None:
        store_rows(records[0] + part, lane, chunk.valid & ~new, column, WIDTH, gradient)


@triton.jit
def _along(x_CK, gradient_KC):
    """Each row's dot product."""
    return sum_product_rows(tl.trans(tl.trans(x_CK).to(tl.float32) * gradient_KC))


@triton.jit
def _through_lengths(gradient_KC, x_CK, inverses, FORM: tl.constexpr):
    """From the gradient of `x * inverses` to that of x, as `[C, K]`."""
    if FORM.normalize:
        along = _along(x_CK, gradient_KC) * inverses * inverses
        gradient_KC = (gradient_KC - tl.trans(x_CK).to(tl.float32) * along) * inverses
    return tl.trans(gradient_KC)


@triton.jit
def _through_state(x, rows, valid, state, exists, FORM: tl.constexpr):
    """`[K, C]`: a state, or its gradient, times these rows of a matrix that is V wide."""
    total_KC = tl.zeros((FORM.all_K, CHUNK), tl.float32)
    for start in range(0, FORM.V, _STEP):
        column = start + tl.arange(0, _STEP)
        state_KV = tl.trans(tiles.load_state(state, column, exists, FORM))
        x_VC = tl.trans(load_rows(x, rows, valid, column, FORM.V))
        total_KC = product(state_KV, x_VC, total_KC, FORM)
    return total_KC


@triton.jit(do_not_specialize=["shares"])
def pairs_kernel(
    plan, work, back, skip, dout, dv, records, scale, H, G, shares, record_width, FORM: tl.constexpr
):
    """v's gradient, and all that concerns a pair of rows in one chunk."""
    number, share, head = share_of(H, shares)
    sequence, record = load_sequence(plan, number), (number * H + head) * record_width
    lane = tl.arange(0, CHUNK)
    for index in tl.range(share, sequence.chunks, shares, disable_licm=True):
        chunk = load_chunk(plan, sequence, index)
        rows, beta = chunk.rows * H + head, load_factor(work, chunk, head, H, tiles.BETA)
        dscores = tl.zeros((CHUNK, CHUNK), tl.float32)
        dA, dbeta = dscores, tl.zeros((CHUNK,), tl.float32)
        for start in range(0, FORM.V, _STEP):
            column = start + tl.arange(0, _STEP)
            dout_CV = _load_dout(dout, chunk, head, H, column, FORM)
            update_CV = load_rows(back.updates_RHV, rows, chunk.valid, column, FORM.V)
            y_CV = load_rows(back.ys_RHV, rows, chunk.valid, column, FORM.V)
            dscores = product(dout_CV, tl.trans(update_CV), dscores, FORM)
            if FORM.delta:
                dA = product(-y_CV, tl.trans(update_CV), dA, FORM)
            v_CV = load_rows(work.v_RHV, rows, chunk.valid, column, FORM.V).to(tl.float32)
            dbeta += sum_rows(y_CV * v_CV)
            dv_CV = y_CV * beta[:, None]
            if skip is not None:
                dv_CV = tl.fma(tl.load(skip + head), dout_CV.to(tl.float32), dv_CV)
            part = tiles.values_in(record, FORM)
            _scatter(dv_CV, dv, chunk, head, H, records, part, column, FORM.V)

        between, _, until = tiles.decays(load_factor(work, chunk, head, H, tiles.G), FORM)
        i, j = tiles.places()
        store_rows(back.dqk_RHC, rows, chunk.valid, lane, CHUNK, dscores * between * scale)
        across = dscores * tiles.load_square(work.scores_RHC, chunk, head, H)
        if FORM.delta:
            dA = tl.where(j < i, dA * between, 0.0)
            store_rows(back.dkk_RHC, rows, chunk.valid, lane, CHUNK, dA * beta[:, None])
            k = tiles.load_keys(work.k_RGK, chunk, head, H, G, FORM)
            of_k = load_factor(work, chunk, head, H, tiles.OF_K)
            taken = dA * product(k, tl.trans(k), None, FORM) * of_k[:, None] * of_k[None, :]
            dbeta += sum_product_rows(taken)
            across += taken * beta[:, None]
        passing = product(across, tiles.ones_where(i < j), None, FORM)
        dg = sum_product_rows(tl.trans(tl.where(i >= j, passing, 0.0)))
        tl.store(back.dg_RH + rows, dg, chunk.valid)
        tl.store(back.dbeta_RH + rows, dbeta, chunk.valid)
        tl.store(back.until_RH + rows, until, chunk.valid)


@triton.jit
def _carried(state, dstate, exists, FORM: tl.constexpr):
    """`[1]`: the dot product of a chunk's first state and the gradient of its last."""
    total = tl.zeros((_STEP,), tl.float32)
    for start in range(0, FORM.V, _STEP):
        column = start + tl.arange(0, _STEP)
        state_VK = tiles.load_state(state, column, exists, FORM)
        total += sum_rows(state_VK * tiles.load_state(dstate, column, exists, FORM))
    return sum_rows(total[None, :])


@triton.jit(do_not_specialize=["shares"])
def keys_kernel(
    plan, work, back, dout, dq, dk, dg, dbeta, records, scale, H, G, shares, record_width,
    FORM: tl.constexpr,
):  # fmt: skip
    """Adds what goes through the states, for the other gradients. Each head has its dq and dk."""
    number, share, head = share_of(H, shares)
    sequence, record = load_sequence(plan, number), (number * H + head) * record_width
    along_K, single = tl.arange(0, FORM.all_K), tl.arange(0, 1)
    for index in tl.range(share, sequence.chunks, shares, disable_licm=True):
        chunk = load_chunk(plan, sequence, index)
        rows, slots = chunk.rows * H + head, chunk.tokens.to(tl.int64) * H + head
        state = tiles.kept_state(back.states, chunk, number, head, H, FORM)
        dstate = tiles.kept_state(back.dstates, chunk, number, head, H, FORM)
        is_full, since = chunk.length == CHUNK, load_factor(work, chunk, head, H, tiles.DECAY)
        of_q = load_factor(work, chunk, head, H, tiles.OF_Q)
        of_k = load_factor(work, chunk, head, H, tiles.OF_K)
        q = tiles.load_keys(work.q_RGK, chunk, head, H, G, FORM)
        k = tiles.load_keys(work.k_RGK, chunk, head, H, G, FORM)

        dq_KC = _through_state(dout, slots, chunk.tokens >= 0, state, ~chunk.fresh, FORM)
        dq_KC *= since * scale
        inward, dqk = _along(q, dq_KC) * of_q, tiles.load_square(back.dqk_RHC, chunk, head, H)
        dq_KC = product(tl.trans(k), tl.trans(dqk * of_k[None, :]), dq_KC, FORM)
        dq_CK = _through_lengths(dq_KC, q, of_q, FORM)
        store_rows(dq, slots, chunk.tokens >= 0, along_K, FORM.K, dq_CK)

        dk_KC = _through_state(back.updates_RHV, rows, chunk.valid, dstate, is_full, FORM)
        dk_KC *= tl.load(back.until_RH + rows, chunk.valid, 0.0)
        outward, dbeta_C = _along(k, dk_KC) * of_k, tl.load(back.dbeta_RH + rows, chunk.valid, 0.0)
        dk_KC = product(tl.trans(q), dqk * of_q[:, None], dk_KC, FORM)
        if FORM.delta:
            dkk = tiles.load_square(back.dkk_RHC, chunk, head, H)
            dk_KC = product(tl.trans(k), (dkk + tl.trans(dkk)) * of_k[:, None], dk_KC, FORM)
            read_KC = _through_state(back.ys_RHV, rows, chunk.valid, state, ~chunk.fresh, FORM)
            read_KC *= -since
            read, beta = _along(k, read_KC) * of_k, load_factor(work, chunk, head, H, tiles.BETA)
            dbeta_C, inward, dk_KC = dbeta_C + read, inward + read * beta, dk_KC + read_KC * beta
        dk_CK, part = _through_lengths(dk_KC, k, of_k, FORM), tiles.keys_in(record, FORM)
        _scatter(dk_CK, dk, chunk, head, H, records, part, along_K, FORM.K)

        i, j = tiles.places()
        dg_C = sum_rows(tl.where(j >= i, inward[None, :], outward[None, :]))
        carried = _carried(state, dstate, is_full & ~chunk.fresh, FORM)
        dg_C += carried * tiles.load_whole_decay(work, chunk, head, H)
        dg_C += tl.load(back.dg_RH + rows, chunk.valid, 0.0)
        part = tiles.gates_in(record, FORM)
        _scatter(dg_C[:, None], dg, chunk, head, H, records, part, single, 1)
        _scatter(dbeta_C[:, None], dbeta, chunk, head, H, records, part + CHUNK, single, 1)
