"""Lists each sequence's chunks on the device, so that no other kernel knows the layout.

A sequence's rows are those that its record holds, and then its real tokens. R counts the rows of
all sequences, with CHUNK to spare for each.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnpin.kernels.triton.chunked.tiles import CHUNK, count_in
from attnpin.kernels.triton.sequences import span_of, state_of

BLOCK = tl.constexpr(1024)  # a multiple of CHUNK


class Plan(NamedTuple):
    """int32 tensors."""

    tokens_R: Any  # each row's slot of the whole batch; -1 for a row of the record
    chunks_R3: Any  # first row, number of rows, and whether it starts from zeros
    sequences_N5: Any  # the fields of `Sequence`


class Sequence(NamedTuple):
    first: Any  # its first row, and also its first entry in `chunks_R3`
    chunks: Any
    place: Any  # of its record
    reads: Any
    writes: Any


class Chunk(NamedTuple):
    start: Any
    length: Any
    fresh: Any  # it starts a document other than its sequence's first
    is_open: Any  # it is its sequence's last, and not full
    rows: Any  # [CHUNK], as are the rest
    valid: Any
    tokens: Any  # -1 for a row that is not a token of this call


@triton.jit
def load_sequence(plan, sequence):
    entry = plan.sequences_N5 + sequence * 5
    first, place = tl.load(entry).to(tl.int64), tl.load(entry + 2).to(tl.int64)
    reads, writes = tl.load(entry + 3) != 0, tl.load(entry + 4) != 0
    return Sequence(first, tl.load(entry + 1), place, reads, writes)


@triton.jit
def load_chunk(plan, sequence, index):
    entry = plan.chunks_R3 + (sequence.first + index) * 3
    length, is_last = tl.load(entry + 1), index == sequence.chunks - 1
    return _chunk(plan, tl.load(entry), length, tl.load(entry + 2) != 0, is_last & (length < CHUNK))


@triton.jit
def _chunk(plan, start, length, fresh, is_open):
    rows, valid = start.to(tl.int64) + tl.arange(0, CHUNK), tl.arange(0, CHUNK) < length
    tokens = tl.load(plan.tokens_R + rows, valid, -1)
    return Chunk(start, length, fresh, is_open, rows, valid, tokens)


@triton.jit
def open_chunk(plan, sequence):
    """The last chunk, with no rows if it is full or there is none."""
    entry, exists = plan.chunks_R3 + (sequence.first + sequence.chunks - 1) * 3, sequence.chunks > 0
    start, length = tl.load(entry, exists, 0), tl.load(entry + 1, exists, 0) % CHUNK
    return _chunk(plan, start, length, False, True)


@triton.jit
def _list_tokens(division, tokens, rows, begin, end):
    """Appends the real slots among these of the whole batch, and gives the new number of rows."""
    for start in range(begin, end, BLOCK):
        token = start + tl.arange(0, BLOCK)
        real = token < end
        if division.mask_BS is not None:
            real = tl.load(division.mask_BS + token, real, 0) != 0
        tl.store(tokens + rows + tl.cumsum(real.to(tl.int32), 0) - 1, token.to(tl.int32), real)
        rows += tl.sum(real.to(tl.int32), 0)
    return rows


@triton.jit
def _run_length(division, tokens, left):
    """How many rows, up to BLOCK, stay in the first one's document, and whether it ends there."""
    length, ends = tl.minimum(left, BLOCK), left < 0
    if division.seq_idx_BS is not None:
        later = 1 + tl.arange(0, BLOCK)
        before = tl.load(tokens + later - 1, later < left, -1)
        after, both = tl.load(tokens + later, later < left, -1), before >= 0
        ids = division.seq_idx_BS
        changes = tl.load(ids + before, both, 0) != tl.load(ids + after, both, 0)
        change = tl.min(tl.where(changes, later, BLOCK + 1), 0)
        length, ends = tl.minimum(length, change), change <= BLOCK
    return length, ends


@triton.jit(do_not_specialize=["S", "P"])
def plan_kernel(division, initial, initial_strides, plan, S, P, FORM: tl.constexpr):
    sequence = tl.program_id(0).to(tl.int64)
    batch, begin, end = span_of(division, sequence, S)
    place, reads, writes = state_of(division, sequence, begin, end, P)
    first, held = batch * S + tl.minimum(begin, S) + sequence * CHUNK, tl.cast(0, tl.int32)
    if initial is not None:
        count = tl.load(count_in(initial + place * initial_strides[0], FORM), reads, 0.0)
        # An engine's warm-up may resume from memory that holds anything.
        held = tl.where((count >= 0) & (count < CHUNK), count, 0.0).to(tl.int32)
    tokens = plan.tokens_R + first
    tl.store(tokens + tl.arange(0, CHUNK), -1, tl.arange(0, CHUNK) < held)
    rows = _list_tokens(division, tokens, held, batch * S + begin, batch * S + end)
    tl.debug_barrier()  # a thread reads below what another has written

    # Chunks start at multiples of CHUNK from a document's first token. Counting from anywhere
    # else would put a token in other sums than decoding does.
    row, chunks, fresh = held * 0, held * 0, held < 0
    while row < rows:
        length, ends = _run_length(division, tokens + row, rows - row)
        number = tl.arange(0, BLOCK // CHUNK)
        entry, made = plan.chunks_R3 + (first + chunks + number) * 3, number * CHUNK < length
        tl.store(entry, (first + row + number * CHUNK).to(tl.int32), made)
        tl.store(entry + 1, tl.minimum(length - number * CHUNK, CHUNK), made)
        tl.store(entry + 2, (fresh & (number == 0)).to(tl.int32), made)
        row, chunks, fresh = row + length, chunks + tl.cdiv(length, CHUNK), ends
    fields = (first, chunks, place, reads, writes)
    for i in tl.static_range(5):
        tl.store(plan.sequences_N5 + sequence * 5 + i, fields[i].to(tl.int32))
