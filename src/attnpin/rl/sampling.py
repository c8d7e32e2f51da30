"""`rollout`: sample, keeping each token's logprob.

P counts the prompts' slots as given, W their slots as `generate` sees them, and N new ones.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor, nn

from attnpin.dispatch.environment import warn
from attnpin.distributed.agreement import peers_of
from attnpin.distributed.fsdp import compute_device, sharded_afterwards
from attnpin.hf import media, stamps
from attnpin.hf.arguments import cache_in
from attnpin.hf.generation import caches, loop, settings
from attnpin.hf.language import (
    check_positions,
    counts_padding,
    language_model,
    most_positions,
    real_tokens,
    takes,
    without_router_loss,
)
from attnpin.ops.banning import BannedTokens
from attnpin.ops.logprobs import check_temperature
from attnpin.records.threads import interruptible
from attnpin.rl import drawing
from attnpin.rl.checks import Watch, agreed_ban, check_invocations, entering
from attnpin.rl.generating import Decoding
from attnpin.rl.picking import Picker


class Rollout(NamedTuple):
    """Every field is `[B, prompt + completion]`."""

    input_ids: Tensor  # the prompts as given, then the completions, padded on the right
    attention_mask: Tensor
    completion_mask: Tensor  # boolean; true for sampled tokens, a closing one included
    logprobs: Tensor  # float32; 0 where `completion_mask` is false

    @property
    def sampling_mask(self) -> Tensor | None:
        """`[B, prompt + completion, K]` if asked for: the ids that a token was drawn among."""
        return None


class TruncatedRollout(Rollout):
    """Unpacks into the same four fields."""

    candidates: Tensor

    @property
    def sampling_mask(self) -> Tensor:
        return self.candidates

    def _replace(self, **fields: Any) -> "TruncatedRollout":
        changed = super()._replace(**fields)
        changed.candidates = self.candidates
        return changed


def rollout(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    seeds: drawing.Seeds | None = None,
    banned_tokens: BannedTokens = None,
    return_sampling_mask: bool = False,
    max_rows: int | None = None,
    progress: bool = False,
    **generate_keywords: Any,
) -> Rollout:
    """Sample a completion for each prompt, and keep the logprob of every token drawn.

    Logprobs are those of the tempered distribution, before top-k, top-p or any penalty. On an
    invariant model they have the same bits as `score`'s.

    Args:
        model: a causal language model, bare or wrapped by PEFT, DDP or FSDP2. It samples in
            evaluation mode, and is left as it was.
        input_ids: `[B, P]`.
        attention_mask: `[B, P]`, 0 for padding, which may lie anywhere.
        max_new_tokens: the most to sample for each prompt.
        temperature: divides the logits. It replaces that of the model's `generation_config`.
        seeds: an integer for each prompt, which makes its sample independent of the batch.
            By default they are drawn from torch's generator.
        banned_tokens: ids that are never drawn, such as a padded vocabulary's. Logprobs are
            normalised over the rest, so give `score` the same.
        return_sampling_mask: keep the ids that each token was drawn among as `sampling_mask`, and
            normalise its logprob over them.
        max_rows: the most rows to sample at a time, which bounds the cache. By default 256, unless
            the model or the settings need the whole batch at once.
        progress: show a bar of finished rows on standard error.
        generate_keywords: as for `generate`: settings, which override the model's
            `generation_config`, and inputs such as `pixel_values`.
    """
    call = _Call(
        input_ids,
        attention_mask,
        max_new_tokens,
        temperature,
        seeds,
        return_sampling_mask,
        max_rows,
    )
    return interruptible(_rollout, model, call, banned_tokens, progress, generate_keywords)


class _Call(NamedTuple):
    input_ids: Tensor
    attention_mask: Tensor | None
    max_new_tokens: int
    temperature: float
    seeds: drawing.Seeds | None
    return_sampling_mask: bool
    max_rows: int | None


def _rollout(
    model: nn.Module,
    call: _Call,
    banned_tokens: BannedTokens,
    progress: bool,
    keywords: dict[str, Any],
) -> Rollout:
    peers, cache = peers_of(model, keywords.pop("synced_gpus", None)), cache_in(keywords)
    with entering(
        model, peers, {"the function called": "rollout", **call._asdict(), **keywords}
    ) as own:
        check_temperature(call.temperature)
        root, prompts = language_model(model), call.input_ids
        real_BP = real_tokens(root, prompts, call.attention_mask)
        _check_prompts(root, real_BP, call)
        banned_N = agreed_ban(root, banned_tokens, own)
        config = settings.generation_config(
            root, len(prompts), call.max_new_tokens, float(call.temperature), keywords
        )
        if peers:
            own.update(settings.in_force(config, root.generation_config))
        if not stamps.cached(cache):
            media.warn_if_missing(root, prompts[real_BP], keywords)
        device = compute_device(model)
        inputs = _arranged(root, prompts.to(device), real_BP.to(device), keywords)
        loop.add_stop_strings(config, inputs)

    samples, seeds = config.num_return_sequences, call.seeds
    if seeds is None:
        seeds = peers.from_first_rank(drawing.fresh_seeds(len(prompts)))
    real_BW = inputs["attention_mask"].bool().repeat_interleave(samples, 0)
    streams, placeholders = drawing.Streams(seeds, samples, device), media.placeholders(root)
    picker = Picker(
        config,
        call.temperature,
        streams,
        real_BW,
        banned_N,
        placeholders,
        call.return_sampling_mask,
    )
    watch = Watch(model)
    decoding = Decoding(model, root, peers, picker, call.max_rows, watch.check_switches)
    with peers.together():
        if cache is not None:
            caches.take(cache, len(prompts), samples)
        with sharded_afterwards(model), _progress_bar(picker) if progress else nullcontext():
            sequences = decoding.generate(config, inputs)
        watch.check_all()
        new_BN = sequences[:, real_BW.shape[1] :]
        live_BN, logprobs_BN = picker.results(new_BN.shape[1])
        real_BS = torch.cat([real_BW, live_BN], 1)
        check_invocations(model, sequences.where(real_BS, -1), real_BW.shape[1])

    ids_BP, real_BP = (x.repeat_interleave(samples, 0) for x in (prompts, real_BP))
    if cache is not None:
        as_returned = torch.equal(real_BW.to(prompts.device), real_BP)
        caches.remember(root, cache, sequences, real_BS, real_BW.shape[1], as_returned)
    new_BN, live_BN = (
        new_BN.where(live_BN, decoding.padding).to(prompts),
        live_BN.to(prompts.device),
    )
    mask_dtype = torch.long if call.attention_mask is None else call.attention_mask.dtype
    drawn = Rollout(
        input_ids=torch.cat([ids_BP, new_BN], 1),
        attention_mask=torch.cat([real_BP, live_BN], 1).to(mask_dtype),
        completion_mask=nn.functional.pad(live_BN, (ids_BP.shape[1], 0)),
        logprobs=nn.functional.pad(logprobs_BN.to(prompts.device), (ids_BP.shape[1], 0)),
    )
    if picker.candidates is not None:
        drawn = TruncatedRollout(*drawn)
        drawn.candidates = picker.candidates.as_mask(
            ids_BP.shape[1], new_BN.shape[1], prompts.device
        )
    return drawn


def _check_prompts(root: Any, real_BP: Tensor, call: _Call) -> None:
    if len(real_BP) == 0:
        raise ValueError("input_ids has no rows. Pass at least one prompt.")
    empty = (~real_BP.any(1)).nonzero()
    if len(empty):
        raise ValueError(
            f"Row {int(empty[0])} of input_ids has no token, so there is nothing to continue. "
            "Start it with the tokenizer's bos_token_id."
        )
    check_positions(most_positions(root), int(real_BP.sum(1).max()))
    if call.max_rows is not None:
        settings.check_count("max_rows", call.max_rows, sys.maxsize)
    if call.seeds is not None:
        drawing.check_seeds(call.seeds, len(real_BP))


def _arranged(
    root: Any, ids_BP: Tensor, real_BP: Tensor, keywords: dict[str, Any]
) -> dict[str, Any]:
    """`generate`'s arguments, with each input that has an entry for every token moved alike."""
    inputs = {**media.on_device(keywords, ids_BP.device), "input_ids": ids_BP.long()}
    for name in media.per_token(inputs):
        fits = inputs[name].shape[:2] == ids_BP.shape
        media.check_per_token(name, inputs[name], fits, f"input_ids' shape, {tuple(ids_BP.shape)}")
    columns_BW, real_BW = caches.arrange(root, cache_in(keywords), ids_BP, real_BP)
    if not real_BW.all() and counts_padding(root):
        warn(
            f"{type(root).__name__} takes no position_ids, so padding shifts a prompt's positions, "
            "and its logprobs won't be score's. Sample prompts of one length together.",
        )
    defaults: dict[str, Any] = without_router_loss(root)
    for module in root.modules():
        if hasattr(module, "create_position_ids_from_input_ids") and takes(root, "position_ids"):
            # RoBERTa's forward pass counts on from this id, where `generate` would start at 0.
            defaults["position_ids"] = real_BW.cumsum(1) * real_BW + module.padding_idx
    return {**defaults, **media.moved(inputs, columns_BW, real_BW)}


@contextmanager
def _progress_bar(picker: Picker) -> Iterator[None]:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("Sampling", total=len(picker.live_B))
        picker.on_step.append(lambda count: bar.update(task, completed=count))
        yield
