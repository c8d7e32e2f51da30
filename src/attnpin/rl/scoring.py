"""Score tokens a chunk at a time. R counts the tokens that are scored."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.utils import output_capturing

from attnpin.dispatch.environment import warn_once
from attnpin.distributed.wrappers import as_prepared, gathered
from attnpin.hf.entries import LAST_HIDDEN
from attnpin.hf.state import policy_of
from attnpin.ops.logprobs import check_temperature, logprobs
from attnpin.rl.head import Head
from attnpin.rl.inputs import is_invariant, language_model, real_tokens, takes

# From `[R, V]` logits and `[R]` tokens to `[R, M]`: M float32 figures for each token.
Measure = Callable[[Tensor, Tensor], Tensor]

# Each chunk reads the head's weight and writes its gradient, so smaller ones would cost time.
CHUNK_TOKENS = 256


def score(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
) -> Tensor:
    """Each token's logprob given the real tokens before it: float32, `[B, S]`, differentiable.

    Padding and each row's first token get 0. Logits are formed a chunk of tokens at a time, and
    again in the backward pass, so `[tokens, vocabulary]` is never held.

    Args:
        model: a causal language model, bare or wrapped by PEFT, DDP, FSDP2 or `attnpin.compile`.
        input_ids: `[B, S]`.
        attention_mask: `[B, S]`, 0 for padding, which may lie anywhere.
        temperature: divides the logits.
    """
    check_temperature(temperature)
    real_BS = real_tokens(language_model(model), input_ids, attention_mask)
    if input_ids.numel() == 0:
        return input_ids.new_zeros(input_ids.shape, dtype=torch.float32)

    def measure(logits_RV: Tensor, tokens_R: Tensor) -> Tensor:
        return logprobs(logits_RV, tokens_R, temperature=temperature)[:, None]

    return measure_tokens(model, input_ids, real_BS, real_BS, measure)[0][..., 0]


def measure_tokens(
    model: nn.Module,
    ids_BS: Tensor,
    real_BS: Tensor,
    wanted_BS: Tensor,
    measure: Measure,
    **keywords: Any,
) -> tuple[Tensor, Any]:
    """`[B, S, M]`, with zeros but for wanted tokens that follow another, and the model's output."""
    root, home = language_model(model), ids_BS.device
    ids_BS, real_BS, wanted_BS = (x.to(root.device) for x in (ids_BS, real_BS, wanted_BS))
    rows_R, slots_R, before_R = _predicted(real_BS, wanted_BS)
    tokens_R = ids_BS[rows_R, slots_R]
    forward = partial(model, **_inputs(root, ids_BS, real_BS), **keywords)
    # Counted from the end, because prompt tuning puts tokens of its own in front.
    sources = rows_R, before_R - ids_BS.shape[1]
    found = _in_chunks(model, root, forward, sources, tokens_R, measure)
    values_RM, output = found or _at_once(root, forward, sources, tokens_R, measure)
    values_BSM = values_RM.new_zeros((*ids_BS.shape, values_RM.shape[1]), device=home)
    return values_BSM.index_put((rows_R.to(home), slots_R.to(home)), values_RM.to(home)), output


def _predicted(real_BS: Tensor, wanted_BS: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row and slot of each token to score, and the slot of the real token before it."""
    slots_S = torch.arange(real_BS.shape[1], device=real_BS.device)
    latest_BS = torch.where(real_BS, slots_S, -1).cummax(1).values
    before_BS = nn.functional.pad(latest_BS[:, :-1], (1, 0), value=-1)
    rows_R, slots_R = (real_BS & wanted_BS & (before_BS >= 0)).nonzero(as_tuple=True)
    return rows_R, slots_R, before_BS[rows_R, slots_R]


def _inputs(root: Any, ids_BS: Tensor, real_BS: Tensor) -> dict[str, Any]:
    inputs = {
        "input_ids": ids_BS.long() * real_BS,
        "attention_mask": real_BS.long(),
        "use_cache": False,
        "return_dict": True,
    }
    # As `generate` does. An invariant model works them out itself.
    if not is_invariant(root) and takes(root, "position_ids"):
        inputs["position_ids"] = (real_BS.cumsum(1) - 1) * real_BS
    return inputs


def _asking_for_hidden(root: Any) -> dict[str, Any]:
    """transformers' own way leaves hooks on every layer, which don't pickle and break a graph."""
    if policy_of(root) is not None and root._supports_attention_backend:  # it passes keywords on
        return {LAST_HIDDEN: True}
    selects = hasattr(output_capturing, "selected_hidden_states")  # older releases give every layer
    return {"output_hidden_states": [-1] if selects else True}


def _in_chunks(
    model: nn.Module,
    root: Any,
    forward: Callable[..., Any],
    sources: tuple[Tensor, Tensor],
    tokens_R: Tensor,
    measure: Measure,
) -> tuple[Tensor, Any] | None:
    """None if this model's head can't be run apart from the rest of it."""
    head = Head(model, root)
    if not takes(root, "logits_to_keep") or head.talks_to_other_ranks():
        return None
    output = forward(**_asking_for_hidden(root), logits_to_keep=1)
    hidden_BSH = (output.hidden_states or [None])[-1]

    def chunk(hidden_RH: Tensor, tokens_R: Tensor) -> Tensor:
        logits_RV = head(hidden_RH)
        return measure(logits_RV, tokens_R.to(logits_RV.device))

    with gathered(head.units), as_prepared(model):
        if hidden_BSH is None or not head.reproduces(hidden_BSH[:, -1], output.logits[:, -1]):
            return None
        hidden_RH = hidden_BSH[tuple(index.to(hidden_BSH.device) for index in sources)]
        if head.units:
            hidden_RH = _Then.apply(hidden_RH, output.logits)
        run = partial(checkpoint, chunk, use_reentrant=False) if torch.is_grad_enabled() else chunk
        values_RM = torch.cat(
            list(map(run, hidden_RH.split(CHUNK_TOKENS), tokens_R.split(CHUNK_TOKENS)))
        )
    if head.units and values_RM.requires_grad:
        values_RM.register_hook(partial(_gather_for_backward, head.units))
    return values_RM, output


def _at_once(
    root: Any,
    forward: Callable[..., Any],
    sources: tuple[Tensor, Tensor],
    tokens_R: Tensor,
    measure: Measure,
) -> tuple[Tensor, Any]:
    warn_once(
        f"The head of this {type(root).__name__} can't be run apart from its decoder, so scoring "
        "holds all of a batch's logits at once. If memory is short, score smaller batches."
    )
    output = forward()
    device = output.logits.device
    logits_RV = output.logits[tuple(index.to(device) for index in sources)]
    return measure(logits_RV, tokens_R.to(device)), output


def _gather_for_backward(units: list[Any], _: Tensor) -> None:
    for unit in units:
        unit.unshard()


class _Then(torch.autograd.Function):
    """Hands on `x`, and sends zeros back through `logits` once `x` has its gradient.

    FSDP2 reduces a head's gradient when the backward pass crosses the model's own call of it. This
    makes that happen once, on every rank, after all the chunks have added their shares.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, logits: Tensor) -> Tensor:
        ctx.zeros = logits.new_zeros(()).expand(logits.shape)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, ctx.zeros
