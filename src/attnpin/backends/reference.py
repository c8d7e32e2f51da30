"""Plain PyTorch: every feature, on any device, a block of queries at a time.

When traced, forward and backward are custom operators, so that the graph holds no loop over blocks
and serves every length. Backward recomputes each block, which bounds its memory too.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnpin.backends.base import Backend
from attnpin.records.call import UNLIMITED, Call
from attnpin.records.request import Request
from attnpin.records.tracing import is_traced

SCORES_PER_BLOCK = 2**22


class Reference(Backend):
    name = "reference"
    summary = "plain PyTorch, every feature, any device"
    limits = ()
    invariance = "never"
    run_on = ("cpu",)

    def run(self, call: Call, request: Request) -> tuple[Tensor, Tensor | None]:
        if call.block_table is not None:
            call = _gather_pages(call, call.block_table)
        # Drawn on the host, where the generators that replay it in backward are seeded.
        seed = torch.randint(2**62, (), device="cpu") if call.dropout_p else None
        # A custom operator's first eager call imports Dynamo, which takes seconds.
        attend = _forward_op if is_traced(call.q) else _Eager.apply
        out, lse = attend(
            *(call.q, call.k, call.v, call.sinks, call.alibi_slopes, call.bias, call.mask),
            *(call.key_mask, call.kv_lens, call.cu_seqlens_q, call.cu_seqlens_k, seed),
            *(call.scale, call.softcap, call.dropout_p, *call.reach),
        )
        return out, lse if call.return_lse else None


def _gather_pages(call: Call, block_table: Tensor) -> Call:
    """The same call over a contiguous cache `[B, K, G, D]`."""
    if call.k.shape[0] == 0:
        k, v = (x.new_zeros(*block_table.shape, *x.shape[1:]) for x in (call.k, call.v))
    else:
        pages = block_table.clamp(0, call.k.shape[0] - 1)  # unused entries may hold anything
        k, v = call.k[pages], call.v[pages]
    return call._replace(k=k.flatten(1, 2), v=v.flatten(1, 2), block_table=None)


class Inputs(NamedTuple):
    """The operators' arguments, in order. The first `DIFFERENTIABLE` can have gradients."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    slopes: Tensor | None
    bias: Tensor | None
    mask: Tensor | None
    key_mask: Tensor | None
    kv_lens: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seed: Tensor | None
    scale: float
    softcap: float
    dropout_p: float
    left: int
    right: int


DIFFERENTIABLE = 6
TENSORS = 12
_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? slopes, Tensor? bias, Tensor? mask, "
    "Tensor? key_mask, Tensor? kv_lens, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seed, "
    "float scale, float softcap, float dropout_p, SymInt left, SymInt right"
)


class Tokens(NamedTuple):
    """Where each query or key stands, `[B, S]`. Packed tokens are a batch of one."""

    sequence: Tensor
    position: Tensor
    real: Tensor


def _packed_tokens(boundaries: Tensor, rows: int) -> Tokens:
    row = torch.arange(rows, device=boundaries.device)[None]
    boundaries = boundaries.long().contiguous()
    sequence = torch.searchsorted(boundaries, row, right=True) - 1
    return Tokens(sequence, row - boundaries[sequence], row < boundaries[-1:])


def _batched_keys(x: Inputs) -> tuple[Tokens, Tensor]:
    """The keys of a `[B, K, G, D]` tensor, and each sequence's slots in use."""
    batch, slots = x.k.shape[:2]
    lengths_B = x.k.new_full((batch,), slots, dtype=torch.long) if x.kv_lens is None else x.kv_lens
    real = torch.arange(slots, device=x.k.device) < lengths_B[:, None]
    if x.key_mask is not None:
        real = real & x.key_mask
    sequence = torch.arange(batch, device=x.k.device)[:, None].expand(batch, slots)
    return Tokens(sequence, real.cumsum(1) - real.long(), real), lengths_B


def _batched_tokens(x: Inputs) -> tuple[Tokens, Tokens]:
    keys, lengths_B = _batched_keys(x)
    batch, queries = x.q.shape[:2]
    slot = torch.arange(queries, device=x.q.device) + (lengths_B[:, None] - queries)
    sequence = torch.arange(batch, device=x.q.device)[:, None].expand(batch, queries)
    position, real = slot, torch.ones_like(slot, dtype=torch.bool)
    positional = x.left != UNLIMITED or x.right != UNLIMITED or x.slopes is not None
    if positional and x.key_mask is not None and x.k.shape[1]:
        own = slot.clamp(0, x.k.shape[1] - 1)
        position = torch.where(slot < 0, slot, keys.position.gather(1, own))
        real = (slot < 0) | keys.real.gather(1, own)
    return Tokens(sequence, position, real), keys


