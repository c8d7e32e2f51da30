"""Attention calls of every kind, as plain descriptions that Hypothesis can draw and shrink."""

import random
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

LAYOUTS = ("dense", "padded", "padded+cached", "cached", "packed", "paged", "paged+packed")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
STRIDES = ("contiguous", "heads first", "every other", "unaligned")
FEATURES = ("window", "softcap", "sinks", "alibi", "mask", "bias", "lse", "grouped", "value_dim")


def seeded(examples):
    """Hypothesis settings under which a test draws the same cases on every run."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@dataclass(frozen=True)
class Case:
    """Batched layouts use the largest of each length; the others become padding or spare slots."""

    layout: str = "dense"
    lengths: tuple = ((5, 7), (3, 3))  # (queries, keys) of each sequence
    dtype: torch.dtype = torch.float32
    head_dim: int = 16
    causal: bool = False
    features: frozenset = frozenset()
    window: tuple = (3, 1)  # used if "window" is a feature
    training: bool = False
    padding: str = "holes"  # or "left", "right"
    strides: str = "contiguous"
    page_size: int = 4
    seed: int = 0
    default_scale: bool = False  # otherwise the seed decides

    def fitted(self, accepts):
        """This case, less whatever `accepts(case)` objects to, or None if that isn't enough."""
        case = replace(self, features=frozenset(), training=False)
        if not accepts(case):
            return None
        for feature in random.Random(self.seed).sample(sorted(self.features), len(self.features)):
            richer = replace(case, features=case.features | {feature})
            case = richer if accepts(richer) else case
        richer = replace(case, training=self.training)
        return richer if accepts(richer) else case

    def build(self, device="cpu"):
        """`(q, k, v, keywords)` for `attnpin.attention` or the oracle."""
        return _Builder(self, device).build()


