"""Context parallelism: each rank runs a decoder's layers on its own run of every row's tokens.

Attention trades its share of the tokens for a share of the heads, so it sees whole sequences, with
the masks and documents that one process would have. Any other layer that keeps a cache mixes tokens
too, and runs on all of them. The rest can't, or decoding wouldn't work.
"""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from attnpin.compat import transformers as internals
from attnpin.compat.torch import DisableTorchFunction
from attnpin.compat.transformers import attention_name
from attnpin.dispatch.environment import warn_once
from attnpin.distributed.groups import Group, Sizes, owners
from attnpin.distributed.hooks import Call, Steps, parameter_names
from attnpin.distributed.marks import TOKENS
from attnpin.hf.layout import KEYWORD, PLAIN
from attnpin.hf.parallel.plans import Plan, decoder_layers, is_attention
from attnpin.kernels.context import context as this_pass
from attnpin.kernels.primitives import RUN
from attnpin.ops.devices import autocast_dtype
from attnpin.ops.runs import Rows
from attnpin.records.threads import Setting

_NAME = "attnpin_exchange"
_TOKENS = "attnpin_tokens"  # the keyword that tells each layer how a pass is split
_CACHES = ("cache", "past_key_values", "cache_params", "layer_past")
# The arguments that have an entry for each token, and along which dimension.
_PER_TOKEN = {"position_embeddings": 1, "position_ids": -1, "cache_position": -1}
_REMEDY = 'Use a mesh without "cp".'


@dataclass
class _Context:
    group: Group
    tokens: Sizes | None = None  # while a layer of a split pass runs
    in_pass: bool = False  # whether the decoder of a split pass is running
    rows: Rows | None = None  # of all the tokens, inside `attnpin.accumulating`

    @contextmanager
    def split_as(self, tokens: Sizes | None, rows: Rows | None) -> Iterator[None]:
        before, self.tokens, self.rows = (self.tokens, self.rows), tokens, rows
        try:
            with Setting(this_pass, rows=_own_rows(rows, self.group, tokens)):
                yield
        finally:
            self.tokens, self.rows = before


def _own_rows(rows: Rows | None, group: Group, tokens: Sizes | None) -> Rows | None:
    """A run is added by the rank that has its first token."""
    if rows is None or tokens is None:
        return rows
    if not group.completes:
        raise ValueError("attnpin.accumulating wasn't told of this model's split tokens.")
    runs_BS = rows.places // RUN
    holders_BS = owners(tokens, torch.arange(sum(tokens)).to(runs_BS)).expand_as(runs_BS)
    adders_U = runs_BS.new_full((2 * runs_BS.numel() + 2,), group.size)
    adders_U.scatter_reduce_(0, runs_BS.flatten(), holders_BS.flatten(), "amin")
    own = rows.only(group.own(rows.places, 1, tokens))
    return replace(own, exchange=partial(_to_adders, group, adders_U))