def _tokens(x: Inputs) -> tuple[Tokens, Tokens]:
    if x.cu_seqlens_q is None:
        return _batched_tokens(x)
    if x.cu_seqlens_k is None:
        keys, lengths_B = _batched_keys(x)
        keys = Tokens(*(field.flatten()[None] for field in keys))
    else:
        keys, lengths_B = _packed_tokens(x.cu_seqlens_k, x.k.shape[0]), x.cu_seqlens_k.diff()
    queries = _packed_tokens(x.cu_seqlens_q, x.q.shape[0])
    # The extra entry serves the rows past the last boundary.
    shift = torch.nn.functional.pad(lengths_B - x.cu_seqlens_q.diff(), (0, 1))
    return queries._replace(position=queries.position + shift[queries.sequence]), keys


class Block(NamedTuple):
    """Some queries against some keys. The large tensors are `[B, H, Q, K]`."""

    rows: slice
    columns: slice
    weights: Tensor  # after softmax, before dropout
    kept: Tensor | None  # dropout's factor
    squashed: Tensor | None  # softcap's tanh
    distance: Tensor  # [B, 1, Q, K]
    sink_weight: Tensor | None  # [B, H, Q]
    lse: Tensor  # [B, H, Q]


class Problem:
    """One call in the working precision, with heads before tokens and padding zeroed."""

    def __init__(self, x: Inputs) -> None:
        self.x = x
        self.dtype = torch.promote_types(x.q.dtype, torch.float32)
        self.packed = x.cu_seqlens_q is not None
        self.queries, self.keys = _tokens(x)
        self.q_BHQD = self.heads_first(x.q, self.queries)
        self.k_BGKD = self.heads_first(x.k, self.keys)
        self.v_BGKE = self.heads_first(x.v, self.keys)

    def heads_first(self, tensor: Tensor, tokens: Tokens) -> Tensor:
        if self.packed:
            tensor = tensor.flatten(0, -3)[None]
        # A zero weight times NaN is NaN, so padding has to go, not just be masked.
        tensor = torch.where(tokens.real[:, :, None, None], tensor, 0)
        return tensor.transpose(1, 2).to(self.dtype).contiguous()

    def tokens_first(self, tensor_BHSD: Tensor, like: Tensor) -> Tensor:
        shape = (*like.shape[:-1], tensor_BHSD.shape[-1])
        # Always a copy: autograd forbids changing a function's output in place if it is a view.
        tensor = tensor_BHSD.transpose(1, 2).reshape(shape)
        return tensor.to(like.dtype, memory_format=torch.contiguous_format, copy=True)

    def by_group(self, tensor_BHQX: Tensor) -> Tensor:
        """Stack the query heads that share a key head, so that keys need no copies."""
        return tensor_BHQX.unflatten(1, (self.k_BGKD.shape[1], -1)).flatten(2, 3)

    def times(self, left_BHQX: Tensor, right_BGXY: Tensor) -> Tensor:
        return (self.by_group(left_BHQX) @ right_BGXY).reshape(*left_BHQX.shape[:3], -1)

    def spans(self) -> Iterator[tuple[int, int, slice]]:
        """Ranges of queries, each with the keys it might see."""
        x = self.x
        # Reading boundaries would wait for a GPU.
        if x.cu_seqlens_q is None or not x.q.is_cpu:
            yield 0, self.q_BHQD.shape[2], slice(0, self.k_BGKD.shape[2])
            return
        ends_q = x.cu_seqlens_q.tolist()
        if x.cu_seqlens_k is None:
            ends_k = [index * x.k.shape[1] for index in range(len(ends_q))]
        else:
            ends_k = x.cu_seqlens_k.tolist()
        for (start, end), columns in zip(pairwise(ends_q), pairwise(ends_k), strict=True):
            yield start, end, slice(*columns)

    def blocks(self) -> Iterator[Block]:
        """The same blocks, with the same dropout, every time."""
        generator = None
        if self.x.seed is not None and not self.x.q.is_meta:
            generator = torch.Generator(self.x.q.device).manual_seed(int(self.x.seed))
        batch, heads = self.q_BHQD.shape[:2]
        for start, end, columns in self.spans():
            scores_per_query = batch * heads * (columns.stop - columns.start)
            if scores_per_query:
                step = max(1, SCORES_PER_BLOCK // scores_per_query)
                for first in range(start, end, step):
                    yield self.block(slice(first, min(first + step, end)), columns, generator)

    def block(self, rows: slice, columns: slice, generator: torch.Generator | None) -> Block:
        x = self.x
        distance = (
            self.queries.position[:, None, rows, None] - self.keys.position[:, None, None, columns]
        )
        visible = self.visible(rows, columns, distance)
        scores = self.times(self.q_BHQD[:, :, rows], self.k_BGKD[:, :, columns].mT) * x.scale
        squashed = None
        if x.softcap:
            squashed = torch.tanh(scores / x.softcap)
            scores = squashed * x.softcap
        if x.slopes is not None:
            scores = scores - self.slopes_BHQ(x.slopes, rows)[..., None] * distance.abs()
        if x.bias is not None:
            scores = scores + _rows_of(x.bias, rows).to(self.dtype)
        weights, sink_weight, lse = self.softmax(scores.masked_fill(~visible, -torch.inf))
        kept = None
        if generator is not None:
            kept = torch.empty_like(weights).bernoulli_(1 - x.dropout_p, generator=generator)
            kept /= 1 - x.dropout_p
        return Block(rows, columns, weights, kept, squashed, distance, sink_weight, lse)

    def visible(self, rows: slice, columns: slice, distance: Tensor) -> Tensor:
        x, queries, keys = self.x, self.queries, self.keys
        visible = queries.real[:, None, rows, None] & keys.real[:, None, None, columns]
        if self.packed:
            visible &= (
                queries.sequence[:, None, rows, None] == keys.sequence[:, None, None, columns]
            )
        if x.left != UNLIMITED:
            visible &= distance <= x.left
        if x.right != UNLIMITED:
            visible &= distance >= -x.right
        return visible if x.mask is None else visible & _rows_of(x.mask, rows)

    def slopes_BHQ(self, slopes: Tensor, rows: slice) -> Tensor:
        if slopes.ndim == 1:
            return slopes.to(self.dtype)[None, :, None]
        # The extra row serves the rows past the last boundary.
        slopes = torch.nn.functional.pad(slopes.to(self.dtype), (0, 0, 0, 1))
        return slopes[self.queries.sequence[:, rows]].mT

    def softmax(self, scores: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The keys' weights, the sink's, and the log-sum-exp. A row of -inf has zero weights."""
        peak = scores.detach().amax(-1)
        sinks = None if self.x.sinks is None else self.x.sinks.to(self.dtype)[:, None]
        if sinks is not None:
            peak = torch.maximum(peak, sinks.detach())
        peak = peak.masked_fill(peak.isneginf(), 0)
        weights = (scores - peak[..., None]).exp()
        sink = None if sinks is None else (sinks - peak).exp()
        total = weights.sum(-1) if sink is None else weights.sum(-1) + sink
        divisor = total.masked_fill(total == 0, 1)
        sink_weight = None if sink is None else sink / divisor
        return weights / divisor[..., None], sink_weight, peak + total.log()


def _rows_of(tensor_BHQK: Tensor, rows: slice) -> Tensor:
    return tensor_BHQK if tensor_BHQK.shape[2] == 1 else tensor_BHQK[:, :, rows]


def _exact(x: Tensor) -> Any:
    """Backward, or a compiled graph, may run inside the caller's autocast."""
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    x = Inputs(*arguments)
    problem = Problem(x)
    q = problem.q_BHQD
    out = q.new_zeros(*q.shape[:3], x.v.shape[-1])
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    if x.sinks is not None:
        lse[:] = x.sinks[:, None]
    with _exact(q):
        for block in problem.blocks():
            weights = block.weights if block.kept is None else block.weights * block.kept
            out[:, :, block.rows] = problem.times(weights, problem.v_BGKE[:, :, block.columns])
            lse[:, :, block.rows] = block.lse
    return problem.tokens_first(out, x.q), lse[0].clone() if problem.packed else lse


class Gradients:
    """Sums over blocks. Built of differentiable operators, so second derivatives work."""

    def __init__(self, problem: Problem, grad_out: Tensor, grad_lse: Tensor, wanted: list[bool]):
        self.problem = problem
        x = problem.x
        self.grad_out = problem.heads_first(grad_out, problem.queries)
        self.grad_lse = (grad_lse[None] if problem.packed else grad_lse).to(problem.dtype)
        self.q, self.k, self.v = map(
            torch.zeros_like, (problem.q_BHQD, problem.k_BGKD, problem.v_BGKE)
        )
        # Per query, summed at the end. A query that is in no block has its sink as its lse.
        self.sinks_BHQ = self.grad_lse.clone()
        self.slopes_BHQ = torch.zeros_like(self.grad_lse) if wanted[4] else None
        self.bias = None
        if x.bias is not None and wanted[5]:
            self.bias = x.bias.new_zeros(x.bias.shape, dtype=problem.dtype)

    def add(self, block: Block) -> None:
        problem, rows, columns = self.problem, block.rows, block.columns
        grad_out = self.grad_out[:, :, rows]
        grad_weights = problem.times(grad_out, problem.v_BGKE[:, :, columns].mT)
        dropped = block.weights
        if block.kept is not None:
            dropped, grad_weights = dropped * block.kept, grad_weights * block.kept
        self.v[:, :, columns] += problem.by_group(dropped).mT @ problem.by_group(grad_out)

        shared = self.grad_lse[:, :, rows] - (block.weights * grad_weights).sum(-1)
        shared = shared.masked_fill(block.lse.isneginf(), 0)
        grad_scores = block.weights * (grad_weights + shared[..., None])
        if block.sink_weight is not None:
            self.sinks_BHQ[:, :, rows] = block.sink_weight * shared
        if self.slopes_BHQ is not None:
            self.slopes_BHQ[:, :, rows] = -(grad_scores * block.distance.abs()).sum(-1)
        if self.bias is not None:
            part = _rows_of(self.bias, rows)
            part += grad_scores.sum_to_size(part.shape)

        if block.squashed is not None:
            grad_scores = grad_scores * (1 - block.squashed**2)
        grad_scores = grad_scores * problem.x.scale
        q = problem.by_group(problem.q_BHQD[:, :, rows])
        self.q[:, :, rows] = problem.times(grad_scores, problem.k_BGKD[:, :, columns])
        self.k[:, :, columns] += problem.by_group(grad_scores).mT @ q

    def of_slopes(self, slopes_BHQ: Tensor, slopes: Tensor) -> Tensor:
        if slopes.ndim == 1:
            return slopes_BHQ.sum((0, 2))
        if not self.problem.packed:
            return slopes_BHQ.sum(2)
        sequences = torch.arange(slopes.shape[0], device=slopes.device)[:, None]
        member_BT = self.problem.queries.sequence == sequences
        return torch.where(member_BT[:, None], slopes_BHQ, 0).sum(2)

    def totals(self) -> list[Tensor | None]:
        x, tokens_first = self.problem.x, self.problem.tokens_first
        slopes = None
        if self.slopes_BHQ is not None and x.slopes is not None:
            slopes = self.of_slopes(self.slopes_BHQ, x.slopes).to(x.slopes.dtype)
        return [
            tokens_first(self.q, x.q),
            tokens_first(self.k, x.k),
            tokens_first(self.v, x.v),
            None if x.sinks is None else self.sinks_BHQ.sum((0, 2)).to(x.sinks.dtype),
            slopes,
            None if x.bias is None or self.bias is None else self.bias.to(x.bias.dtype),
        ]


def _backward(
    grad_out: Tensor, grad_lse: Tensor, wanted: list[bool], *arguments: Any
) -> list[Tensor]:
    """The gradients that `wanted` marks, in the order of `Inputs`."""
    problem = Problem(Inputs(*arguments))
    gradients = Gradients(problem, grad_out, grad_lse, wanted)
    with _exact(grad_out):
        for block in problem.blocks():
            gradients.add(block)
    totals = zip(gradients.totals(), wanted, strict=True)
    return [total for total, needed in totals if needed and total is not None]


_forward_op = torch.library.custom_op(
    "attnpin::reference", _forward, mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor)"
)
_backward_op = torch.library.custom_op(
    "attnpin::reference_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor grad_out, Tensor grad_lse, bool[] wanted, {_SCHEMA}) -> Tensor[]",
)


@_forward_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(lse_shape, dtype=torch.float32)


@_backward_op.register_fake
def _(grad_out: Tensor, grad_lse: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, needed in zip(arguments, wanted, strict=False) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:TENSORS])
    ctx.scalars = inputs[TENSORS:]


def _differentiate(
    backward: Callable[..., list[Tensor]], ctx: Any, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:DIFFERENTIABLE])
    found = iter(backward(grad_out, grad_lse, wanted, *ctx.saved_tensors, *ctx.scalars))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


_forward_op.register_autograd(partial(_differentiate, _backward_op), setup_context=_save)


class _Eager(torch.autograd.Function):
    forward = staticmethod(_forward)
    setup_context = staticmethod(_save)
    backward = staticmethod(partial(_differentiate, _backward))
