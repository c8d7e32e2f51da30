"""What a pinned module carries."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import jit, nn
from torch.compiler import is_compiling

from attnpin.compat.dynamo import remove_patch
from attnpin.compat.torch import is_compiled
from attnpin.dispatch.api import Attention
from attnpin.dispatch.enclosing import enclosing_pin
from attnpin.dispatch.environment import Resolved, warn_once
from attnpin.invariance import hooks, leaves, multihead, torchscript
from attnpin.invariance.forwards import Forward, Guard, forward_of, in_pass, this_thread
from attnpin.invariance.refusals import describe
from attnpin.invariance.weights import check_weights
from attnpin.kernels.sets import chosen_by
from attnpin.records.errors import BackendError, InvarianceError
from attnpin.records.threads import interruptible


class OwnGuard(Guard):
    """Also gives an `attnpin.Attention` the pin's policy in place of its own."""

    def take_over(self) -> None:
        if isinstance(self.module, Attention) and self.policy is not None:
            self.own_policy, self.module.resolved = self.module.resolved, self.policy

    def hand_back(self) -> None:
        if isinstance(self.module, Attention) and self.policy is not None:
            self.module.resolved = self.own_policy


class Entry(OwnGuard):
    """Where a forward pass enters a pinned module."""

    def __init__(self, module: nn.Module, name: str, pin: "Pin") -> None:
        super().__init__(module, name)
        self.pin = pin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or this_thread.idle is not None:
            return self.enter(args, kwargs)
        return interruptible(hooks.noting_result, self.begin, args, kwargs)

    def enter(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Within a pass that has begun, or a trace."""
        return self.watch(self.original, args, kwargs)

    def begin(self, args: Any, kwargs: dict[str, Any]) -> Any:
        self.catch_up()
        with in_pass():
            return self.watch(self._reaching_attention, args, kwargs)

    def catch_up(self) -> None:
        if self.pin.policy.invariant and self.module not in self.pin.roots:
            for root in self.pin.roots:
                hooks.check_no_escape(root)
        self.pin.refresh()

    def _reaching_attention(self, *args: Any, **kwargs: Any) -> Any:
        output = self.original(*args, **kwargs)
        code = enclosing_pin()
        unreached = code is not None and not code.attended and not code.policy.invariant
        if unreached and not self.pin.hides_attention():
            warn_once(
                f"{self.label} is pinned to {self.pin.policy.pin}, but called neither "
                "attnpin.attention nor scaled_dot_product_attention, so the pin had no effect."
            )
        return output


class Pin:
    """One policy over one model, or over several that share layers."""

    others: Sequence[nn.Module] = ()

    def __init__(self, roots: Sequence[nn.Module], policy: Resolved) -> None:
        self.root, *self.others = roots
        self.policy = policy

    @property
    def roots(self) -> list[nn.Module]:
        return [self.root, *self.others]

    def check(self) -> None:
        """Refuse what can't be pinned. Changes nothing."""
        for name, module in self.named_modules():
            self.check_scripts(name, module)
            if isinstance(module, nn.MultiheadAttention) and not multihead.is_plain(module):
                raise self.error(
                    f"{describe(name, module)} adds keys of its own, or has its own forward, so a "
                    "pin would not reach it. Use attnpin.Attention or scaled_dot_product_attention."
                )
        if self.policy.invariant:
            self.check_invariance()

    def check_scripts(self, name: str, module: nn.Module) -> None:
        if reason := torchscript.objection(module, self.policy.invariant):
            raise self.error(f"{describe(name, module)} {reason}")

    def check_invariance(self) -> None:
        for root in self.roots:
            check_weights(root)

    def error(self, message: str) -> Exception:
        return (InvarianceError if self.policy.invariant else BackendError)(message)

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        seen: set[nn.Module] = set()
        for root in self.roots:
            yield from root.named_modules(seen)

    def install(self) -> None:
        self.refresh()

    def remove(self) -> None:
        for _, module in self.named_modules():
            hooks.release_hooks(module)
            if (forward := forward_of(module)) is not None:
                forward.remove()
        remove_patch()  # the next guard to open makes it again

    def refresh(self) -> bool:
        """Catch up with what was done to the model since: adapters, sharding, hooks, settings.

        Returns whether any module got a new stand-in.
        """
        if self.policy.invariant:
            self.check_invariance()
        changed = False
        for name, module in self.named_modules():
            forward = forward_of(module)
            if forward is not None and forward.is_outdated():
                forward.remove()
                forward = None
            if forward is None or not (module._modules or forward.is_outermost()):
                self.check_scripts(name, module)
                if isinstance(module, jit.ScriptModule):
                    continue
                if (forward := self.forward_for(module, name)) is None:
                    continue
                forward.install()
                changed = True
            forward.label = describe(name, module)
            if isinstance(forward, Guard):
                forward.kernels = chosen_by(self.policy.backends)
                forward.watch_recomputation()
            if isinstance(forward, Entry) and self.policy.invariant:
                hooks.watch_entrance(forward)
                for hooked in (module, *_called_directly(module)):
                    hooks.watch_hooks(hooked, forward)
        return changed

    def watch_entrances(self) -> None:
        """Before a pass, which could otherwise begin in a forward that has replaced the model's."""
        for entry in map(forward_of, self.roots):
            if isinstance(entry, Entry):
                hooks.watch_entrance(entry)

    def forward_for(self, module: nn.Module, name: str) -> Forward | None:
        """The stand-in that `module` needs, if any."""
        forward: Forward
        if any(module is root for root in self.roots):
            forward = Entry(module, name, self)
        elif type(module).forward is nn.Module.forward:
            return None  # a container
        elif isinstance(module, Attention):
            forward = OwnGuard(module, name)
        elif isinstance(module, nn.MultiheadAttention):
            forward = multihead.Multihead(module, name)
        elif self.policy.invariant:
            forward = leaves.forward_for(module, name)
        elif not module._modules and type(module).__module__.startswith("torch.nn."):
            return None
        else:
            forward = Guard(module, name)
        if isinstance(forward, Guard):
            forward.policy = self.policy
        return forward

    def hides_attention(self) -> bool:
        """Whether attention can run here without `OwnCode` seeing it."""
        return any(map(is_compiled, self.roots))

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The stock model, with the very same weights, for every thread."""
        forwards = [forward_of(module) for _, module in self.named_modules()]
        kinds = [(each, type(each)) for forward in forwards if forward for each in forward.chain()]
        for forward, _ in kinds:
            forward.hand_back()
            forward.__class__ = Forward
        try:
            yield
        finally:
            for forward, kind in reversed(kinds):
                forward.__class__ = kind
                forward.take_over()


def pins_in(model: nn.Module) -> list[Pin]:
    forwards = map(forward_of, model.modules())
    return list(dict.fromkeys(forward.pin for forward in forwards if isinstance(forward, Entry)))


def _called_directly(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield child
        if type(child).forward is nn.Module.forward:
            yield from _called_directly(child)
