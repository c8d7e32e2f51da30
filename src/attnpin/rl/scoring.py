"""Score tokens a chunk at a time. R counts the tokens that are scored."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from attnpin.compat.torch import is_compiled
from attnpin.dispatch.environment import warn_once
from attnpin.distributed.agreement import already_agreed, peers_of
from attnpin.distributed.fsdp import compute_device, gathered, sharded_afterwards
from attnpin.distributed.wrappers import as_prepared
from attnpin.engine import flat
from attnpin.hf import media, runs, stamps
from attnpin.hf.generation import settings
from attnpin.hf.head import Head, asking_for_hidden
from attnpin.hf.language import (
    as_boolean,
    check_positions,
    language_model,
    most_positions,
    real_tokens,
    takes,
    without_router_loss,
)
from attnpin.hf.precision import float32_head
from attnpin.kernels.context import context
from attnpin.ops.banning import BannedTokens
from attnpin.ops.logprobs import Temperature, check_sampling_mask, logprobs, temperature_for
from attnpin.ops.sums import OPEN
from attnpin.records.errors import InvarianceError
from attnpin.records.threads import Setting, interruptible
from attnpin.rl.checks import agreed_ban, entering

# From `[R, V]` logits, `[R]` tokens and any `[R, ...]` extras to M float32 figures a token.
Measure = Callable[..., Tensor]

# Each chunk reads the head's weight and writes its gradient, so smaller ones would cost time.
CHUNK_TOKENS = 256

_TEXT_ALONE = {"input_ids", "attention_mask", "use_cache", "return_dict", "output_router_logits"}
_OWN_ARGUMENTS = (
    *("inputs_embeds", "position_ids", "labels", "logits_to_keep", "return_dict"),
    *("use_cache", "cache", "past_key_values"),
)


def score(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    temperature: Temperature = 1.0,
    completion_mask: Tensor | None = None,
    sampling_mask: Tensor | None = None,
    banned_tokens: BannedTokens = None,
    **model_inputs: Any,
) -> Tensor:
    """Each token's logprob given the real tokens before it: float32, `[B, S]`, differentiable.

    Padding and each row's first token get 0. Logits are formed a chunk of tokens at a time, and
    again in the backward pass, so `[tokens, vocabulary]` is never held.

    Args:
        model: a causal language model, bare or wrapped by PEFT, DDP, FSDP2 or `attnpin.compile`.
        input_ids: `[B, S]`.
        attention_mask: `[B, S]`, 0 for padding, which may lie anywhere.
        temperature: divides the logits. A number, or one for each row.
        completion_mask: `[B, S]`. Only these tokens are scored, and the rest get 0.
        sampling_mask: `[B, S, K]`, the ids that each token was drawn among, padded with -1. A
            token with none is scored over the whole vocabulary.
        banned_tokens: ids that can never be drawn. Logprobs are normalised over the rest.
        model_inputs: `pixel_values` and the like, as they were given to `rollout`, or for every
            row. Those with an entry for each token may cover the prompts alone.
    """
    given = {"input_ids": input_ids, "attention_mask": attention_mask, "temperature": temperature}
    given |= {"completion_mask": completion_mask, "sampling_mask": sampling_mask}
    peers = peers_of(model)
    with entering(model, peers, {"the function called": "score", **given, **model_inputs}) as own:
        root = language_model(model)
        real_BS = real_tokens(root, input_ids, attention_mask)
        wanted_BS = real_BS & as_boolean("completion_mask", completion_mask, input_ids)
        temperature = temperature_for(temperature, input_ids)
        extras = {"temperature": temperature} if isinstance(temperature, Tensor) else {}
        if sampling_mask is not None:
            _check_candidates(sampling_mask, input_ids, wanted_BS)
            extras["sampling_mask"] = sampling_mask
        if (banned_N := agreed_ban(root, banned_tokens, own)) is not None:
            _check_not_banned(banned_N, input_ids, wanted_BS & (real_BS.cumsum(1) > 1))
        _check_model_inputs(root, model_inputs)
        sampled_BS = torch.zeros_like(real_BS) if completion_mask is None else wanted_BS
        media.warn_if_missing(root, input_ids[real_BS & ~sampled_BS], model_inputs)
    if input_ids.numel() == 0:
        return _of_nothing(model, input_ids, peers.sharers is not None)

    def measure(logits_RV: Tensor, tokens_R: Tensor, *rest: Tensor) -> Tensor:
        keywords: dict[str, Any] = {"temperature": temperature, "banned_tokens": banned_N}
        keywords.update(zip(extras, rest, strict=True))
        return logprobs(logits_RV, tokens_R, **keywords)[:, None]

    per_token = list(extras.values())
    with already_agreed(model):
        found = measure_tokens(
            model, input_ids, real_BS, wanted_BS, measure, per_token, **model_inputs
        )
    return found[0][..., 0]


def _of_nothing(model: nn.Module, input_ids: Tensor, shares_weights: bool) -> Tensor:
    """Ranks that share the weights wait for this one's pass, and for its backward pass."""
    if not shares_weights:
        return input_ids.new_zeros(input_ids.shape, dtype=torch.float32)
    real_11 = input_ids.new_ones(1, 1, dtype=torch.bool)
    with already_agreed(model):
        values, _ = measure_tokens(
            model, real_11.long() * 0, real_11, real_11, lambda x, _: x[:, :1]
        )
    return values.float().flatten()[:0].view(input_ids.shape)


