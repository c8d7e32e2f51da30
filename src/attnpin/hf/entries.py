"""Where a forward pass enters a pinned model: at the top, or at a decoder called directly."""

import inspect
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_compiling
from transformers import PreTrainedModel

from attnpin.hf import inputs, mixers
from attnpin.hf.masks import Visibility
from attnpin.hf.refusals import check_cache
from attnpin.invariance.forwards import Guard, this_thread
from attnpin.records.errors import BackendError, InvarianceError

if TYPE_CHECKING:
    from attnpin.hf.state import Pin

# A keyword that asks for the decoder's output as the only `hidden_states`. transformers' own way
# leaves hooks on every layer, after which the model can't be pickled.
LAST_HIDDEN = "attnpin_last_hidden"
_LOSS_TARGETS = ("labels", "shift_labels", "start_positions")


class Step(NamedTuple):
    """What sets a decoding step's path through the code."""

    entry: Guard
    shape: torch.Size
    training: bool
    autocast: bool
    observed: bool  # by a dispatch mode, such as a FLOP counter
    arguments: list[tuple[str, Any]]


class Audit(NamedTuple):
    """What one fully watched decoding step showed."""

    step: Step
    idle: frozenset[Guard]  # those whose code called nothing that had to be replaced
    children: list[dict[str, Any]]  # each module's live table of submodules
    children_then: list[dict[str, Any]]


class Entry(Guard):
    def __init__(self, module: nn.Module, name: str, pin: "Pin") -> None:
        super().__init__(module, name)
        self.pin = pin
        parameters = inspect.signature(self).parameters.values()
        self.positional = tuple(p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD)
        inner = list(module.modules())[1:]
        # An outer model may work out positions of its own, so only the innermost completes them.
        self.habits = None
        if not any(isinstance(child, PreTrainedModel) for child in inner):
            self.habits = inputs.Habits(
                takes_positions="position_ids" in self.positional,
                counts_positions=any(
                    hasattr(m, "create_position_ids_from_input_ids") for m in inner
                ),
                forwards_keywords=getattr(module, "_supports_attention_backend", False),
                has_mixers=any(mixers.forward_for(m, "") for m in inner),
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Named where possible, which leaves a wrong call for the model itself to complain of.
        if args and len(args) <= len(self.positional):
            named = dict(zip(self.positional, args))  # noqa: B905
            if all(name not in kwargs for name in named):
                args, kwargs = (), {**named, **kwargs}
        self.pin.check_in_force(self.module)
        if self.habits is not None and not args:
            with torch._C.DisableTorchFunction():
                inputs.complete(kwargs, self.habits, self.pin.policy.invariant)
        keep_last = self.habits is not None and kwargs.pop(LAST_HIDDEN, False)
        output = self._guarded(args, kwargs) if is_compiling() else self._eager(args, kwargs)
        if keep_last:
            output["hidden_states"] = (output[0],)
        return output

    def _eager(self, args: Any, kwargs: dict[str, Any]) -> Any:
        begins = self.pin.policy.invariant and this_thread.idle is None
        try:
            output = self._begin(args, kwargs) if begins else self._guarded(args, kwargs)
        except AttributeError as error:
            if not isinstance(error.obj, Visibility):
                raise
            raise (InvarianceError if self.pin.policy.invariant else BackendError)(
                f"{self.label} does arithmetic of its own on the dense attention mask, which a "
                "pinned model doesn't build. It can't be pinned: call attnpin.unpin(model)."
            ) from error
        inputs.note_documents(kwargs, output)
        return output

    def _guarded(self, args: Any, kwargs: dict[str, Any]) -> Any:
        idle = not is_compiling() and self in (this_thread.idle or ())
        if idle or not self.pin.policy.invariant:
            return self.original(*args, **kwargs)
        return self.watch(self.original, args, kwargs, lenient=self._computes_loss(kwargs))

    def _computes_loss(self, kwargs: dict[str, Any]) -> bool:
        if self.habits is not None:
            return False
        routing = kwargs.get("output_router_logits")
        if routing is None:
            routing = getattr(getattr(self.module, "config", None), "output_router_logits", False)
        return bool(routing) or any(kwargs.get(name) is not None for name in _LOSS_TARGETS)

    def _begin(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Watch the whole pass, unless it repeats a decoding step that has been watched.

        Watching costs a few microseconds an operator, which only decoding would notice.
        """
        cache, step = inputs.cache_in(kwargs), self._step(kwargs)
        audit = None if cache is None else self.pin.audits.get(cache)
        if audit is not None and audit.step == step and audit.children == audit.children_then:
            this_thread.rehearsed = not audit.step.autocast and not audit.step.observed
            return self._run(args, kwargs, audit.idle, None)
        check_cache(cache)
        self.pin.refresh()
        worked: dict[Guard, bool] = {}
        output = self._run(args, kwargs, frozenset(), worked)
        if step is not None:
            idle = frozenset(guard for guard, needed in worked.items() if not needed)
            children = [m._modules for m in self.module.modules() if m._modules]
            self.pin.audits[cache] = Audit(step, idle, children, [dict(c) for c in children])
        elif audit is not None:
            del self.pin.audits[cache]
        return output

    def _run(
        self, args: Any, kwargs: Any, idle: frozenset[Guard], worked: dict[Guard, bool] | None
    ) -> Any:
        this_thread.idle, this_thread.worked = idle, worked
        try:
            return self._guarded(args, kwargs)
        finally:
            this_thread.idle = this_thread.worked = None
            this_thread.rehearsed = False

    def _step(self, kwargs: dict[str, Any]) -> Step | None:
        """None for a pass that is not a decoding step."""
        tokens = inputs.tokens_in(kwargs)
        if tokens is None or tokens.shape[1] != 1 or torch.is_grad_enabled():
            return None
        if not hasattr(inputs.cache_in(kwargs), "get_seq_length"):
            return None
        plain = (bool, str, type(None))
        settings = [(k, v if isinstance(v, plain) else type(v)) for k, v in kwargs.items()]
        autocast = torch.is_autocast_enabled(tokens.device.type)
        observed = torch._C._len_torch_dispatch_stack() > 0
        return Step(self, tokens.shape, self.module.training, autocast, observed, settings)
