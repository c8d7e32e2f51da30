"""Which slots and which state a program of a recurrent kernel has.

`division` is a `Division` whose tensors are contiguous.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def span_of(division, sequence, S):
    """The sequence's row of the batch, and its first slot and end."""
    length = tl.cast(S, tl.int64)
    if division.cu_seqlens is None:
        batch, begin, end = sequence, length * 0, length
    else:
        batch = sequence * 0
        begin = tl.load(division.cu_seqlens + sequence).to(tl.int64)
        end = tl.load(division.cu_seqlens + sequence + 1).to(tl.int64)
        ordered = (begin >= 0) & (begin <= end) & (end <= length) & ((sequence > 0) | (begin == 0))
        tl.device_assert(ordered, "attnpin: cu_seqlens must rise from 0 to at most the tokens")
        begin, end = tl.maximum(begin, 0), tl.minimum(end, length)
    return batch, begin, end


@triton.jit
def state_of(division, sequence, begin, end, P):
    """The place of the sequence's state, whether to read it, and whether to write it."""
    place, writes = sequence, sequence >= 0
    if division.slots_N is not None:
        place = tl.load(division.slots_N + sequence).to(tl.int64)
        known = (place >= 0) & (place < P)
        tl.device_assert(known | (begin >= end), "attnpin: a slot lies outside the pool")
        writes = known & (begin < end)
    reads = writes
    if division.resumes_N is not None:
        reads = writes & (tl.load(division.resumes_N + sequence) != 0)
    return place, reads, writes


@triton.jit
def no_document():
    """Where a walk over the slots starts, in either direction: no id seen, and so any will do."""
    return tl.cast(0, tl.int1), tl.cast(0, tl.int64)


@triton.jit
def step(division, token, document):
    """Whether this slot of the whole batch is real, whether it is of another document than the
    last real one, and the document to go on with."""
    real, restarts = token >= 0, token < 0
    if division.mask_BS is not None:
        real = tl.load(division.mask_BS + token) != 0
    if division.seq_idx_BS is not None:
        found = tl.load(division.seq_idx_BS + token).to(tl.int64)
        restarts = real & document[0] & (found != document[1])
        document = (document[0] | real, tl.where(real, found, document[1]))
    return real, restarts, document
