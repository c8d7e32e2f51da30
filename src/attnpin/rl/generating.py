"""Have `generate` prepare its processors and criteria, and then run our loop, or else its own."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat import transformers as internals
from attnpin.distributed.agreement import Peers, already_agreed
from attnpin.distributed.fsdp import as_one_pass
from attnpin.distributed.modes import evaluating
from attnpin.distributed.wrappers import as_prepared, without_ddp
from attnpin.engine import steps
from attnpin.hf import media
from attnpin.hf.generation import loop
from attnpin.hf.generation.processors import ROW_BY_ROW, can_end_early
from attnpin.hf.language import check_positions, most_positions, takes, without_router_loss
from attnpin.hf.precision import float32_head
from attnpin.rl.batches import Loop
from attnpin.rl.picking import Picker

DEFAULT_ROWS = 256


class Decoding:
    padding = 0  # the token that follows a row's end

    def __init__(
        self,
        model: nn.Module,
        root: Any,
        peers: Peers,
        picker: Picker,
        max_rows: int | None,
        check_unchanged: Callable[[], None],
    ) -> None:
        self.model, self.root, self.peers, self.picker = model, root, peers, picker
        self.max_rows, self.check_unchanged = max_rows, check_unchanged
        self.positions, self.longest = most_positions(root), int(picker.real_BP.sum(1).max())

    def generate(self, config: Any, inputs: dict[str, Any]) -> Tensor:
        """The whole sequences."""
        model, root = self.model, self.root
        self.streamer, self.unrepeatable = inputs.pop("streamer", None), []
        self.objection = loop.asks_for_more(root, config, inputs)  # to our own loop
        if "cache" in inputs and not takes(root, "cache"):  # an older transformers
            inputs["past_key_values"] = inputs.pop("cache")
        if config.num_return_sequences > 1 and not internals.repeats_inputs_its_own_way(root):
            self.unrepeatable = media.not_one_for_each_row(root, inputs)
        with (
            torch.no_grad(),
            evaluating(model),
            as_prepared(model),
            float32_head(root),
            already_agreed(model),
            as_one_pass(model),
        ):
            return without_ddp(model).generate(
                generation_config=config, custom_generate=self._decode, **inputs
            )

    def _decode(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor:
        # Images that `generate` encodes beforehand are gone by now, and were repeated rightly.
        for name in filter(model_kwargs.__contains__, self.unrepeatable):
            raise ValueError(
                f"{name} doesn't have one entry for each prompt, so num_return_sequences would "
                "give rows each other's. Repeat the prompts before you call the processor."
            )
        if not can_end_early(stopping_criteria):
            check_positions(self.positions, self.longest, self.picker.most_steps)
        self.padding = internals.padding_token(generation_config)
        shown = [x for x in (*logits_processor, *stopping_criteria) if type(x) not in ROW_BY_ROW]
        shown += [] if self.streamer is None else [self.streamer]
        if shown:  # the caller's code, which may change the model, or differ between ranks
            self.picker.on_step.append(lambda _: self.check_unchanged())
        meets = self.peers.sharers is not None or (self.peers and (shown or self.objection))
        with self.peers.in_step(model, self._idle_pass) if meets else nullcontext():
            objection = self.objection or steps.objection(self.model, model)
            self._check_rows(len(input_ids), objection, shown)
            if self.streamer is not None:
                self.streamer.put(input_ids.cpu())
            if objection is None:
                rows = (
                    len(input_ids) if shown else min(self.max_rows or DEFAULT_ROWS, len(input_ids))
                )
                ours = Loop(model, self.picker, input_ids, rows, whole=bool(shown))
                return ours.run(logits_processor, stopping_criteria, self.streamer, self.padding)
            return loop.run(
                model,
                input_ids,
                generation_config,
                partial(self._pick, logits_processor),
                stopping_criteria,
                self._retire,
                streamer=self.streamer,
                **model_kwargs,
            )

    def _check_rows(self, rows: int, objection: str | None, shown: list[Any]) -> None:
        needs_all = objection or (shown and f"its {type(shown[0]).__name__} is shown every row")
        if needs_all and self.max_rows is not None and self.max_rows < rows:
            raise ValueError(
                f"max_rows is {self.max_rows}, but this call must run all {rows} rows at "
                f"once, since {needs_all}. Leave max_rows out, and pass fewer prompts at a time."
            )

    def _pick(self, processors: Any, ids_BS: Tensor, logits_BV: Tensor) -> Tensor:
        rows_B = torch.arange(len(ids_BS), device=ids_BS.device)
        return self.picker.pick(processors, ids_BS, logits_BV, rows_B, self.picker.steps)

    def _retire(self, tokens_B: Tensor, ended_B: Tensor) -> None:
        rows_B = torch.arange(len(ended_B), device=ended_B.device)
        self.picker.retire(ended_B, rows_B)
        if self.picker.read(tokens_B, rows_B)[1].any():  # rows that have ended are run too
            check_positions(self.positions, self.longest, self.picker.steps + 1)

    def _idle_pass(self) -> None:
        ids_11 = self.picker.counts_B.new_zeros(1, 1)
        self.root(input_ids=ids_11, use_cache=False, **without_router_loss(self.root))
