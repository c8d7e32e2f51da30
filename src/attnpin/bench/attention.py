"""The attention benchmarks. attnpin always runs through the public call, invariant."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import attnpin
from attnpin.backends.limits import show
from attnpin.bench import peers
from attnpin.bench.peers import sdpa
from attnpin.bench.work import OURS, Run, Work

ours = partial(attnpin.attention, policy=attnpin.Policy("native", invariant=True))

HEADS, WINDOW = 8, 256
DOCUMENTS = (37, 411, 96, 700, 18, 255, 130, 520, 64, 333, 201, 9, 612, 150, 280, 280)


@dataclass(frozen=True)
class Sizes:
    lengths: tuple[int, ...] = (512, 2048, 8192)
    head_dims: tuple[int, ...] = (64, 128)
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)
    sparse_length: int = 4096
    cached_keys: int = 2048
    longest: int = 32768
    with_flex: bool = True
    narrowing: int = 1  # divides a model's widths

    def flex(self, tensors: list[Tensor], visible: peers.Visible | None) -> dict[str, Run]:
        q, k, v = tensors
        return peers.flex(q, k, v, visible) if self.with_flex else {}


QUICK = Sizes(
    (512,), (64,), sparse_length=1024, cached_keys=512, longest=2048, with_flex=False, narrowing=4
)


def _inputs(
    length: int, dim: int, dtype: torch.dtype, heads: tuple[int, int] = (HEADS, HEADS)
) -> list[Tensor]:
    rng = torch.Generator().manual_seed(0)
    query_heads, kv_heads = heads
    return [
        torch.randn(1, length, count, dim, generator=rng).to(dtype)
        for count in (query_heads, kv_heads, kv_heads)
    ]


def _flops(pairs: float, dim: int, heads: int = HEADS) -> float:
    """Two products over the visible pairs of a query and a key."""
    return 4 * pairs * dim * heads


def _triangle(length: int) -> float:
    return length * (length + 1) / 2


def _case(dtype: torch.dtype, length: int, dim: int) -> str:
    return f"{show(dtype)}, {length} tokens, D {dim}"


def with_backward(attend: Callable[..., Tensor], tensors: list[Tensor]) -> Run:
    leaves = [x.requires_grad_() for x in tensors]
    grad = leaves[2].detach().clone()  # any will do; this one is in each contender's own layout
    return lambda: torch.autograd.grad(attend(*leaves), leaves, grad)


def _training_runs(tensors: list[Tensor]) -> dict[str, Run]:
    return {
        "sdpa": with_backward(partial(sdpa, is_causal=True), peers.heads_first(*tensors)),
        OURS: with_backward(partial(ours, causal=True), tensors),
    }


def forward(sizes: Sizes, causal: bool) -> Iterator[Work]:
    """Flex is left out: it takes long to compile, and SDPA is faster at dense attention."""
    lengths = sizes.lengths if causal else sizes.lengths[:2]
    for dtype, length, dim in itertools.product(sizes.dtypes, lengths, sizes.head_dims):
        tensors = _inputs(length, dim, dtype)
        theirs = peers.heads_first(*tensors)
        contenders: dict[str, Run] = {
            OURS: partial(ours, *tensors, causal=causal),
            "sdpa": partial(sdpa, *theirs, is_causal=causal),
        }
        flops = _flops(_triangle(length) if causal else length**2, dim)
        group = "causal forward" if causal else "non-causal forward"
        yield Work(group, _case(dtype, length, dim), contenders, flops)


def training(sizes: Sizes) -> Iterator[Work]:
    """Flex has no backward pass on a CPU."""
    for dtype, length, dim in itertools.product(sizes.dtypes, sizes.lengths[:2], sizes.head_dims):
        flops = 3.5 * _flops(_triangle(length), dim)  # two products forward and five backward
        runs = _training_runs(_inputs(length, dim, dtype))
        yield Work("causal forward + backward", _case(dtype, length, dim), runs, flops)


def window(sizes: Sizes) -> Iterator[Work]:
    length, dim = sizes.sparse_length, sizes.head_dims[0]
    for dtype in sizes.dtypes:
        q, k, v = _inputs(length, dim, dtype)
        theirs = peers.heads_first(q, k, v)
        contenders: dict[str, Run] = {
            OURS: partial(ours, q, k, v, causal=True, window_size=(WINDOW - 1, 0)),
            "sdpa loop": peers.sdpa_per_window(theirs[0], theirs[1], theirs[2], WINDOW),
            **sizes.flex(theirs, lambda i, j: (j <= i) & (i - j < WINDOW)),
        }
        flops = _flops(_triangle(WINDOW) + (length - WINDOW) * WINDOW, dim)
        yield Work(f"window of {WINDOW}", _case(dtype, length, dim), contenders, flops)


def packed(sizes: Sizes) -> Iterator[Work]:
    lengths = [length * sizes.sparse_length // sum(DOCUMENTS) for length in DOCUMENTS]
    boundaries, dim = [0, *itertools.accumulate(lengths)], sizes.head_dims[0]
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    for dtype in sizes.dtypes:
        q, k, v = _inputs(boundaries[-1], dim, dtype)
        theirs = peers.heads_first(q, k, v)
        contenders: dict[str, Run] = {
            OURS: partial(
                ours, q[0], k[0], v[0], causal=True, cu_seqlens_q=torch.tensor(boundaries)
            ),
            "sdpa loop": peers.sdpa_per_document(theirs[0], theirs[1], theirs[2], boundaries),
            **sizes.flex(theirs, lambda i, j: (j <= i) & (document[i] == document[j])),
        }
        flops = _flops(sum(map(_triangle, lengths)), dim)
        group = f"{len(lengths)} packed documents"
        yield Work(group, _case(dtype, boundaries[-1], dim), contenders, flops)


def decode(sizes: Sizes) -> Iterator[Work]:
    """SDPA has no pages, so it reads a contiguous cache in both cases."""
    batch, heads, kv_heads, dim, page_size, keys = 8, 32, 8, 128, 16, sizes.cached_keys
    rng = torch.Generator().manual_seed(0)
    table = torch.randperm(batch * keys // page_size, generator=rng).view(batch, -1)
    paging = {"block_table": table, "kv_lens": torch.full((batch,), keys)}
    for dtype in sizes.dtypes:
        q = torch.randn(batch, 1, heads, dim, generator=rng).to(dtype)
        k, v = torch.randn(2, batch, keys, kv_heads, dim, generator=rng).to(dtype)
        folded = partial(sdpa, q.view(batch, kv_heads, -1, dim), *peers.heads_first(k, v))
        order = table.flatten().argsort()
        pages = [x.view(-1, page_size, kv_heads, dim)[order] for x in (k, v)]
        layouts = {"": partial(ours, q, k, v), ", paged": partial(ours, q, *pages, **paging)}
        for suffix, run in layouts.items():
            case = f"{show(dtype)}, {keys} keys{suffix}"
            yield Work("decode", case, {OURS: run, "sdpa": folded}, bytes_read=k.nbytes + v.nbytes)


def _on_one_thread(run: Run) -> object:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return run()
    finally:
        torch.set_num_threads(threads)


def growth(sizes: Sizes) -> Iterator[Work]:
    """Memory at length, time against length, and time against threads."""
    dim, length = sizes.head_dims[0], sizes.sparse_length
    for dtype in sizes.dtypes:
        tensors = _inputs(sizes.longest, dim, dtype, heads=(1, 1))
        each = tensors[0].nbytes  # q, k, v, out and their gradients are all this large
        yield Work(
            "memory, forward + backward",
            f"{_case(dtype, sizes.longest, dim)}, 1 head",
            _training_runs(tensors),
            3.5 * _flops(_triangle(sizes.longest), dim, heads=1),
            tensor_bytes=8 * each,
            result_bytes=4 * each,
        )

    windowed = partial(ours, causal=True, window_size=(WINDOW - 1, 0))
    tensors = _inputs(4 * length, dim, torch.float32)
    quarters = list(zip(*(x.split(length, dim=1) for x in tensors), strict=True))
    contenders: dict[str, Run] = {
        OURS: partial(windowed, *tensors),
        "in 4 quarters": lambda: [windowed(*quarter) for quarter in quarters],
    }
    yield Work("window against length", _case(torch.float32, 4 * length, dim), contenders)

    one_head = _inputs(2 * length, dim, torch.float32, heads=(1, 1))
    _, k, v = _inputs(8 * sizes.longest, dim, torch.float32, heads=(1, 1))
    runs: dict[str, Run] = {
        f"prefill, {HEADS} heads": partial(ours, *_inputs(length, dim, torch.float32), causal=True),
        "prefill, 1 head": partial(ours, *(x.clone() for x in one_head), causal=True),
        "forward + backward, 1 head": with_backward(partial(ours, causal=True), one_head),
        "decode, 1 key/value head": partial(ours, torch.randn(1, 1, 8, dim), k, v),
    }
    for case, run in runs.items():
        yield Work("threads", case, {OURS: run, "1 thread": partial(_on_one_thread, run)})


GROUPS: dict[str, Callable[[Sizes], Iterator[Work]]] = {
    "causal": partial(forward, causal=True),
    "noncausal": partial(forward, causal=False),
    "backward": training,
    "window": window,
    "packed": packed,
    "decode": decode,
    "growth": growth,
}
