"""Check the values in index tensors, for backends that don't do so themselves."""

import weakref
from collections import deque
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from attnpin.compat.torch import assert_async, version_of
from attnpin.records.call import Call
from attnpin.records.tracing import is_traced

_BAD_INDICES = "attnpin: bad cu_seqlens, max_seqlen, kv_lens or block_table"
# The latest checks on a device: what each depended on, and the tensors whose ids that holds.
# A model's full and sliding layers each have their own.
_checked: deque[tuple[Any, list[weakref.ref[Tensor]]]] = deque(maxlen=4)


def check_indices(call: Call) -> Call:
    """Raise `ValueError` on a CPU; on other devices, assert without waiting for the result."""
    if not call.q.is_cpu:
        if is_traced(call.q) or _is_new(call):
            assert_async(indices_are_valid(call), _BAD_INDICES)
        return call
    cu_seqlens_q, kv_lens = call.cu_seqlens_q, call.kv_lens
    arguments = (
        *(cu_seqlens_q, call.cu_seqlens_k, kv_lens, call.block_table),
        *(call.max_seqlen_q, call.max_seqlen_k, call.q.shape[0], call.k.shape[0], call.k.shape[1]),
    )
    if not is_traced(call.q):
        _check_on_host(*arguments)
        return call
    # Adding the operator's zero keeps it in the graph, and ahead of whatever reads an index.
    zero = _check_when_run(*arguments)
    names = ("cu_seqlens_q", "cu_seqlens_k", "kv_lens", "block_table")
    given = {name: getattr(call, name) for name in names}
    return call._replace(**{name: x + zero for name, x in given.items() if x is not None})


def _is_new(call: Call) -> bool:
    """Whether these indices still need checking. If so, they count as checked from now on.

    The check launches about ten kernels, and a model passes the same tensors to every layer.
    """
    indices = (call.cu_seqlens_q, call.cu_seqlens_k, call.kv_lens, call.block_table)
    given = [x for x in indices if x is not None]
    # Writes to an inference tensor aren't counted, and a CUDA graph is replayed on other values.
    if any(map(Tensor.is_inference, given)):
        return True
    if call.q.is_cuda and torch.cuda.is_current_stream_capturing():
        return True
    state = [None if x is None else (id(x), version_of(x)) for x in indices]
    key = (state, call.q.shape, call.k.shape, call.max_seqlen_q, call.max_seqlen_k)
    for earlier, tensors in tuple(_checked):
        if earlier == key and all(alive() is not None for alive in tensors):
            return False
    _checked.append((key, list(map(weakref.ref, given))))
    return True


def indices_are_valid(call: Call) -> Tensor:
    """One boolean, left on the device."""
    tests = []
    for boundaries, rows, longest in (
        (call.cu_seqlens_q, call.q.shape[0], call.max_seqlen_q),
        (call.cu_seqlens_k, call.k.shape[0], call.max_seqlen_k),
    ):
        if boundaries is not None:
            tests += [boundaries[:1] == 0, boundaries[-1:] <= rows]
            tests.append(_between(boundaries.diff(), rows if longest is None else longest))
    if call.kv_lens is not None:
        pages, slots = call.k.shape[:2]
        if call.block_table is not None:
            unused = ~_pages_in_use(call.block_table, call.kv_lens, slots)
            tests.append((_between(call.block_table, pages - 1) | unused).flatten())
            slots = slots * call.block_table.shape[1]
        tests.append(_between(call.kv_lens, slots))
        if call.max_seqlen_k is not None:
            tests.append(call.kv_lens <= call.max_seqlen_k)
    return torch.cat(tests).all()


def _between(x: Tensor, highest: int) -> Tensor:
    return (x >= 0) & (x <= highest)


def _pages_in_use(block_table: Tensor, kv_lens: Tensor, page_size: int) -> Tensor:
    first_slots = torch.arange(block_table.shape[1], device=kv_lens.device) * page_size
    return first_slots < kv_lens[:, None]


def _check_on_host(
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    kv_lens: Tensor | None,
    block_table: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    q_rows: int,
    k_rows: int,
    slots: int,
) -> Tensor:
    if cu_seqlens_q is not None:
        _check_boundaries("q", cu_seqlens_q.tolist(), q_rows, max_seqlen_q)
    if cu_seqlens_k is not None:
        _check_boundaries("k", cu_seqlens_k.tolist(), k_rows, max_seqlen_k)
    if kv_lens is not None:
        pages_each = 1 if block_table is None else block_table.shape[1]
        _check_lengths(kv_lens.tolist(), slots * pages_each, max_seqlen_k)
        if block_table is not None:
            _check_pages(block_table, kv_lens, k_rows, slots)
    return _zero()


def _zero(*_: object) -> Tensor:
    return torch.zeros((), dtype=torch.int32, device="cpu")


_check_when_run = torch.library.custom_op("attnpin::check_indices", _check_on_host, mutates_args=())
_check_when_run.register_fake(_zero)


def _check_boundaries(side: str, boundaries: list[int], rows: int, bound: int | None) -> None:
    name = f"cu_seqlens_{side}"
    if boundaries[0] != 0:
        raise ValueError(
            f"{name} starts at {boundaries[0]}; it must start at 0. "
            "Sequences of 5 and 7 tokens have the boundaries [0, 5, 12]."
        )
    for index, (start, end) in enumerate(pairwise(boundaries), 1):
        if end < start:
            raise ValueError(
                f"{name} decreases from {start} to {end} at index {index}. "
                "Pass the running sum of the lengths, not the lengths."
            )
        _check_bound(side, end - start, bound)
    if boundaries[-1] > rows:
        raise ValueError(
            f"{name} ends at {boundaries[-1]}, but {side} has only {rows} rows. "
            f"Pass the boundaries of the sequences that {side} holds."
        )


def _check_bound(side: str, length: int, bound: int | None) -> None:
    if bound is not None and length > bound:
        raise ValueError(
            f"max_seqlen_{side} is {bound}, but a sequence has {length} tokens. "
            "Pass an upper bound, or leave it out."
        )


def _check_lengths(lengths: list[int], capacity: int, bound: int | None) -> None:
    for index, length in enumerate(lengths):
        if not 0 <= length <= capacity:
            raise ValueError(
                f"kv_lens[{index}] is {length}; it must be from 0 to the cache's capacity, "
                f"{capacity}. It counts the slots in use, the new tokens included."
            )
        _check_bound("k", length, bound)


def _check_pages(block_table: Tensor, kv_lens: Tensor, pages: int, page_size: int) -> None:
    bad = _pages_in_use(block_table, kv_lens, page_size) & ~_between(block_table, pages - 1)
    if bad.any():
        row, column = bad.nonzero()[0].tolist()
        raise ValueError(
            f"block_table[{row}, {column}] is {int(block_table[row, column])}, but k has {pages} "
            "pages. Every page that kv_lens reaches must be one of them, counting from 0."
        )
