"""A call begins on a model that all ranks have alike, and ends on the same one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat.peft import invocations
from attnpin.distributed.agreement import Peers
from attnpin.distributed.fsdp import reshard
from attnpin.distributed.pins import pin_of
from attnpin.distributed.wrappers import unwrap
from attnpin.hf import stamps
from attnpin.ops.banning import BannedTokens, banned_mask
from attnpin.records import settings
from attnpin.records.errors import InvarianceError


@contextmanager
def entering(model: nn.Module, peers: Peers, own: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Check a call's arguments in this block. A replica's ranks must have `own` alike."""
    common: dict[str, Any] = {}
    with peers.together(own, common):
        root = unwrap(model)
        reshard(model)  # weights that FSDP2 has kept whole may have missed a step
        if (pin := pin_of(model)) is not None and pin.policy.invariant:
            pin.watch_entrances()
        if peers and hasattr(root, "config"):
            common.update(stamps.switches(model) | settings.from_config(root.config))
            own.update((name, x) for name, x in root.named_buffers() if name.endswith("inv_freq"))
        yield own


def agreed_ban(root: Any, banned_tokens: BannedTokens, own: dict[str, Any]) -> Tensor | None:
    """The ids, checked, in order, once each and on the host. `own` is what `entering` yielded."""
    if isinstance(banned_tokens, Tensor):
        banned_tokens = banned_tokens.cpu()
    size = root.config.get_text_config().vocab_size
    banned_V = banned_mask(banned_tokens, size, torch.device("cpu"))
    own["banned_tokens"] = None if banned_V is None else banned_V.nonzero()[:, 0]
    return own["banned_tokens"]


class Watch:
    """Keys that were cached before a change would give logprobs that are no one model's."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.switches, self.writes = stamps.switches(model), stamps.writes(model)

    def check_switches(self) -> None:
        self._refuse(stamps.changed(self.switches, stamps.switches(self.model)))

    def check_all(self) -> None:
        self.check_switches()
        self._refuse(None if stamps.writes(self.model) == self.writes else "the weights")

    def _refuse(self, changed: str | None) -> None:
        if changed is not None:
            raise InvarianceError(
                f"A change was made to {changed} during this rollout, so no model would score its "
                "tokens as they were drawn. Make the change between rollouts."
            )


def check_invocations(model: nn.Module, ids_BS: Tensor, prompts: int) -> None:
    """Activated LoRA applies from a row's last invocation on, which a sampler can't foresee."""
    for name, tokens in invocations(model).items():
        tails_BS = ids_BS[:, max(prompts - len(tokens) + 1, 0) :]
        if tails_BS.shape[1] >= len(tokens):
            found_BS = (tails_BS.unfold(1, len(tokens), 1) == ids_BS.new_tensor(tokens)).all(2)
            for row in found_BS.nonzero()[:1, 0].tolist():
                raise InvarianceError(
                    f"Row {row} drew {tokens}, which invokes the adapter {name!r}, so score would "
                    "apply it to other tokens than sampling did. Pass bad_words_ids to rule it out."
                )
