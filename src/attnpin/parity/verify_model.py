"""`verify` for a transformers model."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from attnpin.compat.transformers import forwards_keywords
from attnpin.hf import media
from attnpin.hf.language import without_router_loss
from attnpin.hf.layout import LayoutError
from attnpin.hf.precision import float32_head
from attnpin.invariance.state import pins_in
from attnpin.parity import batching
from attnpin.parity.agreement import Agreement, agreement
from attnpin.parity.batching import ALONE, Way, in_order, thread_count
from attnpin.parity.locating import first_difference
from attnpin.parity.stock import gap_from_stock
from attnpin.parity.verification import Verification
from attnpin.rl import rollout, score

_LENGTHS = (23, 7, 13)
_DECODED = 5
_SAMPLING = "rollout against score"


def outermost_model(root: nn.Module) -> tuple[str, Any]:
    """The outermost part of `root` that gives one output per token, and its name."""
    model: Any = next(m for m in root.modules() if isinstance(m, PreTrainedModel))
    if model.main_input_name != "input_ids" or getattr(model.config, "is_encoder_decoder", False):
        raise ValueError(
            f"model is a {type(model).__name__}; verify takes a text decoder or a text encoder."
        )
    subject = model.base_model if model.get_output_embeddings() is None else model
    return next((name, inner) for name, inner in root.named_modules() if inner is subject)


def verify_model(root: nn.Module, model: Any, inputs: Any) -> Verification:
    given = {"input_ids": inputs} if isinstance(inputs, Tensor) else dict(inputs or {})
    given = media.on_device(given, model.device)
    if inputs is not None and getattr(given.get("input_ids"), "ndim", 0) != 2:
        raise ValueError("inputs must be, or hold as input_ids, a [batch, tokens] tensor.")
    has_media = bool(media.given(_beside_tokens(given)))
    sequences = _rows(given) if given and not has_media else _random_rows(model)
    outputs = partial(in_order, batching.run, model, sequences)
    with float32_head(model):
        checks, skipped, failed = _compare_ways(model, outputs)
        if _samples(model) and pins_in(model):  # `score` leaves hooks on a stock model
            prompts = [row[: max(len(row) - _DECODED, 1)] for row in sequences]
            checks[_SAMPLING] = _sampled_against_scored(model, _left_padded(prompts))
        checks.update(_with_media(model, given) if has_media else ())
        module = None
        if not all(check.exact for check in checks.values()):
            module = failed and first_difference(model, sequences, *failed)
            module = module or type(model).__name__

        def everything() -> Tensor:
            parts = [outputs(ALONE), *([_real_logits(model, given)] if has_media else [])]
            return torch.cat(parts)

        stock = gap_from_stock(root, model.get_input_embeddings(), everything)
    return Verification(checks, module, stock, skipped)


def _compare_ways(
    model: Any, outputs: Any
) -> tuple[dict[str, Agreement], dict[str, str], tuple[Way, Way] | None]:
    """The checks, the ways that the model refuses, and the first pair to differ."""
    checks, skipped, failed, expected = {}, {}, None, {}
    for way in _ways(model):
        alone = ALONE._replace(positions=way.positions)
        if alone not in expected:
            expected[alone] = outputs(alone)
        try:
            checks[way.name] = agreement(expected[alone], outputs(way))
        except LayoutError as error:
            skipped[way.name] = str(error)
            continue
        if failed is None and not checks[way.name].exact:
            failed = alone, way
    return checks, skipped, failed


def _ways(model: Any) -> list[Way]:
    ways = [batching.TRAINING, batching.LEFT_PADDED]
    if any(pin.policy.invariant for pin in pins_in(model)):  # which works positions out itself
        ways.append(batching.HOLES)
    if forwards_keywords(model) or pins_in(model):  # a pin refuses what it can't keep apart
        ways.append(batching.PACKED)
    if _is_causal(model):
        ways += [batching.decoding(_DECODED), batching.decoding(_DECODED, "static")]
        ways.append(batching.CHUNKED)
    if model.device.type == "cpu":
        ways += [batching.on_threads(1), batching.on_threads(5)]
    return ways


def _is_causal(model: nn.Module) -> bool:
    return any(getattr(module, "is_causal", False) is True for module in model.modules())


def _samples(model: Any) -> bool:
    return _is_causal(model) and model.can_generate() and model.get_output_embeddings() is not None


def _rows(given: Mapping[str, Any]) -> list[Tensor]:
    ids_BS = given["input_ids"]
    return [row[real.bool()] for row, real in zip(ids_BS, _mask(given), strict=True)]


def _random_rows(model: Any) -> list[Tensor]:
    config = model.config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None) or max(_LENGTHS)
    lengths = [min(length, longest) for length in _LENGTHS]
    choices = torch.arange(config.vocab_size, device="cpu")
    choices = choices[~media.is_placeholder(model, choices)]
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(len(choices), (sum(lengths),), generator=generator, device="cpu")
    return list(choices[picks].to(model.device).split(lengths))


def _left_padded(rows: list[Tensor]) -> dict[str, Any]:
    pad = partial(pad_sequence, batch_first=True, padding_side="left")
    return {"input_ids": pad(rows), "attention_mask": pad([torch.ones_like(row) for row in rows])}


def _mask(given: Mapping[str, Any]) -> Tensor:
    mask_BS = given.get("attention_mask")
    return torch.ones_like(given["input_ids"]) if mask_BS is None else mask_BS


def _beside_tokens(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in given.items() if name not in ("input_ids", "attention_mask")}


def _sampled_against_scored(model: Any, prompts: dict[str, Any]) -> Agreement:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the checkpoint's own sampling settings
        seeds = range(len(prompts["input_ids"]))
        drawn = rollout(model, **prompts, max_new_tokens=_DECODED, seeds=seeds)
        scored = score(model, drawn.input_ids, drawn.attention_mask, **_beside_tokens(prompts))
    return agreement(drawn.logprobs[drawn.completion_mask], scored[drawn.completion_mask])


@torch.no_grad()
def _real_logits(model: Any, given: Mapping[str, Any]) -> Tensor:
    """`[tokens, vocabulary]`. Stock would count padding, so it is told each token's position."""
    keywords = {**given, **without_router_loss(model), "use_cache": False}
    if not any(hasattr(module, "get_rope_index") for module in model.modules()):
        keywords.setdefault("position_ids", (_mask(given).cumsum(1) - 1).clamp(min=0))
    return model(**keywords).logits[_mask(given).bool()].cpu()


def _with_media(model: Any, given: dict[str, Any]) -> Iterator[tuple[str, Agreement]]:
    """Copying the whole batch needs no knowledge of which pixels belong to which row."""
    expected = _real_logits(model, given)
    thrice = {k: torch.cat([v] * 3) if isinstance(v, Tensor) else v for k, v in given.items()}
    yield "images, among more", agreement(expected.repeat(3, 1), _real_logits(model, thrice))
    if model.device.type == "cpu":
        with thread_count(5):
            yield "images, 5 threads", agreement(expected, _real_logits(model, given))
    yield f"images, {_SAMPLING}", _sampled_against_scored(model, given)
