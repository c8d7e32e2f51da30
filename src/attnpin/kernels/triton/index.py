"""Turns every layout into spans of real tokens, on the device, checking index values on the way.

Bad values trip an asynchronous assertion, and are clamped so that nothing is read out of bounds.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnpin.kernels.context import context
from attnpin.kernels.triton.launch import contiguous, launch
from attnpin.kernels.triton.records import FAR, Index
from attnpin.records.call import Call

_CHUNK = tl.constexpr(1024)


class Span(NamedTuple):
    """One sequence with its padding removed: query i is at position `i + keys - queries`."""

    first_query: Any
    queries: Any
    first_key: Any
    keys: Any
    query_slot: Any  # of query 0, before padding is removed


SPAN_FIELDS = tl.constexpr(len(Span._fields))


@triton.jit
def load_span(spans, sequence):
    row = spans + sequence * SPAN_FIELDS
    return Span(
        tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
    )


@triton.jit
def packed_end(index):
    """The tokens from here on belong to no sequence."""
    last = load_span(index.spans, tl.maximum(tl.load(index.live) - 1, 0))
    return last.first_query + last.queries


@triton.jit
def _clamp(value, low, high):
    return tl.minimum(tl.maximum(value, low), high).to(tl.int32)


@triton.jit
def _document(boundaries, sequence, tokens, longest):
    start = tl.load(boundaries + sequence)
    end = tl.load(boundaries + sequence + 1)
    tl.device_assert(
        ((sequence > 0) | (start == 0)) & (start <= end) & (end <= tokens),
        "attnpin: cu_seqlens must start at 0, never decrease, and end within the packed tokens",
    )
    tl.device_assert(end - start <= longest, "attnpin: a sequence is longer than its max_seqlen")
    first = _clamp(start, 0, tokens)
    return first, tl.minimum(_clamp(end, first, tokens) - first, longest)


@triton.jit
def _count_live(boundaries, sequences):
    end = tl.load(boundaries + sequences)
    low, high = 0, sequences
    while low < high:
        middle = (low + high) // 2
        ended = tl.load(boundaries + middle) >= end
        low = tl.where(ended, low, middle + 1)
        high = tl.where(ended, middle, high)
    return low


@triton.jit
def _list_real_slots(key_mask, slots, length, query_slot):
    """Returns how many slots are real, and how many of those come before the first query."""
    real_keys = 0
    earlier_keys = 0
    for start in range(0, length, _CHUNK):
        slot = start + tl.arange(0, _CHUNK)
        real = (tl.load(key_mask + slot, slot < length, 0) != 0).to(tl.int32)
        tl.store(slots + real_keys + tl.cumsum(real, 0) - 1, slot, real != 0)
        real_keys += tl.sum(real, 0)
        earlier_keys += tl.sum(tl.where(slot < query_slot, real, 0), 0)
    return real_keys, earlier_keys


@triton.jit
def _copy_pages(block_table, checked, used, pages):
    for start in range(0, used, _CHUNK):
        entry = start + tl.arange(0, _CHUNK)
        page = tl.load(block_table + entry, entry < used, 0)
        tl.device_assert(
            (page >= 0) & (page < pages), "attnpin: block_table names a page that does not exist"
        )
        tl.store(checked + entry, _clamp(page, 0, pages - 1), entry < used)


_SIZES = ["queries", "capacity", "longest_q", "longest_k", "lookup_width", "pages", "page_size"]


@triton.jit(do_not_specialize=_SIZES)
def index_kernel(
    spans,
    lookup,
    live,
    cu_seqlens_q,
    cu_seqlens_k,
    kv_lens,
    key_mask,
    block_table,
    queries,
    capacity,
    longest_q,
    longest_k,
    lookup_width,
    pages,
    page_size,
    POSITIONAL: tl.constexpr,
):
    sequence = tl.program_id(0).to(tl.int64)
    first_query, first_key, keys = 0, 0, capacity
    if cu_seqlens_q is not None:
        first_query, queries = _document(cu_seqlens_q, sequence, queries, longest_q)
        if sequence == 0:
            tl.store(live, _count_live(cu_seqlens_q, tl.num_programs(0)))
    if cu_seqlens_k is not None:
        first_key, keys = _document(cu_seqlens_k, sequence, capacity, longest_k)
    if kv_lens is not None:
        length = tl.load(kv_lens + sequence)
        tl.device_assert(
            (length >= 0) & (length <= capacity),
            "attnpin: kv_lens must lie between 0 and the capacity of the cache",
        )
        tl.device_assert(length <= longest_k, "attnpin: kv_lens is above max_seqlen_k")
        keys = _clamp(length, 0, capacity)
    query_slot = keys - queries
    row = sequence * lookup_width
    if block_table is not None:
        _copy_pages(block_table + row, lookup + row, tl.cdiv(keys, page_size), pages)
    if key_mask is not None:
        keys, earlier_keys = _list_real_slots(key_mask + row, lookup + row, keys, query_slot)
        if POSITIONAL:
            queries = keys - earlier_keys + tl.maximum(-query_slot, 0)
    span = spans + sequence * SPAN_FIELDS
    tl.store(span, first_query)
    tl.store(span + 1, queries)
    tl.store(span + 2, first_key)
    tl.store(span + 3, keys)
    tl.store(span + 4, query_slot)


def sequences(call: Call) -> int:
    return call.q.shape[0] if call.cu_seqlens_q is None else call.cu_seqlens_q.shape[0] - 1


def capacity(call: Call) -> int:
    """The most key slots that a sequence can have."""
    if call.block_table is None:
        return call.k.shape[-3]
    return call.block_table.shape[1] * call.k.shape[1] if call.k.shape[0] else 0


def longest(bound: int | None) -> int:
    return FAR if bound is None else min(bound, FAR)


def prepare(call: Call) -> Index:
    if call.layout == "dense":
        return Index(None, None, None)
    paged = call.block_table is not None
    table = call.block_table if paged else call.key_mask
    given = (call.cu_seqlens_q, call.cu_seqlens_k, call.kv_lens, call.key_mask, call.block_table)
    sizes = (
        call.q.shape[-3],
        capacity(call),
        longest(call.max_seqlen_q),
        longest(call.max_seqlen_k),
        0 if table is None else table.shape[1],
        call.k.shape[0] if paged else 0,
        max(call.k.shape[1], 1) if paged else 1,
        call.key_mask is not None and call.positional,
    )
    known = {} if context.indices is None else context.indices
    key = (*map(id, given), *sizes)
    if key not in known:
        batch = sequences(call)
        spans = call.q.new_empty(batch, len(Span._fields), dtype=torch.int32)
        lookup = None if table is None else spans.new_empty(table.shape)
        index = Index(spans, lookup, None if call.cu_seqlens_q is None else spans.new_empty(1))
        arguments = (*index, *map(contiguous, given), *sizes)
        launch(index_kernel, batch, spans.device, *arguments, debug=True)  # keeps the assertions
        known[key] = index, given  # held, so that no other tensor gets one of their ids
    return known[key][0]