def _to_adders(
    group: Group, adders_U: Tensor, places_R: Tensor, tensors: Sequence[Tensor]
) -> list[Tensor]:
    adders_R, order_R = adders_U[places_R // RUN].sort(stable=True)
    sent_N, one_each = adders_R.bincount(minlength=group.size), [1] * group.size
    sent, received = torch.stack([sent_N, group.all_to_all(sent_N, one_each, one_each)]).tolist()
    return [group.all_to_all(x[order_R], sent, received) for x in tensors]


def split_tokens(plan: Plan, root: Any, group: Group) -> None:
    decoder, layers = decoder_layers(root)
    causal = _cache_name(decoder) and not getattr(root.config, "is_encoder_decoder", False)
    parameters = inspect.signature(type(decoder).forward).parameters.values()
    if not (layers and causal and any(p.kind == p.VAR_KEYWORD for p in parameters)):
        raise _refusal(root, "isn't a decoder with one list of layers")
    within = {decoder, *(module for layer in layers for module in layer.modules())}
    for module in decoder.modules():
        if module not in within and _cache_name(module):
            raise _refusal(module, "keeps a cache outside the decoder's layers")
    AttentionInterface.register(_NAME, _exchanging)
    context = _Context(group)
    plan.settings.append((decoder, TOKENS, group))
    plan.add(decoder, partial(_decoder, context))
    for layer in layers:
        plan.add(layer, partial(_layer, context, layer is layers[-1]))
    for module in dict.fromkeys(found for layer in layers for found in _token_mixers(layer)):
        plain = is_attention(module) and not any(map(_cache_name, module.children()))
        if plain:
            _check_heads(plan.heads.get(module, plan.config.num_attention_heads), group)
        plan.add(module, partial(_attention if plain else _on_all_tokens, context))


def _cache_name(module: nn.Module) -> str | None:
    return next((name for name in parameter_names(module) if name in _CACHES), None)


def _token_mixers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if is_attention(child) or _cache_name(child):
            yield child
        else:
            yield from _token_mixers(child)


def _check_heads(heads: int, group: Group) -> None:
    if heads < group.size:
        raise ValueError(
            f'"cp" has {group.size} ranks, which share out the attention heads, but there are only '
            f'{heads} to share. Make "cp" smaller, or "tp" if there is one.'
        )


def _decoder(context: _Context, call: Call) -> Steps:
    group = context.group
    given = call["inputs_embeds"] if call["input_ids"] is None else call["input_ids"]
    # With one token on a rank, code that expects all of them might broadcast instead of failing.
    if given is None or given.ndim < 2 or given.shape[1] < 2 * group.size or _keeps_cache(call):
        yield
        return
    if call["deepstack_visual_embeds"] is not None:
        warn_once(
            f"{type(call.module).__name__} adds image features between its layers, so a pass with "
            'images runs every token on every "cp" rank.'
        )
        yield
        return
    call["use_cache"] = False
    if "logits_to_keep" in call.names:  # or Gemma 4's last layers would pick tokens for themselves
        call["logits_to_keep"] = 0
    call[_TOKENS] = tokens = tuple(group.balanced(given.shape[1]))
    context.in_pass = True
    try:
        yield
    finally:
        context.in_pass = False
    call.output = _made_whole(call.output, group, len(given), tokens)


def _keeps_cache(call: Call) -> bool:
    in_engine = call.kwargs.get(KEYWORD, PLAIN).engine is not None
    if in_engine or call["use_cache"] or any(call[name] is not None for name in _CACHES):
        return True
    if call["use_cache"] is not None or not getattr(call.module.config, "use_cache", False):
        return False
    if torch.is_grad_enabled():
        warn_once(
            'A pass whose tokens are split over "cp" returns no cache. Pass use_cache=False to '
            "say so, or use_cache=True to get one and run every token on every rank."
        )
    return not torch.is_grad_enabled()


def _made_whole(output: Any, group: Group, rows: int, tokens: Sizes) -> Any:
    """transformers records hidden states and router logits inside the layers, split as they are."""
    own = tokens[group.rank]

    def whole(x: Any) -> Any:
        if isinstance(x, (tuple, list)):
            return type(x)(map(whole, x))
        if isinstance(x, Tensor) and x.ndim > 2 and x.shape[:2] == (rows, own):
            return group.gather(x, 1, tokens)
        if isinstance(x, Tensor) and x.ndim == 2 and len(x) == rows * own:
            return group.gather(x.unflatten(0, (rows, own)), 1, tokens).flatten(0, 1)
        return x

    if not isinstance(output, dict):
        return whole(output)
    for name in list(output):
        output[name] = whole(output[name])
    return output


def _layer(context: _Context, is_last: bool, call: Call) -> Steps:
    group, tokens = context.group, call.kwargs.pop(_TOKENS, None)
    if tokens is None and context.in_pass:
        raise _refusal(call.module, "isn't handed its decoder's keywords")
    if tokens is not None:
        if call.input.shape[1] == sum(tokens):
            call.input = group.own(call.input, 1, tokens).clone()  # a view would keep them all
        if call["per_layer_input"] is not None:
            call["per_layer_input"] = group.own(call["per_layer_input"], 1, tokens)
        if call.input.shape[1] != tokens[group.rank] or call.input.ndim != 3:
            raise _refusal(call.module, "doesn't take [batch, tokens, width] hidden states")
    scope = partial(context.split_as, tokens, this_pass.rows)
    with internals.also_when_recomputed(call.module, scope):
        yield
    if tokens is not None and is_last:
        call.output = _with_first(call.output, lambda x: group.gather(x, 1, tokens))


def _with_first(output: Any, change: Any) -> Any:
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])


