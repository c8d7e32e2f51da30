"""Ways of computing the same numbers twice. Each step returns what it found and what it should."""

import functools
import itertools

import torch
from torch import Tensor, nn

import attnpin
from sweep.images import ROWS, Inputs, Rows, image_inputs
from sweep.shrinking import TEXT_TOKENS

Pair = tuple[Tensor, Tensor]
LENGTHS = (15, 3, 10)  # no multiples of a window or a chunk, and one shorter than either
NEW_TOKENS = 4
SLOTS = 19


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

    def scored_with_holes(self) -> Pair:
        """`score` supplies the positions, which a pin of the backend alone leaves to the caller."""
        batch = self.padded("inside")
        found = attnpin.score(self.model, **batch)[batch["attention_mask"].bool()]
        pairs = zip(self.alone.log_softmax(-1).split(LENGTHS), self.rows, strict=True)
        expected = [table[:-1].gather(1, row[1:, None])[:, 0] for table, row in pairs]
        return torch.cat([row[1:] for row in found.split(LENGTHS)]), torch.cat(expected)

    def packing(self, by_lengths: bool) -> Pair:
        inputs = {
            "input_ids": torch.cat(self.rows)[None],
            "position_ids": torch.cat([torch.arange(length) for length in LENGTHS])[None],
        }
        if by_lengths:  # as DataCollatorWithFlattening gives them
            starts = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32)
            inputs |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "use_cache": False}
            inputs |= {"max_length_q": max(LENGTHS), "max_length_k": max(LENGTHS)}
        return self.model(**inputs).logits[0], self.alone_from_zero

    def generate(self) -> Pair:
        output = self.model.generate(
            **self.padded("left"),
            max_new_tokens=NEW_TOKENS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        drawn = output.sequences[:, -NEW_TOKENS:-1]
        rows = (torch.cat(pair) for pair in zip(self.rows, drawn, strict=True))
        expected = [self.model(input_ids=row[None]).logits[0, -NEW_TOKENS:] for row in rows]
        return torch.stack(output.logits, 1), torch.stack(expected)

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

    def generate(self) -> Pair:
        """The first step, which sees the images, and the rest, which must at least run."""
        output = self.model.generate(
            **self.batch, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
        )
        ends = self.batch["attention_mask"].sum(1).cumsum(0) - 1
        return output.logits[0], self.alone[ends]

    def rollout(self) -> Pair:
        return _rollout_and_score(self.model, self.batch)


def _rollout_and_score(model: nn.Module, inputs: Inputs) -> Pair:
    others = dict(inputs)
    ids, mask = others.pop("input_ids"), others.pop("attention_mask")
    # A special token, such as an image's placeholder, would mean something else when it is scored.
    vocabulary = model.config.get_text_config().vocab_size
    special = [token for token in range(vocabulary) if token not in TEXT_TOKENS]
    drawn = attnpin.rollout(
        model,
        ids,
        mask,
        max_new_tokens=NEW_TOKENS,
        seeds=range(len(ids)),
        suppress_tokens=special,
        **others,
    )
    with torch.enable_grad():
        scored = attnpin.score(model, drawn.input_ids, drawn.attention_mask, **others).detach()
    return drawn.logprobs[drawn.completion_mask], scored[drawn.completion_mask]
