"""The model that a host's engine runs: pinned, and kept equal to a trainer's.

A host gives it a cache, and lets `sending` call `expect`, `load` and `prove` on every worker.
"""

import copy
import json
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from attnpin.distributed.groups import Group
from attnpin.distributed.pins import pin_of
from attnpin.engine import adapters, building, comparing, setup
from attnpin.engine.detection import detect, scratch_pages
from attnpin.engine.manifest import Manifest, dtype_named
from attnpin.engine.pages import Layer
from attnpin.engine.proof import Proof, tokens_for
from attnpin.engine.receiving import Weights
from attnpin.engine.runner import Runner
from attnpin.hf.head import Head
from attnpin.hf.precision import keep_head_in_float32
from attnpin.hf.state import ModelPin
from attnpin.ops.banning import banned_mask
from attnpin.records import settings
from attnpin.records.errors import InvarianceError


class Form(NamedTuple):
    """All that compiled code and graphs depend on, but for the tensors' dtypes."""

    autocast: str | None
    float32_head: bool
    adapters: adapters.Described


class Served:
    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        device: torch.device,
        group: Group | None,  # of tensor parallelism
        pin: Callable[[nn.Module], object],
        *,
        adapter: str | None = None,
        autocast: bool = False,
        float32_head: bool = False,
        banned_tokens: list[int] | None = None,
        require_proof: bool = False,
    ) -> None:
        self.dtype, self.device, self.group = dtype, device, group
        self.require_proof, self.updates, self.version = require_proof, 0, "default"
        self.differing: list[str] = []  # settings, which may explain a proof that fails
        _check_ids(banned_tokens, model)
        self.banned_tokens = banned_tokens or []
        self.skeleton = building.without_weights(model)
        if adapter is not None:
            adapters.load(model, adapter)
        if float32_head:
            model.get_output_embeddings().float()
            keep_head_in_float32(model)
        self.form = Form(str(dtype) if autocast else None, float32_head, adapters.described(model))
        listed = building.split(model, group)
        pin(model.to(device))
        self._serve(listed())

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return None if self.form.autocast is None else dtype_named(self.form.autocast)

    def autocast(self) -> torch.autocast:
        dtype = self.autocast_dtype
        # Its cache would keep a cast copy past an update.
        return torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False)

    def logits(self, hidden_TH: Tensor) -> Tensor:
        """Those that tokens are drawn from."""
        logits_TV = self._all_logits(hidden_TH)
        if self.banned_tokens:
            return logits_TV.index_fill_(-1, self._banned, -torch.inf)
        return logits_TV

    @cached_property
    def layers(self) -> list[Layer]:
        """What they need from a cache. This runs the model, so its weights must be there."""
        with self.autocast():
            found = detect(self.runner, self._whole, self.dtype)
        if found.objection is not None:
            raise InvarianceError(
                f"This {type(self.model).__name__} {found.objection}, so an engine's logits would "
                "differ from a trainer's. Sample from it with attnpin.rollout."
            )
        return found.layers

    def expect(self, described: str) -> None:
        """Take on the trainer's adapters, dtypes and autocast. If this raises, nothing changed."""
        manifest = Manifest(**json.loads(described))
        manifest.check_dtype(str(self.dtype))
        _check_ids(manifest.banned_tokens, self.model)
        if self.banned_tokens and manifest.banned_tokens is None:
            raise ValueError(
                f"The engine bans {len(self.banned_tokens)} tokens, and the update names none. "
                "Give it the banned_tokens that the trainer scores with, or [] to lift the ban."
            )
        if self.require_proof and not manifest.setup:
            raise ValueError(
                "The engine has require_proof set, and only a model that is pinned with "
                "invariant=True can give a proof. Pin the trainer's."
            )
        form = Form(manifest.autocast, manifest.float32_head, manifest.adapters)
        old = new = self.weights
        if form != self.form or building.dtypes_for(manifest, old):
            model = copy.deepcopy(self.skeleton)
            adapters.add(model, manifest.adapters)
            listed = building.split(model, self.group)
            new = listed()
        new.check(manifest)
        differing = comparing.differences(manifest.setup | manifest.settings, self._setup())
        comparing.check_setup(differing)
        comparing.check_unsent(manifest, old, new, self.group)
        if new is not old:
            pin = ModelPin([model], pin_of(self.model).policy)  # type: ignore[union-attr]
            pin.check()
            building.move_tensors(old, new, building.dtypes_for(manifest, new), self.device)
            if form.float32_head:
                keep_head_in_float32(model, narrows=manifest.dtype != str(torch.float32))
            pin.install()
            self.form = form
            self._serve(listed())
        self.differing = list(differing.values())
        self.banned_tokens, self.updates = manifest.banned_tokens or [], self.updates + 1
        self.version = f"update-{self.updates}" if manifest.version is None else manifest.version
        vars(self).pop("_banned", None)
        self.weights.expect(manifest)

    def load(self, tensors: dict[str, Tensor] | str) -> None:
        """Those, or the ones in that safetensors file."""
        try:
            found = load_file(tensors) if isinstance(tensors, str) else tensors
        except FileNotFoundError:
            raise ValueError(
                f"The engine can't see {tensors}. Set the trainer's TMPDIR to a folder that the "
                "two share."
            ) from None
        self.weights.load(found.items())

    @torch.no_grad()
    def prove(self, described: str, head: Callable[[Tensor], Tensor]) -> None:
        """The engine may sample again if it has the trainer's bits. `head` is the host's."""
        if self.weights.awaited:
            raise ValueError(self.weights.objection())
        hidden_TH, failure = self._probe(), None
        if (given := json.loads(described)) is not None:
            theirs = Proof(*given)
            ours = Proof.of(self._all_logits(hidden_TH), tokens_for(self.model))
            if ours.digest != theirs.digest:
                failure = self._failure(ours.gap_from(theirs))
        self.weights.unproven = failure or self.head_objection(head, hidden_TH)
        if self.weights.unproven is not None:
            raise ValueError(self.weights.unproven)

    @torch.no_grad()
    def head_objection(
        self, head: Callable[[Tensor], Tensor], hidden_TH: Tensor | None = None
    ) -> str | None:
        """A host may wrap `logits`, so long as that masks only tokens that are banned anyway."""
        if hidden_TH is None:
            hidden_TH = self._probe()
        if torch.equal(head(hidden_TH).nan_to_num(), self.logits(hidden_TH).nan_to_num()):
            return None
        return (
            "Something has wrapped the model's compute_logits, and changes the logits, so no "
            "trainer would have the same. Take it off, or name what it masks in banned_tokens."
        )

    def _probe(self) -> Tensor:
        pages = scratch_pages(self.device, self.dtype)
        with self.autocast():
            return pages.feed(self.runner.hidden, [pages.start()], [tokens_for(self.model)])

    def _all_logits(self, hidden_TH: Tensor) -> Tensor:
        with self.autocast():
            return self.head(hidden_TH)

    @cached_property
    def _banned(self) -> Tensor:
        """Made at its first use: a deep sleep discards what was allocated beside the weights."""
        return torch.tensor(self.banned_tokens, device=self.device)

    def _serve(self, weights: Weights) -> None:
        self.weights, self.model = weights, weights.model
        weights.require_proof = self.require_proof
        self.runner, self.head = Runner(self.model), Head(self.model, self.model, is_wider=False)
        vars(self).pop("layers", None)

    def _whole(self, engine: Any, ids_T: Tensor, positions_T: Tensor) -> Tensor:
        return self.head(self.runner.hidden(engine, ids_T, positions_T))

    def _setup(self) -> dict[str, Any]:
        config = self.model.config.get_text_config()
        found = setup.computed_with(self.model, self.dtype)
        return found | settings.from_config(config, with_unset=True)

    def _failure(self, gap: float) -> str:
        causes = self.differing or ["  no setting differs, so look for hooks or replaced code"]
        return "\n".join(
            [
                "After the last weight update the engine's logits differ from the trainer's, and "
                f"its logprobs by up to {gap:.3g}, so it won't sample:",
                *setup.shortened(causes),
                "Bring the two into line, and update it again.",
            ]
        )


def _check_ids(banned_tokens: list[int] | None, model: Any) -> None:
    banned_mask(banned_tokens, model.config.get_text_config().vocab_size, torch.device("cpu"))
