"""The embedding, the head and logprobs, over a vocabulary that is split between ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import get_default_nowrap_functions

from attnpin.compat.megatron import DisableTorchFunctionSubclass
from attnpin.distributed.groups import Group
from attnpin.integrations.megatron.layers.products import Column
from attnpin.integrations.megatron.layers.stand_in import (
    StandIn,
    as_share,
    group_of,
    replicated,
    unwatched,
)
from attnpin.ops.banning import BannedTokens, require
from attnpin.ops.logprobs import Temperature, check_sampling_mask, logprobs, temperature_for
from attnpin.ops.tables import embedding


class Embedding(StandIn):
    @unwatched
    def compute(self, input_: Tensor) -> Tensor:
        table, tp = self.module, group_of(self.module.tp_group)
        ids = input_.t() if table.reduce_scatter_embeddings else input_
        if tp is None:
            return embedding(ids, table.weight)
        _check_ids("input_ids", ids, table.num_embeddings)
        others = (ids < table.vocab_start_index) | (ids >= table.vocab_end_index)
        own = embedding((ids - table.vocab_start_index).masked_fill(others, 0), table.weight)
        found = tp.overlay(own.masked_fill(others[..., None], 0))
        if not table.reduce_scatter_embeddings:
            return as_share(tp, found)
        if len(found) % tp.size:
            raise ValueError(
                f"A rank holds {len(found)} tokens of each row, which sequence parallelism can't "
                f"deal to {tp.size}. Pad the rows on the right."
            )
        return tp.own(found, 0, tp.balanced(len(found))).clone()


class Head(Column):
    def __init__(self, module: nn.Module, name: str, vocabulary: int) -> None:
        super().__init__(module, name)
        self.vocabulary = vocabulary  # without its padding

    @unwatched
    def compute(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        logits, bias = super().compute(*args, **kwargs)
        width = logits.shape[-1]
        tp = group_of(self.module.tp_group) if width < self.module.output_size else None
        real = max(0, self.vocabulary - (0 if tp is None else tp.rank * width))
        if real < width:  # not -inf, which would make an entropy NaN
            logits[..., real:] = torch.finfo(logits.dtype).min
        return logits if tp is None else SplitLogits.of(logits, tp), bias


class SplitLogits(Tensor):
    """One rank's columns. To all but `attnpin.logprobs` it is a plain tensor.

    Whatever is computed from it and keeps its last dimension is taken for such logits too.
    """

    group: Group

    @staticmethod
    def of(logits: Tensor, group: Group) -> "SplitLogits":
        marked = logits.as_subclass(SplitLogits)
        marked.group = group
        return marked

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = (y for x in (*args, *kwargs.values()) for y in (x if _is_list(x) else [x]))
        source = next((x for x in given if isinstance(x, cls)), None)
        with DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if source is None or func in get_default_nowrap_functions():
                return result
            return (
                type(result)(map(source._like, result))
                if _is_list(result)
                else source._like(result)
            )

    def _like(self, x: Any) -> Any:
        alike = type(x) is Tensor and x.is_floating_point() and x.shape[-1:] == self.shape[-1:]
        return SplitLogits.of(x, self.group) if alike else x

    @unwatched
    def across_ranks(
        self,
        tokens: Tensor,
        temperature: Temperature,
        sampling_mask: Tensor | None,
        banned_tokens: BannedTokens,
    ) -> Tensor:
        """The ranks trade columns for rows, so each row is summed whole, by one of them."""
        tp, width, sizes = self.group, self.shape[-1], self.group.balanced(tokens.numel())
        _check_ids("tokens", tokens, width * tp.size)

        def own(x: Tensor) -> Tensor:
            return tp.own(x.reshape(tokens.numel(), *x.shape[tokens.ndim :]), 0, sizes)

        if isinstance(temperature := temperature_for(temperature, tokens), Tensor):
            temperature = own(temperature)
        if sampling_mask is not None:
            check_sampling_mask(sampling_mask, tokens)
            _check_ids(
                "sampling_mask", sampling_mask.where(sampling_mask != -1, 0), width * tp.size
            )
            sampling_mask = own(sampling_mask)
        columns = self.as_subclass(Tensor).reshape(tokens.numel(), width)
        found = logprobs(
            tp.exchange(columns, (0, sizes), (1, [width] * tp.size)),
            own(tokens),
            temperature=temperature,
            sampling_mask=sampling_mask,
            banned_tokens=banned_tokens,
        )
        return replicated(tp, found, 0, sizes).view_as(tokens)


@unwatched
def each_loss(labels: Tensor, logits: Tensor) -> Tensor:
    """Megatron's cross-entropy: `[B, S]` from `[S, B, V]`, and 0 at a negative label."""
    labels_SB = labels.t()
    scored_SB = labels_SB >= 0
    return (-logprobs(logits, labels_SB * scored_SB)).where(scored_SB, 0.0).t().contiguous()


def _is_list(x: Any) -> bool:
    return type(x) in (list, tuple)


def _check_ids(name: str, ids: Tensor, size: int) -> None:
    """On every rank, and not only on the one that would use the id."""
    message = f"{name} holds {{}}, but the vocabulary's ids run from 0 to {size - 1}."
    require((ids >= 0) & (ids < size), ids, message)