def _check_candidates(sampling_mask: Tensor, ids_BS: Tensor, wanted_BS: Tensor) -> None:
    check_sampling_mask(sampling_mask, ids_BS)
    stray_BS = (sampling_mask >= 0).any(2) & (sampling_mask != ids_BS[..., None]).all(2)
    for row, slot in (stray_BS & wanted_BS).nonzero()[:1].tolist():
        raise ValueError(
            f"input_ids[{row}, {slot}] is {int(ids_BS[row, slot])}, which sampling_mask[{row}, "
            f"{slot}] doesn't list. Line the mask up with input_ids: nothing is shifted."
        )


def _check_not_banned(banned_N: Tensor, ids_BS: Tensor, scored_BS: Tensor) -> None:
    """Its logprob would be -inf, which a mask of zeros turns into NaN."""
    for row, slot in (torch.isin(ids_BS, banned_N.to(ids_BS)) & scored_BS).nonzero()[:1].tolist():
        raise ValueError(
            f"input_ids[{row}, {slot}] is {int(ids_BS[row, slot])}, which is in banned_tokens. If "
            "it is a prompt's, leave it out with completion_mask; if it was sampled, ban the same "
            "ids in the sampler."
        )


def _check_model_inputs(root: Any, inputs: dict[str, Any]) -> None:
    """A model's forward swallows any keyword."""
    for name in (name for name, value in inputs.items() if value is not None):
        if name in _OWN_ARGUMENTS or name.startswith("output_"):
            raise TypeError(
                f"score takes no {name}: it runs each row whole, and returns only logprobs. "
                "Leave it out, or call the model and attnpin.logprobs."
            )
        if name != "num_return_sequences" and not takes(root, name):
            raise TypeError(f"Neither score nor {type(root).__name__} takes {name}. Leave it out.")


def measure_tokens(
    model: nn.Module,
    ids_BS: Tensor,
    real_BS: Tensor,
    wanted_BS: Tensor,
    measure: Measure,
    per_token: Sequence[Tensor] = (),
    **keywords: Any,
) -> tuple[Tensor, Any]:
    """`[B, S, M]`, with zeros but for wanted tokens that follow another, and the model's output.

    `measure` is also given its tokens' entries of each `[B, S, ...]` tensor in `per_token`.
    """
    root, home, device = language_model(model), ids_BS.device, compute_device(model)
    with peers_of(model).together():
        check_positions(most_positions(root), int(real_BS.sum(1).max()))
        ids_BS, real_BS, wanted_BS = (x.to(device) for x in (ids_BS, real_BS, wanted_BS))
        size = root.config.get_text_config().vocab_size
        has_no_logit_BS = media.is_placeholder(root, ids_BS) & (ids_BS >= size)
        ranks_BS = real_BS.cumsum(1) - 1
        scored_BS = real_BS & wanted_BS & ~has_no_logit_BS & (ranks_BS > 0)
        rows_R, slots_R = scored_BS.nonzero(as_tuple=True)
        targets = [x[rows_R.to(x.device), slots_R.to(x.device)] for x in (ids_BS, *per_token)]
        inputs, order_B = _inputs(root, ids_BS, real_BS, keywords)
    # Counted from the end, because prompt tuning puts tokens of its own in front.
    sources = order_B.argsort()[rows_R], ranks_BS[rows_R, slots_R] - 1 - ids_BS.shape[1]
    if inputs.keys() <= _TEXT_ALONE and not is_compiled(model) and flat.objection(model) is None:
        inputs, sources = _packed(root, inputs, sources)
    forward = partial(model, **inputs)

    def run() -> tuple[Tensor, Any]:
        with sharded_afterwards(model), float32_head(root):
            found = _in_chunks(model, root, forward, sources, targets, measure)
            return found or _at_once(root, forward, sources, targets, measure)

    values_RM, output = interruptible(run)
    values_BSM = values_RM.new_zeros((*ids_BS.shape, values_RM.shape[1]), device=home)
    return values_BSM.index_put((rows_R.to(home), slots_R.to(home)), values_RM.to(home)), output


