"""First all that needs no state, for every chunk at once; then a walk from chunk to chunk.

For a chunk that starts from the state S, where products with q and k carry their decays:

    U = (I + A)^-1 beta (V - K S),  A = beta (K K^T below the diagonal)
    out = Q S + (Q K^T on and below the diagonal) U
    next S = decay S + K^T U

Without the delta rule, U is `beta V`. A row meets the later rows of its chunk only as products
with zero, so it has the same bits whether they are there yet or not. Decoding is these same
kernels on a chunk whose earlier rows come from the record.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attnpin.kernels.recurrent import COUNT_WIDTH
from attnpin.kernels.triton.chunked import tiles
from attnpin.kernels.triton.chunked.plan import load_chunk, load_sequence, open_chunk
from attnpin.kernels.triton.chunked.tiles import CHUNK, load_factor, load_rows, product, store_rows

_COUNT_WIDTH = tl.constexpr(COUNT_WIDTH)


@triton.jit
def share_of(H, shares):
    """A program's sequence, which of its chunks it starts with, and its head."""
    number = tl.program_id(0).to(tl.int64)
    return number // H // shares, number // H % shares, number % H


@triton.jit
def tile_of(H, FORM: tl.constexpr):
    """A program's sequence, head and share of V, and whether that is the first."""
    count: tl.constexpr = (FORM.V + FORM.tile - 1) // FORM.tile
    number = tl.program_id(0).to(tl.int64)
    column = (number % count).to(tl.int32) * FORM.tile + tl.arange(0, FORM.tile)
    return number // count // H, number // count % H, column, number % count == 0


