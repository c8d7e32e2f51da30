"""Ways of feeding the same sequences to a model. Under the guarantee, all give the same bits."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

PADDING = -1


class Feed(NamedTuple):
    """One forward pass."""

    places_BS: Tensor  # each slot's index among all the sequences' tokens, or PADDING
    mask_BK: Tensor | None = None  # over the cached tokens too


class Way(NamedTuple):
    name: str
    feeds: Callable[[list[Tensor]], list[Feed]]  # from each sequence's places
    cache: str | None = None  # "dynamic" or "static"
    gradients: bool = False
    threads: int | None = None
    positions: bool = True  # whether the model is given them


Runner = Callable[[Any, list[Tensor], Way, Callable[[Tensor, Tensor], None]], None]


def _alone(rows: list[Tensor]) -> list[Feed]:
    return [Feed(row[None]) for row in rows]


def _packed(rows: list[Tensor]) -> list[Feed]:
    return [Feed(torch.cat(rows)[None])]


def _padded(side: str, rows: list[Tensor]) -> list[Feed]:
    places_BS = pad_sequence(rows, batch_first=True, padding_value=PADDING, padding_side=side)
    return [Feed(places_BS, (places_BS != PADDING).long())]


def _with_holes(rows: list[Tensor]) -> list[Feed]:
    def holed(row: Tensor, size: int) -> Tensor:
        return torch.cat(
            [row[: len(row) // 2], row.new_full((size,), PADDING), row[len(row) // 2 :]]
        )

    return _padded("left", [holed(row, size) for size, row in enumerate(rows, 2)])


def _in_steps(ends: Callable[[int], Sequence[int]], rows: list[Tensor]) -> list[Feed]:
    ((places_BS, mask_BS),) = _padded("left", rows)
    stops = [*ends(places_BS.shape[1]), places_BS.shape[1]]
    spans = zip([0, *stops], stops, strict=False)
    return [Feed(places_BS[:, a:b], mask_BS[:, :b]) for a, b in spans]  # type: ignore[index]


def decoding(steps: int, cache: str = "dynamic") -> Way:
    """A left-padded batch whose last `steps` tokens come one at a time."""
    feeds = partial(_in_steps, lambda length: range(max(length - steps, 1), length))
    return Way(f"decoding, {cache} cache", feeds, cache)


def on_threads(count: int) -> Way:
    name = f"right-padded, {count} thread{'s' * (count > 1)}"
    return Way(name, partial(_padded, "right"), threads=count)


ALONE = Way("one sequence at a time", _alone)
TRAINING = Way("right-padded, gradients on", partial(_padded, "right"), gradients=True)
LEFT_PADDED = Way("left-padded", partial(_padded, "left"))
HOLES = Way("padded between tokens, no position_ids", _with_holes, positions=False)
PACKED = Way("packed", _packed)
CHUNKED = Way(
    "chunked prefill",
    partial(_in_steps, lambda length: range(length // 3 + 1, length, length // 3 + 1)),
    "dynamic",
)


@contextmanager
def thread_count(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count is not None:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count is not None:
            torch.set_num_threads(before)


def run(
    model: Any, sequences: list[Tensor], way: Way, receive: Callable[[Tensor, Tensor], None]
) -> None:
    """Feed `sequences` to `model`, and give `receive` each pass's places and `[B, S, V]` output."""
    tokens_T = torch.cat(sequences)
    positions_T = torch.cat([torch.arange(len(row), device=row.device) for row in sequences])
    rows = torch.arange(len(tokens_T), device=tokens_T.device).split([len(s) for s in sequences])
    accepted = inspect.signature(model.forward).parameters
    shared = _cache_arguments(model, accepted, way.cache, max(map(len, sequences)))
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        shared["output_router_logits"] = False  # the loss made from them can't follow a cache
    with thread_count(way.threads), torch.set_grad_enabled(way.gradients):
        for places_BS, mask_BK in way.feeds(list(rows)):
            real_BS = places_BS != PADDING
            arguments = {"input_ids": tokens_T[places_BS] * real_BS, "attention_mask": mask_BK}
            if way.positions and "position_ids" in accepted:
                arguments["position_ids"] = positions_T[places_BS] * real_BS
            output = model(**arguments, **shared, return_dict=True)
            receive(places_BS, output["logits" if "logits" in output else "last_hidden_state"])


def in_order(runner: Runner, model: Any, sequences: list[Tensor], way: Way) -> Tensor:
    """`[tokens, values]`: all that `runner` gives for real tokens, in the sequences' order."""
    places, rows = [], []

    def keep(places_BS: Tensor, output_BSV: Tensor) -> None:
        places_BS = places_BS[:, : output_BSV.shape[1]].cpu()
        places.append(places_BS[places_BS != PADDING])
        rows.append(output_BSV.detach().cpu()[places_BS != PADDING])

    runner(model, sequences, way, keep)
    return torch.cat(rows)[torch.cat(places).argsort()]


def _cache_arguments(model: Any, accepted: Any, kind: str | None, length: int) -> dict[str, Any]:
    from transformers import DynamicCache, StaticCache

    if kind is None:
        return {"use_cache": False} if "use_cache" in accepted else {}
    if kind == "static":
        cache = StaticCache(config=model.config, max_cache_len=length + 3)
    else:
        cache = DynamicCache(config=model.config)
    return {"use_cache": True, "cache" if "cache" in accepted else "past_key_values": cache}