def _on_all_tokens(context: _Context, call: Call) -> Steps:
    group, tokens = context.group, context.tokens
    if tokens is not None:
        shape = call.input.shape
        for name, x in call.arguments().items():
            if isinstance(x, Tensor) and x.ndim == 3 and x.shape[:2] == shape[:2]:
                call[name] = group.gather(x, 1, tokens)
    with Setting(this_pass, rows=this_pass.rows if tokens is None else context.rows):
        yield
    if tokens is not None:
        call.output = _with_first(call.output, lambda x: group.own(x, 1, tokens).clone())


@dataclass
class _Exchange:
    group: Group
    tokens: Sizes
    attend: Any
    whole: dict[str, Any]  # the arguments that the layer got only its part of
    done: bool = False


def _attention(context: _Context, call: Call) -> Steps:
    group, tokens, module = context.group, context.tokens, call.module
    if tokens is None or not _can_exchange(call):
        yield from _on_all_tokens(context, call)
        return
    whole = {key: call[key] for key in _PER_TOKEN if call[key] is not None}
    for key, value in whole.items():
        call[key] = _own_tokens(value, _PER_TOKEN[key], group, tokens, module)
    exchange = _Exchange(group, tokens, AttentionInterface()[attention_name(module.config)], whole)
    if cache := _cache_name(module):
        call[cache] = _NoCache(module)
    with internals.attending_by(module, _NAME, exchange=exchange):
        yield
    if not exchange.done:
        raise _refusal(module, "didn't look up its attention function in its own config")


def _can_exchange(call: Call) -> bool:
    """transformers' own functions count heads by the config, and any tensor might run by token."""
    unknown = set(call.names[1:]) - {"attention_mask", *_PER_TOKEN}
    if any(isinstance(call[name], Tensor) for name in unknown):
        return False
    config = getattr(call.module, "config", None)
    return config is not None and str(attention_name(config)).startswith("attnpin")


def _own_tokens(value: Any, dim: int, group: Group, tokens: Sizes, module: nn.Module) -> Any:
    if isinstance(value, tuple):
        return tuple(_own_tokens(one, dim, group, tokens, module) for one in value)
    if not isinstance(value, Tensor) or value.shape[dim] != sum(tokens):
        raise _refusal(module, "takes positions in a form of its own")
    return group.own(value, dim, tokens)


def _refusal(module: nn.Module, reason: str) -> ValueError:
    return ValueError(f"{type(module).__name__} {reason}, so its tokens can't be split. {_REMEDY}")


class _NoCache:
    """Keeps nothing. A layer that wants more of a cache than this depends on where a token lies."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return keys, values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise _refusal(self.module, f"depends on its cache's {name}")


def _exchanging(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **extras: Any
) -> tuple[Tensor, None]:
    """Takes `[B, H, own tokens, D]` and returns `[B, own tokens, H, D]`."""
    exchange: _Exchange = module.config.exchange
    group, tokens = exchange.group, exchange.tokens
    _check_heads(q.shape[1], group)
    if extras.get("position_bias") is not None:
        raise _refusal(module, "biases each pair of tokens")
    with DisableTorchFunction():
        heads, sharing = group.balanced(q.shape[1]), q.shape[1] // k.shape[1]
        if group.completes:  # a key's gradient is one chain over all its query heads
            heads = [count * sharing for count in group.balanced(k.shape[1])]
        # A key head whose queries fall on two ranks goes to both.
        kept = math.gcd(sharing, *heads)
        if kept < sharing:
            k, v = (x.repeat_interleave(sharing // kept, 1) for x in (k, v))
        q = group.exchange(q, (1, heads), (2, tokens))
        k, v = (group.exchange(x, (1, [n // kept for n in heads]), (2, tokens)) for x in (k, v))
        if extras.get("s_aux") is not None:
            extras["s_aux"] = extras["s_aux"].narrow(0, group.start(heads), heads[group.rank])
        if isinstance(attention_mask, Tensor) and attention_mask.shape[1] > 1:
            attention_mask = group.own(attention_mask, 1, heads)
        extras.update({name: value for name, value in exchange.whole.items() if name in extras})
        if heads[group.rank]:
            out_BSHD, _ = exchange.attend(module, q, k, v, attention_mask, **extras)
        else:  # empty, but the others wait for this rank's backward pass
            dtype = autocast_dtype(q) or q.dtype
            out_BSHD = (v + q.sum() + k.sum()).transpose(1, 2).to(dtype)
        exchange.done = True
        return group.exchange(out_BSHD, (1, tokens), (2, heads)), None
