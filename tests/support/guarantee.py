"""Each line of the guarantee, as a check of bits that takes a `Subject` and a `Sample`.

Wherever a check needs filler (padding, spare slots, other documents), our own kernels get NaN.
"""

from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st
from support.cases import DTYPES, STRIDES, restrided
from support.oracle import results

FEATURES = ("window", "softcap", "sinks", "alibi", "value_dim", "lse")


@dataclass(frozen=True)
class Sample:
    """One causal sequence."""

    tokens: int = 45
    cut: int = 19  # sizes the padding, the chunks and the window
    dtype: torch.dtype = torch.float32
    head_dim: int = 16
    heads: tuple = (4, 2)
    features: frozenset = frozenset()
    seed: int = 0


def samples(longest=150, dtypes=DTYPES, head_dims=(16, 64, 8, 23, 128)):
    return st.builds(
        Sample,
        tokens=st.one_of(st.just(longest), st.integers(2, longest)),
        cut=st.integers(1, longest // 2),
        dtype=st.sampled_from((dtypes[0], *dtypes)),
        head_dim=st.sampled_from(head_dims),
        heads=st.sampled_from(((4, 2), (2, 2), (9, 3), (8, 1))),
        features=st.frozensets(st.sampled_from(FEATURES)),
        seed=st.integers(0, 2**16),
    )


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def same_bits(a, b):
    """Stricter than `torch.equal`, to which 0.0 and -0.0 are the same."""
    integer = {2: torch.int16, 4: torch.int32}[a.dtype.itemsize]
    return a.dtype == b.dtype and torch.equal(a.view(integer), b.view(integer))


class Trial:
    """A sample's tensors, `[T, heads, dim]`, and what the subject gives for them alone."""

    def __init__(self, subject, sample):
        self.subject, self.sample = subject, sample
        self.tokens, self.cut = sample.tokens, sample.cut
        self.generator = torch.Generator().manual_seed(sample.seed)
        heads, kv_heads = sample.heads
        value_dim = sample.head_dim + 8 * ("value_dim" in sample.features)
        self.q = self.normal(self.tokens, heads, sample.head_dim)
        self.k = self.normal(self.tokens, kv_heads, sample.head_dim)
        self.v = self.normal(self.tokens, kv_heads, value_dim)
        optional = {
            "window": {"window_size": (self.cut, 0)},
            "softcap": {"softcap": 5.0},
            "sinks": {"sinks": self.normal(heads)},
            "alibi": {"alibi_slopes": self.normal(heads).float().abs() / 8},
            "lse": {"return_lse": True},
        }
        self.keywords = {"causal": True}
        for name in sample.features & optional.keys():
            self.keywords |= optional[name]
        self.alone = None

    @property
    def qkv(self):
        return self.q, self.k, self.v

    def normal(self, *shape):
        values = torch.randn(shape, generator=self.generator)
        return values.to(self.subject.device, self.sample.dtype)

    def filler(self, like, rows):
        values = self.normal(rows, *like.shape[1:])
        return (
            values * torch.nan if self.subject.backend.invariance == "by construction" else values
        )

    def surrounded(self, x, before, after):
        return torch.cat([self.filler(x, before), x, self.filler(x, after)])

    def accepted(self):
        return not self.subject.objections(*(x[None] for x in self.qkv), **self.keywords)

    def run(self, q, k, v, attend=None, **layout):
        """`[out, lse]` with tokens first, and batches flattened."""
        keywords = self.keywords | layout
        if reasons := self.subject.objections(q, k, v, **keywords):
            assume(not self.sample.features)
            pytest.skip(reasons[0])
        found = (attend or self.subject)(q, k, v, **keywords)
        found = [found[0], found[1].mT] if "lse" in self.sample.features else [found]
        return [x.detach().flatten(0, q.ndim - 3) for x in found]

    def expect(self, found, rows=slice(None), tokens=slice(None)):
        """Assert that `rows` of `found` have the bits that `tokens` have alone."""
        if self.alone is None:
            self.alone = self.run(*(x[None] for x in self.qkv))
        for name, here, alone in zip(("out", "lse"), found, self.alone, strict=False):
            assert same_bits(here[rows], alone[tokens]), f"the bits of {name} differ"


def check_line(line, subject, sample):
    """For a Hypothesis test: one line, with as many of the sample's features as are accepted."""
    fitted = replace(sample, features=frozenset())
    assume(Trial(subject, fitted).accepted())
    for feature in sorted(sample.features):
        richer = replace(fitted, features=fitted.features | {feature})
        fitted = richer if Trial(subject, richer).accepted() else fitted
    line(Trial(subject, fitted))


def batch_size_and_neighbours(t):
    batch = (t.surrounded(x, 2 * t.tokens, t.tokens).unflatten(0, (4, -1)) for x in t.qkv)
    t.expect(t.run(*batch), slice(2 * t.tokens, 3 * t.tokens))


def later_tokens(t):
    seen = slice(max(1, t.tokens - t.cut))
    t.expect(t.run(*(x[None, seen] for x in t.qkv)), tokens=seen)


def left_or_right_padding(t):
    for before, after in ((t.cut, 0), (0, t.cut), (1, 2)):
        real = t.subject.tensor([[0] * before + [1] * t.tokens + [0] * after], torch.bool)
        padded = (t.surrounded(x, before, after)[None] for x in t.qkv)
        t.expect(t.run(*padded, key_mask=real), real[0])


def holes(t):
    real = torch.randperm(t.tokens + t.cut, generator=t.generator).to(t.q.device) < t.tokens
    spread = (t.filler(x, len(real)).index_put((real,), x)[None] for x in t.qkv)
    t.expect(t.run(*spread, key_mask=real[None]), real)


def packing(t):
    end = t.cut + t.tokens
    boundaries = t.subject.tensor([0, t.cut, t.cut, end, end + 3])
    packed = (t.surrounded(x, t.cut, 5) for x in t.qkv)
    t.expect(t.run(*packed, cu_seqlens_q=boundaries), slice(t.cut, end))


def _chunks(t):
    """Decoding at both ends and in the middle, and chunks of a few sizes."""
    middle = min(t.cut, t.tokens - 1)
    spans = {(0, 1), (middle, middle + 1), (t.tokens - 1, t.tokens), (middle, t.tokens)}
    return [slice(*span) for span in sorted(spans | {(max(0, t.tokens - 3), t.tokens)})]


def decoding_and_chunked_prefill(t):
    for chunk in _chunks(t):
        found = t.run(t.q[None, chunk], t.k[None, : chunk.stop], t.v[None, : chunk.stop])
        t.expect(found, tokens=chunk)


def decoding_in_a_padded_batch(t):
    real = t.subject.tensor([[0] * t.cut + [1] * t.tokens, [1] * (t.cut + t.tokens)], torch.bool)
    k, v = (t.surrounded(x, t.cut, t.cut + t.tokens).unflatten(0, (2, -1)) for x in (t.k, t.v))
    q = t.surrounded(t.q[-1:], 0, 1)[:, None]
    t.expect(t.run(q, k, v, key_mask=real), slice(1), slice(-1, None))


def a_static_cache(t):
    for chunk in _chunks(t):
        spare = t.tokens + t.cut - chunk.stop
        k, v = (t.surrounded(x[: chunk.stop], 0, spare)[None] for x in (t.k, t.v))
        found = t.run(t.q[None, chunk], k, v, kv_lens=t.subject.tensor([chunk.stop]))
        t.expect(found, tokens=chunk)


def a_sliding_cache(t):
    t.keywords["window_size"] = (t.cut, 0)
    for chunk in _chunks(t):
        kept = slice(max(0, chunk.start - t.cut), chunk.stop)
        t.expect(t.run(t.q[None, chunk], t.k[None, kept], t.v[None, kept]), tokens=chunk)


def a_paged_cache(t):
    size = t.cut if t.subject.backend.invariance == "by construction" else 256
    pages = t.tokens // size + 2
    shuffle = torch.randperm(pages, generator=t.generator).to(t.q.device)
    k, v = (
        t.surrounded(x, 0, pages * size - t.tokens).unflatten(0, (pages, size))[shuffle]
        for x in (t.k, t.v)
    )
    paged = {"block_table": shuffle.argsort()[None].int(), "kv_lens": t.subject.tensor([t.tokens])}
    t.expect(t.run(t.q[None, -1:], k, v, **paged), tokens=slice(-1, None))
    t.expect(t.run(t.q, k, v, cu_seqlens_q=t.subject.tensor([0, t.tokens]), **paged))


def strides_and_alignment(t):
    for strides in STRIDES[1:]:
        t.expect(t.run(*(restrided(x[None], strides) for x in t.qkv)))


def thread_count(t):
    for count in (1, 2, 5):
        with threads(count):
            whole = t.run(*(x[None] for x in t.qkv))
            last = t.run(t.q[None, -1:], t.k[None], t.v[None])
        t.expect(whole)
        t.expect(last, tokens=slice(-1, None))


def gradient_mode(t):
    with torch.inference_mode():
        found = t.run(*(x[None] for x in t.qkv))
    t.expect(found)
    t.expect(t.run(*(x[None].requires_grad_() for x in t.qkv)))


def gradients_on_every_run_and_thread_count(t):
    q, k, v = (torch.stack([x, x.flip(0)]).requires_grad_() for x in t.qkv)
    t.run(q, k, v)  # skips a backend that has no gradients
    if "sinks" in t.keywords:
        t.keywords["sinks"].requires_grad_()
    expected = results(t.subject, q, k, v, **t.keywords)
    for count in (1, 2, 5):
        with threads(count):
            found = results(t.subject, q, k, v, **t.keywords)
        for name, value in found.items():
            assert same_bits(value, expected[name]), f"{name} differs at {count} threads"


def nan_elsewhere_reaches_no_gradient(t):
    if t.subject.backend.invariance != "by construction":
        pytest.skip("promised for our own kernels only")
    end = t.cut + t.tokens
    real = t.subject.tensor([[0] * t.cut + [1] * t.tokens], torch.bool)
    wide = [t.surrounded(x, t.cut, 0).requires_grad_() for x in t.qkv]
    boundaries = t.subject.tensor([0, t.cut, end])
    packed = results(t.subject, *wide, cu_seqlens_q=boundaries, **t.keywords)
    padded = results(t.subject, *(x[None] for x in wide), key_mask=real, **t.keywords)
    for name in ("dq", "dk", "dv"):
        assert packed[name][t.cut :].isfinite().all(), f"another document reached {name}"
        assert padded[name].isfinite().all(), f"padding reached {name}"


# Compilation and processes are dear, so the conformance suite tries each on one fixed sample.
LINES = (
    batch_size_and_neighbours,
    later_tokens,
    left_or_right_padding,
    holes,
    packing,
    decoding_and_chunked_prefill,
    decoding_in_a_padded_batch,
    a_static_cache,
    a_sliding_cache,
    a_paged_cache,
    strides_and_alignment,
    thread_count,
    gradient_mode,
    gradients_on_every_run_and_thread_count,
    nan_elsewhere_reaches_no_gradient,
)
