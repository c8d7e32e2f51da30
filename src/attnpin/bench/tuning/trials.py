"""A piece of work for each tile that can be tuned.

Rounding to 16 bits would hide nearly every difference between two float32 sums. So in half of each
result the terms cancel in pairs, and what is left is the sum's own rounding error, bit for bit.
The kernel that is compared is then the very one that is timed.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attnpin
from attnpin.bench.tuning.shapes import Heads, Shapes, Weight
from attnpin.kernels.triton import launch, product_tiles, products, tiles
from attnpin.kernels.triton.operators import WIDEST_VALUE
from attnpin.kernels.triton.product_tiles import FEWEST_ROWS, MOST_GROUPED_ROWS, MOST_ROWS, Product

Normal = Callable[..., Tensor]

PEER_ATTENTION = SDPBackend.CUDNN_ATTENTION
PREFILL = (2, 4096)  # sequences, and the tokens of each
DECODE = (32, 2048)
FEWEST_TRAINING_ROWS = 512
_PRODUCT_TILES = 9  # the cheapest by the cost model
_POLICY = attnpin.Policy("triton", invariant=True)
_PAGE = 16
_BLOCK = 16  # of the terms that a tensor core adds at once


class Runs(NamedTuple):
    ours: Callable[[], Tensor]
    peer: Callable[[], Tensor]
    sums: Callable[[], Sequence[Tensor]]  # which no tile may change


class Trial(NamedTuple):
    work: str
    tiles: list[str]  # the default first
    defaults: set[str]  # those that some shape gets without tuning
    peer: str
    prepare: Callable[[], Runs]


def trials(shapes: Shapes, device: torch.device, dtype: torch.dtype) -> list[Trial]:
    """Sampling's come first, in case time runs out before training's."""
    gpu, generator = launch.gpu(device), torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device, dtype=dtype)
    defaults = set(map(str, product_tiles.table(gpu, dtype).defaults))

    def of_product(product: Product) -> Trial:
        choices = product_tiles.choices(gpu, product)
        prepare = partial(_linear if product.form == "linear" else _experts, normal, product)
        return Trial(choices.work, [*choices.tiles][:_PRODUCT_TILES], defaults, "cuBLAS", prepare)

    def of_attention(*stages: tiles.Pass) -> Iterator[Trial]:
        for heads in shapes.heads:
            block = launch.power_of_two(max(heads.width, heads.value_width))
            for stage in stages if block <= WIDEST_VALUE else ():
                choices = tiles.choices(gpu, dtype, block)[stage]
                prepare = partial(_ATTENTION[stage], normal, heads)
                yield Trial(choices.work, [*choices.tiles], set(), "cuDNN", prepare)

    forward = [product for weight in shapes.weights for product in _products(weight, dtype)]
    forward.sort(key=lambda product: product.M)
    every = [
        *map(of_product, forward),
        *of_attention("decode", "prefill"),
        *(of_product(gradient) for product in forward for gradient in _gradients(product)),
        *of_attention("query_gradient", "key_gradient"),
    ]
    return list({trial.work: trial for trial in every}.values())


def _products(weight: Weight, dtype: torch.dtype) -> Iterator[Product]:
    sizes = (weight.inputs, weight.outputs, weight.outputs_first)
    rows = FEWEST_ROWS
    while rows <= (MOST_GROUPED_ROWS if weight.experts else MOST_ROWS):
        yield Product(
            "grouped" if weight.experts else "linear", dtype, weight.experts or 1, rows, *sizes
        )
        rows *= 2


def _gradients(product: Product) -> Iterator[Product]:
    """A linear layer's weight gets its gradient from cuBLAS."""
    if product.M >= FEWEST_TRAINING_ROWS:
        yield product._replace(K=product.N, N=product.K, b_NK=not product.b_NK)
        if product.form == "grouped":
            yield product._replace(form="outer", b_NK=False)


def _pair(x: Tensor, axis: int, sign: int) -> None:
    """Make every second block along `axis` `sign` times the one before it."""
    lines, pairs = x.movedim(axis, -1), x.shape[axis] // (2 * _BLOCK)
    blocks = lines[..., : 2 * _BLOCK * pairs].unflatten(-1, (pairs, 2, _BLOCK))
    blocks[..., 1, :] = sign * blocks[..., 0, :]
    if sign < 0:
        lines[..., 2 * _BLOCK * pairs :] = 0


