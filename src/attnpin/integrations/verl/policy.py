"""The actor and the reference model: their logprobs, the check of them, and the weights to send."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id, get_device_name
from verl.utils.model import get_hf_auto_model_class
from verl.utils.torch_functional import calculate_sum_pi_squared_from_logits
from verl.workers.rollout.utils import get_vision_placeholder_token_ids

from attnpin.distributed.groups import Group
from attnpin.engine.sending import Update
from attnpin.integrations.verl.engine import PinnedEngine
from attnpin.ops.banning import without_banned
from attnpin.ops.logprobs import entropy, logprobs
from attnpin.records.errors import InvarianceError
from attnpin.rl.ratios import Ratios
from attnpin.rl.scoring import measure_tokens


class PolicyEngine(PinnedEngine):
    def __init__(self, **configs: Any) -> None:
        super().__init__(**configs)
        self.banned = _never_sampled(self.model_config)
        self.sent_at: int | None = None  # the step of the last update, as verl marks samples
        self.is_as_sent = False  # whether a pass now computes what the sampler does
        self.pairs: list[tuple[Tensor, Tensor]] = []  # sampled and scored, in this batch
        self.ratios = Ratios()  # since the last log

    def auto_class(self) -> Any:
        return get_hf_auto_model_class(self.model_config.hf_config)

    def outputs(self, batch: Any, ids_BS: Tensor, real_BS: Tensor) -> dict[str, Tensor]:
        """Only sampled tokens are scored, and the rest get 0."""
        setting = partial(tensordict_utils.get_non_tensor_data, batch, default=False)
        names = ["log_probs", *(x for x in _EXTRAS if setting(f"calculate_{x}"))]
        banned = ids_BS.new_tensor(self.banned) if self.banned else None
        keywords = {"temperature": setting("temperature"), "banned_tokens": banned}

        def measure(logits_RV: Tensor, tokens_R: Tensor) -> Tensor:
            extras = (_EXTRAS[name](logits_RV, **keywords) for name in names[1:])
            return torch.stack([logprobs(logits_RV, tokens_R, **keywords), *extras], 1)

        drawn_BS = _at_ends(batch["loss_mask"], real_BS).bool()
        figures_BSM, _ = measure_tokens(self.module, ids_BS, real_BS, drawn_BS, measure)
        if self.is_as_sent:
            self._keep_pair(batch, real_BS, drawn_BS, figures_BSM[..., 0].detach())
        return dict(zip(names, figures_BSM.roll(-1, 1).unbind(2), strict=True))

    def forward_backward_batch(self, *args: Any, **keywords: Any) -> Any:
        self.pairs = []
        output = super().forward_backward_batch(*args, **keywords)
        if self.is_as_sent:
            sampled_T, scored_T = map(torch.cat, zip(*self.pairs, strict=True))
            group = Group(self.get_data_parallel_group())
            found = Ratios.of(sampled_T, scored_T, lambda x: group.gather(x, 0, [1] * group.size))
            self.ratios = self.ratios.joined(found)
            step = None if self.sent_at is None else self.sent_at + 1
            found.check(self.options.on_mismatch, step)
        return output

    def optimizer_step(self) -> float:
        self.is_as_sent = False
        return super().optimizer_step()

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        before, self.is_as_sent = self.is_as_sent, False
        try:
            with super().disable_adapter():
                yield
        finally:
            self.is_as_sent = before

    def get_per_tensor_param(self, **_: Any) -> tuple[Update, None]:
        """verl hands the first to our `Sender`, and afterwards offloads what it should."""
        if self.is_param_offload_enabled:
            self.to(get_device_name(), model=True, optimizer=False, grad=False)
        has_base = self._is_lora and self.sent_at is not None
        return Update(self.module, has_base, banned_tokens=self.banned), None

    def note_sent(self, step: int | None) -> None:
        """With no step, the sampler keeps its mark."""
        self.sent_at, self.is_as_sent = self.sent_at if step is None else step, True

    def metrics(self) -> dict[str, float]:
        ratios, self.ratios = self.ratios, Ratios()
        return {"attnpin/compared": ratios.total} | (ratios.metrics() if ratios.total else {})

    def _keep_pair(self, batch: Any, real_BS: Tensor, drawn_BS: Tensor, scored_BS: Tensor) -> None:
        """A sample that earlier weights began is stale, which is no mismatch."""
        if "rollout_log_probs" not in batch:
            raise InvarianceError(
                "These samples have no logprobs to check the trainer's against. An agent loop must "
                "return response_logprobs, and may not set top_k or top_p."
            )
        marks = [x.get("min_global_steps") for x in tensordict_utils.get(batch, "extra_fields")]
        fresh_B = torch.tensor([x in (None, self.sent_at) for x in marks], device=get_device_id())
        kept_BS = drawn_BS & fresh_B[:, None]
        sampled_BS = _at_ends(batch["rollout_log_probs"], real_BS)
        self.pairs.append((sampled_BS[kept_BS], scored_BS[kept_BS]))


def _never_sampled(model_config: Any) -> list[int]:
    """verl bans these in its sampler alone. We normalise over the rest on both sides."""
    size = model_config.hf_config.get_text_config().vocab_size
    placeholders = get_vision_placeholder_token_ids(model_config.processor)
    padding = range(len(model_config.tokenizer), size)
    return sorted({*padding, *(token for token in placeholders if token < size)})


def _at_ends(jagged: Any, real_BS: Tensor) -> Tensor:
    """A response's values, each at its token, and zeros elsewhere."""
    left_BS = real_BS.sum(1, keepdim=True) - real_BS.cumsum(1)
    response_BS = real_BS & (left_BS < jagged.offsets().diff()[:, None])
    return jagged.values().new_zeros(real_BS.shape).masked_scatter(response_BS, jagged.values())


def _sum_pi_squared(logits_RV: Tensor, temperature: float, banned_tokens: Any) -> Tensor:
    tempered_RV = without_banned(logits_RV, banned_tokens).float() / temperature
    return calculate_sum_pi_squared_from_logits(tempered_RV)


_EXTRAS: dict[str, Any] = {"entropy": entropy, "sum_pi_squared": _sum_pi_squared}
