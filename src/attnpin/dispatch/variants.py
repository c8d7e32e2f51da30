"""One causal sequence, and the other ways to ask for its tokens, which must give the same bits."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnpin.records.call import Call

TOKENS, HEADS, KV_HEADS = 601, 4, 2  # enough keys to be split, and a ragged last tile
PADDING, PAGE_SIZE = 37, 256


class Variant(NamedTuple):
    call: Call
    found: Any = 0  # where its output holds tokens of the sequence
    tokens: slice = slice(None)  # which ones


def sequence(head_dim: int, value_dim: int, device: Any, dtype: torch.dtype) -> Call:
    generator = torch.Generator().manual_seed(0)

    def values(heads: int, width: int) -> Tensor:
        # Whole numbers, scaled: a float generator's bits vary with the instruction set.
        whole = torch.randint(
            -4000, 4000, (1, TOKENS, heads, width), generator=generator, device="cpu"
        )
        return (whole.float() / 2047).to(dtype).to(device)

    q, k, v = values(HEADS, head_dim), values(KV_HEADS, head_dim), values(KV_HEADS, value_dim)
    return Call(q, k, v, scale=head_dim**-0.5, causal=True)


def _batch(alone: Call) -> Iterator[Variant]:
    yield Variant(_each(alone, lambda x: torch.cat([x.flip(1)] * 3 + [x, x.roll(5, 1)])), 3)


def _padding(alone: Call) -> Iterator[Variant]:
    for before, after in ((PADDING, 0), (0, PADDING)):
        real = pad(alone.q.new_ones(1, TOKENS, dtype=torch.bool), (before, after))
        q, k, v = (_padded(x, before, after) for x in alone[:3])
        yield Variant(alone._replace(q=q, k=k, v=v, key_mask=real), real)


def _packing(alone: Call) -> Iterator[Variant]:
    ends = _index(alone, 0, PADDING, PADDING + TOKENS)
    packed = _each(alone, lambda x: _padded(x, PADDING, 0)[0])
    yield Variant(packed._replace(cu_seqlens_q=ends, cu_seqlens_k=ends), slice(PADDING, None))


def _decoding(alone: Call) -> Iterator[Variant]:
    return (_part(alone, end - 1, end) for end in (70, 300, TOKENS))


def _chunks(alone: Call) -> Iterator[Variant]:
    return (_part(alone, *span) for span in ((0, 45), (45, 333), (333, TOKENS)))


def _caches(alone: Call) -> Iterator[Variant]:
    k, v = (_padded(x, 0, 3 * PAGE_SIZE - TOKENS) for x in alone[1:3])
    k_pages, v_pages = (x[0].unflatten(0, (3, PAGE_SIZE)).flip(0) for x in (k, v))
    for last in (slice(-1, None), slice(-2, None)):
        cached = alone._replace(q=alone.q[:, last], k=k, v=v, kv_lens=_index(alone, TOKENS))
        yield Variant(cached, 0, last)
        table = _index(alone, 2, 1, 0)[None]
        yield Variant(cached._replace(k=k_pages, v=v_pages, block_table=table), 0, last)


def _strides(alone: Call) -> Iterator[Variant]:
    yield Variant(_each(alone, lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)))
    yield Variant(_each(alone, lambda x: pad(x, (1, 0))[..., 1:]))


def _gradient_mode(alone: Call) -> Iterator[Variant]:
    yield Variant(_each(alone, lambda x: x.clone().requires_grad_()))


# Run these with gradients on.
VARIANTS: dict[str, Callable[[Call], Iterator[Variant]]] = {
    "batch size and neighbours": _batch,
    "left or right padding": _padding,
    "packing": _packing,
    "decoding": _decoding,
    "chunked prefill": _chunks,
    "kind of cache": _caches,
    "strides and alignment": _strides,
    "gradient mode": _gradient_mode,
}


def _each(alone: Call, change: Callable[[Tensor], Tensor]) -> Call:
    return alone._replace(q=change(alone.q), k=change(alone.k), v=change(alone.v))


def _part(alone: Call, start: int, end: int) -> Variant:
    call = alone._replace(q=alone.q[:, start:end], k=alone.k[:, :end], v=alone.v[:, :end])
    return Variant(call, 0, slice(start, end))


def _padded(x: Tensor, before: int, after: int) -> Tensor:
    return pad(x, (0, 0, 0, 0, before, after), value=1.0)


def _index(alone: Call, *values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=alone.q.device)
