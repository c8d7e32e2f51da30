"""Where a forward pass enters a transformers model: at the top, or at a decoder called directly."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.compiler import is_compiling
from transformers import PreTrainedModel

from attnpin.compat.torch import DisableTorchFunction, innermost_mode, without_innermost_mode
from attnpin.compat.transformers import (
    GENERATION_POSITIONS,
    has_fused_head,
    renamed,
    skip_mixers_mask,
)
from attnpin.dispatch.environment import warn_once
from attnpin.hf import audits, inputs, layers, runs, stamps
from attnpin.hf.arguments import cache_in
from attnpin.hf.layout import KEYWORD, PLAIN, open_pass
from attnpin.hf.masks import DenseMaskNeeded, Visibility
from attnpin.hf.positions import ForGeneration
from attnpin.hf.refusals import check_cache
from attnpin.hf.traits import Traits, traits_of
from attnpin.invariance.forwards import Guard, in_pass, this_thread
from attnpin.invariance.mode import InvariantMode
from attnpin.invariance.own_code import OwnCode
from attnpin.invariance.state import Entry
from attnpin.kernels.context import fixed_indices
from attnpin.ops.sums import OPEN

if TYPE_CHECKING:
    from attnpin.hf.state import ModelPin

# A keyword that asks for the decoder's output as the only `hidden_states`. transformers' own way
# leaves hooks on every layer, after which the model can't be pickled.
LAST_HIDDEN = "attnpin_last_hidden"
_LOSS_TARGETS = ("labels", "shift_labels", "start_positions")


class ModelEntry(Entry):
    pin: "ModelPin"
    traits: Traits | None = None  # worked out once its layers have their stand-ins
    allowance: str | None = None

    def __init__(self, module: nn.Module, name: str, pin: "ModelPin") -> None:
        super().__init__(module, name, pin)
        parameters = inspect.signature(self).parameters.values()
        self.positional = tuple(p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD)

    def enter(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(self.module, PreTrainedModel):  # as only an old pickle has it
            invariant = self.pin.policy.invariant
            return super().enter(args, kwargs) if invariant else self.original(*args, **kwargs)
        return self._named(self._laid_out, args, kwargs)

    def begin(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.pin.policy.invariant:
            return self.enter(args, kwargs)
        if not isinstance(self.module, PreTrainedModel):
            return super().begin(args, kwargs)
        return self._named(self._audited, args, kwargs)

    def _named(self, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        # Named where possible, which leaves a wrong call for the model itself to complain of.
        if args and len(args) <= len(self.positional):
            named = dict(zip(self.positional, args))  # noqa: B905
            if all(name not in kwargs for name in named):
                args, kwargs = (), {**named, **kwargs}
        self.pin.check_in_force(self.module)
        if self.traits is None:
            self.examine()
        if is_compiling():
            return run(args, kwargs)
        try:
            return run(args, kwargs)
        except (AttributeError, DenseMaskNeeded) as error:
            if isinstance(error, AttributeError) and not isinstance(error.obj, Visibility):
                raise
            raise self.pin.error(
                f"{self.label} does arithmetic of its own on the dense attention mask, which a "
                "pinned model doesn't build. It can't be pinned: call attnpin.unpin(model)."
            ) from error

    def examine(self) -> None:
        self.traits = traits_of(self.module)
        self.allowance = layers.allowance_for(self.module) if self.pin.policy.invariant else None
        self.take_over()

    def take_over(self) -> None:
        model: Any = self.module
        skip_mixers_mask(model, self.traits is not None and self.traits.has_mixers)
        if self.traits is not None and self.traits.padding_id is not None and model.can_generate():
            if not hasattr(type(model), GENERATION_POSITIONS):
                raise renamed("how generate works out positions")
            vars(model)[GENERATION_POSITIONS] = ForGeneration(model, self.traits.first_position)

    def hand_back(self) -> None:
        skip_mixers_mask(self.module, False)
        if isinstance(vars(self.module).get(GENERATION_POSITIONS), ForGeneration):
            del vars(self.module)[GENERATION_POSITIONS]

    def _audited(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Watch the whole pass, unless it repeats a decoding step that has been watched."""
        decoder, step = audits.decoder_of(kwargs), audits.step_of(self, kwargs)
        audit = None if step is None else self.pin.audits.get(decoder)
        if audit is not None and audit.covers(step):
            with in_pass(audit.idle), fixed_indices():  # library code writes to no mask
                return self._laid_out(args, kwargs)
        # If TRL came after the pin, its head calls the decoder without entering at the root.
        root = self.pin.root
        if kwargs.get("fused_lm_head") or (self.module is not root and has_fused_head(root)):
            warn_once(
                "TRL's fused head bypasses this model's pinned one, so its logprobs differ from "
                "the sampler's. Call attnpin.integrations.trl.attach(trainer)."
            )
        cache = cache_in(kwargs)
        check_cache(cache)
        self.catch_up()
        worked: dict[Guard, bool] = {}
        is_empty = not stamps.cached(cache)
        with in_pass(worked=worked):
            output = self._laid_out(args, kwargs)
        for filled in inputs.caches_in(output) if is_empty else ():
            stamps.note_filling(filled, root)
        if step is not None:
            self.pin.audits[decoder] = audits.audit_of(step, worked, cache)
        return output

    def _laid_out(self, args: Any, kwargs: dict[str, Any]) -> Any:
        traits: Any = self.traits
        if kwargs.pop(LAST_HIDDEN, False):
            return self._with_last_hidden(args, kwargs)
        if open_pass.hidden is not None and traits.innermost:
            kwargs.pop("logits_to_keep", None)  # or Gemma 4's last layers would skip other tokens
        outer, sent = open_pass.reading, open_pass.layout
        with DisableTorchFunction():
            invariant = self.pin.policy.invariant
            reading = None if args else inputs.complete(kwargs, traits, invariant, outer)
        layout = kwargs.get(KEYWORD, PLAIN)
        if is_compiling() and layout.engine is not None:  # which forbids side effects
            output = self._guarded(args, kwargs)
        else:
            open_pass.reading = outer if reading is None and traits.reads_tokens else reading
            open_pass.layout = layout if layout.matters and traits.makes_masks else None
            try:
                if OPEN and not is_compiling():
                    output = runs.in_runs(self.module, reading, self._guarded, args, kwargs)
                else:
                    output = self._guarded(args, kwargs)
            finally:
                open_pass.reading, open_pass.layout = outer, sent
        if reading is not None and not is_compiling():
            inputs.mark_caches(reading, output)
        if open_pass.hidden is not None and reading is not None:
            open_pass.hidden.append(output[0])
        return output

    def _with_last_hidden(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """The decoder is the last model to finish before this one."""
        found: list[Any] = []
        open_pass.hidden = found
        try:
            output = self._laid_out(args, kwargs)
        finally:
            open_pass.hidden = None
        output["hidden_states"] = tuple(found[-2:-1])
        return output

    def _guarded(self, args: Any, kwargs: dict[str, Any]) -> Any:
        invariant = self.pin.policy.invariant
        if not is_compiling() and isinstance(innermost_mode(), OwnCode):
            # What it allows holds for the user's own code alone.
            return without_innermost_mode(self._guarded, args, kwargs)
        if not invariant:
            return self.original(*args, **kwargs)
        if is_compiling() or self.allowance or self not in (this_thread.idle or ()):
            call = (self.allowance, self.original, args, kwargs)
            return self.watch(layers.allowing, call, {}, lenient=self._computes_loss(kwargs))
        if isinstance(innermost_mode(), InvariantMode):  # opened for a wrapper's sake
            return without_innermost_mode(self.original, *args, **kwargs)
        return self.original(*args, **kwargs)

    def _computes_loss(self, kwargs: dict[str, Any]) -> bool:
        if self.traits is None or self.traits.innermost:
            return False
        routing = kwargs.get("output_router_logits")
        if routing is None:
            routing = getattr(self.module.config, "output_router_logits", False)
        return bool(routing) or any(kwargs.get(name) is not None for name in _LOSS_TARGETS)