@triton.jit
def _gather(x, strides, chunk, S, head, held, column, WIDTH: tl.constexpr):
    """A chunk's rows of an input. `held` is that part of the record, if there is one."""
    new, token = chunk.tokens >= 0, tl.maximum(chunk.tokens, 0)
    starts = (token // S).to(tl.int64) * strides[0] + (token % S).to(tl.int64) * strides[1]
    pointers = x + head * strides[2] + starts[:, None] + column.to(tl.int64)[None, :] * strides[3]
    tile = tl.load(pointers, new[:, None] & (column < WIDTH)[None, :], 0.0)
    if held is not None:
        older = load_rows(held, tl.arange(0, CHUNK), chunk.valid & ~new, column, WIDTH)
        tile = tl.where(new[:, None], tile, older.to(tile.dtype))
    return tile


@triton.jit
def _gather_gate(x, strides, chunk, S, head, held):
    return tl.reshape(_gather(x, strides, chunk, S, head, held, tl.arange(0, 1), 1), (CHUNK,))


@triton.jit
def _solver(A, FORM: tl.constexpr):
    """(I + A)^-1, by doubling the blocks on the diagonal. A series in A's powers would cancel."""
    i, j = tiles.places()
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where(i ^ j == 1, A, 0.0)
    for level in tl.static_range(1, 8):
        if 1 << level < CHUNK:
            corners = tl.where((i ^ j) >> level == 1, A, 0.0)
            inverse -= product(product(inverse, corners, None, FORM), inverse, None, FORM)
    return inverse


@triton.jit(do_not_specialize=["S", "shares"])
def prepare_kernel(
    inputs, strides, initial, initial_strides, plan, work, scale, S, H, G, shares,
    FORM: tl.constexpr,
):  # fmt: skip
    """Fills `work`. `inputs` are q, k, v, g and beta."""
    number, share, head = share_of(H, shares)
    sequence, group = load_sequence(plan, number), head // (H // G)
    keys, values, gs, betas = None, None, None, None
    if initial is not None:
        record = initial + sequence.place * initial_strides[0] + head * initial_strides[1]
        keys, values = tiles.keys_in(record, FORM), tiles.values_in(record, FORM)
        gs, betas = tiles.gates_in(record, FORM), tiles.gates_in(record, FORM) + CHUNK
    lane = tl.arange(0, CHUNK)
    for index in tl.range(share, sequence.chunks, shares, disable_licm=True):
        chunk = load_chunk(plan, sequence, index)
        rows, leads = chunk.rows * H + head, chunk.valid & (head % (H // G) == 0)
        for start in range(0, FORM.V, CHUNK):
            v = _gather(inputs[2], strides[2], chunk, S, head, values, start + lane, FORM.V)
            store_rows(work.v_RHV, rows, chunk.valid, start + lane, FORM.V, v)
        qk = tl.zeros((CHUNK, CHUNK), tl.float32)
        qq, kk = qk, qk
        for start in range(0, FORM.K, CHUNK):
            q = _gather(inputs[0], strides[0], chunk, S, group, None, start + lane, FORM.K)
            k = _gather(inputs[1], strides[1], chunk, S, group, keys, start + lane, FORM.K)
            store_rows(work.q_RGK, chunk.rows * G + group, leads, start + lane, FORM.K, q)
            store_rows(work.k_RGK, chunk.rows * G + group, leads, start + lane, FORM.K, k)
            qk = product(q, tl.trans(k), qk, FORM)
            if FORM.delta or FORM.normalize:
                kk = product(k, tl.trans(k), kk, FORM)
            if FORM.normalize:
                qq = product(q, tl.trans(q), qq, FORM)
        g = _gather_gate(inputs[3], strides[3], chunk, S, head, gs)
        beta = _gather_gate(inputs[4], strides[4], chunk, S, head, betas)

        # Lengths are divided out after the products, which so take q and k without rounding them.
        of_q = tl.full((CHUNK,), 1.0, tl.float32)
        of_k = of_q
        if FORM.normalize:
            of_q, of_k = tiles.inverse_lengths(qq), tiles.inverse_lengths(kk)
        between, since, until = tiles.decays(g, FORM)
        i, j = tiles.places()
        weights = between * of_k[None, :]
        scores = qk * weights * (of_q * scale)[:, None]
        store_rows(work.scores_RHC, rows, chunk.valid, lane, CHUNK, tl.where(j <= i, scores, 0.0))
        if FORM.delta:
            solver = _solver(tl.where(j < i, kk * weights * (beta * of_k)[:, None], 0.0), FORM)
            store_rows(work.solver_RHC, rows, chunk.valid, lane, CHUNK, solver)
        write = tl.where(chunk.length == CHUNK, until * of_k, 0.0)
        factors = (g, beta, of_q, of_k, since, since * of_q * scale, since * of_k, write)
        for which in tl.static_range(len(factors)):
            tl.store(work.factors_RHF + rows * tiles.FACTORS + which, factors[which], chunk.valid)


@triton.jit
def _write_record(
    record, state_VK, plan, work, sequence, head, column, leads, H, G, IN_PLACE: tl.constexpr,
    FORM: tl.constexpr,
):  # fmt: skip
    """The state where the open chunk starts, and that chunk's inputs, with zeros after them."""
    chunk, lane, moved = open_chunk(plan, sequence), tl.arange(0, CHUNK), sequence.writes
    if IN_PLACE:  # most decoding steps only add a row
        moved &= ~sequence.reads | (sequence.chunks != 1) | (chunk.length == 0)
    changed = moved | (sequence.writes & (chunk.tokens >= 0))
    tiles.store_state(record, column, moved, state_VK, FORM)
    v = load_rows(work.v_RHV, chunk.rows * H + head, chunk.valid & changed, column, FORM.V)
    store_rows(tiles.values_in(record, FORM), lane, changed, column, FORM.V, v)
    if leads:
        k = tiles.load_keys(work.k_RGK, chunk, head, H, G, FORM)
        store_rows(tiles.keys_in(record, FORM), lane, changed, tl.arange(0, FORM.all_K), FORM.K, k)
        gates = tiles.gates_in(record, FORM) + lane
        tl.store(gates, load_factor(work, chunk, head, H, tiles.G), changed)
        tl.store(gates + CHUNK, load_factor(work, chunk, head, H, tiles.BETA), changed)
        counts = tiles.count_in(record, FORM) + tl.arange(0, _COUNT_WIDTH)
        tl.store(counts, chunk.length.to(tl.float32), sequence.writes)


@triton.jit
def walk_kernel(
    plan, work, skip, initial, initial_strides, out, final, final_strides, updates, states, H, G,
    IN_PLACE: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """Writes `out`, or for the backward pass U and each chunk's first state.

    Tiles are transposed, so that the state is a product's left operand, which may be registers.
    """
    number, head, column, leads = tile_of(H, FORM)
    sequence = load_sequence(plan, number)
    state_VK = tl.zeros((FORM.tile, FORM.all_K), tl.float32)
    if initial is not None:
        record = initial + sequence.place * initial_strides[0] + head * initial_strides[1]
        state_VK = tiles.load_state(record, column, sequence.reads, FORM)
    for index in range(sequence.chunks):
        chunk = load_chunk(plan, sequence, index)
        rows, state_VK = chunk.rows * H + head, tl.where(chunk.fresh, 0.0, state_VK)
        k = tiles.load_keys(work.k_RGK, chunk, head, H, G, FORM)
        v_VC = tl.trans(load_rows(work.v_RHV, rows, chunk.valid, column, FORM.V)).to(tl.float32)
        beta = load_factor(work, chunk, head, H, tiles.BETA)[None, :]
        if FORM.delta:
            known_VC = product(state_VK, tl.trans(k), None, FORM)
            errors_VC = v_VC - known_VC * load_factor(work, chunk, head, H, tiles.READ_K)[None, :]
            solver = tiles.load_square(work.solver_RHC, chunk, head, H)
            update_VC = product(errors_VC * beta, tl.trans(solver), None, FORM)
        else:
            update_VC = v_VC * beta
        if out is None:
            store_rows(updates, rows, chunk.valid, column, FORM.V, tl.trans(update_VC))
            kept = tiles.kept_state(states, chunk, number, head, H, FORM)
            tiles.store_state(kept, column, ~chunk.fresh, state_VK, FORM)
        else:
            q = tiles.load_keys(work.q_RGK, chunk, head, H, G, FORM)
            out_VC = product(state_VK, tl.trans(q), None, FORM)
            out_VC *= load_factor(work, chunk, head, H, tiles.READ_Q)[None, :]
            scores = tiles.load_square(work.scores_RHC, chunk, head, H)
            out_VC = product(update_VC, tl.trans(scores), out_VC, FORM)
            if skip is not None:
                out_VC = tl.fma(tl.load(skip + head), v_VC, out_VC)
            slots = chunk.tokens.to(tl.int64) * H + head
            store_rows(out, slots, chunk.tokens >= 0, column, FORM.V, tl.trans(out_VC))
        # A tensor core cuts its sums toward zero, so as their accumulator a state would shrink.
        update_VC *= load_factor(work, chunk, head, H, tiles.WRITE)[None, :]
        decay = tiles.load_whole_decay(work, chunk, head, H)
        state_VK = tl.fma(state_VK, decay, product(update_VC, k, None, FORM))
    if final is not None:
        tl.debug_barrier()  # it may be `initial`, which every thread must have read
        record = final + sequence.place * final_strides[0] + head * final_strides[1]
        _write_record(
            record, state_VK, plan, work, sequence, head, column, leads, H, G, IN_PLACE, FORM
        )
