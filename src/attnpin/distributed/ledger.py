"""The integer sums of one `accumulating` block, and how they are added across ranks."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat.torch import Sharding, running_ddp
from attnpin.dispatch.environment import warn_once
from attnpin.distributed.checksums import own_part
from attnpin.distributed.groups import Group, summed
from attnpin.kernels.primitives import LIMIT, STEP
from attnpin.ops import devices
from attnpin.ops.runs import Rows
from attnpin.records.errors import InvarianceError

# A matrix with shorter rows, as LoRA's B, is summed transposed, which fills the kernels' lanes.
_NARROW = 32
_FAINT = 2**24  # steps, below which a sum has fewer digits than a float32
_UNCOVERED = (
    "got a gradient that attnpin.accumulating can't add in a fixed order. It covers the weights of "
    "linear layers, norms, embeddings, experts and mixers, and those that scale or shift each "
    "token, on the tokens of a text model, in a forward pass made inside the block and followed by "
    "backward(). Freeze it with requires_grad_(False), or train without the block."
)


@dataclass(eq=False)
class Account:
    """One parameter's sums."""

    ledger: "Ledger"
    name: str
    parameter: nn.Parameter  # as the optimizer has it
    sharding: Sharding | None  # FSDP2's
    copies: list[Group]  # the ranks that hold this same part of it
    counts: bool  # whether this rank adds the rows that others along "tp" and "ep" have too
    whole: Tensor | None = None  # in the shape that a pass sees
    shard: Tensor | None = None  # under FSDP2, all that has been reduced
    used: bool = False
    spoiled: Tensor = field(init=False)

    def __post_init__(self) -> None:
        device = self.parameter.device if self.sharding is None else self.sharding.device
        self.spoiled = torch.zeros(1, dtype=torch.int32, device=device)

    def sums_for(self, rows: Rows) -> Tensor | None:
        """None if another rank adds these rows."""
        self.ledger.visit(self)
        self.used, tokens = True, self.ledger.tokens
        if not self.counts or (tokens is not None and tokens.rank and rows.exchange is None):
            return None
        return self._whole()

    def _whole(self) -> Tensor:
        if self.whole is None:
            shape = own_part(self.parameter).shape if self.sharding is None else self.sharding.shape
            narrow = len(shape) == 2 and shape[1] < _NARROW
            sums = devices.primitives(self.spoiled).new_sums(self.spoiled, shape)
            self.whole = sums.view(shape[::-1]).t() if narrow else sums
        return self.whole

    def scatter(self) -> None:
        """Add to each rank's shard its part of every rank's sums. All of them must call this."""
        assert self.sharding is not None
        group, dim = Group(self.sharding.group), self.sharding.dim
        whole, self.whole = self._fitting(self._whole(), group.size).movedim(dim, 0), None
        sizes = group.chunks(len(whole))
        parts = group.all_to_all(whole, sizes, [sizes[group.rank]] * group.size)
        own = parts.view(group.size, sizes[group.rank], *whole.shape[1:]).sum(0).movedim(0, dim)
        self.shard = own if self.shard is None else self._fitting(self.shard.add_(own), 1)

    def add_copies(self) -> None:
        total = self._whole() if self.sharding is None else self.shard
        self.whole = self.shard = None
        assert total is not None
        for group in self.copies:
            total = summed(self._fitting(total, group.size), [group])
        self.shard = total

    def _fitting(self, sums: Tensor, terms: int) -> Tensor:
        """Notes if so many of these could add up to more than the limit."""
        if sums.numel():
            (least, most), bound = sums.aminmax(), int(LIMIT / STEP) // terms
            self.spoiled |= (least < -bound) | (most >= bound)
        return sums

    def hand_over(self, spoiled: bool) -> None:
        assert self.shard is not None
        values, self.shard = self.shard.float().mul_(torch.nan if spoiled else STEP), None
        grad = torch.empty_like(self.parameter)
        own_part(grad).copy_(values.view_as(own_part(grad)))
        if self.parameter.grad is None:
            self.parameter.grad = grad
        else:
            own_part(self.parameter.grad).add_(own_part(grad))


