"""Tells a pass inside `attnpin.accumulating` where its documents' runs of tokens lie."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.dispatch.environment import warn_once
from attnpin.hf.arguments import tokens_in
from attnpin.hf.documents import positions_within
from attnpin.hf.layout import Reading
from attnpin.kernels.context import context
from attnpin.ops.runs import Rows, rows_of
from attnpin.ops.sums import OPEN
from attnpin.records.errors import InvarianceError
from attnpin.records.threads import Setting


def in_runs(
    model: nn.Module, reading: Reading | None, run: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """A model that reads no tokens, such as an image encoder, is told of none."""
    ledger = _ledger_of(model)
    if ledger is None or not torch.is_grad_enabled():
        with Setting(context, rows=None):
            return run(args, kwargs)
    ledger.check_pass()
    _check_loss(model, kwargs)
    rows = None if reading is None else _rows(ledger, reading, kwargs)
    with Setting(context, rows=rows):
        output = run(args, kwargs)
    ledger.after_pass(rows)
    return output


def head_chunks(
    root: nn.Module, hidden_BSH: Tensor, sources: tuple[Tensor, Tensor], size: int
) -> tuple[list[int], list[Rows | None]]:
    """How to cut these tokens of the latest pass for the head, and each chunk's `context.rows`."""
    ledger, count = _ledger_of(root), len(sources[0])
    rows = ledger.latest if ledger is not None and torch.is_grad_enabled() else None
    if rows is None or rows.places.shape != hidden_BSH.shape[:2]:
        sizes = [min(size, count - first) for first in range(0, max(count, 1), size)]
        return sizes, [None] * len(sizes)
    places_R = rows.places[tuple(index.to(rows.places.device) for index in sources)]
    chunks = rows.only(places_R).in_chunks(size)
    return [len(chunk.places) for chunk in chunks], list(chunks)


def _ledger_of(model: nn.Module) -> Any:
    return next((ledger for ledger in OPEN if model in ledger.modules), None)


def _rows(ledger: Any, reading: Reading, kwargs: dict[str, Any]) -> Rows:
    real_BS, documents = reading.layout[:2]
    if reading.dense and documents is None:
        raise InvarianceError(
            "attnpin.accumulating can't tell from a dense attention_mask where documents start. "
            "Pass a [batch, tokens] mask, and position_ids or cu_seq_lens_q for packed documents."
        )
    tokens: Any = tokens_in(kwargs)
    starts_BS = tokens.new_zeros(reading.shape, dtype=torch.bool)
    starts_BS = starts_BS if documents is None else documents.starts_BS
    rows = rows_of(ledger, positions_within(starts_BS, real_BS), real_BS)
    kept = kwargs.get("logits_to_keep", 0)
    if isinstance(kept, Tensor):
        picked = replace(rows, places=rows.places[:, kept], ordered=False)
        return replace(rows, kept=picked)
    return replace(rows, kept=rows.only(rows.places[:, -kept:])) if kept else rows


def _check_loss(model: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("labels") is None and kwargs.get("shift_labels") is None:
        return
    routing = kwargs.get("output_router_logits")
    if getattr(model.config, "output_router_logits", False) if routing is None else routing:
        raise InvarianceError(
            "A router's balancing loss depends on which tokens share a batch, so its gradient "
            "can't be the same on every mesh. Pass output_router_logits=False."
        )
    if kwargs.get("num_items_in_batch") is None:
        warn_once(
            "This model's loss is a mean over its own batch, so inside attnpin.accumulating a "
            "token's weight still follows the batching. Pass num_items_in_batch, counted over "
            "the whole step."
        )