def _inputs(
    root: Any, ids_BS: Tensor, real_BS: Tensor, keywords: dict[str, Any]
) -> tuple[dict[str, Any], Tensor]:
    """The model's arguments, and the order in which they hold the rows.

    All padding goes to the right, where it moves no position and reaches no recurrent state.
    """
    given = media.on_device({k: v for k, v in keywords.items() if v is not None}, ids_BS.device)
    samples = given.pop("num_return_sequences", None)
    if samples is None:
        samples = media.samples_per_prompt(root, ids_BS, real_BS, given)
    settings.check_count("num_return_sequences", samples, len(ids_BS))
    media.check_samples(root, ids_BS, real_BS, given, samples)
    order_B = torch.arange(len(ids_BS), device=ids_BS.device).view(-1, samples).T.flatten()
    ids_BS, real_BS = ids_BS[order_B], real_BS[order_B]
    inputs = {
        "input_ids": ids_BS.long(),
        "use_cache": False,
        "return_dict": True,
        **without_router_loss(root),
        **media.for_whole_rows(root, ids_BS, real_BS, given, samples),
    }
    columns_BS = (~real_BS).int().argsort(dim=1, stable=True)
    real_BS = real_BS.gather(1, columns_BS)
    inputs = media.moved(inputs, columns_BS, real_BS)
    media.check_placeholders(root, inputs)
    return inputs, order_B


def _packed(
    root: Any, inputs: dict[str, Any], sources: tuple[Tensor, Tensor]
) -> tuple[dict[str, Any], tuple[Tensor, Tensor]]:
    """The same as one row with no padding, and no token past the last that is needed."""
    (rows_R, from_end_R), (batch, length) = sources, inputs["input_ids"].shape
    slots_R = from_end_R + length
    lengths_B = slots_R.new_zeros(batch).scatter_reduce(0, rows_R, slots_R + 1, "amax")
    # A router's loss counts every token. A recurrence's last leaves rounding in its gradients.
    if inputs.get("output_router_logits") or OPEN:
        lengths_B = inputs["attention_mask"].sum(1)
    lengths_B[0] += not lengths_B.any()  # other ranks may be waiting for this pass
    slots_BS = torch.arange(length, device=slots_R.device).expand(batch, -1)
    kept_BS = slots_BS < lengths_B[:, None]
    packed = {name: x for name, x in inputs.items() if name != "attention_mask"}
    packed["input_ids"] = inputs["input_ids"][kept_BS][None]
    packed["position_ids"] = slots_BS[kept_BS][None] + flat.first_position(root)
    starts_B = lengths_B.cumsum(0) - lengths_B - lengths_B.sum()
    return packed, (torch.zeros_like(rows_R), starts_B[rows_R] + slots_R)


def _in_chunks(
    model: nn.Module,
    root: Any,
    forward: Callable[..., Any],
    sources: tuple[Tensor, Tensor],
    targets: list[Tensor],
    measure: Measure,
) -> tuple[Tensor, Any] | None:
    """None if this model's head can't be run apart from the rest of it."""
    head = Head(model, root)
    if (
        not takes(root, "logits_to_keep")
        or head.talks_to_other_ranks()
        or head.is_in_another_model()
    ):
        return None
    output = forward(**asking_for_hidden(root), logits_to_keep=1)
    hidden_BSH, before = (output.hidden_states or [None])[-1], head.stamp()

    def chunk(rows: Any, hidden_RH: Tensor, *targets: Tensor) -> Tensor:
        if changed := stamps.changed(before, head.stamp()):
            raise InvarianceError(
                f"score runs the head again in the backward pass, but its {changed} changed after "
                "the forward pass. Call backward before you make the change."
            )
        with Setting(context, rows=rows):
            logits_RV = head(hidden_RH)
        return measure(logits_RV, *(x.to(logits_RV.device) for x in targets))

    with gathered(head.units), as_prepared(model):
        if hidden_BSH is None or not head.reproduces(hidden_BSH[:, -1], output.logits[:, -1]):
            return None
        hidden_RH = hidden_BSH[tuple(index.to(hidden_BSH.device) for index in sources)]
        if head.units:
            hidden_RH = _Then.apply(hidden_RH, output.logits)
        run = partial(checkpoint, chunk, use_reentrant=False) if torch.is_grad_enabled() else chunk
        sizes, rows = runs.head_chunks(root, hidden_BSH, sources, CHUNK_TOKENS)
        values_RM = torch.cat(
            list(map(run, rows, *(x.split(sizes) for x in (hidden_RH, *targets))))
        )
    if head.units and values_RM.requires_grad:
        values_RM.register_hook(partial(_gather_for_backward, head.units))
    return values_RM, output


def _at_once(
    root: Any,
    forward: Callable[..., Any],
    sources: tuple[Tensor, Tensor],
    targets: list[Tensor],
    measure: Measure,
) -> tuple[Tensor, Any]:
    warn_once(
        f"The head of this {type(root).__name__} can't be run apart from its decoder, so scoring "
        "holds all of a batch's logits at once. If memory is short, score smaller batches."
    )
    output = forward()
    device = output.logits.device
    logits_RV = output.logits[tuple(index.to(device) for index in sources)]
    return measure(logits_RV, *(x.to(device) for x in targets)), output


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