class Ledger:
    def __init__(self, model: nn.Module, tokens: Group | None) -> None:
        self.modules = set(model.modules())
        self.tokens = tokens  # the ranks that share out a batch's tokens
        self.accounts: list[Account] = []
        self.latest: Rows | None = None  # of the last pass to finish
        self.is_open = True
        self._watched: dict[int, tuple[Account, Any]] = {}
        self._unit: Any = None  # the FSDP2 unit that the backward pass is in

    def check_pass(self) -> None:
        if (wrapper := running_ddp()) is not None and wrapper not in self.modules:
            raise ValueError(
                "attnpin.accumulating was given the model inside a DistributedDataParallel, so it "
                "would not add the other ranks' gradients. Pass the wrapper."
            )

    def after_pass(self, rows: Rows | None) -> None:
        self.latest = rows
        self.watch()

    def watch(self) -> None:
        """Refuse ordinary gradients. FSDP2 makes the parameters that get them in its first pass."""
        for account in self.accounts:
            leaf = account.parameter if account.sharding is None else account.sharding.gathered()
            if leaf is not None and id(leaf) not in self._watched and leaf.requires_grad:
                handle = leaf.register_hook(partial(_refuse, account.name))
                self._watched[id(leaf)] = account, handle

    def account_of(self, leaf: Tensor) -> Account | None:
        if not self.is_open:
            raise RuntimeError(
                "This forward pass was made inside an attnpin.accumulating block that has ended. "
                "Call backward() inside the block."
            )
        return self._watched.get(id(leaf), (None,))[0]

    def visit(self, account: Account) -> None:
        """Only one layer's whole sums are held. Every rank meets the layers in one order.

        The outermost unit waits for the end, as its head is met once for each chunk of tokens.
        """
        unit = account.sharding and account.sharding.unit
        if unit is None or unit is self._unit or account.sharding.is_outermost:  # type: ignore[union-attr]
            return
        self._scatter(lambda sharding: sharding.unit is self._unit)
        self._unit = unit

    def _scatter(self, is_due: Any) -> None:
        for account in self.accounts:
            if account.sharding is not None and is_due(account.sharding):
                account.scatter()

    def settle(self, everyone: list[Group]) -> None:
        """Complete the sums, and add them to the parameters' gradients."""
        if not self.accounts:
            return
        flags = (torch.tensor([account.used]) for account in self.accounts)
        used = [x for x, any_has in zip(self.accounts, self._any(flags, everyone)) if any_has]  # noqa: B905
        self._scatter(lambda sharding: sharding.unit is self._unit)
        for account in used:
            if account.sharding is not None and account.shard is None:
                account.scatter()
            account.add_copies()
        spoiled = self._any((account.spoiled for account in used), everyone)
        self._warn_if_faint(used, everyone)
        for account, is_spoiled in zip(used, spoiled, strict=True):
            account.hand_over(is_spoiled)

    def _warn_if_faint(self, used: list[Account], everyone: list[Group]) -> None:
        """Usually the first parameter shows that they aren't."""
        largest = 0
        for account in used:
            assert account.shard is not None
            if account.shard.numel() and largest < _FAINT:
                largest = max(largest, *(abs(int(x)) for x in account.shard.aminmax()))
        is_any, is_clear = self._any([torch.tensor([largest > 0, largest >= _FAINT])], everyone)
        if is_any and not is_clear:
            warn_once(
                f"No gradient reaches {_FAINT * STEP:.0e}, and attnpin.accumulating rounds them to "
                f"multiples of {STEP:.0e}. Scale the loss up by a power of two."
            )

    def _any(self, flags: Iterable[Tensor], everyone: list[Group]) -> list[bool]:
        listed = [x.to(self.accounts[0].spoiled) for x in flags]
        return summed(torch.cat(listed), everyone).bool().tolist() if listed else []

    def close(self) -> None:
        self.is_open, self.latest, self.accounts = False, None, []
        while self._watched:
            self._watched.popitem()[1][1].remove()


def _refuse(name: str, grad: Tensor | None) -> None:
    if grad is not None:
        raise InvarianceError(f"{name} {_UNCOVERED}")
