"""Ways of computing the same numbers twice. Each step returns what it found and what it should."""

import functools
import itertools

import torch
from torch import Tensor, nn

import attnpin
from sweep.images import ROWS, Inputs, Rows, image_inputs
from sweep.shrinking import TEXT_TOKENS, VOCABULARY

Pair = tuple[Tensor, Tensor]
LENGTHS = (15, 3, 10)  # no multiples of a window or a chunk, and one shorter than either
NEW_TOKENS = 4
SLOTS = 19
# Never drawn: an image's placeholder or a padding token would mean something else as an input.
SPECIAL_TOKENS = [token for token in range(VOCABULARY) if token not in TEXT_TOKENS]


class Text:
    """The steps that need only text. The model must stay as it is."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(
            TEXT_TOKENS.start, TEXT_TOKENS.stop, (sum(LENGTHS),), generator=generator
        )
        self.rows = ids.split(LENGTHS)

    @functools.cached_property
    def alone(self) -> Tensor:
        """Every token's logits, from one pass for each row."""
        return torch.cat([self.model(input_ids=row[None]).logits[0] for row in self.rows])

    @functools.cached_property
    def alone_from_zero(self) -> Tensor:
        """The same with the positions that packing states, which not every model starts at."""
        inputs = ((row[None], torch.arange(len(row))[None]) for row in self.rows)
        return torch.cat([self.model(input_ids=x, position_ids=p).logits[0] for x, p in inputs])

    def padded(self, where: str) -> Inputs:
        slots, lengths = torch.arange(SLOTS), torch.tensor(LENGTHS)[:, None]
        real = {
            "left": slots >= SLOTS - lengths,
            "right": slots < lengths,
            "inside": (slots < lengths // 2) | (slots >= SLOTS - (lengths + 1) // 2),
        }[where]
        ids = torch.zeros(real.shape, dtype=torch.long).masked_scatter(real, torch.cat(self.rows))
        return {"input_ids": ids, "attention_mask": real.long()}

    def padding(self, where: str) -> Pair:
        batch = self.padded(where)
        return self.model(**batch).logits[batch["attention_mask"].bool()], self.alone

    def score(self, where: str) -> Pair:
        return _score_and_logits(self.model, self.padded(where), self.alone)

    def packing(self, *, positions: bool = False, lengths: bool = False) -> Pair:
        inputs = {"input_ids": torch.cat(self.rows)[None]}
        if positions:
            inputs["position_ids"] = torch.cat([torch.arange(length) for length in LENGTHS])[None]
        if lengths:  # as DataCollatorWithFlattening gives them
            starts = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32)
            inputs |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "use_cache": False}
            inputs |= {"max_length_q": max(LENGTHS), "max_length_k": max(LENGTHS)}
        return self.model(**inputs).logits[0], self.alone_from_zero if positions else self.alone

    def generate(self) -> Pair:
        singles = [{"input_ids": row[None]} for row in self.rows]
        return _generate_and_forward(self.model, self.padded("left"), singles)

    def rollout(self) -> Pair:
        return _rollout_and_score(self.model, self.padded("left"))


class Images:
    """The steps with images. `stock` only serves to make the inputs."""

    def __init__(self, model: nn.Module, stock: nn.Module, rows: Rows = ROWS) -> None:
        self.model, self.stock, self.rows = model, stock, rows

    @functools.cached_property
    def singles(self) -> list[Inputs]:
        return [image_inputs(self.stock, [row]) for row in self.rows]

    @functools.cached_property
    def batch(self) -> Inputs:
        return image_inputs(self.stock, self.rows)

    @functools.cached_property
    def alone(self) -> Tensor:
        return torch.cat([self.model(**inputs).logits[0] for inputs in self.singles])

    def batched(self) -> Pair:
        return self.model(**self.batch).logits[self.batch["attention_mask"].bool()], self.alone

    def score(self) -> Pair:
        return _score_and_logits(self.model, self.batch, self.alone)

    def generate(self) -> Pair:
        return _generate_and_forward(self.model, self.batch, self.singles)

    def rollout(self) -> Pair:
        return _rollout_and_score(self.model, self.batch)


def _score_and_logits(model: nn.Module, batch: Inputs, logits: Tensor) -> Pair:
    """Without this, `rollout` and `score` could agree on something other than the model."""
    real = batch["attention_mask"].bool()
    predicted = (real.cumsum(1) > 1)[real]
    expected = attnpin.logprobs(logits[:-1], batch["input_ids"][real][1:])[predicted[1:]]
    return attnpin.score(model, **batch)[real][predicted], expected


def _generate_and_forward(model: nn.Module, batch: Inputs, singles: list[Inputs]) -> Pair:
    output = model.generate(
        **batch,
        max_new_tokens=NEW_TOKENS,
        suppress_tokens=SPECIAL_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    rows = map(_continued, singles, output.sequences[:, None, -NEW_TOKENS:-1])
    expected = [model(**row).logits[0, -NEW_TOKENS:] for row in rows]
    return torch.stack(output.logits, 1), torch.stack(expected)


def _continued(inputs: Inputs, tokens: Tensor) -> Inputs:
    """A prompt ends in text, so new tokens are marked as its last one is."""
    longer = {"input_ids": torch.cat([inputs["input_ids"], tokens], 1)}
    for name, marks in inputs.items():
        if name.endswith(("token_type_ids", "attention_mask")) and not name.startswith("pixel"):
            longer[name] = torch.cat([marks, *[marks[:, -1:]] * tokens.shape[1]], 1)
    return inputs | longer


def _rollout_and_score(model: nn.Module, batch: Inputs) -> Pair:
    seeds = range(len(batch["input_ids"]))
    drawn = attnpin.rollout(
        model, **batch, max_new_tokens=NEW_TOKENS, seeds=seeds, suppress_tokens=SPECIAL_TOKENS
    )
    whole = {"input_ids": drawn.input_ids, "attention_mask": drawn.attention_mask}
    with torch.enable_grad():
        scored = attnpin.score(model, **batch | whole).detach()
    return drawn.logprobs[drawn.completion_mask], scored[drawn.completion_mask]