@st.composite
def cases(
    draw,
    layouts=LAYOUTS,
    dtypes=DTYPES,
    head_dims=(16, 8, 32, 64, 1, 23),
    page_sizes=(4, 1, 16, 7),
    longest=70,
    features=FEATURES,
):
    length = st.one_of(st.integers(1, longest), st.sampled_from((longest, 1, 0)))
    pair = st.one_of(length.map(lambda n: (n, n)), st.tuples(length, length))
    side = st.sampled_from((-1, 0, 1, 5, longest // 2))
    return Case(
        layout=draw(st.sampled_from(layouts)),
        lengths=tuple(draw(st.lists(pair, min_size=1, max_size=3))),
        dtype=draw(st.sampled_from(dtypes)),
        head_dim=draw(st.sampled_from(head_dims)),
        causal=draw(st.booleans()),
        features=frozenset(name for name in features if draw(st.booleans())),
        window=draw(st.tuples(side, side)),
        training=draw(st.booleans()),
        padding=draw(st.sampled_from(("holes", "left", "right"))),
        strides=draw(st.sampled_from(STRIDES)),
        page_size=draw(st.sampled_from(page_sizes)),
        seed=draw(st.integers(0, 2**16)),
    )


def restrided(x, strides):
    """The same values, laid out otherwise in memory."""
    if strides == "heads first":
        return x.transpose(-2, -3).contiguous().transpose(-2, -3)
    if strides == "every other":
        return torch.stack([x, x], dim=-1)[..., 0]
    if strides == "unaligned":
        return torch.cat([x[..., :1], x], dim=-1)[..., 1:]
    return x


class _Builder:
    def __init__(self, case, device):
        self.case, self.device = case, device
        self.generator = torch.Generator().manual_seed(case.seed)
        self.q_lens, self.k_lens = (list(side) for side in zip(*case.lengths, strict=True))
        self.batch, self.heads = len(case.lengths), 4
        self.packed, self.paged = "packed" in case.layout, "paged" in case.layout
        self.training = case.training and not self.paged
        self.keywords = {"causal": case.causal}

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def chance(self, probability, *shape):
        return torch.rand(shape, generator=self.generator) < probability

    def coin(self):
        return bool(self.chance(0.5))

    def index(self, values):
        return torch.as_tensor(values, dtype=torch.int32 if self.case.seed % 2 else torch.int64)

    def build(self):
        case = self.case
        q_rows, k_rows = self.query_rows(), self.key_rows()
        kv_heads = (1 + self.coin()) if "grouped" in case.features else self.heads
        value_dim = case.head_dim + 8 * ("value_dim" in case.features)
        q = self.normal(*q_rows, self.heads, case.head_dim)
        k = self.normal(*k_rows, kv_heads, case.head_dim)
        v = self.normal(*k_rows, kv_heads, value_dim)
        self.add_features(q_rows[-1])
        q, k, v = (restrided(x.to(self.device, case.dtype), case.strides) for x in (q, k, v))
        keywords = {
            name: x.to(self.device) if torch.is_tensor(x) else x
            for name, x in self.keywords.items()
        }
        for x in (q, k, v, keywords.get("sinks")):
            if x is not None:
                x.requires_grad_(self.training)
        for name in ("bias", "alibi_slopes"):
            if name in keywords and f"{name} gradient" in case.features:
                keywords[name].requires_grad_(self.training)
        return q, k, v, keywords

    def query_rows(self):
        if not self.packed:
            return self.batch, max(self.q_lens)
        self.keywords["cu_seqlens_q"] = self.index([0, *accumulate(self.q_lens)])
        if self.coin():
            self.keywords["max_seqlen_q"] = max(self.q_lens) + self.coin()
        return (sum(self.q_lens) + 3 * self.coin(),)

    def key_rows(self):
        layout, self.slots = self.case.layout, max(self.k_lens)
        if self.paged:
            return self.pages()
        if self.packed:
            if self.k_lens != self.q_lens or self.coin():
                self.keywords["cu_seqlens_k"] = self.index([0, *accumulate(self.k_lens)])
            if self.coin():
                self.keywords["max_seqlen_k"] = self.slots + self.coin()
            return (sum(self.k_lens) + 2 * self.coin(),)
        if "cached" in layout:
            self.keywords["kv_lens"] = self.index(self.k_lens)
            self.slots += 5 * self.coin()
        if "padded" in layout:
            real = self.key_mask()
            self.keywords["key_mask"] = real if self.coin() else real.long()
        return self.batch, self.slots

    def key_mask(self):
        if self.case.padding == "holes":
            return self.chance(0.7, self.batch, self.slots)
        real = torch.arange(self.slots) < torch.tensor(self.k_lens)[:, None] - int(self.coin())
        return real.flip(1) if self.case.padding == "left" else real

    def pages(self):
        size = self.case.page_size
        each = -(-self.slots // size) + 1
        table = torch.randperm(self.batch * each, generator=self.generator).view(self.batch, each)
        unused = torch.arange(each) * size >= torch.tensor(self.k_lens)[:, None]
        table[unused] = -1 if self.coin() else 10**6
        self.keywords |= {"block_table": self.index(table), "kv_lens": self.index(self.k_lens)}
        self.slots = each * size
        return self.batch * each, size

    def over_scores(self, queries):
        full = [self.batch, self.heads, queries, self.slots]
        shape = [size if self.chance(0.7) else 1 for size in full]
        return shape[2:] if self.chance(0.2) else shape

    def add_features(self, queries):
        features, keywords = self.case.features, self.keywords
        if self.chance(0.3) and not self.case.default_scale:
            keywords["scale"] = 0.7 * self.case.head_dim**-0.5
        if "window" in features:
            keywords["window_size"] = self.case.window
        if "softcap" in features:
            keywords["softcap"] = 2.0 if self.coin() else 30.0
        if "sinks" in features:
            keywords["sinks"] = self.normal(self.heads).to(self.case.dtype)
        if "alibi" in features:
            shape = (self.batch, self.heads)[self.coin() :]
            keywords["alibi_slopes"] = self.normal(*shape).abs() / 8
        if "mask" in features and not self.packed:
            keywords["mask"] = self.chance(0.8, *self.over_scores(queries))
        if "bias" in features and not self.packed:
            bias = self.normal(*self.over_scores(queries)).to(self.case.dtype)
            keywords["bias"] = bias.masked_fill(self.chance(0.1, *bias.shape), -torch.inf)
        if "lse" in features:
            keywords["return_lse"] = True