def _factors(normal: Normal, product: Product) -> tuple[Tensor, Tensor]:
    """`[M, K]` and `[X, K, N]`, or for an outer product `[M, N]`."""
    _, _, X, M, K, N, b_NK = product
    a = normal(M, K).pow_(3)  # terms of many sizes, so that small ones lose bits
    if product.form == "outer":
        b, axis = normal(M, N), 0
    else:
        b, axis = normal(X, N, K).mT if b_NK else normal(X, K, N), 1
    _pair(a, axis, 1)
    _pair(b[..., ::2], axis, -1)
    return a, b


def _product_runs(ours: Callable[[], Tensor], peer: Callable[[], Tensor]) -> Runs:
    return Runs(ours, peer, lambda: [ours()])


def _linear(normal: Normal, product: Product) -> Runs:
    a_MK, (b_KN,) = _factors(normal, product)
    ours = partial(products.linear, a_MK, b_KN.T, None)
    return _product_runs(ours, partial(torch.mm, a_MK, b_KN))


def _experts(normal: Normal, product: Product) -> Runs:
    """Our rows go to experts at random. cuBLAS has the easier work of equal shares."""
    a, b = _factors(normal, product)
    X, M = product.matrices, product.M
    chosen_M = torch.randint(X, (M,), generator=torch.Generator().manual_seed(0))
    ends_X = chosen_M.bincount(minlength=X).cumsum(0).int().to(a.device)
    busy = min(X, M)

    def shares(x: Tensor) -> Tensor:
        return x[: M // busy * busy].unflatten(0, (busy, -1))

    if product.form == "grouped":
        ours = partial(products.grouped_matmul, a, b, ends_X)
        return _product_runs(ours, partial(torch.bmm, shares(a), b[:busy]))
    ends_X -= ends_X % (2 * _BLOCK)  # so that no group holds half of a pair
    ours = partial(products.grouped_outer, a, b, ends_X)
    return _product_runs(ours, partial(torch.bmm, shares(a).mT, shares(b)))


def _qkv(normal: Normal, heads: Heads, batch: int, queries: int, keys: int) -> list[Tensor]:
    q = normal(batch, queries, heads.queries, heads.width)
    k, v = (normal(batch, keys, heads.keys, size) for size in (heads.width, heads.value_width))
    _pair(q, 1, 1)
    _pair(k, 1, 1)
    _pair(v[::2], 1, -1)
    return [q, k, v.mul_(256)]  # what is left of a sum must not underflow float16


def _attend(*qkv: Tensor, causal: bool = True, **layout: Any) -> Any:
    return attnpin.attention(*qkv, causal=causal, return_lse=True, policy=_POLICY, **layout)


def _cudnn(*qkv: Tensor, causal: bool = True) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    with sdpa_kernel(PEER_ATTENTION):
        out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def _decode(normal: Normal, heads: Heads) -> Runs:
    batch, keys = DECODE
    q, k, v = _qkv(normal, heads, batch, 1, keys)
    table = torch.arange(batch * keys // _PAGE, dtype=torch.int32, device=q.device).view(batch, -1)
    pages = [x.view(-1, _PAGE, *x.shape[2:]) for x in (k, v)]
    sums = partial(_attend, q, *pages, block_table=table, kv_lens=table.new_full((batch,), keys))
    return Runs(lambda: sums()[0], partial(_cudnn, q, k, v, causal=False), sums)


def _prefill(normal: Normal, heads: Heads) -> Runs:
    qkv = _qkv(normal, heads, *PREFILL, PREFILL[1])

    def sums() -> list[Tensor]:
        """A causal row sees only one block of its last pair. Both calls run the same kernel."""
        return [*_attend(*qkv), *_attend(*qkv, causal=False)]

    return Runs(lambda: _attend(*qkv)[0], partial(_cudnn, *qkv), sums)


def _training(normal: Normal, heads: Heads) -> Runs:
    """The forward pass is timed too: a graph can capture a backward pass only together with it."""
    qkv = _qkv(normal, heads, *PREFILL, PREFILL[1])
    upstream = normal(*qkv[0].shape[:3], heads.value_width)
    _pair(upstream[::2], 1, -1)

    def gradients(attend: Callable[..., Tensor], causal: bool = True) -> Sequence[Tensor]:
        leaves = [x.detach().requires_grad_() for x in qkv]
        return torch.autograd.grad(attend(*leaves, causal=causal), leaves, upstream)

    ours = partial(gradients, lambda *qkv, causal: _attend(*qkv, causal=causal)[0])
    return Runs(lambda: ours()[0], lambda: gradients(_cudnn)[0], lambda: [*ours(), *ours(False)])


_ATTENTION = {
    "decode": _decode,
    "prefill": _prefill,
    "query_gradient": _training,
    "key_gradient": _training,
}
